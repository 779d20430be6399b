"""What the rules need for vmap: its randomness, its older form, and elements that stand aside."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.functorch import (
    add_batch_dim,
    is_legacy_batchedtensor,
    older_vmap_level,
    outside_transforms,
    remove_batch_dim,
)
from .._compiler.ir.values import CPU
from .._step import Tensors, merged, spread
from .table import Dims


def new_noise(generators: Sequence[torch.device]) -> Tensor | None:
    """An empty random tensor. A vmap gives it a batch just if its elements draw their own numbers.

    So a derivative's loops draw as the loop did, also under another vmap such as that of jacrev.
    """
    return torch.rand(0, device=CPU) if generators else None


def without_older_vmap(
    function: Callable[..., Any], tensors: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`function(*tensors)`, with torch.func's vmap in place of that of `is_grads_batched`."""
    flags = [t is not None and is_legacy_batchedtensor(t) for t in tensors]
    if not any(flags):
        return function(*tensors)
    level, present = older_vmap_level(), list[bool]()

    def on_elements(*elements: Tensor) -> Tensors:
        results = function(*merged(tensors, flags, elements))
        present.extend(result is not None for result in results)
        return list(compress(results, present))

    batches = [remove_batch_dim(tensor, level, 1, 0) for tensor in compress(tensors, flags)]
    with outside_transforms():
        results = torch.vmap(on_elements, randomness="same")(*batches)
    return spread(present, (add_batch_dim(t.contiguous(), 0, level) for t in results))


def followed(tensor: Tensor, dim: int | None, takes_steps: Tensor) -> Tensor:
    """An element of the batch that takes no step has none to repeat, so it follows one that has."""
    if dim is None or len(takes_steps) == 0:
        return tensor
    elements = torch.arange(len(takes_steps), device=takes_steps.device)
    elements = torch.where(takes_steps, elements, takes_steps.int().argmax())
    return tensor.index_select(dim, elements.to(tensor.device))


class Following(torch.autograd.Function):
    """`followed` from within any vmaps, for tensors without a history."""

    @staticmethod
    def forward(takes_steps: Tensor, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: Dims, takes_steps: Tensor, tensor: Tensor) -> Any:
        if dims[0] is not None:
            tensor, takes_steps = followed(tensor, dims[1], takes_steps), takes_steps.any()
        return Following.apply(takes_steps, tensor), dims[1]


class Batch(NamedTuple):
    size: int
    randomness: str

    @staticmethod
    def of(size: int, noise_dim: int | None) -> "Batch":
        return Batch(size, "same" if noise_dim is None else "different")

    def marker(self) -> Tensor:
        return torch.empty(self.size, 0, dtype=torch.uint8, device=CPU)
