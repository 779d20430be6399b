"""Calls a user's step for a trace that has to stand for every step."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._torch_private import comptime, forget_fakes_that_gain_history
from ..._tracing import tracer
from .._carry import cannot_roll
from .._trees import flatten
from .assignments import check_assignments, watch_assignments
from .guards import guard_all_that_was_read
from .indexing import StepMode, call_in_mode


def _check_hooks(hooked: list[Tensor], carry: Any, result: Any) -> None:
    """In the plain loop, a carry's hook also sees what the step before did with that tensor."""
    results = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
    if sum([t.is_floating_point() or t.is_complex() for t in results]) > 1:
        if any(tensor is leaf for tensor in hooked for leaf in flatten(carry)[0]):
            cannot_roll(
                "the step registers a hook on the carry that it is given; register it on the new "
                "carry instead"
            )


def call_step(step: Any, carry: Any, *inputs: Any) -> Any:
    mode = StepMode()
    if not is_dynamo_compiling():
        return call_in_mode(mode, step, carry, *inputs)
    draws, hooks = tracer.python_draws(), tracer.hooks_on_inputs()
    comptime(forget_fakes_that_gain_history)
    comptime(watch_assignments)
    result = call_in_mode(mode, step, carry, *inputs)
    comptime(check_assignments)
    comptime(guard_all_that_was_read)
    if tracer.python_draws() != draws:
        cannot_roll(
            "the step uses Python's random module, which would draw once for all steps; use "
            "torch.rand, or draw beforehand and pass the numbers in xs"
        )
    if tracer.hooks_on_inputs() != hooks:
        cannot_roll(
            "the step has a side effect: it registers a hook on a tensor of its closure; do that "
            "before the loop"
        )
    if tracer.has_symbolic_negative_zero():
        cannot_roll(
            "a float that varies between calls is -0.0, whose sign would be lost; use a tensor"
        )
    if mode.hooked:
        _check_hooks(mode.hooked, carry, result)
    return result
