"""Checks the calls of `torch.autograd.grad` in a step.

In the plain loop, such a gradient also flows through whatever made the step's tensors: earlier
steps, and the code before the loop. A trace of one step cannot see that, so there must be none.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._errors import CANNOT_ROLL

# Of a step's carries, inputs and captured tensors, by position: the second must not have been
# computed from the first.
Independence = tuple[int, int]

_LEAVES_THE_STEP = (
    f"{CANNOT_ROLL}a torch.autograd.grad in the step would also flow through earlier steps, or "
    "through code before the loop; detach what it should stop at, or use compile=False"
)
_traces = threading.local()


def _edge(tensor: Tensor) -> Any:
    return tuple(get_gradient_edge(tensor)[:2])


def _reached(tensors: Sequence[Tensor], stop: Any = None) -> set[Any]:
    found, pending = set(), [_edge(tensor) for tensor in tensors if tensor.requires_grad]
    while pending:
        if (edge := pending.pop()) not in found and edge[0] is not None:
            found.add(edge)
            pending += () if edge == stop else edge[0].next_functions
    return found


def note_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """For the step that is being traced, if there is one."""
    getattr(_traces, "calls", []).extend((outputs, input) for input in inputs)


@contextlib.contextmanager
def noting_gradients() -> Iterator[list[Any]]:
    outer, _traces.calls = vars(_traces).pop("calls", None), []
    try:
        yield _traces.calls
    finally:
        del _traces.calls
        if outer is not None:
            _traces.calls = outer


def check_steps(
    calls: list[Any], given: list[Tensor], rows: range, carries: list[Tensor]
) -> set[Independence]:
    """Checks the steps after the first. Returns what each call of the loop has to check.

    `given` are the step's carries, its inputs, which are at `rows`, and its captured tensors.
    `carries` are those that it returns.
    """
    places = {_edge(t): n for n, t in enumerate(given) if calls and t.requires_grad}
    found = set()
    for outputs, input in calls:
        source = places.get(_edge(input)) if input.requires_grad else None
        # What the step has made is new, and so is each row of `xs`.
        if source is None or source in rows:
            continue
        others = {places[edge] for edge in _reached(outputs, _edge(input)) if edge in places}
        for other in others - {source}:
            found.add((source, other))
            # What the source is in the next step, if this one makes it.
            made = carries[source] if source < len(carries) else input
            is_new = not made.requires_grad or _edge(made) not in places
            if other < len(carries) and carries[other].requires_grad:
                if not is_new or _is_computed_from(carries[other], made):
                    raise RuntimeError(_LEAVES_THE_STEP)
    return found


def _is_computed_from(tensor: Tensor, source: Tensor) -> bool:
    return source.requires_grad and _edge(source) in _reached([tensor])


def check_call(pairs: set[Independence], given: Sequence[Tensor]) -> None:
    for source, other in pairs:
        if _is_computed_from(given[other], given[source]):
            raise RuntimeError(_LEAVES_THE_STEP)
        note_gradient([given[other]], [given[source]])
