"""What the rules need for vmap: its randomness, its older form, and members that stand aside."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import (
    add_batch_dim,
    is_legacy_batchedtensor,
    older_vmap_level,
    outside_transforms,
    remove_batch_dim,
)
from .._compiler.ir.values import CPU, Type
from .steps import Groups, Tensors, merged


def new_noise(generators: Sequence[torch.device]) -> Tensor | None:
    """An empty random tensor. A vmap gives it a batch just if its members draw their own numbers.

    So a derivative's loops draw as the loop did, also under another vmap such as that of jacrev.
    """
    return torch.rand(0, device=CPU) if generators else None


def without_older_vmap(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """`function(*tensors)`, with torch.func's vmap in place of that of `is_grads_batched`."""
    flags = [t is not None and is_legacy_batchedtensor(t) for t in tensors]
    if not any(flags):
        return function(*tensors)
    level, present = older_vmap_level(), list[bool]()

    def on_members(*members: Tensor) -> Tensors:
        results = function(*merged(tensors, flags, members))
        present.extend(result is not None for result in results)
        return list(compress(results, present))

    batches = [remove_batch_dim(tensor, level, 1, 0) for tensor in compress(tensors, flags)]
    with outside_transforms():
        results = torch.vmap(on_members, randomness="same")(*batches)
    return merged(
        [None] * len(present), present, (add_batch_dim(t.contiguous(), 0, level) for t in results)
    )


def _followed(tensor: Tensor, dim: int | None, takes_steps: Tensor) -> Tensor:
    """A member that takes no step has no real one to repeat, so it follows one that has."""
    if dim is None or len(takes_steps) == 0:
        return tensor
    members = torch.arange(len(takes_steps), device=takes_steps.device)
    members = torch.where(takes_steps, members, takes_steps.int().argmax())
    return tensor.index_select(dim, members.to(tensor.device))


class Following(torch.autograd.Function):
    """`_followed` from within any vmaps, for tensors without a history."""

    @staticmethod
    def forward(takes_steps: Tensor, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: Any, takes_steps: Tensor, tensor: Tensor) -> Any:
        if dims[0] is not None:
            tensor, takes_steps = _followed(tensor, dims[1], takes_steps), takes_steps.any()
        return Following.apply(takes_steps, tensor), dims[1]


def with_a_batch(tensor: Tensor, dim: int | None, place: int, size: int) -> Tensor:
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, place)


class Batch(NamedTuple):
    size: int
    randomness: str
    noise: Tensor | None

    @staticmethod
    def of(size: int, noise: Tensor | None, noise_dim: int | None) -> "Batch":
        return Batch(size, "same" if noise_dim is None else "different", noise)

    def marker(self) -> Tensor:
        return torch.empty(self.size, 0, dtype=torch.bool, device=CPU)


def member_types(given: Groups, dims: Groups) -> Groups:
    def of_a_member(tensor: Tensor, dim: int | None) -> Type:
        shape = tuple(int(size) for n, size in enumerate(tensor.shape) if n != dim)
        return Type(shape, tensor.dtype, tensor.device)

    types = given.like(list(map(of_a_member, given.flat(), dims.flat())))
    return types._replace(xs=tuple(type._replace(shape=type.shape[1:]) for type in types.xs))


def following(given: Groups, dims: Groups, size: int, flags: Tensor) -> tuple[Tensors, Groups]:
    """The carries with a batch, and the inputs in which each member without a flag follows."""
    firsts = [with_a_batch(*pair, 0, size) for pair in zip(given.carries, dims.carries)]
    closure = [_followed(*pair, flags) for pair in zip(given.closure, dims.closure)]
    return firsts, Groups([_followed(carry, 0, flags) for carry in firsts], [], closure)


def for_members(flags: Tensor, chosen: Tensors, others: Tensors) -> Tensors:
    return [
        torch.where(flags.view(-1, *[1] * (a.dim() - 1)).to(a.device), a, b)
        for a, b in zip(chosen, others)
    ]
