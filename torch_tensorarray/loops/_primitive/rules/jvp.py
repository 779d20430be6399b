"""Forward mode: one more loop, over the step's `jvp`, which carries the tangents too."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ...._torch.dispatch import OpOverload, TorchDispatchMode
from ...._torch.functorch import within_any_dual_level
from ..._compiler.ir.values import Type
from ..._step import Flags, Groups, Step, Tensors, merged, split
from ..._step.slopes import is_inexact
from .. import derived, probes
from ..table import Gradients, Run
from ..transformed import run_pure


class _OrdinaryZeros(TorchDispatchMode):  # type: ignore[misc]
    """Forward mode has a special tensor for a missing tangent, which fails on fake tensors."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile runs eagerly in all threads while this is on.

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        is_special = op.name() == "aten::_efficientzerotensor"
        return (torch.ops.aten.zeros.default if is_special else op)(*args, **(kwargs or {}))


def _pushed(
    step: Step,
    groups: Groups[Tensor],
    chosen: Groups[bool],
    tangents: Iterable[Tensor],
    choose: Callable[[Tensors], Iterable[Tensor]],
) -> tuple[Tensors, Tensors]:
    """One step's results, and the tangents of those that `choose` picks."""

    def function(*primals: Tensor) -> tuple[Tensors, Tensors]:
        new, ys = step.function(*groups.like(merged(groups.flat(), chosen.flat(), primals)))
        return [torch.zeros(()), *choose([*new, *ys])], [*new, *ys]

    # A dual tensor cannot have elements that share memory.
    primals = tuple(tensor.contiguous() for tensor in compress(groups.flat(), chosen.flat()))
    with within_any_dual_level(), _OrdinaryZeros():
        _, derivatives, values = torch.func.jvp(function, primals, tuple(tangents), has_aux=True)  # type: ignore[misc]
    return values, derivatives[1:]


@derived.probing
def _with_a_tangent(step: Step, types: Groups[Type], given: Groups[bool]) -> tuple[Flags, Flags]:
    """Which carries and `ys` ever have one."""

    def follow(carries: Flags) -> Flags:
        def look(results: Tensors) -> Tensors:
            found.extend(unpack_dual(result).tangent is not None for result in results)
            return []

        def run(*tensors: Tensors) -> None:
            groups, chosen = Groups(*tensors), given._replace(carries=carries)
            zeros = list(map(torch.zeros_like, compress(groups.flat(), chosen.flat())))
            _pushed(step, groups, chosen, zeros, look)

        found: list[bool] = []
        probes.on_fakes(run, *types)
        return tuple(found)

    return probes.spread(tuple(given.carries), follow)


@derived.remembered
def _with_tangents(step: Step, chosen: Groups[bool], ys: Flags) -> Step:
    """The tangents of the chosen inputs and of those `ys` come last in their groups."""
    carries = chosen.carries

    def function(*doubled: Tensors) -> tuple[Tensors, Tensors]:
        primals, tangents = zip(*(split(group, [len(own)]) for group, own in zip(doubled, chosen)))
        values, derivatives = _pushed(
            step,
            Groups(*primals),
            chosen,
            Groups(*tangents).flat(),
            lambda results: compress(results, (*carries, *ys)),
        )
        new, outputs = split(values, [len(carries)])
        d_new, d_outputs = split(derivatives, [sum(carries)])
        return [*new, *d_new], [*outputs, *d_outputs]

    def tangents_of(*places: int) -> tuple[int, ...]:
        return tuple(len(carries) + sum(carries[:place]) for place in places if carries[place])

    sums = step.sums + tangents_of(*step.sums)
    mutated = step.mutated_tangents + tangents_of(*step.effects.mutated, *step.mutated_tangents)
    return replace(step, function=function, sums=sums, mutated_tangents=mutated, slopes=None)


def rule(run: Run, tangents: Gradients) -> Gradients:
    step, control, given, noise, *_ = run
    if step.effects.orders != math.inf:
        raise RuntimeError(derived.ONLY_ONCE)
    flags, directions = given.like([t is not None for t in tangents]), given.like(tangents)
    carries, ys = _with_a_tangent(step, derived.types_of(given), flags)
    starts = [torch.zeros_like(c) if t is None else t for c, t in zip(given.carries, tangents)]
    doubled = Groups(
        [*given.carries, *compress(starts, carries)],
        [*given.xs, *(t for t in directions.xs if t is not None)],
        [*given.closure, *(t for t in directions.closure if t is not None)],
    )
    forward = _with_tangents(step, flags._replace(carries=carries), ys)
    with derived.same_numbers(run):
        results = run_pure(forward, control, doubled, noise)
    new, d_new, outputs, d_outputs = split(results, [len(carries), sum(carries), len(ys)])
    zeros = [torch.zeros_like(t) if is_inexact(t) else None for t in (*new, *outputs)]
    return merged(zeros, (*carries, *ys), [*d_new, *d_outputs])
