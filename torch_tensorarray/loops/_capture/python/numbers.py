"""Makes the 0-d tensors that stand for numbers behave as those would in the plain loop.

They are the Python numbers of the carry, what is computed from those alone, and NumPy's scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.dynamo import Frame, TensorVariable, VariableTracker, fake_of
from ...._tracing.tracer import for_real
from ..._carry import cannot_roll
from ..._plain import NUMBER_DTYPES
from ..._step.checks import CHECKED_OPERATORS, check_arithmetic

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{name: name for name in ("neg", "pos", "abs", "lshift", "rshift", "xor")},
    **{name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"},
    **{"and": "and_", "or": "or_"},
}
_WIDE = torch.bool, torch.int64, torch.float32, torch.float64


@torch.compiler.assume_constant_result
def _operator_of(name: str) -> tuple[str, bool] | None:
    """For a method of tensors: Python's operator, and whether it takes its operands reversed."""
    name = name.strip("_")
    if name in _OPERATORS:
        return _OPERATORS[name], False
    if name[:1] in ("i", "r") and name[1:] in _OPERATORS:
        return _OPERATORS[name[1:]], name[0] == "r"
    return None


def is_marked(variable: VariableTracker) -> bool:
    """Whether Dynamo's stand-in is one of these tensors."""
    variable = variable.unwrap()
    is_tensor = issubclass(type(variable), TensorVariable)
    return is_tensor and "stands_for_a_number" in variable.as_proxy().node.meta


def mark(variable: VariableTracker) -> VariableTracker:
    variable.as_proxy().node.meta["stands_for_a_number"] = True
    return variable


def number_type(variable: VariableTracker) -> type | None:
    """Python's type of a stand-in for any number."""
    if is_marked(variable):
        return type(like_a_number(fake_of(variable)))
    kind = None if variable.is_tensor() else variable.python_type()
    return kind if kind in NUMBER_DTYPES else None


def _mark(_: Frame, value: VariableTracker) -> None:
    mark(value)


def _is_marked(_: Frame, value: VariableTracker) -> bool:
    return is_marked(value)


def as_number(value: Tensor) -> Tensor:
    for_real(_mark, value)
    return value


def is_number(value: object) -> bool:
    is_a_scalar = is_dynamo_compiling() and isinstance(value, Tensor) and value.dim() == 0
    return is_a_scalar and for_real(_is_marked, value)


def like_a_number(number: Tensor) -> bool | int | float:
    """A Python number of the type that it stands for."""
    return 0.0 if number.is_floating_point() else False if number.dtype == torch.bool else 0


def tensor_for(value: Any, device: torch.device) -> Tensor:
    """Of a Python number, which may be a symbol. A tensor stays as it is."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (float, torch.SymFloat)):  # One that varies stays so only in arithmetic.
        return torch.ones((), dtype=torch.float64, device=device) * value  # type: ignore[operator]
    return torch.full((), value, dtype=NUMBER_DTYPES.get(type(value), torch.int64), device=device)


def _weakened(scalar: Tensor, other: Tensor) -> Tensor:
    """A 0-d tensor counts for more in type promotion than a number does."""
    if not scalar.is_floating_point():
        return scalar
    if other.is_floating_point() or other.is_complex():
        return scalar if other.dim() > 0 else scalar.to(other.dtype)
    return scalar.to(torch.get_default_dtype())


def numpy_operand(scalar: Any, other: object) -> Any:
    """Dynamo makes a 0-d array of a NumPy scalar."""
    if isinstance(scalar, np.ndarray) and scalar.ndim == 0 and isinstance(other, Tensor):
        return _weakened(torch.as_tensor(scalar), other)
    return scalar


def is_numpys(function: Callable[..., object], args: Any) -> bool:
    """Dynamo shows a mode NumPy's operators too, as methods of tensors."""
    has_a_tensor = any(isinstance(argument, Tensor) for argument in args)
    return not has_a_tensor and _operator_of(function.__name__) is not None


@torch.compiler.assume_constant_result
def _is_in_place(name: str) -> bool:
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def call_on_numpy(function: Callable[..., object], args: Any) -> Any:
    name, is_reversed = _operator_of(function.__name__)  # type: ignore[misc]
    if _is_in_place(function.__name__) and isinstance(args[0], np.ndarray) and args[0].ndim > 0:
        cannot_roll("the step edits a NumPy array in place")
    return getattr(operator, name)(*(args[::-1] if is_reversed else args))


def _widened(name: str, numbers: list[Any]) -> list[Any]:
    """Python divides in float64, and adds bools as integers."""
    if name == "truediv" or any(isinstance(number, float) for number in numbers):
        return [n.to(torch.float64) if isinstance(n, Tensor) else n for n in numbers]
    if name in ("and_", "or_", "xor"):
        return numbers
    return [n.long() if isinstance(n, Tensor) and n.dtype == torch.bool else n for n in numbers]


def call_with_numbers(function: Callable[..., object], args: Any) -> Any:
    """A number is never edited in place: `t += 1` leaves the old `t` as it was."""
    found = _operator_of(function.__name__) if any(is_number(a) for a in args) else None
    if found is None or len(args) > 2:
        return function(*args)
    name, operands = found[0], list(args[::-1] if found[1] else args)
    tensors = [a for a in args if isinstance(a, Tensor) and not is_number(a)]
    if not tensors:
        operands = _widened(name, operands)
        if name in CHECKED_OPERATORS:
            check_arithmetic(name, *operands)
        result = getattr(operator, name)(*operands)
        return as_number(result.clone() if name == "pos" else result)
    if tensors[0].dim() == 0 and tensors[0].dtype not in _WIDE:
        # With a dimension it decides the result's dtype, and the number keeps all its digits.
        wide = tensors[0][None]
        result = call_with_numbers(function, [wide if a is tensors[0] else a for a in args])
        return tensors[0] if result is wide else result[0]
    if not is_number(args[0]):
        return function(args[0], _weakened(args[1], args[0]))
    operands = [_weakened(a, tensors[0]) if is_number(a) else a for a in operands]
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
