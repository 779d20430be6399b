"""Checks at each step of what the plain loop's Python would check, such as a division by zero."""

import builtins
import contextlib
import contextvars
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._torch.functorch import unwrapped
from ..._tracing import tracer
from .._errors import CANNOT_ROLL
from .library import define

_INT64_LIMIT = 2.0**63 - 4096  # With room for the rounding of an estimate in float64.
_OVERFLOWS = f"{CANNOT_ROLL}a Python int in the step outgrows int64; use compile=False"
WRONG_GUESS = "an inner loop takes more than one step"  # `roll` then traces the loop again.


_predicate = contextvars.ContextVar[Tensor | None]("predicate", default=None)


@contextlib.contextmanager
def only_where(predicate: Tensor) -> Iterator[None]:
    """The checks within fail only at the steps where that holds."""
    token = _predicate.set(predicate)
    try:
        yield
    finally:
        _predicate.reset(token)


def is_only_about_rolling(error: str, message: str) -> bool:
    """Whether the plain loop would go on where this check fails."""
    return message == WRONG_GUESS or (error == "RuntimeError" and message.startswith(CANNOT_ROLL))


def raise_error(error: str, message: str) -> NoReturn:
    raise getattr(builtins, error)(message)


def _check(is_fine: Tensor, error: str, message: str) -> None:
    if not is_fine.all():
        raise_error(error, message)


check = define("check(Tensor is_fine, str error, str message) -> ()", _check, lambda *_: None)


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def require(is_fine: Tensor | bool, error: str, message: str) -> None:
    """`error` is the name of one of Python's own exceptions."""
    if is_fine is True:
        return
    if (predicate := _predicate.get()) is not None:
        is_fine = is_fine | ~predicate
    is_fine = unwrapped(torch.as_tensor(is_fine))
    if tracer.is_exporting():
        tracer.require(is_fine, message)
    else:
        check(is_fine, error, message)


def _either(*conditions: Tensor | bool) -> Tensor | bool:
    """True, and no tensor, if that is known as the step is traced."""
    tensors = [condition for condition in conditions if isinstance(condition, Tensor)]
    if any(condition is True for condition in conditions) or not tensors:
        return any(condition is True for condition in conditions)
    return torch.stack(tensors).any() if len(tensors) > 1 else tensors[0]


def _is_integer(number: Tensor | float) -> bool:
    is_float = number.is_floating_point() if isinstance(number, Tensor) else type(number) is float
    return not is_float


def _check_power(base: Tensor | float, exponent: Tensor | float, are_integers: bool) -> None:
    message = "zero cannot be raised to a negative power"
    require(_either(base != 0, exponent >= 0), "ZeroDivisionError", message)
    if are_integers:
        message = f"{CANNOT_ROLL}an int to a negative power is a float; make the base a float"
        return require(exponent >= 0, "RuntimeError", message)
    message = f"{CANNOT_ROLL}a negative float to a fractional power is complex; use compile=False"
    require(_either(base >= 0, base != base, exponent % 1 == 0), "RuntimeError", message)
    infinite = [abs(number) == math.inf for number in (base, exponent)]
    is_fine = _either(abs(base**exponent) != math.inf, *infinite)
    require(is_fine, "OverflowError", "Numerical result out of range")


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def check_arithmetic(name: str, *operands: Tensor | float) -> None:
    """For one of Python's operators, on numbers of which some are kept in 0-d tensors."""
    given: list[Any] = [
        torch.zeros((), dtype=torch.int64, device="cpu") + n if isinstance(n, torch.SymInt) else n
        for n in operands
    ]
    are_integers = all(map(_is_integer, given))
    # A counter that moves by a small constant needs more steps to overflow than a loop can take.
    counts = name in ("add", "sub") and any(type(n) is int and abs(n) < 2**20 for n in given)
    if counts or name not in CHECKED_OPERATORS or (name in _GROWING and not are_integers):
        return
    first, *rest = numbers = [n.double() if isinstance(n, Tensor) else n for n in given]
    if name in ("truediv", "floordiv", "mod"):
        require(rest[0] != 0, "ZeroDivisionError", "division by zero")
    elif name == "sqrt":
        require(~(first < 0), "ValueError", "math domain error")
    elif name in ("sin", "cos"):
        require(abs(first) != math.inf, "ValueError", "math domain error")
    elif name == "pow":
        _check_power(first, rest[0], are_integers)
    elif name in ("lshift", "rshift"):
        require(rest[0] >= 0, "ValueError", "negative shift count")
    if are_integers and name in (*_GROWING, "pow", "lshift"):
        estimate = first * 2.0 ** rest[0] if name == "lshift" else getattr(operator, name)(*numbers)
        require(~(abs(estimate) > _INT64_LIMIT), "OverflowError", _OVERFLOWS)


_GROWING = "add", "sub", "mul"
CHECKED_OPERATORS = (*_GROWING, *"truediv floordiv mod pow lshift rshift sqrt sin cos".split())
