"""Decides when each task runs: once, once for a chunk of steps, or at every step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from ..._torch_private import tree_map_only
from .matmul_calls import aten_matmul_call
from .tasks import Call, Ref, Task, Value, with_inputs, with_users
from .terms import NoKernel, require

aten = torch.ops.aten
IsFixed = Callable[[Ref], bool]


@dataclass
class Phase:
    per_step: bool
    calls: list[Call]


@dataclass
class Schedule:
    setup: list[Call]
    phases: list[Phase]
    fixed: set[Value]  # The values that are the same at every step.


def _stretched(ref: Ref, dim: int) -> Ref:
    """With the steps joined along `dim`, which needs each step to start where the last ended."""
    strides = list(ref.strides)
    if ref.shape[dim] == 1:
        strides[dim] = ref.value.numel
    require(strides[dim] * ref.shape[dim] == ref.value.numel)
    return replace(ref, strides=tuple(strides), stretched=dim)


def _repeated(ref: Ref, rank: int) -> Ref:
    """The same for all steps, in a new first dimension before `rank` others."""
    padding = 1 + max(rank - len(ref.shape), 0)
    shape, strides = (1,) * padding + ref.shape, (0,) * padding + ref.strides
    return replace(ref, shape=shape, strides=strides, stretched=0)


def _stacked(ref: Ref, rank: int = 0) -> Ref:
    """With the steps in a new first dimension, before `rank` others."""
    return _stretched(_repeated(ref, rank), 0)


def _mapped(call: Call, change: Callable[[Ref], Ref]) -> Call:
    parts: Any = tree_map_only(Ref, change, (list(call.args), call.kwargs, list(call.results)))
    return Call(call.target, *parts)


def _batched_matmul(task: Task, is_fixed: IsFixed) -> list[Call]:
    (call,) = task.calls
    if call.is_kernel and call.device.type != "cpu":  # For many rows, cuBLAS is the faster.
        call = aten_matmul_call(*call.args)
    at = 1 if call.is_kernel else len(call.args) - 2
    a, b = call.args[at : at + 2]
    if task.kind == "matmul_sum":
        require(not is_fixed(a) and not is_fixed(b))
        return [
            replace(
                call,
                args=[*call.args[:at], _stretched(a, 1), _stretched(b, 0), *call.args[at + 2 :]],
            )
        ]
    require(is_fixed(b) and not is_fixed(a))

    def by_rows(ref: Ref) -> Ref:
        if not is_fixed(ref):
            return _stretched(ref, 0)
        if ref is b:
            return ref
        require(ref.strides[0] == 0 or ref.shape[0] == 1)  # A bias.
        return replace(ref, strides=(0, ref.strides[1]), stretched=0)

    return [_mapped(call, by_rows)]


def _batched(task: Task, is_fixed: IsFixed, fixed: set[Value]) -> list[Call] | None:
    """The task's calls for a whole chunk of steps at once, if that can be done and saves calls."""
    call = task.calls[0]
    try:
        if task.kind in ("matmul", "matmul_sum"):
            return _batched_matmul(task, is_fixed)
        require(not call.is_kernel)  # It has no overhead to save.
        if task.kind == "sum":
            total, addend = call.args
            require(not is_fixed(addend))
            part = Ref.new(total.type)
            fixed.add(part.value)
            summing = Call(
                aten.sum.IntList_out,
                [_stacked(addend), [0]],
                {"dtype": total.type.dtype, "out": part},
            )
            return [summing, Call(aten.add_.Tensor, [total, part])]
        if task.kind == "embedding":
            require(is_fixed(call.args[0]))
            return [_mapped(call, lambda ref: ref if is_fixed(ref) else _stacked(ref))]
        require(task.kind == "pointwise")
        refs = call.refs()
        # With a dimension more, a 0-d tensor would count for more in type promotion.
        require(
            call.target is aten.copy_.default
            or len({r.type.dtype for r in refs}) == 1
            or all(r.shape or is_fixed(r) for r in refs)
        )
        require(len({r.type.device for r in refs if not is_fixed(r)}) == 1)
        rank = max(len(ref.shape) for ref in refs)

        def for_all_steps(ref: Ref) -> Ref:
            if not is_fixed(ref):
                return _stacked(ref, rank)
            return _repeated(ref, rank) if ref.shape else ref  # Not every operator broadcasts.

        return [_mapped(call, for_all_steps)]
    except NoKernel:
        return None


def _gpu_rows(task: Task) -> int | None:
    """The rows of its kernels, since only equally many fuse. 0 for an operator; None on the CPU."""
    call = task.calls[0]
    if all(ref.type.device.type == "cpu" for ref in call.refs()):
        return None
    return call.args[0].shape[0] if call.is_kernel else 0


def schedule(
    tasks: list[Task],
    given: set[Value],
    stepped: set[Value],
    sums: set[Value],
    recurrent: set[Value],
) -> Schedule:
    """Sorts `tasks` into phases.

    Args:
        given: The inputs that are the same at every step.
        stepped: The inputs that are known for all steps beforehand.
        sums: The values that the steps update in place.
        recurrent: The results that the next step needs.
    """
    fixed = set(given)

    def is_fixed(ref: Ref) -> bool:
        return ref.value in fixed or ref.value.constant is not None

    def has_only(task: Task, known: set[Value]) -> bool:
        is_pure = task.kind != "effect" and sums.isdisjoint(task.writes)
        return is_pure and all(
            v in known or v in fixed or v.constant is not None for v in task.reads()
        )

    setup, rest = [], []
    for task in tasks:
        if has_only(task, set()) and recurrent.isdisjoint(task.writes):
            setup += task.calls
            fixed.update(task.writes)
        else:
            rest.append(task)
    fixed |= sums
    batches = {task: _batched(task, is_fixed, fixed) for task in rest}

    independent, known = set(), set(stepped)  # They need no carry.
    for task in rest:
        if has_only(task, known) and recurrent.isdisjoint(task.writes):
            independent.add(task)
            known.update(task.writes)
    optional, needed = set(), set(recurrent)  # No step needs them.
    for task in reversed(rest):
        if task.kind != "effect" and needed.isdisjoint(task.writes):
            optional.add(task)
        else:
            needed.update(task.reads())
    recurrence = {_gpu_rows(t) for t in rest if t not in independent and t not in optional}

    def gains_by_moving(task: Task) -> bool:
        """On a GPU, also what would split the recurrence's launch."""
        return batches[task] is not None or _gpu_rows(task) not in {None, *recurrence}

    before = with_inputs([task for task in rest if task in independent], gains_by_moving)
    after = with_users([t for t in rest if t in optional and t not in before], gains_by_moving)
    during = [task for task in rest if task not in before and task not in after]

    def hoisted(tasks: list[Task]) -> list[Phase]:
        groups = groupby(tasks, lambda task: (batches[task] is None, _gpu_rows(task)))
        return [
            Phase(per_step, [call for task in group for call in batches[task] or task.calls])
            for (per_step, _), group in groups
        ]

    steps = Phase(True, [call for task in during for call in task.calls])
    return Schedule(setup, [*hoisted(before), steps, *hoisted(after)], fixed)
