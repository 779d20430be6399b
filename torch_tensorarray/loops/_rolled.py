"""The front ends of rolled loops. They take pytrees apart, capture the step, and run it."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch.sizes import statically_known_true
from .._tracing import tracer
from ..tensor_array import TensorArray
from . import _carry, _plain, _with_arrays
from ._capture import Request, capture, origin_of, remember, store
from ._compiler.autodiff.joint import outside_any_trace
from ._compiler.ir.interface import Inputs, control_for
from ._plain import Body, Condition, ScanStep
from ._primitive import Options
from ._trees import Tree, flatten, map_leaves, unflatten


def is_exporting() -> bool:
    """Before torch 2.16, that flag is also set while another thread exports."""
    return (is_dynamo_compiling() or binding.is_tracing()) and tracer.is_exporting()


@functools.lru_cache(256)
def _kept_control(length: int) -> Tensor:
    with outside_any_trace(), torch.inference_mode(False):
        return control_for(length)


def _take_apart(
    init: Tree, xs: Tree, origin: object, stops: bool, may_change_carry: bool
) -> tuple[Request, list[Tensor], list[Tensor], list[TensorArray]]:
    """Also returns the tensors of the carry and of `xs`, and the carry's arrays."""
    carry_layout, x_layout = _carry.Layout(init, allows_numbers=True), _carry.Layout(xs)
    # A plain step would write to an array, which must stay as it was if the loop then fails.
    may_change_carry = may_change_carry and "array" not in carry_layout.kinds
    numbers: tuple[int, ...] = ()
    if carry_layout.constants and not may_change_carry:
        numbers = carry_layout.number_places()
        init = _carry.with_tensors_for_numbers(init)
        carry_layout = _carry.Layout(init)
    (carries, arrays), rows = carry_layout.take_apart(init), x_layout.take_apart(xs)[0]
    if is_dynamo_compiling() or origin is not None:  # Otherwise they are export's fake tensors.
        _carry.check_no_subclass([*carries, *rows])
    request = Request(
        carry_layout,
        x_layout,
        _carry.described(arrays),
        origin,
        stops=stops,
        may_change_carry=may_change_carry,
        numbers=numbers,
        is_sparing=stops and origin is not None and not torch.is_grad_enabled(),
    )
    return request, carries, rows, arrays


def _run(
    step: ScanStep,
    init: Tree,
    xs: Tree,
    length: int,
    body: Body | None,
    checkpoint: int,
    may_change_carry: bool,
    skipped: int = 0,
) -> tuple[Tree, Tree] | None:
    """With the `body` of a while_loop, `step` is what calls that and its condition.

    Returns None if the first step has to run plain, because it changes the carry's type.
    """
    stops = body is not None
    if is_dynamo_compiling() or binding.is_tracing():
        if not (is_dynamo_compiling() or is_exporting()):
            _carry.cannot_roll(
                "it is being traced; use torch.compile or torch.export, or compile=False"
            )
        control = control_for(length)
        request, carries, rows, arrays = _take_apart(init, xs, None, stops, may_change_carry)
        options = (
            checkpoint,
            _with_arrays.any_overwrites(request.descriptions),
            skipped,
            is_exporting(),
        )
        flat, ys = _with_arrays.in_a_graph(step, request, control, carries, rows, arrays, options)
        if ys is None:
            return None
    else:
        types, carries, rows = binding.describe(init, xs)
        key, arrays = (
            (origin_of(step if body is None else body), stops, may_change_carry, types),
            [],
        )
        if (known := store().requests.get(key)) is None:
            known, carries, rows, arrays = _take_apart(init, xs, *key[:3])
            remember(known, carries, rows, None if types is None else key)
        request, captured = known, capture(step, known)
        if (ys := captured.ys) is None:
            return None
        inputs = Inputs(_kept_control(length), carries, rows, captured.closure, ())
        if arrays or captured.arrays:
            flat = _with_arrays.eagerly(captured, request, inputs, arrays, checkpoint)
        else:
            flat = captured.loop.run(inputs, Options(checkpoint), captured.given)
    return request.carry_layout.put_together(flat[: len(carries)], arrays), ys.among(flat)


def _with_first(y: Tree, ys: Tree, join: Callable[[Tensor, Tensor], Tensor]) -> Tree:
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
    return unflatten(leaves, structure)


def _into_the_blank_row(row: Tensor, rows: Tensor) -> Tensor:
    return rows.index_copy(0, row.new_zeros(1, dtype=torch.int64), row)


def _after_a_plain_step(
    step: ScanStep, init: Tree, xs: Tree, length: int, checkpoint: int
) -> tuple[Tree, Tree]:
    if length == 0:
        return _run(step, init, xs, 0, None, checkpoint, False)  # type: ignore[return-value]
    carry, y = _plain.step_result(step(init, map_leaves(lambda x: x[0], xs)))
    if is_exporting():  # A slice of `xs` would rule out the shortest lengths.
        carry, ys = _run(step, carry, xs, length, None, checkpoint, False, 1)  # type: ignore[misc]
        return carry, _with_first(y, ys, _into_the_blank_row)
    rest = map_leaves(lambda x: x[1:], xs)
    carry, ys = _run(step, carry, rest, length - 1, None, checkpoint, False)  # type: ignore[misc]
    return carry, _with_first(y, ys, lambda row, rows: torch.cat([row, rows]))


def scan(
    step: ScanStep, init: Tree, xs: Tree, length: int, reverse: bool, checkpoint: int = False
) -> tuple[Tree, Tree]:
    if is_exporting() and statically_known_true(length == 0):
        _carry.cannot_roll("to export a scan, give it an example with at least one step")
    xs = _carry.flipped(xs) if reverse else xs
    results = _run(step, init, xs, length, None, checkpoint, True)
    carry, ys = results or _after_a_plain_step(step, init, xs, length, checkpoint)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(
    cond: Condition,
    body: Body,
    init: Tree,
    max_steps: int | None,
    checkpoint: int,
    may_change_carry: bool = True,
) -> Tree:
    def step(carry: Tree, _: None) -> tuple[Tree, None]:
        _, taken, left, state = carry
        state = body(state)
        goes_on = _carry.as_flag(_plain.condition(cond(state))).to(left.device)
        left = torch.where(goes_on, left - 1, -1)
        return (left > 0, taken + 1, left, state), None

    first = _plain.condition(cond(init))
    goes_on = _carry.as_flag(first)
    taken = torch.zeros((), dtype=torch.int64, device=goes_on.device)
    # How many more steps it may take, or -1 once its condition is false. That tells why it stopped.
    left = goes_on * torch.full_like(taken, sys.maxsize if max_steps is None else max_steps)
    goes_on = left > 0
    # A graph cannot ask whether there is a first step. Export takes one that is certain.
    is_certain = is_exporting() and first is True
    is_certain = is_certain and (max_steps is None or statically_known_true(max_steps > 0))
    if is_dynamo_compiling() or binding.is_tracing():
        may_change_carry = may_change_carry and is_certain
    results = _run(step, (goes_on, taken, left, init), None, 0, body, checkpoint, may_change_carry)
    if results is not None:
        return results[0][-1]
    if not (is_certain or goes_on):
        return _carry.with_tensors_for_numbers(init)
    return while_loop(
        cond, body, body(init), max_steps and max_steps - 1, checkpoint, may_change_carry=False
    )
