"""Writes a loop's whole forward or backward pass, on given views of its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._step import Repeat, split, spread
from ..ir.instructions import AtenCall, Body, Branch, InnerLoop, Let, Redraw, Region
from ..ir.interface import Block, Inputs, Outputs, flatten_blocks
from ..ir.sizes import Formula, Quotient, Size, Symbol, symbols_in
from ..ir.steps import BackwardStep, Carry, ForwardStep, LoweredLoop, Span, Task, with_users
from ..ir.values import Buffer, Type, View
from ..lower.terms import copy_instruction
from .steps import Location, Steps, counted, located, placed, until_stopped

internal = torch.ops._tensorarray_internal


def _copies(targets: Sequence[View | None], sources: Sequence[View | None]) -> Body:
    """An absent source is zeros."""
    return [
        copy_instruction(target, source or View.filled(target.type, 0))
        for target, source in zip(targets, sources)
        if target is not None and 0 not in target.shape and target != source
    ]


def _state(carry: Carry, tasks: list[Task], result: View) -> View:
    """Where a carry lives between steps. An outer loop may give it that memory as its input too."""
    return result if carry.is_mostly_kept(tasks) else View.new(carry.old.type)


def _locations(
    values: Sequence[Buffer | None], views: Sequence[View | None], has_rows: bool = False
) -> dict[Buffer, Location]:
    return {
        value: Location.at(view, has_rows) for value, view in zip(values, views) if value and view
    }


def _old_and_new(loop: LoweredLoop, history: View) -> list[View]:
    """A saved carry's rows before each step, and after it."""
    starts = (1, 0) if loop.signature.descends else (0, 1)
    return [history.narrow(0, start, history.shape[0] + -1) for start in starts]


def _locations_of_saved(loop: LoweredLoop, views: Sequence[View]) -> dict[Buffer, Location]:
    locations: dict[Buffer, Location] = {}
    for (value, span, following), view in zip(loop.saved or [], views):
        rows = _old_and_new(loop, view) if span is Span.CARRY else [view]
        locations |= _locations([value, following], rows, has_rows=span is not Span.ONCE)
    return locations


def _if(condition: View, body: Body, otherwise: Body) -> Body:
    if not condition.is_in_memory and isinstance(condition.offset, int):
        number = condition.buffer.number
        return body if (condition.offset if number is None else number) else otherwise
    return [Branch(body, condition, otherwise)]


def _extent(loop: LoweredLoop, control: View) -> tuple[View, Size]:
    """Whether there are any steps, and if so how many."""
    if loop.signature.repeat is Repeat.IF:
        return control, 1
    return View.of_size(control.shape[0]), control.shape[0]


def _forward(
    loop: LoweredLoop, inputs: Inputs, outputs: Outputs, extent: tuple[View, Size] | None
) -> Body:
    """Fills `outputs.residuals`. Without an extent, it goes on until the first carry stops it."""
    step, saved = loop.forward, loop.saved if outputs.residuals else None
    states = [_state(c, step.tasks, result) for c, result in zip(step.carries, outputs.carries)]
    blocks = flatten_blocks(outputs.blocks)
    body = [*_copies(states, inputs.carries), *_copies(blocks, flatten_blocks(inputs.blocks))]
    locations = _locations(step.xs, inputs.xs, has_rows=True) | _locations(
        step.closure, inputs.closure
    )
    locations |= _locations_of_saved(loop, outputs.residuals)
    locations |= _locations(flatten_blocks(step.blocks), blocks)
    edited, descends = {*flatten_blocks(step.blocks)}, loop.signature.descends
    steps = Steps(step.tasks, list(zip(step.carries, states)), locations, edited, [], descends)
    # After the saved values, so that the user may edit a `y` without changing them.
    steps.outputs += zip(step.ys, outputs.ys)
    new_values = dict(step.carries)
    for (old, span, following), rows in zip(saved or [], outputs.residuals):
        if span is Span.CARRY:
            first = rows.select(0, rows.shape[0] + -1 if descends else 0)
            body += _copies([first], [states[list(new_values).index(old)]])
            if following is None:
                steps.outputs.append((new_values[old], _old_and_new(loop, rows)[1]))
    if extent is None:
        body.append(Branch(until_stopped(steps), states[0], []))
    else:
        body += _if(extent[0], counted(steps, extent[1])[0], [])
    last_values = {own.values: given.values for own, given in zip(step.blocks, outputs.blocks)}
    for (value, _, _), residuals in zip(saved or [], outputs.residuals):
        body += _copies([residuals], [last_values[value]]) if value in last_values else []
    return [*body, *_copies(outputs.carries, states)]


