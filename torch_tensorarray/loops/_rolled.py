"""The loops as one operator, whose step is traced once."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch_private import tree_unflatten
from .._tracing import carried, tracer
from .._tracing.block import EMPTY
from ..tensor_array import TensorArray
from . import _carry, _plain
from ._capture import Loop, roll
from ._errors import NO_TRANSFORMS
from ._trees import flatten, map_leaves


def _store(array: TensorArray, before: list[Tensor], after: list[Tensor]) -> None:
    (old_values, old_cells, _), (values, cells, lengths) = before, after
    if torch.is_grad_enabled() or not old_values.requires_grad:
        array._backend().assign(values, cells, lengths)
        return
    with torch.enable_grad():  # What was written before the loop keeps its history.
        shape = (*old_cells.shape, *[1] * values.dim())[: values.dim()]
        values = torch.where((old_cells != EMPTY).reshape(shape), old_values, values)
        array._backend().assign(values, cells, lengths)


def _run(
    step: Any, init: Any, xs: Any, control: Tensor, body: Any, may_change_carry: bool
) -> tuple[Any, Any] | None:
    """With the `body` of a while_loop, `step` is what calls that and its condition.

    Returns None if the first step has to run plain, because it changes the carry's type.
    """
    if not is_dynamo_compiling() and binding.is_tracing():
        _carry.cannot_roll(
            "it is being traced; use torch.compile or torch.export, or compile=False"
        )
    if is_dynamo_compiling() and tracer.is_in_a_transform():
        _carry.cannot_roll(NO_TRANSFORMS)
    carry_layout, x_layout = _carry.Layout(init, allows_numbers=True), _carry.Layout(xs)
    # A plain step would write to an array, which must stay as it was if the loop then fails.
    may_change_carry = may_change_carry and "array" not in carry_layout.kinds
    numbers: tuple[int, ...] = ()
    if carry_layout.constants and not may_change_carry:
        numbers = carry_layout.number_places()
        init = _carry.with_tensors_for_numbers(init)
        carry_layout = _carry.Layout(init)
    carries, arrays = carry_layout.take_apart(init)
    inputs = x_layout.take_apart(xs)[0]
    _carry.check_no_subclass([*carries, *inputs])
    _carry.check_arrays(arrays)
    descriptions = [carried.describe(array._core) for array in arrays]
    blocks = [carried.block_of(array._core) for array in arrays]
    stops = body is not None
    loop = Loop(
        step, carry_layout, x_layout, descriptions, stops, True, body, may_change_carry, numbers
    )
    results = roll(loop, control, carries, inputs, blocks)
    if results is None:
        return None
    carries, ys, new_blocks = results
    for array, before, after in zip(arrays, blocks, new_blocks):
        if after is not None:
            _store(array, before, after)
    return carry_layout.put_together(carries, arrays), ys


def _joined(first: Any, rest: Any) -> Any:
    (heads, structure), (tails, other_structure) = flatten(first), flatten(rest)
    types = [
        [None if y is None else (y.shape[1:], y.dtype) for y in leaves] for leaves in (heads, tails)
    ]
    if structure != other_structure or types[0] != types[1]:
        _carry.cannot_roll("shape mismatch: the first step's y differs in type from the later ones")
    leaves = [None if head is None else torch.cat([head, tail]) for head, tail in zip(heads, tails)]
    return tree_unflatten(leaves, structure)


def _scan(step: Any, init: Any, xs: Any, length: int, may_change_carry: bool) -> tuple[Any, Any]:
    control = torch.empty(length, 0, dtype=torch.float32, device="cpu")
    results = _run(step, init, xs, control, None, may_change_carry)
    if results is not None:
        return results
    if length == 0:
        return _scan(step, init, xs, length, may_change_carry=False)
    carry, first_y = _plain.scan(step, init, map_leaves(lambda x: x[:1], xs), 1, reverse=False)
    carry, ys = _scan(step, carry, map_leaves(lambda x: x[1:], xs), length - 1, False)
    return carry, _joined(first_y, ys)


def scan(step: Any, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    carry, ys = _scan(step, init, _carry.flipped(xs) if reverse else xs, length, True)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(
    cond: Any, body: Any, init: Any, max_steps: int | None, may_change_carry: bool = True
) -> Any:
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
    # A graph cannot ask whether there is a first step.
    may_change_carry = may_change_carry and not is_dynamo_compiling()
    results = _run(step, (goes_on, taken, limit, init), None, control, body, may_change_carry)
    if results is not None:
        return results[0][-1]
    if not goes_on:
        return _carry.with_tensors_for_numbers(init)
    return while_loop(cond, body, body(init), max_steps and max_steps - 1, may_change_carry=False)
