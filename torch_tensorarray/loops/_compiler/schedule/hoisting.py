"""Decides when each task runs: once, once for a chunk of steps, or at every step."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from .. import targets
from ..ir.instructions import Instruction
from ..ir.sizes import Symbol
from ..ir.steps import Task, with_inputs, with_users
from ..ir.values import Buffer
from .batching import for_all_steps


class Phase(NamedTuple):
    tasks: list[Task]
    is_batched: bool = False  # Then each task takes all steps of a chunk at once.


class Phases(NamedTuple):
    """A chunk's phases, in their order."""

    before: list[Phase]
    recurrence: Phase
    after: list[Phase]

    def all(self) -> list[Phase]:
        return [*self.before, self.recurrence, *self.after]


def _target_of(instruction: Instruction) -> targets.Target:
    return targets.find(instruction.writes()[0].device)


def _follow_from(tasks: list[Task], known: set[Buffer], kept: set[Buffer]) -> set[Task]:
    """Those that need only `known`, and have no effect, and write none of `kept`."""
    found, known = set(), set(known)
    for task in tasks:
        if not task.has_effect and kept.isdisjoint(task.writes):
            if all(value in known or value.is_constant for value in task.reads):
                found.add(task)
                known.update(task.writes)
    return found


def split_off_setup(
    tasks: list[Task], given: set[Buffer], changed: set[Buffer]
) -> tuple[list[Task], list[Task]]:
    """The tasks that run once, and the others. Every step has to write the `changed` values."""
    once = _follow_from(tasks, given, changed)
    return [task for task in tasks if task in once], [task for task in tasks if task not in once]


def hoist(
    tasks: list[Task],
    known: set[Buffer],
    edited: set[Buffer],
    recurrent: set[Buffer],
    varies: Callable[[Buffer], bool],
) -> Phases:
    """Moves out of the recurrence what is faster for many steps at once.

    Args:
        known: The values that no step has to wait for.
        edited: The sums and arrays, which the steps update in place.
        recurrent: The values that the next step needs.
        varies: Whether a value differs from step to step.
    """
    count = Symbol("count").size
    batchable = {
        task
        for task in tasks
        if for_all_steps(task, count, varies) is not None
        and all(_target_of(i).can_batch(i) for i in task.instructions)
    }

    def gains_by_moving(task: Task) -> bool:
        return task in batchable and any(
            _target_of(i).gains_by_batching(i) for i in task.instructions
        )

    independent = _follow_from(tasks, known, edited)
    before = with_inputs([task for task in tasks if task in independent], gains_by_moving)
    rest = _without(tasks, before)
    awaited = with_inputs(rest, lambda t: t.has_effect or not recurrent.isdisjoint(t.writes))
    after = with_users(_without(rest, awaited), gains_by_moving)

    def in_phases(moved: list[Task]) -> list[Phase]:
        groups = groupby(moved, batchable.__contains__)
        return [Phase(list(group), is_batched) for is_batched, group in groups]

    return Phases(in_phases(before), Phase(_without(rest, after)), in_phases(after))


def _without(tasks: list[Task], others: list[Task]) -> list[Task]:
    left_out = set(others)
    return [task for task in tasks if task not in left_out]
