"""The target that generates C++."""

import functools
import math
from collections.abc import Sequence

import torch

from ...._native import binding, recipe
from ..ir.instructions import (
    Algorithm,
    Body,
    Fault,
    HostCode,
    Instruction,
    Kernel,
    Linalg,
    Map,
    Matmul,
    walk,
)
from ..ir.operators import REGISTER_DTYPES, Cost, Op
from ..ir.sizes import are_fixed, most, most_in_a_typical_step, typical
from ..ir.values import Buffer
from . import toolchain
from .cpu_source import MOST_LOCAL_BYTES, CpuWriter, tile_vectors
from .cpu_vectors import is_scalar
from .source import Functions
from .target import ProductShape, Target, tried_or_warn

# Beyond these, ATen's faster code makes up for the cost of calling it.
_MOST_ELEMENTS_BY_LANE = 128
_LARGEST_MATRIX = 16  # For linear algebra.
_LONGEST_ROWS = {Algorithm.SORT: 64, Algorithm.SELECT: 1024}
_MOST_ELEMENTS_IN_ROWS = 2**16  # ATen would share more among its threads.
_MOST_MULTIPLY_ADDS = 2**19
# ATen lays its second factor out anew in each call, which we do once for a loop. With more rows
# than these, that no longer matters.
_MOST_REUSED_WEIGHTS, _MOST_ROWS_FOR_REUSED_WEIGHTS = 2**22, 64
# Our sums are running ones, whose rounding error grows with their length. Each lane has its own.
LONGEST_FLOAT_SUM, _LONGEST_REDUCTION = 2**10, 2**16
# A step has too few elements to fill a vector below this, and enough rows for a matmul above it.
_FEW_ELEMENTS, _MANY_ROWS = 8, 128
_LONGEST_SHORT_ROW = 9  # Longer ones fill enough of a vector.


def _is_short_enough(map: Map) -> bool:
    reduced = map.reduced_dims()
    length = most_in_a_typical_step(math.prod(map.shape[dim] for dim in reduced))
    if map.combine is not Op.ADD or map.result.dtype.to_real() is not torch.float32:
        return length <= _LONGEST_REDUCTION
    rows = [
        most_in_a_typical_step(map.shape[d]) for d in reduced if map.operands[0].strides[d] == 1
    ]
    return length <= LONGEST_FLOAT_SUM * min(max(rows, default=1), 16)


def extra_headers(kernels: Sequence[Instruction]) -> list[str]:
    selects = any(getattr(i, "algorithm", None) is Algorithm.SELECT for i in walk(kernels))
    return ["selection.h"] * selects


class Cpu(Target):
    tile_bytes = 2**15

    def __init__(self, instruction_set: toolchain.InstructionSet) -> None:
        self.instruction_set = instruction_set
        self.flags = [*toolchain.FLAGS, *instruction_set.flags, *recipe.extra_flags()]

    def takes(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Linalg):
            if not instruction.lengths:
                return max(instruction.parameters[:2]) <= _LARGEST_MATRIX
            longest = _LONGEST_ROWS.get(instruction.algorithm)
            if longest is not None and most(instruction.lengths[0]) > longest:
                return False
            return typical(instruction.results[0].numel) <= _MOST_ELEMENTS_IN_ROWS
        assert isinstance(instruction, Map)
        op, result = instruction.op, instruction.result
        if op.cost is Cost.ONE_LANE or (op is Op.ERF and result.dtype is torch.float64):
            return typical(result.numel) <= _MOST_ELEMENTS_BY_LANE
        return _is_short_enough(instruction)

    def multiplies(self, shape: ProductShape, dtype: torch.dtype, reuses_b: bool) -> bool:
        if not REGISTER_DTYPES.get(dtype, torch.bool).is_floating_point:
            return False
        batch, rows, depth, columns = map(typical, shape)
        if not self.instruction_set.flags:  # ATen's library still uses the widest vectors.
            return batch * rows * depth * columns <= _MOST_MULTIPLY_ADDS // 16
        # For half precision, ATen may have instructions that we do not use.
        most_weights = _MOST_REUSED_WEIGHTS // (1 if dtype.itemsize > 2 else 32)
        has_few_rows = (
            rows <= _MOST_ROWS_FOR_REUSED_WEIGHTS and batch * depth * columns <= most_weights
        )
        return rows * depth * columns <= _MOST_MULTIPLY_ADDS or (reuses_b and has_few_rows)

    def convolves(self, channel_pairs: int, multiply_adds: int, width: int) -> bool:
        idle = max(self.instruction_set.vector_bytes // 4 / width, 1)
        is_small = multiply_adds * idle <= 2 * _MOST_MULTIPLY_ADDS
        return is_small or super().convolves(channel_pairs, multiply_adds, width)

    def panel_width(self, dtype: torch.dtype) -> int:
        return (
            tile_vectors(self.instruction_set) * self.instruction_set.vector_bytes // dtype.itemsize
        )

    def wants_rows_innermost(self, rows: int, pitch: int, dtype: torch.dtype) -> bool:
        lanes = self.instruction_set.vector_bytes // max(dtype.itemsize, 4)
        return 1 < pitch <= _LONGEST_SHORT_ROW and rows >= max(2 * lanes, 4 * pitch)

    def gains_by_batching(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Map):
            is_small = typical(instruction.result.numel) < _FEW_ELEMENTS
            return is_small and instruction.op.cost is Cost.SLOW
        if isinstance(instruction, Matmul) and instruction.is_compiled:
            is_sum = instruction.addend == instruction.result
            return typical(instruction.a.shape[2 if is_sum else 1]) < _MANY_ROWS
        return super().gains_by_batching(instruction)

    def can_fuse(self, nest: list[Map], map: Map) -> bool:
        """A map that has no vector form would take that of the others away."""
        return typical(map.result.numel) < 4 or is_scalar(nest[0]) == is_scalar(map)

    def can_launch(self, body: Body) -> bool:
        return True

    def shares(self, buffer: Buffer) -> bool:
        return not are_fixed(buffer.nbytes) or buffer.nbytes > MOST_LOCAL_BYTES

    def compile(self, kernels: list[Kernel], private: set[Buffer], faults: list[Fault]) -> None:
        functions, names = Functions(), [f"kernel{n}" for n in range(len(kernels))]
        lines = [
            line
            for kernel, name in zip(kernels, names)
            for line in CpuWriter(functions, faults, self.instruction_set).kernel(
                kernel, name, private
            )
        ]
        library = self.load([*functions.lines(), *lines], extra_headers(kernels))
        for kernel, name in zip(kernels, names):
            kernel.code = HostCode(library, name)

    def load(self, lines: list[str], headers: Sequence[str] = ()) -> binding.KernelLibrary:
        opening = [f'#include "prelude/{header}"' for header in ("cpu.h", *headers)]
        opening.append("namespace tensorarray::prelude {")
        return toolchain.load("\n".join([*opening, *lines, "}\n"]), self.flags)


@functools.cache
def _working_target() -> Cpu | None:
    target = Cpu(toolchain.instruction_set())
    return target if tried_or_warn(lambda: target.load([])) else None


def find(device: torch.device) -> Cpu | None:
    return _working_target()
