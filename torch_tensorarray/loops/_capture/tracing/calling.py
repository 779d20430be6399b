"""Calls a user's step for a trace that has to stand for every step."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from torch import Tensor

from ...._torch.dynamo import Frame
from ...._torch.patches import (
    attributes_in_the_current_graph,
    forget_fakes_that_gain_history,
    globals_of_any_module,
    guards_for_any_function,
    lengths_as_returned,
)
from ...._tracing import tracer
from ...._tracing.tracer import for_real
from ....tensor_array import TensorArray
from ..._carry import cannot_roll
from ..._isolation import room_for_a_loop
from ..._plain import ScanStep
from ..._step import Purpose, for_purpose
from ..._trees import Tree, flatten
from ..dynamo.guards import guard_all_that_was_read
from ..dynamo.within import call_within
from ..gradients.functions import marking_functions
from ..gradients.questions import answering
from ..python.assignments import undone_assignments
from ..python.interception import intercepting
from ..python.iterators import reach_an_iterator
from ..tensors.distributions import tracing_checks
from .mode import StepMode, call_in_mode


def _check_hooks(hooked: list[Tensor], carry: Tree, result: Tree) -> None:
    """In the plain loop, a carry's hook also sees what the step before did with that tensor."""
    results = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
    if sum([t.is_floating_point() or t.is_complex() for t in results]) > 1:
        if any(tensor is leaf for tensor in hooked for leaf in flatten(carry)[0]):
            cannot_roll(
                "the step registers a hook on the carry that it is given; register it on the new "
                "carry instead"
            )


@contextlib.contextmanager
def _tracing_a_step(frame: Frame) -> Iterator[None]:
    forget_fakes_that_gain_history(frame.output)
    with (
        room_for_a_loop(),
        for_purpose(Purpose.CAPTURE),
        intercepting(frame.output),
        attributes_in_the_current_graph(frame.output),
        globals_of_any_module(),
        guards_for_any_function(tracer.LIBRARIES),
        lengths_as_returned(TensorArray),
        marking_functions(),
        answering(),
        tracing_checks(),
        undone_assignments(frame),
    ):
        yield


def _in_a_step(frame: Frame) -> AbstractContextManager[object]:
    return _tracing_a_step(frame)


def call_step(step: ScanStep, carry: Tree, *inputs: object, has_numbers: bool = False) -> Tree:
    mode = StepMode(has_numbers)
    draws, hooks = tracer.python_draws(), tracer.hooks_on_inputs()
    if for_real(reach_an_iterator, step):
        cannot_roll(
            "the step has a side effect: it can advance an iterator from outside, which would "
            "happen once and not at every step; pass its items in xs"
        )
    result = call_within(_in_a_step, call_in_mode, mode, step, carry, *inputs)
    for_real(guard_all_that_was_read)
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
