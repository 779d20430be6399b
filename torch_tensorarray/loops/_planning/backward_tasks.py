"""Chooses what the backward pass computes again, and what the forward pass saves for it."""

import torch

from .tasks import Task, Value, with_inputs

# Saving a value costs a page fault, a write and a read, which take as long as this many calls.
_MOST_CALLS_TO_REPEAT = 2
# A broadcast whose result is this many times as large as its operands saves those instead.
_LEAST_EXPANSION = 4


def _needed_for(results: set[Value], tasks: list[Task]) -> tuple[list[Task], set[Value]]:
    """The tasks that lead to `results` or to an effect, and all the values that are used."""
    needed = with_inputs(tasks, lambda t: t.kind == "effect" or not results.isdisjoint(t.writes))
    return needed, results.union(*(task.reads() for task in needed))


def _repeats_exactly(task: Task) -> bool:
    """Derivatives such as `amax`'s compare an operand with the saved result.

    The last bit of ATen's arithmetic varies with a call's size, its threads, and atomic additions.
    """
    return not task.reads() or all(
        call.is_elementwise or call.target is torch.ops.aten.copy_.default for call in task.calls
    )


def _is_cheap(task: Task) -> bool:
    return len(task.calls) <= _MOST_CALLS_TO_REPEAT and all(c.is_elementwise for c in task.calls)


def _expands(task: Task, operands: set[Value]) -> bool:
    smallest = _LEAST_EXPANSION * sum(value.numel for value in operands)
    return all(value.numel >= smallest for value in task.writes)


def choose_backward_tasks(
    forward: list[Task],
    derivative: list[Task],
    results: set[Value],
    varying: set[Value],
    carries: list[set[Value]],
) -> tuple[list[Task], set[Value]]:
    """Returns the tasks, and the varying or forward values that they use and do not repeat.

    `carries` has the values in each carry's buffer, which is saved whole or not at all.
    """
    _, used = _needed_for(results, derivative)
    saved_carries = {value for values in carries if values & used for value in values}
    at_hand = used | saved_carries
    # Not the other inputs, which the user may edit if the plain loop would not save them.
    may_be_saved = at_hand.union(*carries, *(task.writes for task in forward))
    expansions = {
        task
        for task in forward
        if _is_cheap(task)
        and (operands := varying.intersection(task.reads())) <= may_be_saved
        and _expands(task, operands)
    }
    at_hand.update(*(task.writes for task in expansions))

    def is_repeated(task: Task) -> bool:
        if task.kind == "effect" or not _repeats_exactly(task):
            return False
        return varying.isdisjoint(task.writes) or (
            _is_cheap(task)
            and (task in expansions or varying.intersection(task.reads()) <= at_hand)
            and saved_carries.isdisjoint(task.writes)
        )

    repeated = list(filter(is_repeated, forward))
    tasks, used = _needed_for(results, [*repeated, *derivative])
    used &= varying.union(*(task.writes for task in forward))
    return tasks, used.difference(*(task.writes for task in repeated))
