"""Runs the steps that `Slopes` finds at a loop's ends one by one."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.functorch import maybe_get_level, wrapped_in
from .._compiler.ir.interface import control_for
from .._step import Groups, Repeat, Step, Tensors
from .._step.lineage import Places
from .derived import remembered
from .table import Run

RunPure = Callable[[Step, Tensor, Groups[Tensor], Tensor | None], Tensors]


def _varying_sets(tensors: Tensors) -> frozenset[Places]:
    """For each derivative that is being taken, the places of the tensors that it is taken for."""
    found = defaultdict(set)
    for place, tensor in enumerate(tensors):
        for layer in wrapped_in(tensor):
            for mode, varies in enumerate((layer.requires_grad, binding.has_tangent(layer))):
                if varies:
                    found[maybe_get_level(layer), mode].add(place)
    return frozenset(map(frozenset, found.values()))


def first_steps(step: Step, given: Groups[Tensor]) -> int:
    if step.slopes is None or step.repeat is Repeat.IF or not step.slopes.steep:
        return 0
    return step.slopes.first_steps(_varying_sets(given.flat()))


def without_needless_derivatives(
    step: Step, given: Groups[Tensor], results: Tensors, steps: int | None
) -> Tensors:
    """A rule gives each result a tangent, if only of zeros."""
    if step.slopes is None or not step.slopes.steep:
        return results
    varying = frozenset().union(*_varying_sets(given.flat()))
    found, count = step.slopes.lineage.results_of(varying, steps), len(step.slopes.lineage.sources)
    return [t if n in found or n >= count else t.detach() for n, t in enumerate(results)]


@remembered
def _once(step: Step, count: int) -> Step:
    """One step, or for a while_loop at most one. Its closure starts with the old carries."""

    def function(_: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        return step.function(closure[:count], xs, closure[count:])

    repeat = Repeat.IF if step.repeat is Repeat.WHILE else step.repeat
    return replace(step, function=function, repeat=repeat, slopes=None)


@remembered
def _between_its_ends(step: Step) -> Step:
    return replace(step, slopes=None)


def with_its_ends_apart(run_pure: RunPure, run: Run, first: int, last: int) -> Tensors:
    """As `run_pure`, but so many steps at each end are loops of their own."""
    step, control, given, noise, *_ = run
    count, is_certain = len(given.carries), step.repeat is Repeat.COUNT

    def one_step(given: Groups[Tensor]) -> Tensors:
        unused = [carry.detach() for carry in given.carries] if is_certain else given.carries
        operands = Groups(unused, given.xs, [*given.carries, *given.closure])
        control = control_for(1) if is_certain else given.carries[0]
        results = run_pure(_once(step, count), control, operands, noise)
        return without_needless_derivatives(step, given, results, 1 if is_certain else None)

    if not is_certain:  # The pass back through a while_loop is a scan, which sees to the last ones.
        for _ in range(first):
            given = given._replace(carries=one_step(given))
        return run_pure(step, control, given, noise)
    steps, pieces = int(control.shape[0]), []
    lengths = [*[1] * first, steps - first - last, *[1] * last]
    lengths = lengths if steps > first + last else [1] * steps
    parts = zip(*(rows.split(step.in_its_order(lengths)) for rows in (control, *given.xs)))
    for number, (part, *xs) in enumerate(step.in_its_order(parts)):
        given = given._replace(xs=xs)
        if number == first and steps > first + last:
            results = run_pure(_between_its_ends(step) if last else step, part, given, noise)
        else:
            results = one_step(given)
        given = given._replace(carries=results[:count])
        pieces.append(results[count:])
    return [*given.carries, *(torch.cat(column) for column in zip(*step.in_its_order(pieces)))]
