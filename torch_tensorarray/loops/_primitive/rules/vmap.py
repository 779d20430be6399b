"""One loop for the whole batch, over the step's `vmap`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...._torch.functorch import is_batchedtensor
from ..._compiler.ir.values import CPU, Type
from ..._step import Flags, Groups, Repeat, Step, Tensors
from .. import derived, probes
from ..batches import Batch, followed
from ..table import Dims, Run
from ..transformed import run_pure

_Dims = Groups[int | None]


def _dims(flags: Flags) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in flags)


def _with_a_batch(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """As its first dimension."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _mapped(function: Callable[..., object], dims: _Dims, randomness: str, *given: Tensors) -> Any:
    """The closure ends with a tensor of the batch's length, as only random numbers may have one."""
    carries, xs, closure = map(list, given)
    over = torch.vmap(lambda *own: function(*own[:3]), (*map(list, dims), 0), randomness=randomness)
    return over(carries, xs, closure[:-1], closure[-1])


@derived.probing
def _with_batches(
    step: Step, types: Groups[Type], dims: _Dims, randomness: str
) -> tuple[Flags, Flags]:
    """Which carries and `ys` ever have one."""

    def batched(type: Type, dim: int | None) -> Type:
        sizes = type.shape if dim is None else (*type.shape[:dim], 2, *type.shape[dim:])
        return type._replace(shape=sizes)

    def follow(carries: Flags) -> Flags:
        def look(*given: Tensors) -> Tensor:
            found.extend(is_batchedtensor(t) for group in step.function(*given) for t in group)
            return torch.zeros(())

        found: list[bool] = []
        own = dims._replace(carries=_dims(carries))
        given = types.like(list(map(batched, types.flat(), own.flat())))
        given = given._replace(closure=[*given.closure, Type((2, 0), torch.uint8, CPU)])
        probes.on_fakes(lambda *tensors: _mapped(look, own, randomness, *tensors), *given)
        return tuple(found)

    first = (dim is not None or n in step.mutated_tangents for n, dim in enumerate(dims.carries))
    return probes.spread(tuple(first), follow)


@derived.remembered
def _batched(step: Step, dims: _Dims, ys: Flags, randomness: str) -> Step:
    flags = [dim is not None for dim in dims.carries], ys

    def function(*given: Tensors) -> tuple[Tensors, Tensors]:
        # Within another vmap, torch cannot return a result without a batch.
        groups = zip(_mapped(step.function, dims, randomness, *given), flags)
        new, outputs = ([t if flag else t[0] for t, flag in zip(*group)] for group in groups)
        return new, outputs

    return replace(step, function=function)


@derived.remembered
def _while_any(step: Step) -> Step:
    """For a batch of `standing_still`. A flag and a count for the whole batch come first."""

    def function(carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        new = step.function(carries[2:], xs, closure)[0]
        return [new[0].any(), carries[1] + 1, *new], []

    effects = step.effects._replace(mutated=())
    return Step(function, Repeat.WHILE, effects, is_native=step.is_native)


def _where_taken(
    flags: Tensor,
    given: Groups[Tensor],
    dims: _Dims,
    size: int,
    run: Callable[[Groups[Tensor]], Tensors],
) -> tuple[Tensors, Dims]:
    """An element of the batch without a flag keeps its carries. Meanwhile it follows one with."""
    firsts = [_with_a_batch(*pair, size) for pair in zip(given.carries, dims.carries)]
    closure = [followed(*pair, flags) for pair in zip(given.closure, dims.closure)]
    lasts = run(Groups([followed(carry, 0, flags) for carry in firsts], [], closure))
    return [
        torch.where(flags.view(-1, *[1] * (last.dim() - 1)).to(last.device), last, first)
        for last, first in zip(lasts, firsts)
    ], [0] * len(firsts)


def _until_all_have_stopped(run: Run, dims: _Dims, batch: Batch) -> tuple[Tensors, Dims]:
    flags, count = (
        _with_a_batch(run.given.carries[0], dims.carries[0], batch.size),
        len(dims.carries),
    )
    all_dims = Groups((0,) * 2 * count, (), dims.closure)
    step = _while_any(_batched(derived.standing_still(run.step), all_dims, (), batch.randomness))

    def run_all(given: Groups[Tensor]) -> Tensors:
        carries = [flags.any(), torch.zeros((), dtype=torch.int64, device=flags.device)]
        carries += [*given.carries, *(carry.detach() for carry in given.carries)]
        operands = Groups(carries, [], [*given.closure, batch.marker()])
        return run_pure(step, run.control, operands, run.noise)[2 : 2 + count]

    return _where_taken(flags, run.given, dims, batch.size, run_all)


def _over_a_batch(run: Run, dims: _Dims, batch: Batch) -> tuple[Tensors, Dims]:
    def of_an_element(tensor: Tensor, dim: int | None) -> Type:
        shape = tuple(size for n, size in enumerate(tensor.shape) if n != dim)
        return Type(shape, tensor.dtype, tensor.device)

    step, control, given, noise, *_ = run
    types = given.like(list(map(of_an_element, given.flat(), dims.flat())))
    types = types._replace(xs=[type._replace(shape=type.shape[1:]) for type in types.xs])
    firsts = (_dims(tuple(dim is not None for dim in group)) for group in dims[:2])
    moved = Groups(next(firsts), next(firsts), dims.closure)
    carries, ys = _with_batches(step, types, moved, batch.randomness)
    if step.repeat is Repeat.WHILE and carries[0]:
        return _until_all_have_stopped(run, dims, batch)
    mapped = Groups(
        [
            _with_a_batch(carry, dim, batch.size) if flag else carry
            for carry, dim, flag in zip(given.carries, dims.carries, carries)
        ],
        [x if dim is None else x.movedim(dim, 1) for x, dim in zip(given.xs, dims.xs)],
        [*given.closure, batch.marker()],
    )
    step = _batched(step, moved._replace(carries=_dims(carries)), ys, batch.randomness)
    found = [*_dims(carries), *(1 if flag else None for flag in ys)]
    return run_pure(step, control, mapped, noise), found


def rule(run: Run, dims: Dims, size: int) -> tuple[Tensors, Dims]:
    control_dim, noise_dim, *others = dims
    own, batch = run.given.like(others), Batch.of(size, noise_dim)
    if control_dim is None:
        return _over_a_batch(run, own, batch)

    def run_branch(given: Groups[Tensor]) -> Tensors:
        """One of a torch.cond. It runs if any element of the batch takes it."""
        whole = run._replace(control=run.control.any(), given=given)
        return _over_a_batch(whole, own._replace(carries=(0,) * len(given.carries)), batch)[0]

    return _where_taken(run.control, run.given, own, size, run_branch)
