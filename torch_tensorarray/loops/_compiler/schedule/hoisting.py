"""Decides when each task runs: once, once for a chunk of steps, or at every step."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from .. import targets
from ..ir.instructions import Instruction
from ..ir.sizes import Symbol
from ..ir.steps import Carry, Task, with_inputs, with_users
from ..ir.values import Buffer
from .batching import for_all_steps
from .tiling import tasks_that_prevent_tiles

_Item = TypeVar("_Item", Task, Carry)


class Phase(NamedTuple):
    tasks: list[Task]
    is_batched: bool = False  # Then each task takes all steps of a chunk at once.
    carries: Sequence[Carry] = ()  # Those that it updates. A phase with any is a recurrence.


def _target_of(instruction: Instruction) -> targets.Target:
    return targets.find(instruction.writes()[0].device)


def _follow_from(tasks: list[Task], known: set[Buffer], kept: set[Buffer]) -> set[Task]:
    """Those that need only `known`, and have no effect, and write none of `kept`."""
    found, known = set(), set(known)
    for task in tasks:
        if not task.stays_in_the_step and kept.isdisjoint(task.writes):
            if all(value in known or value.is_constant for value in task.reads):
                found.add(task)
                known.update(task.writes)
    return found


def split_off_setup(
    tasks: list[Task], given: set[Buffer], changed: set[Buffer]
) -> tuple[list[Task], list[Task]]:
    """The tasks that run once, and the others. Every step has to write the `changed` values."""
    once = _follow_from([task for task in tasks if not task.is_drawn_anew], given, changed)
    return [task for task in tasks if task in once], [task for task in tasks if task not in once]


def _recurrences(
    tasks: list[Task], carries: list[Carry], has_tiles: bool
) -> list[list[Carry] | None]:
    """The carries that can have loops of their own, in order. None stands for all the rest.

    A counter that the rest only reads goes first, and a total that it never reads goes last.
    """
    scalars = [
        carry
        for carry in carries
        if carry.old.numel == 1
        and (has_tiles or targets.find(carry.old.type.device).separates_scalars)
    ]
    if all(carry.old.numel == 1 for carry in carries) and not any(
        t.stays_in_the_step for t in tasks
    ):
        return [None]

    def reads_of(group: list[Carry], with_effects: bool) -> tuple[set[Buffer], bool]:
        needed = _needed_by(tasks, group, with_effects)
        reads = {carry.new.buffer for carry in group}.union(*(task.reads for task in needed))
        return reads, any(task.stays_in_the_step for task in needed)

    def is_self_contained(carry: Carry, group: list[Carry]) -> bool:
        reads, has_effect = reads_of([carry], with_effects=False)
        return not has_effect and not any(c.old in reads for c in _without(carries, group))

    def is_unread_by_the_rest(carry: Carry, group: list[Carry]) -> bool:
        return carry.old not in reads_of(_without(carries, group), with_effects=True)[0]

    first = _largest_group(scalars, is_self_contained)
    last = _largest_group(_without(scalars, first), is_unread_by_the_rest)
    return [*[first] * bool(first), None, *[last] * bool(last)]


def _largest_group(group: list[Carry], fits: Callable[[Carry, list[Carry]], bool]) -> list[Carry]:
    kept = [carry for carry in group if fits(carry, group)]
    return kept if len(kept) == len(group) else _largest_group(kept, fits)


def _needed_by(tasks: list[Task], carries: list[Carry], with_effects: bool) -> list[Task]:
    news = {carry.new.buffer for carry in carries}
    return with_inputs(
        tasks,
        lambda task: (with_effects and task.stays_in_the_step) or not news.isdisjoint(task.writes),
    )


def hoist(
    tasks: list[Task],
    carries: list[Carry],
    known: set[Buffer],
    edited: set[Buffer],
    varies: Callable[[Buffer], bool],
) -> list[Phase]:
    """A chunk's phases, in order. What is faster for many steps at once leaves the recurrence.

    Args:
        known: The values that no step has to wait for.
        edited: The sums and arrays, which the steps update in place.
        varies: Whether a value differs from step to step.
    """
    count = Symbol("count").size
    batchable = {
        task
        for task in tasks
        if for_all_steps(task, count, varies) is not None
        and all(_target_of(i).can_batch(i) for i in task.instructions)
    }

    hindrances = tasks_that_prevent_tiles(tasks, carries)

    def gains_by_moving(task: Task) -> bool:
        return task in (hindrances or ()) or (
            task in batchable and any(_target_of(i).gains_by_batching(i) for i in task.instructions)
        )

    def in_phases(moved: list[Task]) -> list[Phase]:
        groups = groupby(moved, batchable.__contains__)
        return [Phase(list(group), is_batched) for is_batched, group in groups]

    phases, left, recurrences = [], tasks, _recurrences(tasks, carries, hindrances is not None)
    the_rest = _without(carries, [carry for group in recurrences for carry in group or ()])
    for group in recurrences:
        own, independent = group or the_rest, _follow_from(left, known, edited)
        before = with_inputs([task for task in left if task in independent], gains_by_moving)
        left = _without(left, before)
        awaited = _needed_by(left, own, with_effects=group is None)
        later = _without(left, awaited)
        later = with_users(later, gains_by_moving) if group is recurrences[-1] else later
        phases += [*in_phases(before), Phase(_without(left, later), carries=own)]
        known = known.union((c.old for c in own), *(t.writes for t in (*before, *awaited))) - edited
        left = later
    return [*phases, *in_phases(left)]


def _without(items: list[_Item], others: list[_Item]) -> list[_Item]:
    left_out = set(others)
    return [item for item in items if item not in left_out]
