"""Rules for ATen's elementwise operators. They follow its formulas, and round once, as it does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._torch.dispatch import OpOverload
from ..ir.operators import REGISTER_DTYPES, Op
from ..ir.sizes import Polynomial
from .terms import (
    RULES,
    Builder,
    Operand,
    Scalar,
    Term,
    apply,
    exp,
    fits,
    function_of,
    log,
    log1p,
    maximum,
    minimum,
    require,
    rule,
    sqrt,
    where,
)

aten = torch.ops.aten
tanh, sigmoid, erf, floor = map(function_of, (Op.TANH, Op.SIGMOID, Op.ERF, Op.FLOOR))


def _promoted(
    builder: Builder, argument: object, dtype: torch.dtype, keeps_bools: bool = False
) -> Any:
    """An argument as an operator sees it that computes a result of that dtype."""
    require(dtype in REGISTER_DTYPES)
    if isinstance(argument, Polynomial):
        require(fits(argument, dtype))
        argument = builder.number(argument, torch.int64)
    if not isinstance(argument, Term):
        require(not isinstance(argument, (int, float, complex)) or fits(argument, dtype))
        return argument
    if dtype.is_floating_point:
        return argument.to(REGISTER_DTYPES[dtype])
    argument = argument.to(dtype)
    return argument.to(torch.int32) if dtype is torch.bool and not keeps_bools else argument


def promoting(function: Callable[..., object], mask: int | None = None, bools: bool = False) -> Any:
    """A rule whose tensors take the result's dtype, except the `mask`. It is given no builder."""

    def call(builder: Builder, *args: object, **kwargs: object) -> Any:
        def promoted(argument: object) -> object:
            return _promoted(builder, argument, builder.result.dtype, bools)

        given = [a if n == mask else promoted(a) for n, a in enumerate(args)]
        return function(*given, **{name: promoted(a) for name, a in kwargs.items()})

    return call


def pointwise(*operators: OpOverload, mask: int | None = None, bools: bool = False) -> Any:
    def register(function: Callable[..., object]) -> Any:
        RULES.update(dict.fromkeys(operators, promoting(function, mask, bools)))
        return function

    return register


def _overloads(name: str) -> list[OpOverload]:
    """Those of an operator that has one formula for tensors and for numbers."""
    packet = getattr(aten, name)
    names = ("default", "Tensor", "Scalar")
    return [getattr(packet, overload) for overload in names if overload in packet.overloads()]


def _is_float(x: Term) -> bool:
    return x.dtype.is_floating_point


def scaled(x: Term | complex, factor: complex) -> Any:
    return x if factor == 1 else x * factor


def _like(x: Term, number: Scalar) -> Term:
    return x.builder.number(number, x.dtype)


for _name in """
    abs acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 hypot
    lgamma log log10 log1p log2 maximum minimum mul neg sigmoid sin sinh sqrt tan tanh
    """.split():
    pointwise(*_overloads(_name))(function_of(Op[_name.upper()]))
for _op in (Op.CEIL, Op.FLOOR, Op.ROUND, Op.TRUNC):
    pointwise(getattr(aten, _op.name.lower()).default)(
        lambda x, op=_op: apply(op, x) if _is_float(x) else x
    )
pointwise(*_overloads("add"))(lambda a, b, alpha=1: a + scaled(b, alpha))
pointwise(*_overloads("sub"))(lambda a, b, alpha=1: a - scaled(b, alpha))
pointwise(*_overloads("rsub"))(lambda a, b, alpha=1: b - scaled(a, alpha))
pointwise(aten.div.Tensor, aten.div.Scalar)(function_of(Op.DIV))
pointwise(aten.reciprocal.default)(lambda x: 1 / x)
pointwise(aten.rsqrt.default)(lambda x: 1 / sqrt(x))
pointwise(aten.frac.default)(lambda x: x - apply(Op.TRUNC, x))
pointwise(aten.sign.default, aten.sgn.default)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
pointwise(aten.addcmul.default)(lambda x, a, b, value=1: x + scaled(a, value) * b)
pointwise(aten.addcdiv.default)(lambda x, a, b, value=1: x + scaled(a, value) / b)
pointwise(aten.where.self, mask=0, bools=True)(where)
pointwise(*_overloads("masked_fill"), mask=1, bools=True)(lambda x, mask, v: where(mask, v, x))
pointwise(aten.native_dropout_backward.default)(lambda gradient, kept, by: gradient * kept * by)
pointwise(aten.fmax.default)(lambda a, b: where(a.differs(a) | (b > a), b, a))
pointwise(aten.fmin.default)(lambda a, b: where(a.differs(a) | (b < a), b, a))