def _results_of(outputs: Outputs) -> list[View]:
    return [*outputs.carries, *(block.values for block in outputs.blocks)]


def forward_pass(loop: LoweredLoop, inputs: Inputs, outputs: Outputs) -> Body:
    if loop.signature.repeat is not Repeat.WHILE:
        return _forward(loop, inputs, outputs, _extent(loop, inputs.control))
    taken, states, results = split(outputs.residuals, [1, len(loop.random_states)])
    body: Body = [
        AtenCall(internal.random_state.default, [device], results=[state], has_effect=True)
        for device, state in zip(loop.random_states, states)
    ]
    body += _forward(loop, inputs, outputs._replace(residuals=[]), None)
    return [*body, *_copies(taken, outputs.carries[1:]), *_copies(results, _results_of(outputs))]


def _backward(
    loop: LoweredLoop,
    step: BackwardStep,
    inputs: Inputs,
    residuals: Sequence[View],
    gradients: Outputs,
    results: Inputs,
    extent: tuple[View, Size],
    first_flags: Mapping[int, View],
) -> Body:
    forward, carried = loop.forward, [n for n, carry in enumerate(step.carries) if carry]
    carries: list[Carry] = list(filter(None, step.carries))
    states = [_state(carry, step.tasks, results.carries[n]) for carry, n in zip(carries, carried)]
    blocks: list[Any] = [
        buffer
        and (
            result.values
            or View.new(buffer.type._replace(shape=(given.cells.shape[0], *buffer.type.shape[1:])))
        )
        for buffer, result, given in zip(step.gradient_blocks, results.blocks, inputs.blocks)
    ]
    body = _copies(states, [gradients.carries[n] for n in carried])
    body += _copies(blocks, [block.values for block in gradients.blocks])

    zeroed = [*step.sums, *step.zeros]
    zeros = [View.new(value.type) for value in zeroed]
    locations = _locations_of_saved(loop, residuals) | _locations(forward.closure, inputs.closure)
    locations |= _locations(
        [*forward.xs, *step.y_gradients], [*inputs.xs, *gradients.ys], has_rows=True
    )
    locations |= _locations([*zeroed, *step.gradient_blocks], [*zeros, *blocks])
    edited = {*step.sums, *filter(None, step.gradient_blocks)}
    outputs = [(view, rows) for view, rows in zip(step.x_gradients, results.xs) if view]
    descends = not loop.signature.descends
    flags = [(flag.carry, View.new(flag.carry.old.type)) for flag in step.flags]
    for (_, state), flag in zip(flags, step.flags):
        body += _copies(
            [state], [first_flags.get(flag.place) or View.filled(state.type, flag.at_first)]
        )
    steps = Steps(step.tasks, [*zip(carries, states), *flags], locations, edited, outputs, descends)
    taking, locations = counted(steps, extent[1])
    finish = placed(step.finish, locations)
    finish += _copies(
        results.closure, [v and located(v, locations) for v in step.closure_gradients]
    )
    # With no steps the sums are not finished, since zero times an infinite factor would be NaN.
    no_steps = _copies(results.closure, [None] * len(results.closure))
    body += _if(extent[0], [*_copies(zeros, [None] * len(zeros)), *taking, *finish], no_steps)
    return [*body, *_copies([results.carries[n] for n in carried], states)]


def _like(view: View) -> View:
    return View.new(view.type)


def backward_pass(
    loop: LoweredLoop,
    step: BackwardStep,
    inputs: Inputs,
    residuals: Sequence[View],
    gradients: Outputs,
    results: Inputs,
    first_flags: Mapping[int, View],
) -> Body:
    """`results` has a view for each input that has a gradient, and None for the others."""
    if loop.signature.repeat is not Repeat.WHILE:
        return _backward(
            loop,
            step,
            inputs,
            residuals,
            gradients,
            results,
            _extent(loop, inputs.control),
            first_flags,
        )
    (taken,), states, first_results = split(residuals, [1, len(loop.random_states)])
    count = Symbol("taken")
    extent = View.of_size(count.size), count.size
    saved = [View.new(value.type(count)) for value in loop.saved or []]
    blocks = [Block(*map(_like, block)) for block in inputs.blocks]
    again = Outputs(list(map(_like, inputs.carries)), [], blocks, saved)
    body = _forward(loop, inputs, again, extent)
    for device, state in zip(loop.random_states, states):
        body = [Redraw(body, device, state)]
    if first_results:
        arguments = [list(first_results), _results_of(again)]
        body.append(AtenCall(internal.check_second_run.default, arguments, has_effect=True))
    body += _backward(loop, step, inputs, saved, gradients, results, extent, first_flags)
    allocations = [view.buffer for view in saved if count in symbols_in(view.numel)]
    return [Let(body, count, taken, allocations)]


