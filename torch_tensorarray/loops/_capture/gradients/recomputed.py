"""`torch.utils.checkpoint` in a step: its derivative runs the region again, as in a plain loop."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...._torch.dispatch import OpOverload, TorchDispatchMode, schema_of
from ...._torch.functorch import peek_interpreter_stack
from ...._torch.names import member
from ...._torch.pytree import tree_map_only
from ..._compiler.autodiff.functional import draws_numbers, edited_tensors


class _Draws(TorchDispatchMode):  # type: ignore[misc]
    """Notes the results of random operators, or if it is given some, hands those out again."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile runs eagerly in all threads while this is on.

    def __init__(self, earlier: list[Any] | None = None) -> None:
        super().__init__()
        self.results: list[Any] = []
        self.edited: set[Any] = set()  # The storages that any operator has written to.
        self.earlier = None if earlier is None else iter(earlier)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        edited = edited_tensors(op, args, kwargs)
        self.edited.update(tensor.untyped_storage() for tensor in edited)
        if not draws_numbers(op, args, kwargs):
            return op(*args, **kwargs)
        if self.earlier is None:
            result = op(*args, **kwargs)
            # They may be edited later.
            self.results.append(tree_map_only(Tensor, torch.clone, (result, edited)))
            return result
        result, values = next(self.earlier)
        for tensor, value in zip(edited, values):
            tensor.copy_(value)
        is_in_place = any(returned.alias_info for returned in schema_of(op).returns)
        return edited[0] if is_in_place else tree_map_only(Tensor, torch.clone, result)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.again, ctx.inputs = again, inputs
        ctx.set_materialize_grads(False)
        return tuple(result.detach().clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        present = [gradient is not None for gradient in gradients]
        with torch.enable_grad():
            inputs = [tensor.view_as(tensor) for tensor in ctx.inputs]
            results = list(compress(ctx.again(inputs), present))
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        given: Any = list(compress(gradients, present))
        return None, None, *torch.autograd.grad(results, inputs, given, **options)


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _replaced(values: Sequence[object], tensors: Sequence[Tensor]) -> list[Any]:
    supply = iter(tensors)
    return [next(supply) if _needs_grad(value) else value for value in values]


def recomputed(region: Callable[..., Sequence[Any]], operands: Sequence[object]) -> Sequence[Any]:
    """A region that edits its inputs cannot run twice, so what it needs is saved as usual."""
    if peek_interpreter_stack() is not None or not torch.is_grad_enabled():
        return region(*operands)
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    versions, types = [member(t, "_version") for t in tensors], {t.device.type for t in tensors}
    casts = {
        type: torch.get_autocast_dtype(type) for type in types if torch.is_autocast_enabled(type)
    }
    with _Draws() as draws:
        results = region(*operands)
    storages = {tensor.untyped_storage() for tensor in tensors}
    is_own = all(r.untyped_storage() not in storages for r in results if isinstance(r, Tensor))
    if not (is_own and storages.isdisjoint(draws.edited)):
        return results

    def again(inputs: list[Tensor]) -> list[Tensor]:
        if versions != [member(t, "_version") for t in tensors]:
            raise RuntimeError("an input of a checkpoint has been modified by an inplace operation")
        with contextlib.ExitStack() as stack, _Draws(draws.results):
            for type, dtype in casts.items():
                stack.enter_context(torch.autocast(type, dtype))
            return list(compress(region(*_replaced(operands, inputs)), map(_needs_grad, results)))

    own, inputs = (list(filter(_needs_grad, group)) for group in (results, operands))
    return tuple(_replaced(results, _Recomputed.apply(again, own, *inputs) if own else []))
