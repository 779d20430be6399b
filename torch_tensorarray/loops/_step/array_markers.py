"""Operators that mark where a step's graph uses an array. They never run.

The compiler replaces each with a transfer on the array's block, or on its gradient block. `flow` is
an empty tensor that chains them, so that their order holds, and in backward is reversed. `index`
is [items] for whole slots, or [1, rows] for one slot per row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.dispatch import OpOverload
from ..._torch.sizes import new_unbacked_size

WRITE, READ, READ_AND_CLEAR = range(3)  # Access, in csrc/kernels/slot_state.h.

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")


def _marker(
    schema: str, fake: Callable[..., object], backward: Callable[..., object] | None = None
) -> OpOverload:
    name = _library.define(schema)
    operator = getattr(torch.ops._tensorarray_internal, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            operator, backward, setup_context=_keep_inputs, lib=_library
        )
    return operator


def _keep_inputs(ctx: Any, inputs: object, output: object) -> None:
    ctx.inputs = inputs


def _slots_by_row(index: Tensor) -> Tensor:
    return index[:, None] if index.dim() == 1 else index


def _new_flow(flow: Tensor, *_: object) -> Tensor:
    return torch.empty_like(flow)


def _rows_and_flow(
    flow: Tensor, index: Tensor, shape: list[int], dtype: torch.dtype, *_: object
) -> tuple[Tensor, Tensor]:
    return index.new_empty((index.shape[0], *shape), dtype=dtype), _new_flow(flow)


def _read_backward(ctx: Any, gradient: Tensor, flow: Tensor) -> tuple[Tensor | None, ...]:
    _, index, _, dtype, _, number, *_ = ctx.inputs
    if dtype.is_floating_point or dtype.is_complex:
        flow = add_marker(flow, _slots_by_row(index), gradient, number)
    return flow, *[None] * 8


def _write_backward(ctx: Any, flow: Tensor) -> tuple[Tensor | None, ...]:
    _, index, rows, mask, number, overwrites, *_ = ctx.inputs
    gradient = None
    if rows.requires_grad or overwrites:  # What it replaces must not get the gradient either.
        slots = _slots_by_row(index if mask is None else torch.where(mask, index, -1))
        gradient, flow = take_marker(flow, slots, rows.shape[1:], rows.dtype, number, overwrites)
    return flow, None, gradient if rows.requires_grad else None, *[None] * 5


def _slice_and_flow(
    flow: Tensor,
    start: Tensor | None,
    count: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    *_: object,
) -> tuple[Tensor, Tensor]:
    return count.new_empty((new_unbacked_size(flow), *shape), dtype=dtype), _new_flow(flow)


def _slice_backward(ctx: Any, gradient: Tensor, flow: Tensor) -> tuple[Tensor | None, ...]:
    _, start, _, _, dtype, number, *_ = ctx.inputs
    if dtype.is_floating_point or dtype.is_complex:
        flow = add_slice_marker(flow, start, gradient, number)
    return flow, *[None] * 8


read_marker = _marker(
    "read(Tensor flow, Tensor index, SymInt[] shape, ScalarType dtype, int access, int array, "
    "bool has_zeros, str operation, str name) -> (Tensor, Tensor)",
    _rows_and_flow,
    _read_backward,
)
write_marker = _marker(
    "write(Tensor flow, Tensor index, Tensor rows, Tensor? mask, int array, bool overwrites, "
    "str operation, str name) -> Tensor",
    _new_flow,
    _write_backward,
)
lengths_marker = _marker(
    "lengths(Tensor flow, SymInt rows, Device device, int array) -> (Tensor, Tensor)",
    lambda flow, rows, device, _: (
        torch.empty(rows, dtype=torch.int64, device=device),
        _new_flow(flow),
    ),
    lambda ctx, _, flow: (flow, None, None, None),
)
add_marker = _marker("add(Tensor flow, Tensor slots, Tensor rows, int array) -> Tensor", _new_flow)
take_marker = _marker(
    "take(Tensor flow, Tensor slots, SymInt[] shape, ScalarType dtype, int array, bool overwrites) "
    "-> (Tensor, Tensor)",
    _rows_and_flow,
)
# `count` slots from `start`, or from the first. Both have been clamped to the array's length.
slice_marker = _marker(
    "slice(Tensor flow, Tensor? start, Tensor count, SymInt[] shape, ScalarType dtype, int array, "
    "bool has_zeros, bool overwrites, str name) -> (Tensor, Tensor)",
    _slice_and_flow,
    _slice_backward,
)
add_slice_marker = _marker(
    "add_slice(Tensor flow, Tensor? start, Tensor rows, int array) -> Tensor", _new_flow
)
# For such a slice of a tensor. It returns `start`, and a tensor of shape [count, 0].
length_marker = _marker(
    "length(Tensor start, Tensor count, SymInt most) -> (Tensor, Tensor)",
    lambda start, count, _: (torch.empty_like(start), count.new_empty(new_unbacked_size(count), 0)),
)
SLICES = (slice_marker, add_slice_marker, length_marker)
ALL = (read_marker, write_marker, lengths_marker, add_marker, take_marker, *SLICES)
