"""Runs the steps that `slopes.py` finds at a loop's ends one by one."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._compiler.ir.interface import Repeat
from .slopes import varying_sets
from .steps import Groups, Recurrence, Tensors, control_for, types_of

Run = Callable[[Recurrence, Tensor, Groups], Tensors]  # From a loop's control and inputs.


def first_steps(loop: Recurrence, given: Groups) -> int:
    if loop.slopes is None or loop.repeat is Repeat.IF or not loop.slopes.steep:
        return 0
    return loop.slopes.first_steps(varying_sets(given.flat()))


def without_needless_derivatives(
    loop: Recurrence, given: Groups, results: Tensors, steps: int | None
) -> Tensors:
    """A rule gives each result a tangent, if only of zeros."""
    if loop.slopes is None or not loop.slopes.steep:
        return results
    varying = frozenset().union(*varying_sets(given.flat()))
    found, count = loop.slopes.lineage.results_of(varying, steps), len(loop.slopes.lineage.sources)
    return [t if n in found or n >= count else t.detach() for n, t in enumerate(results)]


def _one_step(run: Run, loop: Recurrence, given: Groups) -> Tensors:
    is_certain = loop.repeat is Repeat.COUNT
    unused = [carry.detach() for carry in given.carries] if is_certain else given.carries
    operands = Groups(unused, given.xs, [*given.carries, *given.closure])
    control = control_for(1) if is_certain else given.carries[0]
    results = run(loop.once(types_of(given)), control, operands)
    return without_needless_derivatives(loop, given, results, 1 if is_certain else None)


def with_its_ends_apart(
    run: Run, loop: Recurrence, control: Tensor, given: Groups, first: int, last: int
) -> Tensors:
    """As `run`, but so many steps at each end are loops of their own."""
    count = len(given.carries)
    if loop.repeat is Repeat.WHILE:  # Its backward pass is a scan's, which sees to the last ones.
        for _ in range(first):
            given = given._replace(carries=_one_step(run, loop, given))
        return run(loop, control, given)
    steps, pieces = int(control.shape[0]), []
    lengths = [*[1] * first, steps - first - last, *[1] * last]
    lengths = lengths if steps > first + last else [1] * steps
    for number, (part, *xs) in enumerate(zip(*(t.split(lengths) for t in (control, *given.xs)))):
        given = given._replace(xs=xs)
        if number == first and steps > first + last:
            middle = loop.between_its_ends(types_of(given)) if last else loop
            results = run(middle, part, given)
        else:
            results = _one_step(run, loop, given)
        given = given._replace(carries=results[:count])
        pieces.append(results[count:])
    return [*given.carries, *(torch.cat(column) for column in zip(*pieces))]
