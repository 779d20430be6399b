"""Lets a step update a carry where it lies, as when it writes one row of a cache.

Lowering has made a version of the carry for each such write, which starts as a copy of the last.
"""

import heapq
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from ..ir.instructions import Map
from ..ir.steps import Carry, Task
from ..ir.values import Buffer, View
from ..lower.terms import copies_onto_itself

_Waits = dict[Task, set[Task]]  # For each task, those that have to come before it.


def _waits(tasks: list[Task]) -> _Waits:
    """What the tasks' results and effects call for."""
    waits: _Waits = {}
    writers: dict[Buffer | None, set[Task]] = defaultdict(set)
    readers: dict[Buffer | None, set[Task]] = defaultdict(set)
    for task in tasks:
        written = [*task.writes, *(view.buffer for i in task.instructions for view in i.writes())]
        changed = [*written, None] if task.stays_in_the_step else [*written]  # None is the effects.
        waits[task] = set().union(
            *(writers[value] for value in (*task.reads, *changed)),
            *(readers[value] for value in changed),
        )
        for value in changed:
            writers[value], readers[value] = {task}, set()
        for value in task.reads:
            readers[value].add(task)
    return waits


def _in_order(tasks: list[Task], waits: _Waits) -> list[Task] | None:
    """As near to their given order as they can be, or None if they wait for each other."""
    left = [len(waits[task]) for task in tasks]
    followers: dict[Task, list[int]] = defaultdict(list)
    for position, task in enumerate(tasks):
        for earlier in waits[task]:
            followers[earlier].append(position)
    ready, ordered = [position for position, count in enumerate(left) if count == 0], []
    while ready:
        ordered.append(tasks[heapq.heappop(ready)])
        for position in followers[ordered[-1]]:
            left[position] -= 1
            if left[position] == 0:
                heapq.heappush(ready, position)
    return ordered if len(ordered) == len(tasks) else None


def _editors(tasks: list[Task], carry: Carry) -> dict[Buffer, Task]:
    """Each version before the new one, with the task that makes the next. Empty without any."""
    makers = {value: task for task in tasks for value in task.updates}
    editors, version = {}, carry.new.buffer
    while version in makers:
        task = makers[version]
        version = task.updates[version]
        editors[version] = task
    return editors if version is carry.old and carry.new.is_whole() else {}


def _reads_while_editing(task: Task, version: Buffer) -> bool:
    """Whether it needs that version for more than to start from."""
    return sum(view.buffer is version for i in task.instructions for view in i.reads()) > 1


def update_in_place(
    tasks: list[Task], carries: list[Carry], kept: Container[Buffer]
) -> tuple[list[Task], list[Carry]]:
    """The values that are `kept` have memory of their own."""
    for position, carry in enumerate(carries):
        editors = _editors(tasks, carry)
        versions = {*editors, carry.new.buffer}
        others = [other.new.buffer for other in carries if other is not carry]
        if not editors or not versions.isdisjoint(others) or any(v in kept for v in versions):
            continue
        if any(_reads_while_editing(task, version) for version, task in editors.items()):
            continue
        waits = _waits(tasks)
        for version, editor in editors.items():
            waits[editor] |= {task for task in tasks if version in task.reads} - {editor}
        if (ordered := _in_order(tasks, waits)) is not None:
            tasks = [_in_one_buffer(task, versions, carry.old) for task in ordered]
            same = Carry(carry.old, carry.old.view)
            carries = [*carries[:position], same, *carries[position + 1 :]]
    return tasks, carries


def _in_one_buffer(task: Task, versions: set[Buffer], buffer: Buffer) -> Task:
    if versions.isdisjoint([*task.reads, *task.writes]):
        return task

    def moved(view: View) -> View:
        return replace(view, buffer=buffer) if view.buffer in versions else view

    instructions = [i.with_views(moved) for i in task.instructions]
    return Task(
        [i for i in instructions if not copies_onto_itself(i)],
        [value for value in task.writes if value not in versions],
        has_effect=True,  # As for an array, that keeps it in the recurrence.
        updates={new: old for new, old in task.updates.items() if new not in versions},
    )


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
