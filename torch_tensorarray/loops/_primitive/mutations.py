"""A tensor that the step edits in place, such as a cache or the statistics of a batch norm.

The loop carries a copy of it, which is written back after the last step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._native import binding
from ..._torch.dispatch import view_base
from ..._torch.functorch import unwrapped
from .._compiler.autodiff.functional import copy_quietly
from .._errors import CANNOT_ROLL

_Span = tuple[object, int | torch.SymInt, int | torch.SymInt]

_SIDE_EFFECT = (
    CANNOT_ROLL + "the step has a side effect: it changes in place {}, or use compile=False"
)


def _span(tensor: Tensor) -> _Span:
    """Whose memory it has, and from which byte to which. Real storages may overlap, as NumPy's."""
    tensor = unwrapped(tensor)
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    storage = tensor.untyped_storage()
    is_real = type(tensor) in (Tensor, Parameter) and not tensor.is_meta
    owner, start = (tensor.device, storage.data_ptr()) if is_real else (storage, 0)
    return owner, start + first * tensor.itemsize, start + (last + 1) * tensor.itemsize


def _may_overlap(a: _Span, b: _Span) -> bool:
    return a[0] == b[0] and bool(a[1] < b[2] and b[1] < a[2])


def check_operands(mutated: Sequence[int], operands: Sequence[Tensor]) -> None:
    """Nothing else would see the mutations of a copy. `mutated` are places among the operands."""
    spans = [_span(t) for n, t in enumerate(operands) if n not in mutated and t.numel() != 0]
    for tensor in map(operands.__getitem__, mutated):
        own = [_span(tensor)] if tensor.numel() != 0 else []
        if any(_may_overlap(span, other) for span in own for other in spans):
            cause = (
                "a tensor that shares memory with another one that it uses; take views in the step"
            )
            raise RuntimeError(_SIDE_EFFECT.format(cause))
        spans += own
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride())):
            raise RuntimeError(_SIDE_EFFECT.format("an expanded tensor; clone that first"))
        base = view_base(tensor)
        if torch.is_grad_enabled() and base.requires_grad and base.is_leaf:
            cause = "a parameter; run the whole loop under no_grad"
            raise RuntimeError(_SIDE_EFFECT.format(cause))


def check_results(
    copies: dict[int, Tensor], carries: Sequence[Tensor], ys: Sequence[Tensor]
) -> None:
    """`copies` go by their places among the carries.

    In the plain loop, a later step's edit would also change a result that is a view of that tensor.
    """
    if any(carries[position] is not copy for position, copy in copies.items()):
        cause = "a carry that it does not return; return that tensor, or clone it first"
        raise RuntimeError(_SIDE_EFFECT.format(cause))
    storages = {copy.untyped_storage() for copy in copies.values()}
    others = [carry for position, carry in enumerate(carries) if position not in copies]
    if any(tensor.untyped_storage() in storages for tensor in (*others, *ys)):
        raise RuntimeError(_SIDE_EFFECT.format("a tensor that it also returns; return a clone"))


class _Overwritten(torch.autograd.Function):
    """As `copy_`, whose backward would fill zeros for the old values, and add those up."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, edited: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor.copy_(edited)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:  # type: ignore[override]
        return None, gradient


def write_back(tensor: Tensor, edited: Tensor, is_quiet: bool) -> None:
    # A view whose base has just gained a history passes for a leaf, until it is asked for its own.
    _ = tensor.grad_fn
    if is_quiet:
        copy_quietly(tensor, edited)
        return
    # For a view, autograd would take a missing gradient for one that passes through unchanged.
    is_ordinary = not (binding.has_dispatch_mode() or binding.is_transformed([edited]))
    if is_ordinary and edited.requires_grad and view_base(tensor) is tensor:
        _Overwritten.apply(tensor, edited)
    else:
        tensor.copy_(edited)
