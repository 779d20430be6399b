"""Rules for reductions, and for the operators that are built on them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.instructions import Fault
from ..ir.operators import Op
from ..ir.sizes import Size, least, most, quotient, step_symbols_in
from .terms import Builder, Term, exp, log, require, rule, sqrt, where

aten = torch.ops.aten

_OF_NOTHING = "a maximum or a minimum needs a reduction dimension of non-zero size"


Dims = int | Sequence[int] | None


def _dims(x: Term, dims: Dims) -> list[int]:
    """No dimension means all of them."""
    if isinstance(dims, int):
        return [dims]
    return list(dims or range(len(x.shape)))


def _as_result(builder: Builder, x: Term) -> Term:
    """A reduction converts its input to its result's dtype first."""
    dtype = builder.result.dtype
    require(dtype is not torch.bool)
    return x.to(dtype)


def _as_number(x: Term) -> Term:
    return x.to(torch.int32) if x.dtype is torch.bool else x


@rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(
    builder: Builder, x: Term, dims: Dims = None, *_: object, dtype: torch.dtype | None = None
) -> Term:
    return _as_result(builder, x).sum(_dims(x, dims))


@rule(aten.mean.default, aten.mean.dim)
def _mean(
    builder: Builder, x: Term, dims: Dims = None, *_: object, dtype: torch.dtype | None = None
) -> Term:
    return _as_result(builder, x).mean(_dims(x, dims))


@rule(aten.prod.default, aten.prod.dim_int)
def _prod(
    builder: Builder, x: Term, dims: Dims = None, *_: object, dtype: torch.dtype | None = None
) -> Term:
    return _as_result(builder, x).reduce(Op.MUL, _dims(x, dims))


@rule(aten.dot.default)
def _dot(builder: Builder, a: Term, b: Term) -> Term:
    return (a * b).sum([0])


@rule(aten.trace.default)
def _trace(builder: Builder, x: Term) -> Term:
    require(x.shape[0] == x.shape[1])
    return _sum(builder, x.viewed(x.view.diagonal()))


def _raise_of_nothing(*_: object) -> None:
    raise IndexError(_OF_NOTHING)


