"""Chooses what the backward pass computes again, and what the forward pass saves for it."""

from .tasks import Task, Value, with_inputs, with_users

# Saving a value costs a page fault, a write and a read, which take as long as this many calls.
_MOST_CALLS_TO_REPEAT = 2
# A broadcast whose result is this many times as large as its operands saves those instead.
_LEAST_EXPANSION = 4


def _needed_for(results: set[Value], tasks: list[Task]) -> tuple[list[Task], set[Value]]:
    """The tasks that lead to `results` or to an effect, and all the values that are used."""
    needed = with_inputs(tasks, lambda t: t.kind == "effect" or not results.isdisjoint(t.writes))
    return needed, results.union(*(task.reads() for task in needed))


def _cheap_and_exact(forward: list[Task], varying: set[Value]) -> set[Task]:
    """Those that are quick to repeat, and give the same bits, which `amax`'s derivative compares.

    ATen's last bit varies with a call's size, its threads, and the order of atomic additions. So
    that rules out its calls, and what follows from those that backward makes again.
    """
    shared = [task for task in forward if varying.isdisjoint(task.writes)]
    inexact = with_users(
        shared, lambda t: bool(t.reads()) and not all(c.is_kernel for c in t.calls)
    )
    inexact_values = {value for task in inexact for value in task.writes}
    return {
        task
        for task in forward
        if len(task.calls) <= _MOST_CALLS_TO_REPEAT
        and all(call.is_elementwise for call in task.calls)
        and inexact_values.isdisjoint(task.reads())
    }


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
    """Returns the tasks, and the varying values that they use and do not repeat.

    `carries` has the values in each carry's buffer, which is saved whole or not at all.
    """
    _, used = _needed_for(results, derivative)
    saved_carries = {value for values in carries if values & used for value in values}
    at_hand = used | saved_carries
    # Not the other inputs, which the user may edit if the plain loop would not save them.
    may_be_saved = at_hand.union(*carries, *(task.writes for task in forward))
    cheap = _cheap_and_exact(forward, varying)
    expansions = {
        task
        for task in cheap
        if (operands := varying.intersection(task.reads())) <= may_be_saved
        and _expands(task, operands)
    }
    at_hand.update(*(task.writes for task in expansions))

    def is_repeated(task: Task) -> bool:
        if task.kind == "effect":
            return False
        return varying.isdisjoint(task.writes) or (
            task in cheap
            and (task in expansions or varying.intersection(task.reads()) <= at_hand)
            and saved_carries.isdisjoint(task.writes)
        )

    repeated = list(filter(is_repeated, forward))
    tasks, used = _needed_for(results, [*repeated, *derivative])
    return tasks, (varying & used).difference(*(task.writes for task in repeated))
