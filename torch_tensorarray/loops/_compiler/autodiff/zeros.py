"""Leaves out of a backward step what no gradient reaches.

Autograd skips that too. Running it on zeros would turn an infinite derivative into NaN.
"""

from ..ir.steps import Carry, Task
from ..ir.values import Buffer


def without_zeros(
    tasks: list[Task], present: set[Buffer], absent: set[Buffer], carries: list[Carry]
) -> tuple[list[Task], set[Buffer]]:
    """The tasks that remain, and the values that are zero. The sets hold the incoming gradients."""
    while True:
        live, zero, kept = set(present), set(absent), []
        for task in tasks:
            is_live = not live.isdisjoint(task.reads)
            if is_live or zero.isdisjoint(task.reads):
                kept.append(task)
                live.update(task.writes if is_live else ())
            else:
                zero.update(task.writes)
        # A carry that gets a gradient from its own step passes it to the step before.
        revived = absent & {old for old, new in carries if new.buffer in live}
        if not revived:
            return kept, zero
        present, absent = present | revived, absent - revived
