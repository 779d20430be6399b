"""What the step of a rewritten loop asks of Dynamo, as that traces it."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from ...._torch.dynamo import (
    Frame,
    UserDefinedObjectVariable,
    VariableTracker,
    call_traced,
    current_output,
)
from ...._torch.patches import assignable_namespaces, inlining_in_place_of, with_substitute
from ...._tracing.tracer import present_value
from ..._capture.branches.paths import Paths
from ..._capture.python.heap import CELL, Change, Heap, Snapshot, is_from_outside
from ..functions import helper, with_rolled_loops
from ..site import Options
from .places import ATTRIBUTE, ITEM


@contextlib.contextmanager
def following_python(frame: Frame) -> Iterator[None]:
    """Within it, Dynamo follows branches on data, and rolls the loops of what the step calls."""
    frame.output.tensorarray_paths = Paths(frame.output)
    with inlining_in_place_of(with_rolled_loops), assignable_namespaces(frame.output):
        yield


def helper_in_a_graph(
    _: Frame, function: VariableTracker, options: VariableTracker
) -> VariableTracker:
    choose = functools.partial(helper, options=Options(*options.as_python_constant()))
    return with_substitute(function, choose)


def _marks() -> tuple[Heap, list[Snapshot]]:
    heap = Heap.of(current_output())
    return heap, vars(heap).setdefault("marks", [])


@torch.compiler.assume_constant_result
def mark_heap() -> bool:
    heap, marks = _marks()
    marks.append(heap.snapshot())
    return True


@torch.compiler.assume_constant_result
def restore_first_mark() -> bool:
    heap, marks = _marks()
    heap.restore(marks[0])
    return True


def _place_or_cause(frame: Frame, change: Change) -> VariableTracker:
    owner, attribute, key = change
    if attribute == CELL:
        return "it assigns a variable of another function"
    if attribute is not None and isinstance(owner, UserDefinedObjectVariable):
        return call_traced(frame, _place, owner, attribute, ATTRIBUTE)
    if attribute is not None:
        return f"it assigns `{attribute}`, which is a global, or belongs to a class or a tensor"
    kind = owner.python_type_name()
    if key is None:
        return (
            f"it changes the length of a {kind} that other code can reach. Only a list that the "
            "function itself has made can grow"
        )
    if not (is_from_outside(owner) or _marks()[1][0].knows(owner)):
        return f"it both changes and replaces one {kind}"
    return call_traced(frame, _place, owner, getattr(key, "vt", key), ITEM)


def _place(*parts: object) -> tuple[object, ...]:
    return parts


def changes_since_last_mark(frame: Frame) -> VariableTracker:
    """The place of each, or else why it can be none."""
    heap, marks = _marks()
    changes = list(heap.changes(marks[-1], heap.snapshot()))
    return call_traced(frame, _place, *[_place_or_cause(frame, change) for change in changes])


def note_element(_: Frame, element: VariableTracker) -> bool:
    """The step must not change it from now on. Returns whether it has an older container."""
    heap, marks = _marks()
    return any(map(marks[0].knows, heap.forbid_changes(element)))


def as_text(_: Frame, text: VariableTracker) -> str:
    """With the present values of the sizes in it."""
    return present_value(text)
