"""Finds which instructions of a body have to wait for which."""

from collections import defaultdict
from typing import NamedTuple

from ..ir.instructions import AtenCall, Body, Instruction, Map, Redraw, walk
from ..ir.sizes import are_fixed, constant_of, quotient, terms_of
from ..ir.values import Buffer, View


class _Access(NamedTuple):
    instruction: Instruction
    view: View
    is_exact: bool  # Whether the view is all that it touches.
    is_by_element: bool  # Whether it is done with each element before it goes to the next.


def _accesses(instruction: Instruction, views: list[View]) -> list[_Access]:
    if not isinstance(instruction, Map):
        return [_Access(instruction, view, False, False) for view in views if view.is_in_memory]
    moved, combined = instruction.indirect, instruction.reduced_dims() and instruction.result
    return [
        _Access(instruction, view, view is not moved, view is not moved and view is not combined)
        for view in views
        if view.is_in_memory
    ]


def _span(view: View, period: int | None) -> tuple[int, int] | None:
    """The first and the last element, or those within a period if it has the same in each."""
    inner = [run for run in view.runs if period is None or quotient(run[1], period) is None]
    if not all(are_fixed(size, stride) and stride >= 0 for size, stride in inner):
        return None
    first = constant_of(view.offset) % period if period else constant_of(view.offset)
    last = first + sum((size - 1) * stride for size, stride in inner)
    return None if period and last >= period else (first, last)


def _are_disjoint(a: View, b: View) -> bool:
    """False if that is not easy to see."""
    if terms_of(a.offset) != terms_of(b.offset):
        return False
    for period in (None, *(stride for _, stride in a.runs if are_fixed(stride) and stride > 1)):
        first, second = _span(a, period), _span(b, period)
        if first and second and (first[1] < second[0] or second[1] < first[0]):
            return True
    return False


def _has_effect(instruction: Instruction) -> bool:
    return any(
        isinstance(inner, Redraw) or (isinstance(inner, AtenCall) and inner.has_effect)
        for inner in walk([instruction])
    )


def dependencies(body: Body) -> dict[Instruction, dict[Instruction, bool]]:
    """For each instruction, the earlier ones that it must follow.

    Each comes with whether it is enough to follow element by element, as in one nest.
    """
    found: dict[Instruction, dict[Instruction, bool]] = {}
    readers: dict[Buffer, list[_Access]] = defaultdict(list)
    writers: dict[Buffer, list[_Access]] = defaultdict(list)
    last_effect = None
    for instruction in body:
        earlier = found[instruction] = {}
        reads, writes = (
            _accesses(instruction, v) for v in (instruction.reads(), instruction.writes())
        )
        pairs = [(new, old) for new in (*reads, *writes) for old in writers[new.view.buffer]]
        pairs += [(new, old) for new in writes for old in readers[new.view.buffer]]
        for new, old in pairs:
            is_same = (new.view.runs, new.view.offset) == (old.view.runs, old.view.offset)
            if is_same or not (new.is_exact and old.is_exact and _are_disjoint(new.view, old.view)):
                may_fuse = is_same and new.is_by_element and old.is_by_element
                earlier[old.instruction] = earlier.get(old.instruction, True) and may_fuse
        if _has_effect(instruction):
            earlier.update({last_effect: False} if last_effect else {})
            last_effect = instruction
        for log, accesses in ((readers, reads), (writers, writes)):
            for access in accesses:
                log[access.view.buffer].append(access)
    return found
