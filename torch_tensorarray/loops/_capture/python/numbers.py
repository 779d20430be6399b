"""Makes the 0-d tensors that stand for numbers behave as those would in the plain loop.

They are the Python numbers of the carry, what is computed from those alone, and NumPy's scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._torch.dynamo import (
    ComptimeContext,
    VariableTracker,
    comptime,
    dynamo_frame,
    dynamo_variable,
)
from ..._step.checks import CHECKED_OPERATORS, check_arithmetic

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{name: name for name in ("neg", "pos", "abs", "lshift", "rshift", "xor")},
    **{name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"},
    **{"and": "and_", "or": "or_"},
}


@torch.compiler.assume_constant_result
def _operator_of(name: str) -> tuple[str, bool] | None:
    """For a method of tensors: Python's operator, and whether it takes its operands reversed."""
    name = name.strip("_")
    if name in _OPERATORS:
        return _OPERATORS[name], False
    if name[:1] in ("i", "r") and name[1:] in _OPERATORS:
        return _OPERATORS[name[1:]], name[0] == "r"
    return None


def _marks(context: ComptimeContext) -> dict[str, Any]:
    return dynamo_variable(context, "value").as_proxy().node.meta


def _mark(context: ComptimeContext) -> None:
    _marks(context)["stands_for_a_number"] = True


def _look_for_mark(context: ComptimeContext) -> None:
    frame, is_marked = dynamo_frame(context), "stands_for_a_number" in _marks(context)
    frame.symbolic_locals["is_marked"] = VariableTracker.build(frame, is_marked)


def as_number(value: Tensor) -> Tensor:
    comptime(_mark)
    return value


def _is_number(value: object) -> bool:
    is_marked = False
    if isinstance(value, Tensor) and value.dim() == 0:
        comptime(_look_for_mark)
    del value  # Dynamo forgets a variable that no later line names.
    return is_marked


def _weakened(scalar: Tensor, other: Tensor) -> Tensor:
    """A 0-d tensor counts for more in type promotion than a number does."""
    if not scalar.is_floating_point() or other.is_complex():
        return scalar
    if other.is_floating_point():
        return scalar if other.dim() > 0 else scalar.to(other.dtype)
    return scalar.to(torch.get_default_dtype())


def numpy_operand(scalar: Any, other: object) -> Any:
    """Dynamo makes a 0-d array of a NumPy scalar."""
    if isinstance(scalar, np.ndarray) and scalar.ndim == 0 and isinstance(other, Tensor):
        return _weakened(torch.as_tensor(scalar), other)
    return scalar


def _widened(name: str, numbers: list[Any]) -> list[Any]:
    """Python divides in float64, and adds bools as integers."""
    if name == "truediv" or any(isinstance(number, float) for number in numbers):
        return [n.to(torch.float64) if isinstance(n, Tensor) else n for n in numbers]
    if name in ("and_", "or_", "xor"):
        return numbers
    return [n.long() if isinstance(n, Tensor) and n.dtype == torch.bool else n for n in numbers]


def call_with_numbers(function: Callable[..., Any], args: Any) -> Any:
    """A number is never edited in place: `t += 1` leaves the old `t` as it was."""
    found = _operator_of(function.__name__) if any(_is_number(a) for a in args) else None
    if found is None or len(args) > 2:
        return function(*args)
    name, operands = found[0], list(args[::-1] if found[1] else args)
    tensors = [a for a in args if isinstance(a, Tensor) and not _is_number(a)]
    if not tensors:
        operands = _widened(name, operands)
        if name in CHECKED_OPERATORS:
            check_arithmetic(name, *operands)
        result = getattr(operator, name)(*operands)
        return as_number(result.clone() if name == "pos" else result)
    if not _is_number(args[0]):
        return function(args[0], _weakened(args[1], args[0]))
    operands = [_weakened(a, tensors[0]) if _is_number(a) else a for a in operands]
    return getattr(operator, name)(*operands)


def marked(carries: list[Tensor], places: tuple[int, ...]) -> list[Tensor]:
    return [as_number(carry) if n in places else carry for n, carry in enumerate(carries)]


def in_their_dtypes(old: list[Tensor], new: list[Tensor], places: tuple[int, ...]) -> list[Tensor]:
    """A float that the step has added a tensor to goes on in float64."""
    new = list(new)
    for place in places:
        if old[place].is_floating_point() and new[place].is_floating_point():
            new[place] = new[place].to(old[place].dtype)
    return new
