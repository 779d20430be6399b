"""Finds what has to stand in for a call that is given a number in a tensor, or that makes one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...._torch.dynamo import Frame, VariableTracker, as_variable, call_traced, fake_of
from ...._tracing.tracer import LIBRARIES
from ..branches.paths import Paths
from ..errors.refusals import refuse_at
from . import number_calls
from .numbers import is_marked

VARYING_NUMBER = "a Python number that varies from step to step"
# These only hold their arguments, or come to Python's operators.
_HARMLESS = (
    abs,
    dict,
    enumerate,
    len,
    list,
    pow,
    reversed,
    slice,
    sum,
    tuple,
    zip,
    functools.partial,
)
_ON_SCALARS = [
    f for f in (*number_calls.CONVERSIONS, *number_calls.OF_NUMBERS) if f not in (min, max, divmod)
]
_BY_TYPE = isinstance, type, hasattr, callable, torch.is_tensor
_OPERATORS = "add sub mul div true_divide pow remainder floor_divide lt le gt ge eq ne".split()
_WEAK = [*_OPERATORS, *"clamp clamp_max clamp_min clip fill lerp masked_fill where".split()]
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_AT_AN_INDEX = "narrow", "select"
# With the place of the value among their arguments.
_FILLING = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 0}
_FILLING |= {"full": 1, "full_like": 1, "new_full": 1}


def has_a_number(variable: VariableTracker) -> bool:
    variable = variable.unwrap()
    inner = vars(variable).get("items")
    inner = list(inner.values()) if isinstance(inner, dict) else inner
    return is_marked(variable) or (isinstance(inner, list) and any(map(has_a_number, inner)))


def runs_users_code(frame: Frame) -> bool:
    return not frame.f_code.co_filename.startswith(LIBRARIES)


def _callee(function: VariableTracker) -> tuple[Any, VariableTracker | None, str]:
    """The Python object if there is one, the object whose method it is, and its name."""
    fields = vars(function)
    real = fields.get("fn", fields.get("value"))
    name = fields.get("name") or fields.get("method_name") or getattr(real, "__name__", "")
    if real is None and "obj" not in fields and function.is_python_constant():
        real = function.as_python_constant()
        name = getattr(real, "__name__", "")
    return real, fields.get("obj") if real is None else None, str(name)


def _is_among(function: object, table: Any) -> bool:
    return any(function is known for known in table)


def _is_traced_as_python(real: object, owner: VariableTracker | None, name: str) -> bool:
    if owner is not None:  # A method of a container, or of an object that Dynamo knows.
        return name in ("append", "extend", "_replace") or (
            name == "apply" and not owner.is_tensor()
        )
    if isinstance(real, type) and issubclass(real, Exception):
        return True
    module = str(getattr(real, "__module__", None) or "builtins").partition(".")[0]
    return real is None or module not in ("torch", "numpy", "builtins", "math", "random")


def _stand_in(frame: Frame, function: VariableTracker, args: Any, kwargs: Any) -> Any:
    """The function and first arguments that replace this call. None leaves it to Dynamo."""
    real, owner, name = _callee(function)
    is_a_method = owner is not None and owner.realize().is_tensor()
    if is_a_method and not args and name in ("item", "tolist"):
        is_scalar = name == "item" or fake_of(owner).dim() == 0  # type: ignore[union-attr]
        return (number_calls.item, owner) if is_scalar else None
    if _is_among(real, number_calls.CONVERSIONS) and len(args) == 1 and not kwargs:
        return number_calls.CONVERSIONS[real] if args[0].realize().is_tensor() else None
    is_torchs = is_a_method or (real is not None and getattr(torch, name, None) is real)
    if is_torchs and name in ("allclose", "equal"):
        comparison = number_calls.equal if name == "equal" else number_calls.all_close
        return (comparison, owner) if is_a_method else (comparison,)
    has_numbers = any(map(has_a_number, [*args, *kwargs.values()]))
    if _is_among(real, number_calls.OF_NUMBERS) and not kwargs:
        if has_numbers or (len(args) > 1 and any(arg.realize().is_tensor() for arg in args)):
            return number_calls.OF_NUMBERS[real]
    if not has_numbers or _is_among(real, _HARMLESS) or _is_among(real, vars(operator).values()):
        return None
    if _is_among(real, _BY_TYPE):
        return (number_calls.by_type, function) if is_marked(args[0]) else None
    if is_torchs:
        return _for_torch(frame, function, owner if is_a_method else None, name, args, kwargs)
    if not _is_traced_as_python(real, owner, name):
        refuse_at(frame, f"it passes {VARYING_NUMBER} to {name or 'a function'}")
    return None


def _for_torch(
    frame: Frame,
    function: VariableTracker,
    owner: VariableTracker | None,
    name: str,
    args: Any,
    kwargs: Any,
) -> Any:
    """As `_stand_in`, for one of torch's functions or methods that is given numbers."""
    numbered = [key for key, arg in (*enumerate(args), *kwargs.items()) if has_a_number(arg)]
    operands, kind = args if owner is None else [owner, *args], name.rstrip("_")
    if numbered == [_FILLING.get(name)] and "requires_grad" not in kwargs:
        return number_calls.filled, function, _FILLING[name]
    if numbered == [_SCALES.get(kind)] and len(operands) == (2 if "alpha" in numbered else 3):
        return number_calls.scaled, function, numbered[0]
    is_binary = len(operands) == 2 and len(numbered) == 1 and not kwargs
    if kind in _OPERATORS and is_binary and all(v.realize().is_tensor() for v in operands):
        return None  # The step's mode sees to that.
    if kind in _WEAK and "alpha" not in numbered:
        return number_calls.weakly, function, owner, kind
    if not (name in _AT_AN_INDEX and numbered == [2 if owner is None else 1]):
        refuse_at(frame, f"it passes {VARYING_NUMBER} to {name}")
    return None


