"""The steps that several rules make of a pure step, and how a step remembers those."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import compress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._compiler.ir.values import Type
from .._errors import CANNOT_ROLL
from .._runtime import generators
from .._step import Flags, Groups, Repeat, Step, Tensors, split
from .._step.numbers import present_value
from . import probes
from .table import Run

ONLY_ONCE = (
    f"{CANNOT_ROLL}a step that uses an autograd.Function has no second derivative and no forward "
    "mode; use compile=False"
)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def types_of(given: Groups[Tensor]) -> Groups[Type]:
    """For a probe, which takes the present value of a size that varies."""
    rows = (Type.of(x, skip=1) for x in given.xs)
    types, on = (
        [*map(Type.of, given.carries), *rows, *map(Type.of, given.closure)],
        torch.is_grad_enabled(),
    )
    return given.like([t._replace(needs_grad=on and t.needs_grad) for t in types])


def same_numbers(run: Run) -> contextlib.AbstractContextManager[None]:
    """A context in which loops draw the random numbers of that run."""
    if len(run.states or {}) != len(run.step.effects.generators):
        raise RuntimeError(
            f"{CANNOT_ROLL}inside torch.compile or another loop, a step that draws random numbers "
            "takes no dual tensor through vmap; use torch.func.jvp"
        )
    return generators.as_in(run.states or {})


def remembered(function: _Function) -> _Function:
    """For a function of a step. Its result keeps its own plans, so each call must get the same."""

    @functools.wraps(function)
    def call(step: Step, *arguments: Hashable) -> object:
        if (key := (function, *arguments)) not in step.cache:
            step.cache.setdefault(key, function(step, *arguments))
        return step.cache[key]

    return cast(_Function, call)


def probing(function: _Function) -> _Function:
    """For a function of a step and its types, which finds out what follows from what.

    Only the length of an inner loop, or a size of 0 or 1, can change that.
    """

    @functools.wraps(function)
    def call(step: Step, types: Groups[Type], *arguments: Hashable) -> object:
        value = int if step.effects.has_inner_loops else present_value
        known = [type._replace(shape=tuple(map(value, type.shape))) for type in types.flat()]
        most = None if step.effects.has_inner_loops else 2
        key = function, *(tuple(min(n, most or n) for n in t.shape) for t in known), *arguments
        if key not in step.cache:
            step.cache[key] = function(step, types.like(known), *arguments)
        return step.cache[key]

    return cast(_Function, call)


@probing
def reach(step: Step, types: Groups[Type], present: Flags, wanted: Flags) -> tuple[Flags, Flags]:
    """The results and the inputs that lie between a gradient and an input that wants one."""
    if step.effects.orders == 0:
        raise RuntimeError(ONLY_ONCE)
    sources, count = list[set[int]](), len(types.carries)

    def follow(carries: Flags) -> Flags:
        sources[:] = probes.sources(step.function, (*carries, *wanted[count:]), *types)
        return tuple(map(bool, sources))

    def go_back(carries: Flags) -> Flags:
        flags = (a and b for a, b in zip((*carries, *present[count:]), (*varied, *varied_ys)))
        reached = set().union(*compress(sources, flags))
        return tuple(n in reached for n in range(len(wanted)))

    varied, varied_ys = probes.spread(wanted[:count], follow)
    reached, others = probes.spread(present[:count], go_back)
    carries = tuple(a and b for a, b in zip(varied, reached))
    ys = tuple(a and b for a, b in zip(varied_ys, present[count:]))
    return (*carries, *ys), (*carries, *(a and b for a, b in zip(others, wanted[count:])))


def reached_inputs(step: Step, types: Groups[Type], present: Flags, wanted: Flags) -> Flags:
    """Those that want a gradient, and get one."""
    return tuple(a and b for a, b in zip(wanted, reach(step, types, present, wanted)[1]))


@remembered
def recording(step: Step, keeps_ys: bool) -> Step:
    """Its last `ys` are the history: each step's old carries, and the generators' states."""

    def function(carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        states = list(map(generators.state_in_a_step, step.effects.generators))
        new, ys = step.function(carries, xs, closure)
        return new, [*(ys if keeps_ys else []), *step.without_sums(carries), *states]

    return replace(step, function=function)


@remembered
def counted(step: Step) -> Step:
    """A while_loop's step or a branch, for a number of steps that is known."""
    return replace(step, repeat=Repeat.COUNT)


@remembered
def standing_still(step: Step) -> Step:
    """A while_loop's step that changes nothing once the loop has stopped.

    It also carries what its last real step was given, and then takes that step again. The last
    carry itself might give an error, or a NaN that would spoil the gradients.
    """

    def function(both: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        carries, last = split(both, [len(both) // 2])
        given = [torch.where(carries[0], now, then) for now, then in zip(carries, last)]
        new = step.function(given, xs, closure)[0]
        kept = [torch.where(carries[0], *pair) for pair in zip(new, carries)]
        return [*kept, *(tensor.detach() for tensor in given)], []

    return replace(step, function=function, repeat=Repeat.COUNT, slopes=None)
