"""The loops as one operator, whose step is traced once."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch_private import tree_unflatten
from . import _carry, _plain, _with_arrays
from ._capture import Loop
from ._trees import flatten, map_leaves


def _run(
    step: Any,
    init: Any,
    xs: Any,
    control: Tensor,
    body: Any,
    checkpoint: int,
    may_change_carry: bool,
) -> tuple[Any, Any] | None:
    """With the `body` of a while_loop, `step` is what calls that and its condition.

    Returns None if the first step has to run plain, because it changes the carry's type.
    """
    if not is_dynamo_compiling() and binding.is_tracing():
        _carry.cannot_roll(
            "it is being traced; use torch.compile or torch.export, or compile=False"
        )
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
    descriptions, stops = _carry.described(arrays), body is not None
    # Such a loop may stop early, so it should not pay for slots that it never reaches.
    is_sparing = stops and not (is_dynamo_compiling() or torch.is_grad_enabled())
    loop = Loop(
        step,
        carry_layout,
        x_layout,
        descriptions,
        stops=stops,
        checks_carry=True,
        users_step=body,
        may_change_carry=may_change_carry,
        numbers=numbers,
        is_sparing=is_sparing,
        checkpoint=checkpoint,
    )
    run = _with_arrays.in_a_graph if is_dynamo_compiling() else _with_arrays.eagerly
    results = run(loop, control, carries, inputs, arrays)
    if results is None:
        return None
    return carry_layout.put_together(results.carries, arrays), results.ys


def with_first(y: Any, ys: Any, join: Any) -> Any:
    """For a first step that ran plain. `join(row, rows)` gives each leaf for all steps."""
    (heads, structure), (tails, other_structure) = _plain.output_leaves(y), flatten(ys)
    leaves: list[Tensor | None] = []
    fits = structure == other_structure
    for head, tail in zip(heads, tails):
        if head is None or tail is None:
            fits = fits and head is tail
            leaves.append(None)
            continue
        head = _plain.as_row(head, tail.new_empty(tail.shape[1:]))
        fits = fits and head.shape == tail.shape[1:] and head.dtype == tail.dtype
        leaves.append(join(head[None], tail) if fits else None)
    if not fits:
        _carry.cannot_roll("shape mismatch: the first step's y differs in type from the later ones")
    return tree_unflatten(leaves, structure)


def _scan(
    step: Any, init: Any, xs: Any, length: int, checkpoint: int, may_change_carry: bool
) -> tuple[Any, Any]:
    control = torch.empty(length, 0, dtype=torch.float32, device="cpu")
    results = _run(step, init, xs, control, None, checkpoint, may_change_carry)
    if results is not None:
        return results
    if length == 0:
        return _scan(step, init, xs, length, checkpoint, may_change_carry=False)
    carry, y = _plain.step_result(step(init, map_leaves(lambda x: x[0], xs)))
    carry, ys = _scan(step, carry, map_leaves(lambda x: x[1:], xs), length - 1, checkpoint, False)
    return carry, with_first(y, ys, lambda row, rows: torch.cat([row, rows]))


def scan(
    step: Any, init: Any, xs: Any, length: int, reverse: bool, checkpoint: int = False
) -> tuple[Any, Any]:
    carry, ys = _scan(step, init, _carry.flipped(xs) if reverse else xs, length, checkpoint, True)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(
    cond: Any,
    body: Any,
    init: Any,
    max_steps: int | None,
    checkpoint: int,
    may_change_carry: bool = True,
) -> Any:
    def step(carry: Any, _: None) -> tuple[Any, None]:
        _, taken, left, state = carry
        state = body(state)
        goes_on = _carry.as_flag(_plain.condition(cond(state))).to(left.device)
        left = torch.where(goes_on, left - 1, -1)
        return (left > 0, taken + 1, left, state), None

    goes_on = _carry.as_flag(_plain.condition(cond(init)))
    taken = torch.zeros((), dtype=torch.int64, device=goes_on.device)
    # How many more steps it may take, or -1 once its condition is false. That tells why it stopped.
    left = goes_on * torch.full_like(taken, sys.maxsize if max_steps is None else max_steps)
    goes_on = left > 0
    control = torch.empty(0, 0, dtype=torch.float32, device="cpu")
    # A graph cannot ask whether there is a first step.
    may_change_carry = may_change_carry and not is_dynamo_compiling()
    results = _run(
        step, (goes_on, taken, left, init), None, control, body, checkpoint, may_change_carry
    )
    if results is not None:
        return results[0][-1]
    if not goes_on:
        return _carry.with_tensors_for_numbers(init)
    return while_loop(
        cond, body, body(init), max_steps and max_steps - 1, checkpoint, may_change_carry=False
    )
