"""Rules for operators on complex numbers, which generated code holds as pairs of reals.

Autograd has already put torch's conventions for their gradients into the graph. A rule for reals
seldom holds for them, if only for want of a conjugate, so those that do are listed here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..ir.operators import Op
from ..ir.sizes import quotient
from . import copies, indexing, reductions, sequences  # noqa: F401
from .pointwise import integer_power, promoting, scaled
from .terms import RULES, Builder, Operand, Term, apply, exp, log, maximum, require, sqrt, where

aten = torch.ops.aten

_AS_FOR_REALS = """
    _to_copy add addcmul cat clone constant_pad_nd copy cumprod cumsum diag_embed diagonal_backward
    dot embedding eq fill flip full full_like gather index index_add index_copy index_fill index_put
    index_select lift_fresh_copy masked_fill mul ne neg new_full prod repeat roll rsub
    scalar_tensor scatter scatter_add select_backward slice_backward stack sub sum trace tril triu
    where
    """.split()
COMPLEX_RULES: dict[object, Callable[..., Any]] = {
    op: function
    for op, function in RULES.items()
    if op.name().removeprefix("aten::").partition(".")[0] in _AS_FOR_REALS  # type: ignore[attr-defined]
}


def _rule(*operators: object, promotes: bool = False) -> Callable[[Any], Any]:
    """The function is given no builder."""

    def register(function: Callable[..., object]) -> Any:
        plain = promoting(function) if promotes else lambda _, *args: function(*args)
        COMPLEX_RULES.update(dict.fromkeys(operators, plain))
        return function

    return register


def _parts(z: Term) -> tuple[Term, Term]:
    require(z.dtype.is_complex)
    return apply(Op.REAL, z), apply(Op.IMAG, z)


@_rule(aten.complex.default)
def _pair(real: Operand, imaginary: Operand) -> Term:
    return apply(Op.COMPLEX, real, imaginary)


@_rule(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def _conjugate(z: Term) -> Term:
    real, imaginary = _parts(z)
    return _pair(real, -imaginary)


_rule(aten.vdot.default)(lambda a, b: (_conjugate(a) * b).sum([0]))
_rule(aten.angle.default)(lambda z: apply(Op.ATAN2, *_parts(z)[::-1]))
_rule(aten.view_as_complex.default)(
    lambda x: _pair(*(x.viewed(x.view.select(-1, n)) for n in (0, 1)))
)


@_rule(aten.view_as_real.default)
def _as_real(z: Term) -> Term:
    """Each part lies by itself, since the step mostly goes on with just one."""
    parts = _parts(z)
    result = z.builder.new((2, *z.shape), parts[0].dtype)
    for position, part in enumerate(parts):
        z.builder.assign(result.view.select(0, position), part)
    return result.viewed(result.view.permute([*range(1, len(result.shape)), 0]))


@_rule(aten.polar.default)
def _polar(radius: Term, angle: Term) -> Term:
    return _pair(radius * apply(Op.COS, angle), radius * apply(Op.SIN, angle))


@_rule(aten.abs.default)
def _magnitude(z: Term) -> Term:
    """The squares of the parts themselves might overflow."""
    a, b = map(abs, _parts(z))
    larger, smaller = maximum(a, b), where(a < b, a, b)
    ratio = smaller / larger
    finite = where(larger.equals(0), 0, larger * sqrt(1 + ratio * ratio))
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, finite)


@_rule(aten.sgn.default)
def _direction(z: Term) -> Term:
    size = _magnitude(z)
    return _pair(*(where(size.equals(0), 0, part / size) for part in _parts(z)))


@_rule(aten.exp.default)
def _exp(z: Term) -> Term:
    real, angle = _parts(z)
    radius = exp(real)
    angle = where(real.equals(-math.inf) & ~(abs(angle) < math.inf), 0, angle)
    sine = where(angle.equals(0), angle, radius * apply(Op.SIN, angle))
    return _pair(radius * apply(Op.COS, angle), sine)


_rule(aten.log.default)(lambda z: _pair(log(_magnitude(z)), apply(Op.ATAN2, *_parts(z)[::-1])))


@_rule(aten.sqrt.default)
def _root(z: Term) -> Term:
    a, b = _parts(z)
    larger = where(abs(b).equals(math.inf), math.inf, sqrt(abs(a) * 0.5 + _magnitude(z) * 0.5))
    is_extreme = larger.equals(0) | abs(b).equals(math.inf)
    smaller = where(is_extreme, larger, abs(b) / (2 * larger))
    imaginary = apply(Op.COPYSIGN, where(a < 0, larger, smaller), b)
    return _pair(where(a < 0, smaller, larger), imaginary)


@_rule(aten.div.Tensor, aten.div.Scalar, promotes=True)
def _divide(top: Operand, bottom: Operand) -> Term:
    """Smith's way, which scales by the divisor's larger part."""
    like = top if isinstance(top, Term) else bottom
    require(isinstance(like, Term))
    number = functools.partial(like.builder.number, dtype=like.dtype)  # type: ignore[union-attr]
    (a, b), (c, d) = (_parts(z if isinstance(z, Term) else number(z)) for z in (top, bottom))
    is_flat, is_zero = abs(c) >= abs(d), c.equals(0) & d.equals(0)
    larger, smaller = where(is_flat, c, d), where(is_flat, d, c)
    ratio = where(is_zero, 0, smaller / larger)
    scale = 1 / where(is_zero, 0, larger + smaller * ratio)
    real = where(is_flat, a + b * ratio, a * ratio + b)
    return _pair(real * scale, where(is_flat, b - a * ratio, b * ratio - a) * scale)


_rule(aten.reciprocal.default)(lambda z: _divide(1, z))
_rule(aten.addcdiv.default, promotes=True)(
    lambda x, a, b, value=1: x + _divide(scaled(a, value), b)
)


@_rule(aten.pow.Tensor_Scalar, promotes=True)
def _power(z: Term, exponent: complex) -> Term:
    require(exponent in range(-3, 9))  # The derivative of -2 needs -3.
    whole = int(exponent.real)
    return integer_power(z, whole) if whole >= 0 else _divide(1, integer_power(z, -whole))


def _norm(builder: Builder, z: Term, order: float = 2, *args: object, **kwargs: object) -> Term:
    return RULES[aten.linalg_vector_norm.default](builder, _magnitude(z), order, *args, **kwargs)


def _mean(builder: Builder, z: Term, *args: object, **kwargs: object) -> Term:
    total = RULES[aten.sum.dim_IntList](builder, z, *args, **kwargs)
    count = quotient(z.view.numel, total.view.numel)
    return _pair(*(part / count for part in _parts(total)))


COMPLEX_RULES[aten.linalg_vector_norm.default] = _norm
COMPLEX_RULES.update(dict.fromkeys([aten.mean.default, aten.mean.dim], _mean))
