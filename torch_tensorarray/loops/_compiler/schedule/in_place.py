"""Lets a step update a carry where it lies, as when it writes one row of a cache.

The step's graph is functional, so there each such write starts with a copy of the whole carry.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from ..ir.instructions import Map
from ..ir.operators import Op
from ..ir.sizes import typical
from ..ir.steps import Carry, Task
from ..ir.values import Buffer, View

# Below this, a copy costs less than what the tasks lose by being tied to their order.
_LEAST_ELEMENTS = 512


def _copied_into(task: Task, value: Buffer) -> tuple[Map, Buffer] | None:
    """If the task fills `value` by copying another buffer as it lies: that map, and that buffer."""
    first = next(i for i in task.instructions if any(v.buffer is value for v in i.writes()))
    if not (isinstance(first, Map) and first.op is Op.COPY and first.combine is None):
        return None
    (source,) = first.operands
    is_alike = source.dtype is value.type.dtype and source.buffer.numel == value.numel
    is_same_layout = (source.runs, source.offset) == (first.result.runs, first.result.offset)
    return (
        (first, source.buffer) if is_alike and is_same_layout and first.result.is_whole() else None
    )


def _copies_between(tasks: list[Task], carry: Carry, kept: Container[Buffer]) -> list[Map] | None:
    """The copies that lead from the old carry to the new one, if each is its source's last use."""
    instructions = [i for task in tasks for i in task.instructions]
    makers = {value: task for task in tasks for value in task.writes}
    copies, value = [], carry.new.buffer
    while value is not carry.old:
        found = _copied_into(makers[value], value) if value in makers else None
        if found is None or value in kept:
            return None
        copy, value = found
        later = instructions[instructions.index(copy) + 1 :]
        if any(view.buffer is value for instruction in later for view in instruction.views()):
            return None
        copies.append(copy)
    return copies


def update_in_place(
    tasks: list[Task], carries: list[Carry], kept: Container[Buffer]
) -> tuple[list[Task], list[Carry]]:
    """The values that are `kept` have memory of their own."""
    for position, carry in enumerate(carries):
        old, new = carry
        if typical(old.numel) < _LEAST_ELEMENTS or not new.is_whole() or old in kept:
            continue
        copies = _copies_between(tasks, carry, kept) or []
        same = {old, *(copy.result.buffer for copy in copies)}
        others = [other.new.buffer for other in carries if other is not carry]
        if copies and same.isdisjoint(others):
            tasks = [_in_one_buffer(task, copies, same, old) for task in tasks]
            carries = [*carries[:position], Carry(old, old.view), *carries[position + 1 :]]
    return tasks, carries


def _in_one_buffer(task: Task, copies: list[Map], same: set[Buffer], buffer: Buffer) -> Task:
    if same.isdisjoint([*task.reads, *task.writes]):
        return task

    def moved(view: View) -> View:
        return replace(view, buffer=buffer) if view.buffer in same else view

    instructions = [i.with_views(moved) for i in task.instructions if i not in copies]
    # As for an array, that keeps it in the recurrence, and in its order.
    return Task(instructions, [value for value in task.writes if value not in same], True)


def made_in_place(tasks: list[Task], carries: Sequence[Carry]) -> list[Carry]:
    """Those whose new value a matmul or a call makes after the last use of the old one.

    A map needs no such help, since its nest takes in the copy.
    """

    def is_so_made(carry: Carry) -> bool:
        old, new = carry
        first = next((n for n, task in enumerate(tasks) if new.buffer in task.writes), None)
        return (
            first is not None
            and new.is_whole()
            and not any(isinstance(i, Map) for i in tasks[first].instructions)
            and not any(old in task.reads for task in tasks[first:])
            and sum(other.new.buffer is new.buffer for other in carries) == 1
        )

    return list(filter(is_so_made, carries))