def _add_extremum_rules(combine: Op, name: str, truth: str) -> None:
    def extremum(builder: Builder, x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
        best = _as_number(x).reduce(combine, _dims(x, dims))
        for length in (
            n for n, kept in zip(x.shape, best.shape) if kept == 1 and step_symbols_in(n)
        ):
            size = builder.number(length, torch.int64)
            builder.check(size > 0, Fault(_OF_NOTHING, _raise_of_nothing), size)
        return best

    def with_index(builder: Builder, x: Term, dim: int | None = None, keepdim: bool = False) -> Any:
        """Of equal elements the first wins, and NaN wins over all others."""
        x, best = _as_number(x), extremum(builder, x, dim)
        positions = builder.positions(x.shape, dim if x.shape else None)
        is_best = x.equals(best) | x.differs(x)
        # Narrow numbers, since the widest type of a nest sets how many lanes it has.
        count = most(x.shape[dim] if x.shape and dim is not None else x.view.numel)
        narrow = positions.to(torch.int32 if count < 2**31 else torch.int64)
        candidates = where(is_best, narrow, min(count, 2**62) - 1)
        return best, candidates.reduce(Op.MINIMUM, _dims(x, dim))

    def of_truths(builder: Builder, x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
        require(dims != [])  # For these, that means no dimension.
        return _as_number(x.to(torch.bool)).reduce(combine, _dims(x, dims)) > 0

    rule(getattr(aten, f"a{name}").default, getattr(aten, name).default)(extremum)
    rule(getattr(aten, name).dim)(with_index)
    rule(getattr(aten, f"arg{name}").default)(lambda *arguments: with_index(*arguments)[1])
    packet = getattr(aten, truth)
    rule(packet.default, packet.dim, packet.dims)(of_truths)


_add_extremum_rules(Op.MAXIMUM, "max", "any")
_add_extremum_rules(Op.MINIMUM, "min", "all")


@rule(aten.var_mean.correction)
def _var_mean(
    builder: Builder,
    x: Term,
    dims: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Term, Term]:
    x = x.to(torch.float64)  # As ATen does, lest the mean's rounding swamp a small variance.
    mean = x.mean(_dims(x, dims))
    count, correction = (
        quotient(x.view.numel, mean.view.numel),
        1 if correction is None else correction,
    )
    require(isinstance(correction, (int, float)) and least(count) > correction)
    freedom = builder.number(count, x.dtype) - correction
    centered = x - mean
    return (centered * centered).sum(_dims(x, dims)) / freedom, mean


rule(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule(aten.std.correction)(lambda *args, **kwargs: sqrt(_var_mean(*args, **kwargs)[0]))


@rule(aten.linalg_vector_norm.default)
def _norm(
    builder: Builder,
    x: Term,
    order: float = 2,
    dims: Dims = None,
    *_: object,
    dtype: torch.dtype | None = None,
) -> Term:
    require(order in (1, 2, math.inf) and x.dtype.is_floating_point)
    x, dims = _as_result(builder, x), _dims(x, dims)
    if order == 2 and any(x.shape[dim] != 1 for dim in dims if x.shape):
        return sqrt((x * x).sum(dims))
    return abs(x).reduce(Op.MAXIMUM if order == math.inf else Op.ADD, dims)


@rule(aten.logsumexp.default)
def _logsumexp(builder: Builder, x: Term, dims: Dims, keepdim: bool = False) -> Term:
    x, dims = _as_result(builder, x), _dims(x, dims)
    largest = x.reduce(Op.MAXIMUM, dims)
    shift = where(abs(largest).equals(math.inf), 0, largest)
    return log(exp(x - shift).sum(dims)) + shift


@rule(aten._softmax.default)
def _softmax(builder: Builder, x: Term, dim: int, half_to_float: bool) -> Term:
    e = exp(x - x.reduce(Op.MAXIMUM, [dim]))
    return e * (1 / e.sum([dim]))


@rule(aten._log_softmax.default)
def _log_softmax(builder: Builder, x: Term, dim: int, half_to_float: bool) -> Term:
    largest = x.reduce(Op.MAXIMUM, [dim])
    return x - largest - log(exp(x - largest).sum([dim]))


@rule(aten._softmax_backward_data.default)
def _softmax_backward(
    builder: Builder, gradient: Term, y: Term, dim: int, dtype: torch.dtype | None
) -> Term:
    return y * (gradient - (gradient * y).sum([dim]))


@rule(aten._log_softmax_backward_data.default)
def _log_softmax_backward(
    builder: Builder, gradient: Term, y: Term, dim: int, dtype: torch.dtype | None
) -> Term:
    return gradient - exp(y) * gradient.sum([dim])


@rule(aten.native_layer_norm.default)
def _layer_norm(
    builder: Builder,
    x: Term,
    shape: Sequence[Size],
    weight: Term | None,
    bias: Term | None,
    eps: float,
) -> Term | tuple[Term, ...]:
    dims = range(-len(shape), 0)
    mean = x.mean(dims)
    centered = x - mean
    scale = 1 / sqrt((centered * centered).mean(dims) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    builder: Builder,
    gradient: Term,
    x: Term,
    shape: Sequence[Size],
    mean: Term,
    scale: Term,
    weight: Term | None,
    bias: Term | None,
    wanted: list[bool],
) -> tuple[Term | None, ...]:
    dims, rows = range(-len(shape), 0), range(len(x.shape) - len(shape))
    normalized = (x - mean) * scale
    g = gradient if weight is None else gradient * weight
    return (
        (g - g.mean(dims) - normalized * (g * normalized).mean(dims)) * scale
        if wanted[0]
        else None,
        (gradient * normalized).sum(rows) if wanted[1] else None,
        gradient.sum(rows) if wanted[2] else None,
    )
