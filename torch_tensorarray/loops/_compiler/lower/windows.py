"""Rules for small convolutions and for pooling, in any number of dimensions.

Each is a sum or a maximum over shifted views of its padded input. Its gradient is the same, over a
result that has been spread out by the stride.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..ir.operators import Op
from ..ir.sizes import Size, are_fixed, quotient, typical
from ..ir.values import Shape, View
from .indexing import SCATTERS
from .terms import Builder, Scalar, Term, require, rule, where

aten = torch.ops.aten

_MOST_TERMS_TO_SPELL_OUT = 27  # Written one by one, they fuse with the operators around them.
_LONGEST_SUM = 2**13  # A longer one is taken in two stages, which keeps its rounding error small.


class Window(NamedTuple):
    """Each field has an entry for each of a tensor's last dimensions."""

    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[int]
    dilations: Sequence[int]

    @staticmethod
    def of(rank: int, *fields: Any) -> "Window":
        """ATen takes one number for all dimensions too."""
        lists: Any = [[field] if isinstance(field, Size) else list(field) for field in fields]
        require(are_fixed(*itertools.chain(*lists)))
        return Window(*(own * rank if len(own) == 1 else own for own in lists))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def reaches(self) -> list[int]:
        """From its first element to its last."""
        return [(size - 1) * by for size, by in zip(self.sizes, self.dilations)]

    def over(self, x: View, counts: Shape) -> View:
        """From [..., *plane], padded, to [..., *sizes, *counts]."""
        lead, plane = len(x.shape) - self.rank, x.strides[-self.rank :]
        steps = (a * b for by in (self.dilations, self.strides) for a, b in zip(plane, by))
        shape = (*x.shape[:lead], *self.sizes, *counts)
        return View(x.buffer, shape, (*x.strides[:lead], *steps), x.offset)

    def padded(self, x: Term, value: Scalar, overhang: Sequence[int] = ()) -> Term:
        """With `overhang` more at each far end."""
        extra = [2 * a + b for a, b in itertools.zip_longest(self.padding, overhang, fillvalue=0)]
        sizes = list(map(operator.add, x.shape[-self.rank :], extra))
        return _among(x, value, sizes, self.padding, [1] * self.rank) if any(extra) else x

    def reversed_over(self, y: Term, plane: Shape, overhang: Sequence[int] = ()) -> View:
        """[..., *sizes, *plane]: for each element of an input, the results that it has reached."""
        ends = itertools.zip_longest(self.padding, self.reaches, overhang, fillvalue=0)
        sizes = [size + 2 * a + b + c for size, (a, b, c) in zip(plane, ends)]
        spread = _among(y, 0, sizes, self.reaches, self.strides).view
        starts = zip(self.padding, self.reaches, spread.strides[-self.rank :])
        spread = replace(spread, offset=sum((a + b) * stride for a, b, stride in starts))
        backwards = self._replace(strides=[1] * self.rank, dilations=[-n for n in self.dilations])
        return backwards.over(spread, plane)


def _among(
    x: Term, value: Scalar, sizes: Sequence[Size], starts: Sequence[int], steps: Sequence[int]
) -> Term:
    builder, lead = x.builder, len(x.shape) - len(sizes)
    result = builder.new((*x.shape[:lead], *sizes), x.dtype)
    builder.assign(result.view, builder.number(value, x.dtype))
    plane = result.view.strides[lead:]
    strides = (*result.view.strides[:lead], *map(operator.mul, plane, steps))
    offset = sum(map(operator.mul, plane, starts))
    builder.assign(View(result.view.buffer, x.shape, strides, offset), x)
    return result


def _sum_of_products(builder: Builder, factors: Sequence[View], dims: Sequence[int]) -> Term:
    """The factors have one shape. The result has size 1 in those dimensions."""
    shape, spelled, terms = factors[0].shape, list[int](), 1
    for dim in reversed(dims):
        if are_fixed(shape[dim]) and terms * shape[dim] <= _MOST_TERMS_TO_SPELL_OUT:
            spelled, terms = [dim, *spelled], terms * shape[dim]

    def product(index: tuple[int, ...]) -> Term:
        views = factors
        for dim, position in zip(spelled, index):
            views = [view.narrow(dim, position, 1) for view in views]
        return functools.reduce(operator.mul, (Term(view, builder) for view in views))

    indices = itertools.product(*(range(shape[dim]) for dim in spelled))
    return functools.reduce(operator.add, map(product, indices)).sum(dims)


# Convolutions.


def _in_groups(x: View, dim: int, groups: int) -> View:
    size = quotient(x.shape[dim], groups)
    require(size)
    return x.narrow(dim, 0, size).unsqueeze(dim, groups, size * x.strides[dim])


