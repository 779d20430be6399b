"""Runs the instructions of a pass through ATen, after its generated code has failed to build.

Lowering again would not do, since the other pass may have run already, and fixed what is saved.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._library import define
from ..ir.instructions import (
    Algorithm,
    AtenCall,
    Body,
    FailedCheck,
    Fault,
    Linalg,
    Map,
    Matmul,
    Region,
)
from ..ir.interface import split
from ..ir.operators import REGISTER_DTYPES, Op, identity
from ..ir.values import POSITIONS, View

# The others have the names of torch's functions.
_FUNCTIONS: dict[Op, Any] = {
    Op.COPY: torch.clone,
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.SHIFT_LEFT: torch.bitwise_left_shift,
    Op.SHIFT_RIGHT: torch.bitwise_right_shift,
    Op.QUOTIENT: functools.partial(torch.div, rounding_mode="trunc"),
    Op.MODULO: torch.fmod,
}
_REDUCTIONS = {Op.ADD: "sum", Op.MUL: "prod", Op.MAXIMUM: "amax", Op.MINIMUM: "amin"}


def _positions(shape: Sequence[int], layout: Sequence[int], device: torch.device) -> Tensor:
    """Where each element of a view lies. Its strides may be negative, unlike a tensor's."""
    total = torch.full((), layout[0], dtype=torch.int64, device=device)
    for size, stride in zip(shape, layout[1:]):
        total = total.unsqueeze(-1) + stride * torch.arange(size, device=device)
    return total


def _memory(start: Tensor) -> Tensor:
    """All that lies from there to the end of its storage."""
    length = start.untyped_storage().nbytes() // start.itemsize - start.storage_offset()
    return start.as_strided([length], [1])


def _read(start: Tensor | None, positions: Tensor) -> Tensor:
    if start is None:
        return positions
    return _memory(start).to(positions.device)[positions].to(REGISTER_DTYPES[start.dtype])


def _run_map(
    result: Tensor,
    operands: list[Tensor | None],
    shape: list[int],
    layouts: list[int],
    scale: int,
    name: str,
    combines_by: str | None,
    resets: list[int] | None,
    fault: int,
) -> None:
    """Each view is its buffer's start and a layout: the offset, and then the strides.

    A reduction that does not accumulate first `resets` its result, which has that shape.
    """
    op, memory, combine = Op[name], _memory(result), combines_by and Op[combines_by]
    own, *others = split(layouts, [len(shape) + 1] * len(operands))
    places, *sources = (_positions(shape, layout, result.device) for layout in (own, *others))
    if op is Op.GATHER:
        index = _read(operands[1], sources[1])
        value = _read(operands[0], (sources[0] + index * scale)[index >= 0])
        value = value.new_zeros(shape).masked_scatter(index >= 0, value)
    elif op is Op.SCATTER:
        value, index = map(_read, operands, sources)
        value, places = value[index >= 0], (places + index * scale)[index >= 0]
    elif op is Op.CHECK:
        is_fine, value, *details = map(_read, operands, sources)
        if not is_fine.all():
            raise FailedCheck(fault, [int(seen[~is_fine][0]) for seen in (value, *details)])
    else:
        value = (_FUNCTIONS.get(op) or getattr(torch, name.lower()))(*map(_read, operands, sources))
    places, value = places.flatten(), value.flatten().to(result.dtype)
    if not combine:
        memory[places] = value
        return
    if resets is not None:
        memory[_positions(resets, own, result.device)] = identity(combine, result.dtype)
    memory.scatter_reduce_(0, places, value, _REDUCTIONS[combine])


def _run_linalg(
    results: list[Tensor], operands: list[Tensor], name: str, numbers: list[int]
) -> None:
    """`numbers` are the parameters of the algorithm's template."""
    algorithm, size = Algorithm[name], numbers[0]
    a, b = (operand.unflatten(1, (size, -1)) for operand in (operands[0], operands[-1]))
    found: Any
    if algorithm is Algorithm.LU_FACTOR:
        found = torch.linalg.lu_factor_ex(a)
    elif algorithm is Algorithm.CHOLESKY:
        found = torch.linalg.cholesky_ex(a)
    elif algorithm is Algorithm.LU_SOLVE:
        found = [torch.linalg.lu_solve(a, operands[1], b, adjoint=bool(numbers[2]))]
    else:
        is_upper, is_unit, transposes = map(bool, numbers[2:])
        a = a.mT if transposes else a
        found = [torch.linalg.solve_triangular(a, b, upper=is_upper, unitriangular=is_unit)]
    for result, value in zip(results, found):
        result.copy_(value.reshape(result.shape))


_map = define(
    "map(Tensor(a!) result, Tensor?[] operands, int[] shape, int[] layouts, int scale, str name, "
    "str? combines_by, int[]? resets, int fault) -> ()",
    _run_map,
)
_linalg = define(
    "linalg(Tensor(a!)[] results, Tensor[] operands, str name, int[] numbers) -> ()", _run_linalg
)


def _map_as_call(map: Map, faults: list[Fault]) -> AtenCall:
    views = map.views()
    result, *operands = (
        None if v.buffer is POSITIONS else View(v.buffer, (0,), (1,)) for v in views
    )
    layouts = [number for view in views for number in (view.offset, *view.strides)]
    kept = [1 if dim in map.reduced_dims() else size for dim, size in enumerate(map.shape)]
    resets = kept if map.is_reduction and not map.accumulates else None
    faults += [map.fault] if map.fault else []
    names = map.op.name, map.combine and map.combine.name
    arguments = [
        result,
        operands,
        [*map.shape],
        layouts,
        map.scale,
        *names,
        resets,
        len(faults) - 1,
    ]
    return AtenCall(_map, arguments, edits=[result])  # type: ignore[list-item]


def without_generated_code(body: Body, faults: list[Fault]) -> Body:
    """For a body that is not fused yet. Adds its checks to `faults`."""

    def by_aten(instruction: Any) -> Any:
        match instruction:
            case Map():
                return _map_as_call(instruction, faults)
            case Linalg(algorithm, parameters, results, operands):
                arguments = [[*results], [*operands], algorithm.name, list(map(int, parameters))]
                return AtenCall(_linalg, arguments, edits=[*results])
            case Matmul():
                return replace(instruction, is_compiled=False)
            case Region():
                return instruction.with_bodies(lambda part: list(map(by_aten, part)))
        return instruction

    return list(map(by_aten, body))
