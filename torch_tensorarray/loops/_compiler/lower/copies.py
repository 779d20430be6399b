"""Rules for the operators that only make or move elements."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..ir.sizes import Size, are_fixed, least
from ..ir.values import Shape, View
from . import views
from .terms import Builder, Scalar, Term, require, rule, where

aten = torch.ops.aten


def _blank(builder: Builder) -> Term:
    return builder.new(builder.result.shape, builder.result.dtype)


def _filled(builder: Builder, number: Scalar) -> Term:
    result = _blank(builder)
    builder.assign(result.view, builder.number(number, builder.result.dtype))
    return result


@rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def _clone(builder: Builder, x: Term, **options: object) -> Term:
    return x.copy(builder.result.dtype)


@rule(aten.copy.default, aten.fill.Tensor)
def _copy(builder: Builder, _: Term, source: Term, non_blocking: bool = False) -> Term:
    result = _blank(builder)
    builder.assign(result.view, source)
    return result


rule(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)(
    lambda builder, *args, **_: _filled(builder, args[-1])  # With a run-time size for its number.
)


@rule(aten.cat.default)
def _cat(builder: Builder, parts: list[Term], dim: int = 0) -> Term:
    result, start = _blank(builder), 0
    for part in parts:
        if 0 not in part.shape:
            builder.assign(result.view.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return result


@rule(aten.stack.default)
def _stack(builder: Builder, parts: list[Term], dim: int = 0) -> Term:
    result = _blank(builder)
    for position, part in enumerate(parts):
        builder.assign(result.view.select(dim, position), part)
    return result


def _among_zeros(view_rule: Any) -> Any:
    def place(builder: Builder, part: Term, sizes: Shape, *where: Size) -> Term:
        result = _filled(builder, 0)
        if 0 not in part.shape:
            builder.assign(view_rule(result.view, part.view, *where), part)
        return result

    return place


rule(aten.slice_backward.default)(_among_zeros(views.slice))
rule(aten.select_backward.default)(_among_zeros(views.select))
rule(aten.diagonal_backward.default)(_among_zeros(views.diagonal))


@rule(aten.diag_embed.default)
def _diag_embed(builder: Builder, x: Term, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Term:
    return _among_zeros(views.diagonal)(builder, x, None, offset, dim1, dim2)


@rule(aten.constant_pad_nd.default)
def _pad(builder: Builder, x: Term, padding: list[int], value: Scalar = 0) -> Term:
    """A negative width cuts off."""
    require(are_fixed(*padding))
    result = _filled(builder, value)
    if 0 in x.shape:
        return result
    place, kept = result.view, x.view
    for dim, before, after in zip(range(-1, -len(padding), -1), padding[::2], padding[1::2]):
        size = x.shape[dim] + min(before, 0) + min(after, 0)
        require(least(size) > 0)
        place, kept = (
            place.narrow(dim, max(before, 0), size),
            kept.narrow(dim, max(-before, 0), size),
        )
    builder.assign(place, x.viewed(kept))
    return result


@rule(aten.roll.default)
def _roll(builder: Builder, x: Term, shifts: list[int], dims: Sequence[int] = ()) -> Term:
    require(0 not in x.shape)
    if not dims:
        x, dims = x.reshape([x.view.numel]), [0]
    require(x.shape)
    for shift, dim in zip(shifts, dims):
        size, rolled = x.shape[dim], builder.new(x.shape, x.view.dtype)
        require(are_fixed(shift) and (are_fixed(size) or abs(shift) < least(size)))
        shift = shift % size if are_fixed(size) else shift + size * (shift < 0)
        for to, start, count in ((shift, 0, size - shift), (0, size - shift, shift)):
            if count:
                part = x.viewed(x.view.narrow(dim, start, count))
                builder.assign(rolled.view.narrow(dim, to, count), part)
        x = rolled
    return x


@rule(aten.flip.default)
def _flip(builder: Builder, x: Term, dims: list[int]) -> Term:
    strides, offset = list(x.view.strides), x.view.offset
    for dim in dims if x.shape else ():
        offset += (x.shape[dim] - 1) * strides[dim]
        strides[dim] *= -1
    return x.viewed(replace(x.view, strides=tuple(strides), offset=offset)).copy()


@rule(aten.repeat.default)
def _repeat(builder: Builder, x: Term, counts: list[int]) -> Term:
    view: View = x.view.expand((1,) * (len(counts) - len(x.shape)) + x.shape)
    for dim in reversed(range(len(counts))):
        view = view.unsqueeze(dim, counts[dim])
    return x.viewed(view).copy()


def _above_diagonal(builder: Builder) -> Term:
    shape = builder.result.shape
    return builder.positions(shape, -1) - builder.positions(shape, -2)


rule(aten.tril.default)(lambda builder, x, k=0: where(_above_diagonal(builder) <= k, x, 0))
rule(aten.triu.default)(lambda builder, x, k=0: where(_above_diagonal(builder) >= k, x, 0))
rule(aten.eye.default, aten.eye.m)(lambda builder, *_, **__: _above_diagonal(builder).equals(0))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(builder: Builder, *bounds: Size, **options: object) -> Term:
    require(all(isinstance(bound, Size) for bound in bounds))
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return builder.positions(builder.result.shape) * step + start


# The operators whose result is one number throughout: that number, from their arguments.
CONSTANTS: dict[object, Any] = {
    **dict.fromkeys(
        [
            aten.empty.memory_format,
            aten.empty_like.default,
            aten.new_empty.default,
            aten.new_zeros.default,
            aten.zero.default,
            aten.zeros.default,
            aten.zeros_like.default,
        ],
        lambda *_: 0,
    ),
    **dict.fromkeys(
        [aten.new_ones.default, aten.ones.default, aten.ones_like.default], lambda *_: 1
    ),
    **dict.fromkeys(
        [
            aten.fill.Scalar,
            aten.full.default,
            aten.full_like.default,
            aten.new_full.default,
            aten.scalar_tensor.default,
        ],
        lambda *args: args[-1],
    ),
}