def _for_all_positions(weight: View, shape: Shape) -> View:
    """From [groups, a, b, *sizes] to [batch, groups, a, b, *sizes, *plane]."""
    view = weight.unsqueeze(0, shape[0])
    for size in shape[len(view.shape) :]:
        view = view.unsqueeze(len(view.shape), size)
    return view


def _weighted(builder: Builder, windows: View, weight: View) -> Term:
    """`windows` is [batch, channels, *sizes, *plane], and `weight` [groups, out, in, *sizes]."""
    windows = _in_groups(windows, 1, weight.shape[0]).unsqueeze(2, weight.shape[1])
    dims = range(3, len(weight.shape) + 1)
    total = _sum_of_products(builder, [windows, _for_all_positions(weight, windows.shape)], dims)
    plane = windows.shape[dims.stop :]
    return total.reshape((windows.shape[0], weight.shape[0] * weight.shape[1], *plane))


def _forwards(window: Window, x: Term, weight: Term, groups: int, plane: Shape) -> Term:
    windows = window.over(window.padded(x, 0).view, plane)
    return _weighted(x.builder, windows, _in_groups(weight.view, 0, groups))


def _backwards(window: Window, y: Term, weight: Term, groups: int, plane: Shape) -> Term:
    grouped = _in_groups(weight.view, 0, groups)
    swapped = grouped.permute([0, 2, 1, *range(3, len(grouped.shape))])
    return _weighted(y.builder, window.reversed_over(y, plane), swapped)


def _of_the_weight(window: Window, x: Term, y: Term, groups: int) -> Term:
    """The gradient, for a convolution from `x` to something whose gradient is `y`."""
    rank = window.rank
    inputs = _in_groups(window.over(window.padded(x, 0).view, y.shape[2:]), 1, groups)
    outputs = _in_groups(y.view, 1, groups)
    for _ in range(rank + 1):
        outputs = outputs.unsqueeze(3)
    order = [*range(1, 4 + rank), 0, *range(4 + rank, 4 + 2 * rank)]
    factors = inputs.unsqueeze(2).permute(order), outputs.permute(order)
    products, dims = x.viewed(factors[0]) * x.viewed(factors[1]), range(3 + rank, 4 + 2 * rank)
    sizes = [typical(products.shape[dim]) for dim in dims]
    first = next((n for n in range(rank) if math.prod(sizes[n:]) <= _LONGEST_SUM), rank)
    return products.sum(dims[first:]).sum(dims)


def _check_is_small(x: Term, weight: Term, groups: int, plane: Shape) -> None:
    """`plane` is where the windows lie."""
    require(x.dtype.is_floating_point and x.view.dtype is weight.view.dtype)
    require(are_fixed(groups) and len(x.shape) == len(weight.shape) and 0 not in x.shape)
    pairs = typical(weight.shape[0] * weight.shape[1]) // groups
    work = typical(x.shape[0] * weight.view.numel * math.prod(plane))
    require(x.builder.target.convolves(pairs, work, typical(plane[-1])))


