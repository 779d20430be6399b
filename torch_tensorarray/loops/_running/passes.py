"""Runs a plan's forward or backward pass on real tensors, and allocates its results."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._native import binding
from .._compiler import Plan
from .._compiler.ir.instructions import Program
from .._compiler.ir.steps import BackwardStep, LoweredLoop
from .._compiler.ir.values import Type
from .._errors import too_large
from .loading import Executable

_executables: "weakref.WeakKeyDictionary[Program, Executable]" = weakref.WeakKeyDictionary()


def sizes_of(loop: LoweredLoop, inputs: Sequence[Any]) -> list[Any]:
    """The values of the loop's symbols, from its flat inputs."""
    # A branch's control is a flag.
    return [(*inputs[position].shape, 0)[0] for position in loop.symbols.values()]


def allocate(loop: LoweredLoop, types: Sequence[Type], sizes: list[Any]) -> list[Tensor]:
    symbols = dict(zip(loop.symbols, sizes))
    try:
        return [type.empty(symbols) for type in types]
    except RuntimeError as error:
        raise too_large(error, sizes[0]) from None


def run(plan: Plan, step: BackwardStep | None, operands: Sequence[Tensor | None]) -> list[Tensor]:
    """The backward pass of that step, or without one the forward pass."""
    program = plan.program(step)
    executable = _executables.get(program)
    if executable is None:
        executable = _executables[program] = Executable(program)
    sizes = sizes_of(plan.loop, operands)
    results = allocate(plan.loop, plan.loop.result_types(step), sizes)
    binding.prepare_to_fill(results)
    executable.run([*operands, *results], sizes)
    return results
