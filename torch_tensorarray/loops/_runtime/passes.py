"""Runs a plan's forward or backward pass on real tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compiler import Plan
from .._compiler.ir.steps import BackwardStep, LoweredLoop
from .._compiler.ir.values import Type
from .loading import Executable


def sizes_of(loop: LoweredLoop, inputs: Sequence[Any]) -> list[int]:
    """The values of the loop's symbols, from its flat inputs."""
    # A branch's control is a flag.
    return [(inputs[position].shape or (0,))[0] for position in loop.symbols.values()]


def sized(loop: LoweredLoop, types: Sequence[Type], inputs: Sequence[Tensor | None]) -> list[Type]:
    """Those types as they are for these flat inputs."""
    symbols = dict(zip(loop.symbols, sizes_of(loop, inputs)))
    return [type.with_values(symbols) for type in types]


def run(
    plan: Plan, step: BackwardStep | None, operands: Sequence[Tensor | None], saves: bool = True
) -> list[Tensor]:
    """The backward pass of that step, or without one the forward pass."""
    program = plan.program(step, saves)
    if program.executable is None:
        program.executable = Executable(program)
    return program.executable.run(operands, sizes_of(plan.loop, operands))
