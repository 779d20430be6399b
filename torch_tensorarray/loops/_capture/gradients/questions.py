"""Tells a step what the plain loop would, when it asks whether a tensor requires a gradient.

The step is traced as if each floating-point carry and input did, so that one trace serves all
calls. Only a trace that has asked depends on the truth, and the planner checks each answer.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...._torch.dynamo import (
    Frame,
    OutputGraph,
    TensorVariable,
    VariableTracker,
    fake_of,
    guarded_attribute,
)
from ...._torch.functorch import is_functorch_wrapped_tensor
from ...._torch.names import member
from ...._tracing import tracer
from ...._tracing.tracer import for_real
from ..._errors import CANNOT_ROLL
from ..._step import Purpose, purpose
from ..._step.lineage import OWN_LEAF, gradient_sources

CHANGES_THE_ANSWER = (
    "the step asks whether a tensor requires_grad, and that is not the same at every step, or not "
    "known as it is traced; decide before the loop"
)
Flags = dict[Any, bool]


@torch.fx.node.has_side_effect
def _check_answer(tensor: Tensor, answer: bool) -> None:
    if tensor.requires_grad != answer and purpose() is Purpose.PLAN:
        raise RuntimeError(CANNOT_ROLL + CHANGES_THE_ANSWER)


class _Trace:
    """For all loops of one trace. A *source* says whether a first carry or input requires one."""

    def __init__(self) -> None:
        self.known: dict[Any, Callable[[Flags], bool]] = {}  # By each one's fake, and its grad_fn.
        self.of_each_loop: dict[int, list[Any]] = {}
        self.asked: list[frozenset[Any]] = []
        self.is_in_a_function = False

    @staticmethod
    def of(output: OutputGraph) -> "_Trace":
        return vars(output).setdefault("tensorarray_questions", _Trace())

    def sources(self, fake: Tensor) -> frozenset[Any]:
        if fake in self.known and member(fake, "_version") == 0:
            return frozenset([self.known[fake]])
        return gradient_sources(fake, self.known)


def _holds(sources: frozenset[Any], flags: Flags) -> bool:
    """`flags` stand in for some sources, as at a later step."""
    return any(s == OWN_LEAF or (flags[s] if s in flags else s(flags)) for s in sources)


def note_entered(
    frame: Frame, request: VariableTracker, given: VariableTracker, entered: VariableTracker
) -> None:
    """With the loop's first carries and `xs`, and those of one step."""
    output, trace, operands = frame.output, _Trace.of(frame.output), list(map(fake_of, given.items))

    def source(place: int) -> Callable[[Flags], bool]:
        def requires_grad(flags: Flags) -> bool:
            truths = guarded_attribute(output.current_tx, request, "needs_grad")
            return (
                _holds(trace.sources(operands[place]), flags) if truths is None else truths[place]
            )

        return requires_grad

    trace.of_each_loop[id(request)] = sources = list(map(source, range(len(operands))))
    for fake, own in zip(map(fake_of, entered.items), sources):
        trace.known.update(dict.fromkeys({fake, fake.grad_fn} - {None}, own))


def answers_last(frame: Frame, request: VariableTracker, new_carries: VariableTracker) -> bool:
    """Whether the answers of the first step hold for all later ones."""
    if not (trace := _Trace.of(frame.output)).asked:
        return True
    sources = map(trace.sources, map(fake_of, new_carries.items))
    following = dict(zip(trace.of_each_loop[id(request)], sources))
    seen: list[Flags] = [{}]
    while (flags := {c: _holds(new, seen[-1]) for c, new in following.items()}) not in seen:
        seen.append(flags)
    return all(len({_holds(q, flags) for flags in seen}) == 1 for q in trace.asked)


def in_a_function(output: OutputGraph) -> AbstractContextManager[object]:
    """A context. An autograd.Function asks what to save, and its backward is always traced."""
    return mock.patch.object(_Trace.of(output), "is_in_a_function", True)


def _is_asked_by_the_user(variable: VariableTracker, frame: Frame) -> bool:
    """Torch's own code asks only to choose a kernel, and its transforms for their own level."""
    if _Trace.of(frame.output).is_in_a_function:
        return False
    is_wrapped = is_functorch_wrapped_tensor(fake_of(variable))
    return not (is_wrapped or frame.f_code.co_filename.startswith(tracer.LIBRARIES))


def _requires_grad(frame: Frame, variable: VariableTracker) -> bool:
    trace, fake = _Trace.of(frame.output), fake_of(variable)
    trace.asked.append(trace.sources(fake))
    answer = _holds(trace.asked[-1], {})
    if torch.is_grad_enabled() or fake not in trace.known:  # A plan drops what it has no use for.
        frame.output.create_proxy("call_function", _check_answer, (variable.as_proxy(), answer), {})
    return answer


def requires_grad(tensor: Tensor) -> bool:
    """The plain loop's answer, for this package's own code in a step."""
    return for_real(_requires_grad, tensor)


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """A context for Dynamo's trace of a step, under the compile lock."""

    def answered(name: str, if_constant: bool | None) -> AbstractContextManager[object]:
        usual = getattr(TensorVariable, f"method_attr_{name}", lambda *_: None)

        def attribute(variable: VariableTracker, frame: Frame) -> VariableTracker:
            if variable.source is not None or not _is_asked_by_the_user(variable, frame):
                return usual(variable, frame)
            if not _requires_grad(frame, variable):
                return VariableTracker.build(frame, if_constant)
            if name != "requires_grad":
                cause = f"the step asks for `{name}` of a tensor that requires_grad"
                raise RuntimeError(CANNOT_ROLL + cause)
            return VariableTracker.build(frame, True)

        return mock.patch.object(TensorVariable, f"method_attr_{name}", attribute, create=True)

    with answered("requires_grad", False), answered("is_leaf", True), answered("grad_fn", None):
        yield
