"""Checks the calls of `torch.autograd.grad` in a step.

In the plain loop, such a gradient also flows through whatever made the step's tensors: earlier
steps, and the code before the loop. A trace of one step cannot see that, so there must be none.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...._torch.functorch import unwrapped
from ...._torch.names import member
from ..._errors import CANNOT_ROLL

# Of a step's carries, inputs and closure's tensors, by position: the second must not have been
# computed from the first. One tensor twice is one whose gradient the step asks for.
Independence = tuple[int, int]
Edge = tuple[Any, int]  # A node of autograd's graph, and which of its results is meant.

_LEAVES_THE_STEP = (
    f"{CANNOT_ROLL}a torch.autograd.grad in the step would also flow through earlier steps, or "
    "through code before the loop; detach what it should stop at, or use compile=False"
)
_HAS_HOOKS = (
    f"{CANNOT_ROLL}a torch.autograd.grad in the step would run the hooks of a tensor from outside; "
    "remove them and retain_grad, or use compile=False"
)
_IS_AMBIGUOUS = (
    f"{CANNOT_ROLL}a torch.autograd.grad in the step is for a tensor that a branch has chosen, and "
    "also reaches that by another name; take it for a clone"
)
_traces = threading.local()


@torch.enable_grad()  # A leaf's is found through a view of it.
def _edge(tensor: Tensor) -> Edge:
    return get_gradient_edge(tensor)[:2]


def _reached(tensors: Sequence[Tensor], stop: Edge | None = None) -> set[Edge]:
    found, pending = set(), [_edge(tensor) for tensor in tensors if tensor.requires_grad]
    while pending:
        if (edge := pending.pop()) not in found and edge[0] is not None:
            found.add(edge)
            pending += () if edge == stop else edge[0].next_functions
    return found


class Calls(NamedTuple):
    """Of one step, in edges of autograd's graph."""

    gradients: list[tuple[Edge, set[Edge]]]  # What one is asked for, and all else that it passes.
    originals: dict[Edge, Edge]  # For the copies that stand for the step's own tensors.
    choices: dict[Edge, set[Edge]]  # For the result of a branch: all that it may be.

    def meanings(self, edge: Edge) -> set[Edge]:
        """What that tensor may be in the plain loop."""
        return self.choices.get(edge, {edge})


def note_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """For the step that is being traced, if there is one."""
    if (calls := getattr(_traces, "calls", None)) is not None:
        # What torch.func has wrapped has no history before that call.
        for edge in (_edge(t) for t in inputs if t.requires_grad and unwrapped(t) is t):
            reached = _reached(outputs, edge)
            for meant in calls.meanings(edge):
                if meant != edge and meant in reached:
                    raise RuntimeError(_IS_AMBIGUOUS)
                calls.gradients.append((calls.originals.get(meant, meant), reached))


def note_copy(copy: Tensor, original: Tensor) -> None:
    if copy.requires_grad and (calls := getattr(_traces, "calls", None)) is not None:
        calls.originals[_edge(copy)] = _edge(original)


def note_choice(result: Tensor, options: Sequence[Tensor]) -> None:
    calls = getattr(_traces, "calls", None)
    if calls is not None and result.requires_grad and unwrapped(result) is result:
        edges = [_edge(option) for option in options if option.requires_grad]
        calls.choices[_edge(result)] = {_edge(result)}.union(*map(calls.meanings, edges))


@contextlib.contextmanager
def noting_gradients() -> Iterator[Calls]:
    outer, _traces.calls = getattr(_traces, "calls", None), Calls([], {}, {})
    try:
        yield _traces.calls
    finally:
        _traces.calls = outer


def check_steps(
    calls: Calls,
    given: list[Tensor],
    rows: range,
    carries: list[Tensor],
    flows: list[Tensor],
    new_flows: list[Tensor],
) -> set[Independence]:
    """Checks the steps after the first. Returns what each call of the loop has to check.

    `given` are the step's carries, its inputs, which are at `rows`, and its closure's tensors.
    `carries` are those that it returns.
    """
    places = {_edge(t): n for n, t in enumerate(given) if calls.gradients and t.requires_grad}
    # What the step has made is new, and so is each row of `xs`.
    old = {edge: place for edge, place in places.items() if place not in rows}
    found = set()
    for edge, reached in calls.gradients:
        if any(flow.requires_grad and _edge(flow) in reached for flow in flows):
            if edge in old or edge in _reached(new_flows):
                raise RuntimeError(_LEAVES_THE_STEP)
        if edge not in old:
            continue
        source = old[edge]
        others = {places[passed] for passed in reached if passed in places} - {source}
        found |= {(source, other) for other in (source, *others)}
        # What the source is in the next step.
        then = carries[source] if source < len(carries) else given[source]
        if not then.requires_grad:
            continue
        later = [carries[n] for n in others if n < len(carries) and carries[n].requires_grad]
        for meant in calls.meanings(_edge(then)):
            was_there = old.get(meant)
            if was_there not in (None, source) or (was_there == source and later):
                raise RuntimeError(_LEAVES_THE_STEP)
            if meant in _reached(later):
                raise RuntimeError(_LEAVES_THE_STEP)
    return found


def check_call(pairs: set[Independence], given: Sequence[Tensor]) -> None:
    for source, other in pairs:
        tensor = given[source]
        if source == other:
            if member(tensor, "_backward_hooks") or tensor.retains_grad:
                raise RuntimeError(_HAS_HOOKS)
        elif tensor.requires_grad and _edge(tensor) in _reached([given[other]]):
            raise RuntimeError(_LEAVES_THE_STEP)
        note_gradient([given[other]], [tensor])
