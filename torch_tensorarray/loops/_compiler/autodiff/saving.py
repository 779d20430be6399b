"""Chooses what the backward pass computes again, and what the forward pass saves for it."""

import torch

from ..ir.instructions import AtenCall, Map
from ..ir.operators import Cost, Op
from ..ir.sizes import step_symbols_in, typical
from ..ir.steps import Carry, ForwardStep, Saved, Span, Task, with_inputs
from ..ir.values import Buffer

# Saving a value costs a page fault, a write and a read, which take as long as this many operators.
_MOST_MAPS_TO_REPEAT = 2
# A broadcast whose result is this many times as large as its operands saves those instead.
_LEAST_EXPANSION = 4


def needed_for(results: set[Buffer], tasks: list[Task]) -> tuple[list[Task], set[Buffer]]:
    """The tasks that lead to `results` or to an effect, and all the values that are used."""
    needed = with_inputs(tasks, lambda t: t.has_effect or not results.isdisjoint(t.writes))
    return needed, results.union(*(task.reads for task in needed))


def _elementwise_maps(task: Task) -> list[Map] | None:
    maps = [i for i in task.instructions if isinstance(i, Map) and i.combine is None]
    return maps if len(maps) == len(task.instructions) else None


def _repeats_exactly(task: Task) -> bool:
    """Derivatives such as `amax`'s compare an operand with the saved result.

    The last bit of a sum varies with its order, and that of ATen's arithmetic with a call's size.
    """
    return (
        not task.reads
        or _elementwise_maps(task) is not None
        or all(
            isinstance(i, AtenCall) and i.op is torch.ops.aten.copy_.default
            for i in task.instructions
        )
    )


def _is_cheap(task: Task) -> bool:
    maps = _elementwise_maps(task)
    if maps is None or any(map.op.cost is Cost.ONE_LANE for map in maps):
        return False
    return sum(map.op is not Op.COPY for map in maps) <= _MOST_MAPS_TO_REPEAT


def _expands(task: Task, operands: set[Buffer]) -> bool:
    smallest = _LEAST_EXPANSION * sum(typical(value.numel) for value in operands)
    return all(typical(value.numel) >= smallest for value in task.writes)


def _is_worth_saving_from_a_prefix(task: Task) -> bool:
    """For a task with a size that varies from step to step.

    A result of such a size would take quadratic memory. Of the others only sums are kept, since
    any other may have to match its recomputed operand to the last bit.
    """
    views = [view for instruction in task.instructions for view in instruction.writes()]
    is_sum = all(isinstance(i, Map) and i.combine in (None, Op.ADD) for i in task.instructions)
    last = views[-1]
    kept = [size for size, stride in zip(last.shape, last.strides) if stride != 0]
    return is_sum and not step_symbols_in(*kept)


def _histories(carries: list[Carry], varying_results: set[Buffer]) -> list[Saved]:
    """Each carry as one buffer, whose rows are its old value and the step's new one."""
    free = set(varying_results)
    histories = []
    for old, new in carries:
        is_next_row = new.is_whole() and new.buffer in free
        histories.append(Saved(old, Span.CARRY, new.buffer if is_next_row else None))
        free.discard(new.buffer)
    return histories


def choose_what_to_save(
    forward: ForwardStep, derivative: list[Task], results: set[Buffer], varying: set[Buffer]
) -> tuple[list[Task], list[Saved]]:
    """Returns the tasks of the backward step, and what they need of the forward one."""
    made = dict.fromkeys(value for task in forward.tasks for value in task.writes)
    _, used = needed_for(results, derivative)
    histories = _histories(forward.carries, varying.intersection(made))
    rows = [{old, following or old} for old, _, following in histories]
    in_saved_carries = {value for values in rows if values & used for value in values}
    at_hand = used | in_saved_carries
    # Not the other inputs, which the user may edit if the plain loop would not save them.
    may_be_saved = at_hand.union(*rows, made)
    expansions = {
        task
        for task in forward.tasks
        if _is_cheap(task)
        and (operands := varying.intersection(task.reads)) <= may_be_saved
        and _expands(task, operands)
    }
    at_hand.update(*(task.writes for task in expansions))

    def is_repeated(task: Task) -> bool:
        if task.step_symbols and not task.has_effect:
            return not _is_worth_saving_from_a_prefix(task)
        if task.has_effect or not _repeats_exactly(task):
            return False
        return varying.isdisjoint(task.writes) or (
            _is_cheap(task)
            and (task in expansions or varying.intersection(task.reads) <= at_hand)
            and in_saved_carries.isdisjoint(task.writes)
        )

    repeated = list(filter(is_repeated, forward.tasks))
    tasks, used = needed_for(results, [*repeated, *derivative])
    computed_again = {value for task in repeated for value in task.writes}
    used -= computed_again
    saved = [
        history._replace(following=None) if history.following in computed_again else history
        for history, values in zip(histories, rows)
        if values & used
    ]
    used.difference_update(history.following for history in saved)
    spans = {True: Span.EACH_STEP, False: Span.ONCE}
    saved += [Saved(value, spans[value in varying]) for value in made if value in used]
    # A cell is written once, so the last block still has every prefix that a step has read.
    return tasks, saved + [Saved(b.values, Span.ONCE) for b in forward.blocks if b.values in used]
