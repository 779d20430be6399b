"""Turns a task for one step into instructions for a whole chunk of steps."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..ir.instructions import AtenCall, Body, Instruction, Linalg, Map, Matmul
from ..ir.sizes import Size
from ..ir.steps import Task
from ..ir.values import Buffer, View
from ..lower.aten import is_pointwise
from ..lower.prepared import is_a_draw

Varies = Callable[[Buffer], bool]


def _stacked(view: View, count: Size, varies: Varies) -> View:
    """With the steps in a new first dimension. A value that varies has a row for each."""
    return view.unsqueeze(0, count, view.buffer.numel if varies(view.buffer) else 0)


def _joined(view: View, dim: int, count: Size, varies: Varies) -> View | None:
    """With the steps joined along `dim`, which needs each step to start where the last ended."""
    step = view.buffer.numel if varies(view.buffer) else 0
    shape, strides = list(view.shape), list(view.strides)
    if shape[dim] == 1:
        strides[dim] = step
    if strides[dim] * shape[dim] != step:
        return None
    shape[dim] *= count
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def _matmul(matmul: Matmul, count: Size, varies: Varies) -> Matmul | None:
    result, a, b, addend = matmul.result, matmul.a, matmul.b, matmul.addend
    if not varies(result.buffer):  # A sum over the steps, which lengthen its inner dimension.
        left, right = _joined(a, 2, count, varies), _joined(b, 1, count, varies)
        return replace(matmul, a=left, b=right) if left and right else None
    rows = [_joined(view, 1, count, varies) for view in (result, a, addend or result)]
    if varies(b.buffer) or not (rows[0] and rows[1] and rows[2]):
        return None
    return replace(matmul, result=rows[0], a=rows[1], addend=addend and rows[2])


def _pointwise_call(call: AtenCall, count: Size, varies: Varies) -> AtenCall | None:
    views, is_copy = call.views(), call.op is torch.ops.aten.copy_.default
    changing = [view for view in views if varies(view.buffer)]
    if not (is_copy or is_pointwise(call.op)) or len(call.writes()) != 1:
        return None
    if call.writes()[0] not in changing or len({view.device for view in changing}) > 1:
        return None
    # With a dimension more, a 0-d tensor would count for more in type promotion.
    if not (is_copy or len({v.dtype for v in views}) == 1 or all(v.shape for v in changing)):
        return None
    rank = max(len(view.shape) for view in views)

    def for_all_steps(view: View) -> View:
        if not view.shape and view not in changing:
            return view
        # Not every operator broadcasts over the steps, so a fixed tensor is expanded too.
        return _stacked(view.expand((1,) * (rank - len(view.shape)) + view.shape), count, varies)

    return call.with_views(for_all_steps)


def _for_all_steps(instruction: Instruction, count: Size, varies: Varies) -> Instruction | None:
    if isinstance(instruction, Map):
        return instruction.with_views(lambda view: _stacked(view, count, varies))
    if isinstance(instruction, Matmul):
        return _matmul(instruction, count, varies)
    if is_a_draw(instruction):
        return instruction.with_views(lambda view: _stacked(view.select(0, 0), count, varies))
    if isinstance(instruction, AtenCall):
        return _pointwise_call(instruction, count, varies)
    if isinstance(instruction, Linalg):
        if all(_joined(view, 0, count, varies) for view in instruction.views()):
            return instruction.with_views(lambda view: _joined(view, 0, count, varies) or view)
    return None


def for_all_steps(task: Task, count: Size, varies: Varies) -> Body | None:
    """None if the task has to go step by step."""
    if task.stays_in_the_step:
        return None
    instructions = [_for_all_steps(instruction, count, varies) for instruction in task.instructions]
    return None if None in instructions else instructions  # type: ignore[return-value]
