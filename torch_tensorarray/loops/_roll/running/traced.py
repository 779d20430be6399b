"""What the step of a rewritten loop asks of Dynamo, as that traces it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...._torch.dynamo import (
    ComptimeContext,
    InstructionTranslator,
    InstructionTranslatorBase,
    UserDefinedObjectVariable,
    as_variable,
    call_traced,
    comptime,
    dynamo_frame,
    dynamo_variable,
)
from ...._torch.patches import assignable_namespaces, inlining_in_place_of, with_substitute
from ...._tracing.tracer import present_value
from ..._capture.branches.paths import Paths
from ..._capture.python.heap import CELL, Change, Heap, is_from_outside
from ..functions import helper, with_rolled_loops
from ..site import Options
from .places import ATTRIBUTE, ITEM


@contextlib.contextmanager
def following_python(frame: InstructionTranslatorBase) -> Iterator[None]:
    """Within it, Dynamo follows branches on data, and rolls the loops of what the step calls."""
    frame.output.tensorarray_paths = Paths(frame.output)
    with inlining_in_place_of(with_rolled_loops), assignable_namespaces(frame.output):
        yield


def _substitute(context: ComptimeContext) -> None:
    function, options = (dynamo_variable(context, name) for name in ("function", "options"))
    choose = functools.partial(helper, options=Options(*options.as_python_constant()))
    dynamo_frame(context).symbolic_locals["function"] = with_substitute(function, choose)


def helper_in_a_graph(function: Any, options: Any) -> Any:
    comptime(_substitute)
    del options  # Dynamo forgets a variable that no later line names.
    return function


def _marks() -> tuple[Heap, list[Any]]:
    heap = Heap.of(InstructionTranslator.current_tx().output)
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


def _place_or_cause(frame: InstructionTranslatorBase, change: Change) -> Any:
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


def _find_changes(context: ComptimeContext) -> None:
    (heap, marks), frame = _marks(), dynamo_frame(context)
    changes = list(heap.changes(marks[-1], heap.snapshot()))
    found = [_place_or_cause(frame, change) for change in changes]
    frame.symbolic_locals["found"] = call_traced(frame, _place, *found)


def changes_since_last_mark() -> tuple[Any, ...]:
    """The place of each, or else why it can be none."""
    found = ()
    comptime(_find_changes)
    return found


def _note_element(context: ComptimeContext) -> None:
    (heap, marks), frame = _marks(), dynamo_frame(context)
    containers = heap.forbid_changes(dynamo_variable(context, "element"))
    frame.symbolic_locals["is_older"] = as_variable(frame, any(map(marks[0].knows, containers)))


def note_element(element: object) -> bool:
    """The step must not change it from now on. Returns whether it has an older container."""
    is_older = False
    if isinstance(element, Tensor):
        return False
    comptime(_note_element)
    del element  # Dynamo forgets a variable that no later line names.
    return is_older


def _fix_text(context: ComptimeContext) -> None:
    frame = dynamo_frame(context)
    frame.symbolic_locals["text"] = as_variable(
        frame, present_value(dynamo_variable(context, "text"))
    )


def as_text(text: str) -> str:
    """With the present values of the sizes in it."""
    comptime(_fix_text)
    return text
