"""The front ends of rolled loops. They take pytrees apart, capture the step, and run it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch.sizes import statically_known_true
from .._tracing import tracer
from ..tensor_array import TensorArray
from . import _carry, _plain, _with_arrays
from ._capture import Captured, Request, capture, origin_of, remember, store
from ._capture.branches.markers import select
from ._compiler import targets
from ._compiler.autodiff.joint import outside_any_trace
from ._compiler.ir.interface import Inputs, control_for
from ._plain import MOST_PLAIN_STEPS, Body, Condition, ScanStep
from ._primitive import Options
from ._runtime import generators
from ._trees import Tree, flatten, map_leaves, unflatten


class Listener(Protocol):
    """For a step that leaves a note as it is traced."""

    origin: object  # In place of the step's own code.

    def accepts(self, note: Any, edited: Callable[[], list[Tensor]] | None) -> bool:
        """Whether to run the loop. `edited` gives the tensors that it would edit in place.

        In a graph that is None, and it is too late to say no.
        """


def is_exporting() -> bool:
    """Before torch 2.16, that flag is also set while another thread exports."""
    return (is_dynamo_compiling() or binding.is_tracing()) and tracer.is_exporting()


@torch.compiler.assume_constant_result
def is_freezing() -> bool:
    return targets.stands_alone()


@functools.lru_cache(256)
def _kept_control(length: int) -> Tensor:
    with outside_any_trace(), torch.inference_mode(False):
        return control_for(length)


def _take_apart(
    init: Tree, xs: Tree, origin: object, stops: bool, may_change_carry: bool, has_a_note: bool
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
        has_a_note=has_a_note,
    )
    return request, carries, rows, arrays


def _run_captured(
    captured: Captured,
    request: Request,
    inputs: Inputs,
    arrays: list[TensorArray],
    options: Options,
) -> list[Tensor]:
    if arrays or captured.arrays:
        return _with_arrays.eagerly(captured, request, inputs, arrays, options)
    return captured.loop.run(inputs, options, captured.given)


def _run(
    step: ScanStep,
    init: Tree,
    xs: Tree,
    length: int,
    body: Body | None,
    checkpoint: int,
    may_change_carry: bool,
    skipped: int = 0,
    listener: Listener | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree] | None:
    """With the `body` of a while_loop, `step` is what calls that and its condition.

    Returns None if the first step has to run plain, because it changes the carry's type, or if the
    step's note or its listener says not to run it.
    """
    kind = body is not None, may_change_carry, listener is not None
    if is_dynamo_compiling() or binding.is_tracing():
        if not (is_dynamo_compiling() or is_exporting()):
            _carry.cannot_roll(
                "it is being traced; use torch.compile or torch.export, or compile=False"
            )
        control = control_for(length)
        request, carries, rows, arrays = _take_apart(init, xs, None, *kind)
        options = (
            checkpoint,
            _with_arrays.any_overwrites(request.descriptions),
            skipped,
            is_exporting(),
            reverse,
        )
        flat, ys, note = _with_arrays.in_a_graph(
            step, request, control, carries, rows, arrays, options
        )
        if listener is not None:
            listener.accepts(note, None)
        if ys is None:
            return None
    else:
        types, carries, rows = binding.describe(init, xs)
        origin = origin_of(step if body is None else body) if listener is None else listener.origin
        key, arrays = (origin, kind, types), []
        if (known := store().requests.get(key)) is None:
            known, carries, rows, arrays = _take_apart(init, xs, origin, *kind)
            remember(known, carries, rows, None if types is None else key)
        request, captured = known, capture(step, known)
        is_wanted = listener is None or listener.accepts(
            captured.note, functools.partial(captured.loop.edited_among, carries, captured.closure)
        )
        if (ys := captured.ys) is None or not is_wanted:
            return None
        inputs = Inputs(_kept_control(length), carries, rows, captured.closure, ())
        own = Options(checkpoint, reverse=reverse)
        if captured.generator is not None:
            with generators.drawing_from(captured.generator):
                flat = _run_captured(captured, request, inputs, arrays, own)
        else:
            flat = _run_captured(captured, request, inputs, arrays, own)
    return request.carry_layout.put_together(flat[: len(carries)], arrays), ys.among(flat)


def take_steps(
    step: ScanStep, init: Tree, xs: Tree, length: int, checkpoint: int, listener: Listener
) -> tuple[Tree, Tree] | None:
    return _run(step, init, xs, length, None, checkpoint, False, 0, listener)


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
    step: ScanStep, init: Tree, xs: Tree, length: int, checkpoint: int, more: int
) -> tuple[Tree, Tree]:
    """`more` steps may follow it plain, if the carry has still not settled."""
    if length == 0:
        return _run(step, init, xs, 0, None, checkpoint, False)  # type: ignore[return-value]
    carry, y = _plain.step_result(step(init, map_leaves(lambda x: x[0], xs)))
    if is_exporting():  # A slice of `xs` would rule out the shortest lengths.
        carry, ys = _run(step, carry, xs, length, None, checkpoint, False, 1)  # type: ignore[misc]
        return carry, _with_first(y, ys, _into_the_blank_row)
    rest = map_leaves(lambda x: x[1:], xs)
    results = _run(step, carry, rest, length - 1, None, checkpoint, more > 0)
    if results is None and length == 1:
        return _carry.with_tensors_for_numbers(carry), map_leaves(
            lambda v: _plain.as_row(v)[None], y
        )
    carry, ys = results or _after_a_plain_step(step, carry, rest, length - 1, checkpoint, more - 1)
    return carry, _with_first(y, ys, lambda row, rows: torch.cat([row, rows]))


def scan(
    step: ScanStep, init: Tree, xs: Tree, length: int, reverse: bool, checkpoint: int = False
) -> tuple[Tree, Tree]:
    if is_exporting() and statically_known_true(length == 0):
        _carry.cannot_roll("to export a scan, give it an example with at least one step")
    if not (reverse and is_exporting()):  # Torch's own `scan` only goes forwards.
        if results := _run(step, init, xs, length, None, checkpoint, True, reverse=reverse):
            return results
    if not reverse:
        return _after_a_plain_step(step, init, xs, length, checkpoint, MOST_PLAIN_STEPS - 1)
    carry, ys = scan(step, init, _carry.flipped(xs), length, False, checkpoint)
    return carry, _carry.flipped(ys)


def take_while(
    cond: Condition,
    body: Body,
    init: Tree,
    first: Tensor | bool,
    max_steps: int | None,
    checkpoint: int,
    may_change_carry: bool,
    listener: Listener | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tree] | None:
    """`first` is the condition before any step. Returns the carries of `Repeat.WHILE`."""

    def step(carry: Tree, _: None) -> tuple[Tree, None]:
        _, taken, left, state = carry
        state = body(state)
        goes_on = _carry.as_flag(_plain.condition(cond(state))).to(left.device)
        left = torch.where(goes_on, left - 1, -1)
        return (left > 0, taken + 1, left, state), None

    goes_on = _carry.as_flag(first)
    taken = torch.zeros((), dtype=torch.int64, device=goes_on.device)
    # How many more steps it may take, or -1 once its condition is false. That tells why it stopped.
    left = goes_on * torch.full_like(taken, sys.maxsize if max_steps is None else max_steps)
    carry = left > 0, taken, left, init
    results = _run(step, carry, None, 0, body, checkpoint, may_change_carry, 0, listener)
    if results is None:
        return None
    may_take_none = isinstance(first, Tensor) and is_dynamo_compiling()
    if may_take_none and not torch.is_grad_enabled() and not tracer.is_outermost():
        return *results[0][:3], _where_taken(carry[0], results[0][3], init)
    return results[0]


def _where_taken(is_taken: Tensor, last: Tree, init: Tree) -> Tree:
    """For an inner loop under no_grad. Without a step, its carries keep their history."""
    leaves, structure = flatten(last)
    for n, first in enumerate(flatten(init)[0]):
        if isinstance(first, Tensor) and first.requires_grad:
            leaves[n] = select(is_taken, None, leaves[n], first)
    return unflatten(leaves, structure)


def while_loop(
    cond: Condition,
    body: Body,
    init: Tree,
    max_steps: int | None,
    checkpoint: int,
    plain_steps: int = MOST_PLAIN_STEPS,
) -> Tree:
    may_change_carry = plain_steps > 0
    first = _plain.condition(cond(init))
    # A graph cannot ask whether there is a first step. Export takes one that is certain.
    is_certain = is_exporting() and first is True
    is_certain = is_certain and (max_steps is None or statically_known_true(max_steps > 0))
    if is_dynamo_compiling() or binding.is_tracing():
        may_change_carry = may_change_carry and is_certain
    results = take_while(cond, body, init, first, max_steps, checkpoint, may_change_carry)
    if results is not None:
        return results[-1]
    if not (is_certain or (max_steps != 0 and first)):
        return _carry.with_tensors_for_numbers(init)
    left = 0 if is_certain else plain_steps - 1
    return while_loop(cond, body, body(init), max_steps and max_steps - 1, checkpoint, left)
