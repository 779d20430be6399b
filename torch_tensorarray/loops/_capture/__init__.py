"""Traces a step once, with its closure lifted to inputs and guarded.

Dynamo traces `one_step`, which calls the step between two markers. The markers say which tensor is
which, and give that one step the results of the whole loop, so an outer trace can go on from it.
`Step` then cuts the step out from between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import (
    InstructionTranslator,
    Unsupported,
    VariableTracker,
    comptime,
    dynamo_bypassing_wrapper,
    dynamo_frame,
    dynamo_variable,
    member,
)
from ..._tracing.tracer import recall, wants_one_graph
from .._carry import cannot_roll
from .._compiler.ir.interface import Block
from .._errors import CANNOT_ROLL, raised_at
from .._running.growing import Part
from .._running.segments import Checkpoint
from .._trees import map_leaves
from . import eager
from .call import Operands
from .graphs import example
from .indexing import note_callers_modes
from .markers import Loop, one_step
from .refusals import short_errors
from .step import Step
from .within import call_within

__all__ = ["Captured", "Loop", "Results", "capture", "example_outputs", "roll_in_graph"]

Blocks = list[list[Tensor]]

_WAY_OUT = "A plain loop (compile=False) allows any Python."
# What a refusal starts and ends with.
_ROLLING_FAILED = CANNOT_ROLL, _WAY_OUT
_NO_STEPS_FAILED = (
    "scan: at length 0 the step is traced to learn the shapes of ys, but ",
    "Handle empty inputs before the loop.",
)
_FOUND_BY_TRACING = "(Found while the step was traced. With compile=False it runs as plain Python.)"


def _as_operator(graph: torch.fx.GraphModule) -> Any:
    """What runs in place of `one_step` in an outer graph."""
    return Step.of(graph).run_as_graph


def _traced(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> Any:
    comptime(note_callers_modes)
    results, found = dynamo_bypassing_wrapper(
        _as_operator, one_step, loop, control, carries, xs, blocks
    )
    return results, found, () if loop.origin is None else recall("arrays_of_the_closure")


def _short_errors(frame: Any) -> Any:
    return short_errors(frame, _WAY_OUT)


def _traced_with_short_errors(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> Any:
    return call_within(_short_errors, _traced, loop, control, carries, xs, blocks)


@torch.compiler.assume_constant_result
def _is_outermost() -> bool:
    output = InstructionTranslator.current_tx().output
    return member(output, "current_tracer").parent is None


def _plan_last_loop(context: Any) -> None:
    """For `comptime`. It says why that fails, if it does, while the graph can still be broken."""
    frame = dynamo_frame(context)
    tracer = member(frame.output, "current_tracer")
    if tracer.source_target is dynamo_bypassing_wrapper:
        return  # It is planned with the step around it.
    call = next(n for n in reversed(tracer.graph.nodes) if n.target is dynamo_bypassing_wrapper)
    given: Any = torch.fx.map_arg(call.args[2:], example)
    try:
        constants = Step.of(frame.output.nn_modules[call.args[1].target]).prepare(given)
    except RuntimeError as error:
        cause = str(error).removeprefix(CANNOT_ROLL)
        frame.symbolic_locals["obstacle"] = VariableTracker.build(frame, cause)
        return
    for result in map(dynamo_variable(context, "flat").items.__getitem__, constants):
        result.requires_grad = result.has_grad_fn = False
        example(result.as_proxy().node).detach_()


def _capture_eagerly(
    loop: Loop, carries: list[Tensor], xs: list[Tensor], wording: tuple[str, str]
) -> tuple[Step, Any, Any, Any]:
    try:
        return binding.call_holding_signals(
            eager.capture, _traced_with_short_errors, loop, carries, xs
        )
    except eager.NotTraced as failure:
        account, cause = failure.account, failure.__cause__
    if account.mistake is None:
        is_explained = isinstance(cause, Unsupported)  # Its traceback has only Dynamo's frames.
        raise RuntimeError(account.text(*wording)) from (None if is_explained else cause)
    vars(account.mistake)["__notes__"] = [_FOUND_BY_TRACING]
    raise raised_at(account.lines, account.mistake) from None


class Results(NamedTuple):
    carries: list[Tensor]
    ys: Any
    blocks: list[Block | None]  # None for an array that the step does not use.


def _results(flat: Sequence[Tensor], found: Any, carry_count: int) -> Results:
    y_positions, used = found
    blocks = Block.all_in(flat[len(flat) - len(Block._fields) * len(used) :])
    return Results(
        list(flat[:carry_count]),
        map_leaves(lambda at: flat[at], y_positions),
        [block if flag else None for block, flag in zip(blocks, used)],
    )


def roll_in_graph(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> Results | None:
    """None, with nothing run, if the step changes its carry's type and the loop allows that.

    `control` is [length, 0] for a scan, and says nothing for a loop that stops.
    """
    if wants_one_graph() and _is_outermost():
        flat, found, _ = _traced_with_short_errors(loop, control, carries, xs, blocks)
    else:
        flat, found, _ = _traced(loop, control, carries, xs, blocks)
    obstacle = None
    comptime(_plan_last_loop)
    if obstacle is not None:
        cannot_roll(obstacle)
    return None if found is None else _results(flat, found, len(carries))


class Captured(NamedTuple):
    """A step outside torch.compile, with its present closure."""

    step: Step
    given: Sequence[Any]  # The values of its graph's inputs.
    found: Any
    closure_arrays: Sequence[Any]  # Their cores. Their blocks follow those of the carry's arrays.

    def run(
        self,
        control: Tensor,
        carries: list[Tensor],
        xs: list[Tensor],
        blocks: list[Block],
        counters: list[Tensor],
        parts: list[Part],
        checkpoint: Checkpoint,
    ) -> Results:
        closure, elements = self.step.surroundings(self.given)
        counted = self.step.with_counters(carries, counters)
        operands = Operands(control, counted, xs, closure, blocks, elements, parts, checkpoint)
        flat = self.step.run(operands, self.given)
        return _results(flat, self.found, len(carries))


def capture(loop: Loop, carries: list[Tensor], xs: list[Tensor]) -> Captured | None:
    """None as for `roll_in_graph`."""
    captured = Captured(*_capture_eagerly(loop, carries, xs, _ROLLING_FAILED))
    return None if captured.found is None else captured


def example_outputs(loop: Loop, carries: list[Tensor], xs: list[Tensor]) -> tuple[Any, list[Any]]:
    """Outside torch.compile: one step's `y`, in fake tensors, and the step's closure."""
    step, given, (y_positions, _), _ = _capture_eagerly(loop, carries, xs, _NO_STEPS_FAILED)
    return map_leaves(step.example_output, y_positions), step.surroundings(given)[0]