@pointwise(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Term, low: Operand | None = None, high: Operand | None = None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


pointwise(*_overloads("clamp_min"))(maximum)
pointwise(*_overloads("clamp_max"))(minimum)


@pointwise(aten.lerp.Tensor, aten.lerp.Scalar)
def _lerp(start: Term, end: Term, weight: Operand) -> Term:
    weight = weight if isinstance(weight, Term) else _like(start, weight)
    is_near_start = abs(weight) < 0.5
    factor = where(is_near_start, weight, weight - 1)
    return where(is_near_start, start, end) + factor * (end - start)


@pointwise(aten.nan_to_num.default)
def _nan_to_num(
    x: Term, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Term:
    if not _is_float(x):
        return x
    largest = torch.finfo(x.builder.result.dtype).max
    finite = where(x.equals(math.inf), largest if posinf is None else posinf, x)
    finite = where(x.equals(-math.inf), -largest if neginf is None else neginf, finite)
    return where(x.differs(x), nan or 0, finite)


@pointwise(aten.logaddexp.default)
def _logaddexp(a: Term, b: Term) -> Term:
    is_one_infinity = abs(a).equals(math.inf) & a.equals(b)
    return where(is_one_infinity, a, maximum(a, b) + log1p(exp(-abs(a - b))))


@pointwise(aten.xlogy.Tensor)
def _xlogy(x: Term, y: Term) -> Term:
    return where(x.equals(0) & y.equals(y), 0, x * log(y))


# Powers.


def integer_power(x: Term, exponent: int) -> Term:
    if exponent <= 1:
        return x if exponent else _like(x, 1)
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@pointwise(aten.pow.Tensor_Scalar)
def _pow(x: Term, exponent: float) -> Term:
    require(not isinstance(exponent, Term))
    if exponent in range(9):
        return integer_power(x, int(exponent))
    require(_is_float(x))
    if exponent in (-1, -2):
        return 1 / integer_power(x, int(-exponent))
    if abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    return apply(Op.POW, x, exponent)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _pow_of_tensor(base: Operand, exponent: Term) -> Term:
    require(_is_float(exponent))
    return apply(Op.POW, base, exponent)


# Division that rounds.


def _dividend(a: Any, b: Any) -> Term:
    """ATen takes a number in place of either tensor, as for `7 // x`."""
    require(isinstance(a, Term) or isinstance(b, Term))
    return a if isinstance(a, Term) else _like(b, a)


def _divisor(a: Term, b: Operand) -> Operand:
    """ATen raises at an integer's division by zero on the CPU, and does not on a GPU."""
    if not isinstance(b, Term):
        require(b != 0)
        return b
    if a.builder.device.type != "cpu":
        return b
    return a.builder.check_argument(b.differs(0), b, "ZeroDivisionError").to(b.dtype)


def _truncated_remainder(a: Term, b: Operand) -> tuple[Term, Operand]:
    """Also returns the divisor."""
    if _is_float(a):
        return apply(Op.FMOD, a, b), b
    b = _divisor(a, b)
    return apply(Op.MODULO, a, b), b


def _has_other_sign(remainder: Term, divisor: Any) -> Term:
    return remainder.differs(0) & (remainder < 0).differs(divisor < 0)


pointwise(aten.fmod.Tensor, aten.fmod.Scalar)(lambda a, b: _truncated_remainder(a, b)[0])


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar)
def _remainder(a: Term, b: Operand) -> Term:
    remainder, b = _truncated_remainder(a, b)
    return where(_has_other_sign(remainder, b), remainder + b, remainder)


@pointwise(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(a: Operand, b: Operand) -> Term:
    a = _dividend(a, b)
    remainder, b = _truncated_remainder(a, b)
    correction = _has_other_sign(remainder, b).to(a.dtype)
    if not _is_float(a):
        return apply(Op.QUOTIENT, a, b) - correction
    require(a.builder.result.dtype is a.dtype)  # In half precision, ATen rounds on the way.
    near = (a - remainder) / b - correction
    whole = floor(near) + (near - floor(near) > 0.5).to(a.dtype)
    signed = where(near.equals(0), apply(Op.COPYSIGN, 0, a / b), whole)
    return where((b if isinstance(b, Term) else _like(a, b)).equals(0), a / b, signed)


@pointwise(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Operand, b: Operand, rounding_mode: str | None) -> Term:
    a = _dividend(a, b)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if not _is_float(a):
        return apply(Op.QUOTIENT, a, _divisor(a, b))
    require(a.builder.result.dtype is a.dtype)
    return apply(Op.TRUNC, a / b)


# Comparisons, logic and bits.


def _for_promotion(x: Operand) -> Tensor | complex:
    if isinstance(x, Term):
        return torch.empty([0] * len(x.shape), dtype=x.view.dtype, device="meta")
    return 0 if isinstance(x, Polynomial) else x


def _comparing(op: Op, swapped: bool) -> Callable[..., Term]:
    def compare(builder: Builder, a: Term, b: Operand) -> Term:
        dtype = torch.result_type(_for_promotion(a), _for_promotion(b))
        b = b if isinstance(b, Term) else builder.number(b, dtype)
        a, b = (_promoted(builder, x.to(dtype), dtype) for x in (a, b))
        return apply(op, b, a) if swapped else apply(op, a, b)

    return compare


for _name, _mirror in {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}.items():
    _op = Op[_name.upper()]
    rule(getattr(aten, _mirror).Tensor, getattr(aten, _mirror).Scalar)(_comparing(_op, True))
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_comparing(_op, False))
for _name in ("and", "or", "xor"):
    _packet = getattr(aten, f"bitwise_{_name}")
    _operators = _packet.Tensor, _packet.Scalar, getattr(aten, f"logical_{_name}").default
    pointwise(*_operators, bools=True)(function_of(Op[_name.upper()]))
pointwise(aten.bitwise_not.default, aten.logical_not.default, bools=True)(lambda x: ~x)


@rule(aten.isnan.default)
def _isnan(builder: Builder, x: Term) -> Term:
    return x.differs(x)


@rule(aten.isinf.default)
def _isinf(builder: Builder, x: Term) -> Term:
    return abs(x).equals(math.inf) if _is_float(x) else builder.number(False, torch.bool)


def _shifting(op: Op) -> Callable[..., Term]:
    def shift(x: Term, count: Operand) -> Term:
        require(isinstance(count, int) and 0 <= count < 8 * x.builder.result.dtype.itemsize - 1)
        return apply(op, x, count)

    return shift


pointwise(aten.__lshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar)(_shifting(Op.SHIFT_LEFT))
pointwise(aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)(_shifting(Op.SHIFT_RIGHT))