def _is_a_numpy_scalar(variable: VariableTracker) -> bool:
    is_an_array = type(variable.realize()).__name__ == "NumpyNdarrayVariable"
    return is_an_array and fake_of(variable).dim() == 0


def intercepted_call(
    frame: Frame, usual: Any, function: VariableTracker, args: Any, kwargs: Any
) -> None:
    function, paths, has_numpy = function.realize(), Paths.of(frame.output), False
    if runs_users_code(frame) and _is_among(_callee(function)[0], _ON_SCALARS):
        if has_numpy := any(map(_is_a_numpy_scalar, args)):
            args = [
                call_traced(frame, number_calls.from_numpy, a) if _is_a_numpy_scalar(a) else a
                for a in args
            ]
    if (
        (paths or has_numpy)
        and runs_users_code(frame)
        and (found := _stand_in(frame, function, args, kwargs))
    ):
        function, *first = (as_variable(frame, value) for value in found)
        args = [*first, *args]
    if paths is None:
        return usual(frame, function, args, kwargs)
    is_plain = type(function).__name__ in _PLAIN_FUNCTIONS
    paths.callers |= {frame} if is_plain else set()
    try:
        usual(frame, function, args, kwargs)
    finally:
        paths.callers.discard(frame)
    cached = vars(function).get("wrapper_obj")
    if hasattr(cached, "cache_info") and runs_users_code(frame):
        owner = vars(function).get("obj")
        _check_cached(frame, cached, args if owner is None else [owner, *args], kwargs)


def _check_cached(frame: Frame, function: Callable[..., object], args: Any, kwargs: Any) -> None:
    """Dynamo has gone around the cache, whose value may be older than what it was made of."""
    result, given = frame.stack[-1], [v.realize() for v in (*args, *kwargs.values())]
    is_same = result.is_python_constant()
    if is_same and all(v.is_python_constant() or (v.source and "value" in vars(v)) for v in given):
        real = [v.as_python_constant() if v.is_python_constant() else v.value for v in given]
        kept = function(*real[: len(args)], **dict(zip(kwargs, real[len(args) :])))
        is_same = repr(kept) == repr(result.as_python_constant())
    if not is_same:
        refuse_at(frame, "it calls a function with lru_cache, which has to return the same object")


_PLAIN_FUNCTIONS = "UserFunctionVariable", "UserMethodVariable", "NestedUserFunctionVariable"