@rule(aten.convolution.default)
def _convolution(
    builder: Builder,
    x: Term,
    weight: Term,
    bias: Term | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Term:
    window = Window.of(len(weight.shape) - 2, weight.shape[2:], strides, padding, dilations)
    plane = builder.result.shape[2:]
    _check_is_small(x, weight, groups, x.shape[2:] if is_transposed else plane)
    y = (_backwards if is_transposed else _forwards)(window, x, weight, groups, plane)
    return y if bias is None else y + bias.reshape((*bias.shape, *[1] * window.rank))


@rule(aten.convolution_backward.default)
def _convolution_backward(
    builder: Builder,
    gradient: Term,
    x: Term,
    weight: Term,
    bias_shape: object,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Sequence[Term | None]:
    window = Window.of(len(weight.shape) - 2, weight.shape[2:], strides, padding, dilations)
    wide, narrow = (gradient, x) if is_transposed else (x, gradient)
    _check_is_small(x, weight, groups, narrow.shape[2:])
    back = _forwards if is_transposed else _backwards
    return (
        back(window, gradient, weight, groups, x.shape[2:]) if wanted[0] else None,
        _of_the_weight(window, wide, narrow, groups) if wanted[1] else None,
        gradient.sum([-1]).sum([0, *range(2, len(x.shape))]) if wanted[2] else None,
    )


# Pooling.


def _overhang(window: Window, plane: Shape, counts: Shape, ceil_mode: bool) -> list[int]:
    """How far the last windows may go beyond the padding."""
    fields = zip(plane, counts, window.strides, window.reaches, window.padding)
    ends = [(n - 1) * by + reach + 1 - size - 2 * pad for size, n, by, reach, pad in fields]
    pairs = zip(ends, window.strides)
    return [max(end, 0) if are_fixed(end) else (by - 1) * ceil_mode for end, by in pairs]


def _window_dims(window: Window, windows: View) -> range:
    return range(len(windows.shape) - 2 * window.rank, len(windows.shape) - window.rank)


def _window_sums(builder: Builder, window: Window, windows: View) -> Term:
    dims = _window_dims(window, windows)
    total = _sum_of_products(builder, [windows], dims)
    return total.reshape((*windows.shape[: dims.start], *windows.shape[dims.stop :]))


class _Average:
    def __init__(
        self,
        rank: int,
        x: Term,
        counts: Shape,
        sizes: Sequence[int],
        strides: Sequence[int] = (),
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> None:
        require(x.dtype.is_floating_point and 0 not in x.shape)
        self.x, self.plane, self.counts = x, x.shape[-rank:], counts[-rank:]
        self.window = window = Window.of(rank, sizes, strides or sizes, padding, 1)
        self.overhang = _overhang(window, self.plane, self.counts, ceil_mode)
        self.divisor: Any = divisor or math.prod(window.sizes)
        if not divisor and (any(self.overhang) or (any(window.padding) and not counts_padding)):
            ones = x.viewed(View.filled(x.view.type._replace(shape=self.plane), 1))
            if counts_padding:
                ones, window = window.padded(ones, 1), window._replace(padding=[0] * rank)
            self.divisor = self._sums(window, ones)

    def _sums(self, window: Window, x: Term) -> Term:
        windows = window.over(window.padded(x, 0, self.overhang).view, self.counts)
        return _window_sums(x.builder, window, windows)

    def forward(self) -> Term:
        return self._sums(self.window, self.x) / self.divisor

    def backward(self, gradient: Term) -> Term:
        windows = self.window.reversed_over(gradient / self.divisor, self.plane, self.overhang)
        return _window_sums(gradient.builder, self.window, windows)


def _even_windows(rank: int, x: Term, counts: Shape) -> list[int]:
    """Adaptive pooling is the ordinary kind if they divide the input evenly."""
    sizes = list(map(quotient, x.shape[-rank:], counts[-rank:]))
    require(all(sizes))
    return sizes


def _max_pool(
    rank: int,
    builder: Builder,
    x: Term,
    sizes: Sequence[int],
    strides: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilations: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> tuple[Term, Term]:
    """Of equal elements the first wins, and of NaNs the last."""
    window = Window.of(rank, sizes, strides or sizes, padding, dilations)
    plane, counts, last = x.shape[-rank:], builder.result.shape[-rank:], 2**31 - 1
    require(x.dtype.is_floating_point and typical(math.prod(plane)) < last)
    # Only a window with gaps can miss every element, and then ATen's index is none of them.
    require(not any(pad and by > 1 for pad, by in zip(window.padding, window.dilations)))
    overhang = _overhang(window, plane, counts, ceil_mode)
    values, places = (
        x.viewed(window.over(window.padded(term, outside, overhang).view, counts))
        for term, outside in ((x, -math.inf), (builder.positions(plane).to(torch.int32), last))
    )
    dims = _window_dims(window, values.view)
    best = values.reduce(Op.MAXIMUM, dims)
    ranks = where(values.differs(values), ~places, where(values.equals(best), places, last))
    first = ranks.reduce(Op.MINIMUM, dims)
    return best, where(first < 0, ~first, first)


def _max_pool_backward(rank: int, builder: Builder, gradient: Term, x: Term, *rest: Any) -> Term:
    planes, size = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    result, shape = builder.new((planes, size), gradient.dtype), gradient.shape[-rank:]
    builder.assign(result.view, builder.number(0, gradient.dtype))
    indices, gradient = (term.reshape((planes, math.prod(shape))) for term in (rest[-1], gradient))
    SCATTERS[aten.scatter_add.default](result.view, 1, indices, gradient)
    return result


def _add_pooling_rules(rank: int) -> None:
    def add(name: str, function: Any) -> None:
        rule(getattr(aten, name.format(rank)).default)(function)

    def adaptive(x: Term, counts: Shape) -> _Average:
        return _Average(rank, x, counts, _even_windows(rank, x, counts))

    add("avg_pool{}d", lambda b, x, *rest: _Average(rank, x, b.result.shape, *rest).forward())
    add(
        "avg_pool{}d_backward", lambda _, g, x, *rest: _Average(rank, x, g.shape, *rest).backward(g)
    )
    add("_adaptive_avg_pool{}d", lambda b, x, _: adaptive(x, b.result.shape).forward())
    add("_adaptive_avg_pool{}d_backward", lambda _, g, x: adaptive(x, g.shape).backward(g))
    add("max_pool{}d_with_indices", functools.partial(_max_pool, rank))
    add("max_pool{}d_with_indices_backward", functools.partial(_max_pool_backward, rank))


_add_pooling_rules(2)  # ATen pools one dimension as two.
_add_pooling_rules(3)
