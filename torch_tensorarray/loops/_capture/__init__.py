"""Traces a step once, with its closure lifted to inputs and guarded.

Dynamo traces `one_step`, which calls the step between two markers. The markers say which tensor is
which, and give that one step the results of the whole loop, so an outer trace can go on from it.
`Step` then cuts the step out from between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._torch_private import (
    InstructionTranslator,
    comptime,
    dynamo_bypassing_wrapper,
    member,
    outside_transforms,
    set_fwd_grad_enabled,
)
from ..._tracing.tracer import recall, wants_one_graph
from .._carry import cannot_roll
from .._compiler.ir.interface import Block
from .._errors import CANNOT_ROLL
from .._running.growing import Part
from .._running.segments import Checkpoint
from .._trees import map_leaves
from . import eager
from .indexing import note_callers_modes
from .markers import Loop, one_step
from .planning import Operands
from .refusals import explain, short_errors
from .replay import example
from .step import Step
from .within import call_within

__all__ = ["Captured", "Loop", "Results", "capture", "example_outputs", "roll_in_graph"]

Blocks = list[list[Tensor]]

_WAY_OUT = "A plain loop (compile=False) allows any Python."
_ROLLING_FAILED = CANNOT_ROLL + "{cause}\n" + _WAY_OUT
_NO_STEPS_FAILED = (
    "scan: at length 0 the step is traced to learn the shapes of ys, but {cause}\n"
    "Handle empty inputs before the loop."
)


def _as_operator(graph: torch.fx.GraphModule) -> Any:
    """What runs in place of `one_step` in an outer graph."""
    return Step.of(graph).run_as_graph


def _traced(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> Any:
    if not is_dynamo_compiling():
        raise eager.NotTraced(
            f"{CANNOT_ROLL}Dynamo is disabled here, as by export, a dispatch mode or set_stance"
        )
    comptime(note_callers_modes)
    results, found = dynamo_bypassing_wrapper(
        _as_operator, one_step, loop, control, carries, xs, blocks
    )
    return results, found, () if loop.origin is None else recall("arrays_of_the_closure")


def _short_errors(frame: Any) -> Any:
    return short_errors(_WAY_OUT, {})


@torch.compiler.assume_constant_result
def _is_outermost() -> bool:
    output = InstructionTranslator.current_tx().output
    return member(output, "current_tracer").parent is None


@torch.compiler.assume_constant_result
def _plan_last_loop() -> str | None:
    """Under Dynamo: says why that fails, if it does, while the graph can still be broken."""
    output = InstructionTranslator.current_tx().output
    tracer = member(output, "current_tracer")
    if tracer.source_target is dynamo_bypassing_wrapper:
        return None  # It is planned with the step around it.
    call = next(n for n in reversed(tracer.graph.nodes) if n.target is dynamo_bypassing_wrapper)
    given: Any = torch.fx.map_arg(call.args[2:], example)
    try:
        Step.of(output.nn_modules[call.args[1].target]).prepare(given)
    except RuntimeError as error:
        return str(error).removeprefix(CANNOT_ROLL)
    return None


def _capture_eagerly(
    loop: Loop, carries: list[Tensor], xs: list[Tensor], failure: str
) -> tuple[Step, Any, Any, Any]:
    try:
        # Dynamo cannot start under a transform, and from torch 2.16 on refuses a dual tensor.
        with outside_transforms(), set_fwd_grad_enabled(False):
            return eager.capture(_traced, loop, carries, xs)
    except RuntimeError as error:
        raise RuntimeError(failure.format(cause=explain(error))) from error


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
        flat, found, _ = call_within(_short_errors, _traced, loop, control, carries, xs, blocks)
    else:
        flat, found, _ = _traced(loop, control, carries, xs, blocks)
    if (obstacle := _plan_last_loop()) is not None:
        cannot_roll(obstacle)
    return None if found is None else _results(flat, found, len(carries))


class Captured(NamedTuple):
    """A step outside torch.compile, with its present closure."""

    step: Step
    surroundings: Any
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
        (closure, elements), given = self.surroundings, self.step.with_counters(carries, counters)
        flat = self.step.run(
            Operands(control, given, xs, closure, blocks, elements, parts, checkpoint)
        )
        return _results(flat, self.found, len(carries))


def capture(loop: Loop, carries: list[Tensor], xs: list[Tensor]) -> Captured | None:
    """None as for `roll_in_graph`."""
    captured = Captured(*_capture_eagerly(loop, carries, xs, _ROLLING_FAILED))
    return None if captured.found is None else captured


def example_outputs(loop: Loop, carries: list[Tensor], xs: list[Tensor]) -> tuple[Any, list[Any]]:
    """Outside torch.compile: one step's `y`, in fake tensors, and the step's closure."""
    step, (closure, _), (y_positions, _), _ = _capture_eagerly(loop, carries, xs, _NO_STEPS_FAILED)
    return map_leaves(step.example_output, y_positions), closure
