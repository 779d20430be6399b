"""The loops as one operator, whose step is traced once."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._tracing import carried
from .._tracing.block import EMPTY
from ..tensor_array import TensorArray
from . import _carry, _plain
from ._capture import Loop, roll


def _store(array: TensorArray, before: list[Tensor], after: list[Tensor]) -> None:
    (old_values, old_cells, _), (values, cells, lengths) = before, after
    if torch.is_grad_enabled() or not old_values.requires_grad:
        array._backend().assign(values, cells, lengths)
        return
    with torch.enable_grad():  # What was written before the loop keeps its history.
        shape = (*old_cells.shape, *[1] * values.dim())[: values.dim()]
        values = torch.where((old_cells != EMPTY).reshape(shape), old_values, values)
        array._backend().assign(values, cells, lengths)


def _run(step: Any, init: Any, xs: Any, control: Tensor, body: Any = None) -> tuple[Any, Any]:
    """With the `body` of a while_loop, `step` is what calls that and its condition."""
    if not is_dynamo_compiling() and binding.is_tracing():
        _carry.cannot_roll(
            "it is being traced; use torch.compile or torch.export, or compile=False"
        )
    carry_layout, x_layout = _carry.Layout(init), _carry.Layout(xs)
    carries, arrays = carry_layout.take_apart(init)
    inputs = x_layout.take_apart(xs)[0]
    _carry.check_no_subclass([*carries, *inputs])
    _carry.check_arrays(arrays)
    descriptions = [carried.describe(array._core) for array in arrays]
    blocks = [carried.block_of(array._core) for array in arrays]
    loop = Loop(step, carry_layout, x_layout, descriptions, body is not None, True, body)
    carries, ys, new_blocks = roll(loop, control, carries, inputs, blocks)
    for array, before, after in zip(arrays, blocks, new_blocks):
        if after is not None:
            _store(array, before, after)
    return carry_layout.put_together(carries, arrays), ys


def scan(step: Any, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    control = torch.empty(length, 0, dtype=torch.float32, device="cpu")
    carry, ys = _run(step, init, _carry.flipped(xs) if reverse else xs, control)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(cond: Any, body: Any, init: Any, max_steps: int | None) -> Any:
    def step(carry: Any, _: None) -> tuple[Any, None]:
        goes_on, taken, limit, state = carry
        state, taken = body(state), taken + 1
        goes_on = _carry.as_flag(_plain.condition(cond(state))).to(goes_on.device)
        return (goes_on if limit is None else goes_on & (taken < limit), taken, limit, state), None

    goes_on, limit = _carry.as_flag(_plain.condition(cond(init))), None
    taken = torch.zeros((), dtype=torch.int64, device=goes_on.device)
    if max_steps is not None:
        limit = torch.full((), max_steps, dtype=torch.int64, device=goes_on.device)
        goes_on = goes_on & (taken < limit)
    control = torch.empty(0, 0, dtype=torch.float32, device="cpu")
    return _run(step, (goes_on, taken, limit, init), None, control, body)[0][-1]