def pass_on(
    loop: LoweredLoop,
    step: BackwardStep | None,
    operands: list[Any],
    results: list[View],
    first_flags: Mapping[int, View],
) -> Body:
    """A pass on the flat lists that its operator has. Without a backward step, the forward pass."""
    given, rest = split(operands, [len(loop.input_types)])
    inputs = Inputs.of(loop.signature, given)
    if step is None:
        return forward_pass(loop, inputs, loop.outputs.like(results))
    residuals, gradients = split(rest, [len(loop.outputs.residuals)])
    return backward_pass(
        loop,
        step,
        inputs,
        residuals,
        loop.outputs.like(gradients),
        Inputs.of(loop.signature, spread(step.has_gradient, results)),
        first_flags,
    )


def one_step(step: ForwardStep, results: list[Buffer]) -> tuple[Body, dict[Buffer, Buffer]]:
    """Of one without carries. Also returns a buffer for each of its `xs` and its closure."""
    inputs = {value: Buffer(value.type) for value in (*step.xs, *step.closure)}
    locations = {value: Location(buffer) for value, buffer in inputs.items()}
    varying = with_users(step.tasks, lambda task: not {*step.xs}.isdisjoint(task.reads))
    made = {value for task in varying for value in task.writes}  # The others may become constants.
    for y, result in zip(step.ys, results):
        if y.is_whole() and y.buffer in made:
            locations.setdefault(y.buffer, Location(result))
    body = placed(step.tasks, locations)
    ys = [located(y, locations) for y in step.ys]
    left = [(result.view, y) for result, y in zip(results, ys) if y.buffer is not result]
    return [*body, *(copy for target, y in left for copy in _copies([target], [y]))], inputs


def new_arguments(
    loop: LoweredLoop, step: BackwardStep | None, saves: bool
) -> tuple[list[Any], list[View]]:
    """The operands and results of a pass that runs by itself, and not within another."""

    def new(type: Type, is_needed: object = True, has_rows: bool = False) -> View | None:
        return Buffer(type._replace(needs_grad=False), None, has_rows).view if is_needed else None

    inputs, outputs = loop.inputs, loop.outputs
    types = loop.input_types
    reads = step.reads if step else [True] * len(types)
    first_x = 1 + len(inputs.carries)
    operands = [
        new(*pair, 0 <= n - first_x < len(inputs.xs)) for n, pair in enumerate(zip(types, reads))
    ]
    if step is None:
        return operands, list(map(View.new, loop.output_types if saves else loop.users_types))
    gradients = Outputs(
        [new(type, is_present) for type, is_present in zip(outputs.carries, step.present)],
        [new(type, value, has_rows=True) for type, value in zip(outputs.ys, step.y_gradients)],
        [
            Block(new(b.values, value), None, None)
            for b, value in zip(outputs.blocks, step.gradient_blocks)
        ],
        [None] * len(outputs.residuals),
    )
    results = list(map(View.new, loop.result_types(step)))
    return [*operands, *map(new, outputs.residuals), *gradients.flat()], results


def with_inner_loops(body: Body, derived: dict[Symbol, Formula]) -> Body:
    """Puts the regions of each inner loop in its place, and adds its symbols to `derived`.

    A plan belongs to one call in the step, so its symbols have one meaning here.
    """
    result: Body = []
    for instruction in body:
        if isinstance(instruction, InnerLoop):
            loop, operands = instruction.loop, instruction.operands
            for symbol, position in list(loop.symbols.items())[1:]:
                derived[symbol] = Quotient(operands[position].shape[0])  # type: ignore[union-attr]
            derived.update(loop.quotients)
            inner = pass_on(
                loop, instruction.backward, operands, instruction.results, instruction.flags
            )
            result += with_inner_loops(inner, derived)
        elif isinstance(instruction, Region):
            result.append(instruction.with_bodies(lambda part: with_inner_loops(part, derived)))
        else:
            result.append(instruction)
    return result
