"""The CPU's target for a frozen function, whose code has to do without ATen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..ir.instructions import Fault, Instruction, Kernel, Linalg, Program
from ..ir.operators import REGISTER_DTYPES
from ..ir.sizes import Size, most_in_a_typical_step
from .cpu import LONGEST_FLOAT_SUM, Cpu, extra_headers
from .cpu_source import CpuWriter
from .source import Functions, Lines
from .target import ProductShape
from .toolchain import BASELINE, INSTRUCTION_SETS, InstructionSet

_LARGEST_MATRIX, _LONGEST_SELECTION = 256, 2**16
_MOST_STACK_BYTES = 2**14  # WebAssembly has 64 kB in all.


class Standalone(Cpu):
    """It takes all that it can, even where ATen is faster.

    Weights get the layout for the widest vectors, which suits the others too. So what is saved does
    not depend on the machine that saves it.
    """

    def __init__(self, instruction_set: InstructionSet) -> None:
        super().__init__(instruction_set)
        self.widest = Cpu(INSTRUCTION_SETS[0])

    def takes(self, instruction: Instruction) -> bool:
        if not isinstance(instruction, Linalg):
            return True
        largest = _LONGEST_SELECTION if instruction.lengths else _LARGEST_MATRIX
        return max(instruction.parameters, default=0) <= largest

    def multiplies(self, shape: ProductShape, dtype: torch.dtype, reuses_b: bool) -> bool:
        return REGISTER_DTYPES.get(dtype, torch.bool).is_floating_point

    def convolves(self, channel_pairs: int, multiply_adds: int, width: int) -> bool:
        return True

    def sums_in_double(self, length: Size) -> bool:
        return most_in_a_typical_step(length) > LONGEST_FLOAT_SUM

    def panel_width(self, dtype: torch.dtype) -> int:
        return self.widest.panel_width(dtype)

    def wants_rows_innermost(self, rows: int, pitch: int, dtype: torch.dtype) -> bool:
        return self.widest.wants_rows_innermost(rows, pitch, dtype)


class _Writer(CpuWriter):
    """For one thread, with a small stack."""

    has_threads = False
    most_stack_bytes = _MOST_STACK_BYTES


class WrittenKernels(NamedTuple):
    headers: list[str]  # Of csrc/prelude.
    lines: Lines
    by_program: list[tuple[list[Kernel], list[str]]]  # Each kernel has its arguments, and a name.
    faults: list[Fault]


def write_kernels(programs: Sequence[Program]) -> WrittenKernels:
    """For each width of vectors, among which the user's compiler chooses."""
    lines: Lines = []
    for number, instruction_set in enumerate([*INSTRUCTION_SETS, BASELINE]):
        functions, faults, own = Functions(), list[Fault](), []
        by_program: list[tuple[list[Kernel], list[str]]] = []
        for program in programs:
            kernels = [
                replace(kernel, buffers=[]) for kernel in program.body if isinstance(kernel, Kernel)
            ]
            names = [f"kernel{len(by_program)}_{n}" for n in range(len(kernels))]
            for kernel, name in zip(kernels, names):
                writer = _Writer(functions, faults, instruction_set)
                own += writer.kernel(kernel, name, program.private)
            by_program.append((kernels, names))
        test = instruction_set.test
        lines.append(f"#{'elif' if number else 'if'} {test}" if test else "#else")
        lines += [*functions.lines(), *own]
    headers = ["standalone.h", *extra_headers([k for p in programs for k in p.body])]
    return WrittenKernels(headers, [*lines, "#endif"], by_program, faults)
