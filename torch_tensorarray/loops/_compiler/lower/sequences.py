"""Rules that go along a row in order, by the functions of csrc/prelude/sequences.h."""

import functools
import math
from collections.abc import Sequence

import torch

from ..ir.instructions import Algorithm, Linalg
from ..ir.sizes import Size, are_fixed
from .terms import Builder, Term, require, rule

aten = torch.ops.aten

_LONGEST_STABLE_SORT = 16  # Up to this, the standard library keeps the order of equal elements.


def _swapped(x: Term, dim: int) -> Term:
    """That dimension with the last."""
    require(x.shape and 0 not in x.shape)
    dims = list(range(len(x.shape)))
    dims[dim], dims[-1] = dims[-1], dims[dim]
    return x.viewed(x.view.permute(dims))


def _widened(x: Term) -> Term:
    """In memory, in the type that arithmetic on it has."""
    require(x.dtype is not torch.bool)
    return x.contiguous() if x.view.dtype is x.dtype else x.copy(x.dtype)


def _for_each_row(
    algorithm: Algorithm,
    options: tuple[int, ...],
    results: Sequence[Term],
    x: Term,
    sizes: tuple[Size, ...] = (),
) -> None:
    rows = math.prod(x.shape[:-1])
    *made, given = (t.reshape((rows, t.shape[-1])).view for t in (*results, _widened(x)))
    x.builder.add(Linalg(algorithm, options, tuple(made), (given,), (x.shape[-1], *sizes)))


def _running_total(
    algorithm: Algorithm, builder: Builder, x: Term, dim: int, dtype: torch.dtype | None = None
) -> Term:
    x = _swapped(x.to(builder.result.dtype), dim)
    result = builder.new(x.shape, x.dtype)
    _for_each_row(algorithm, (), [result], x)
    return _swapped(result, dim)


rule(aten.cumsum.default)(functools.partial(_running_total, Algorithm.RUNNING_SUM))
rule(aten.cumprod.default)(functools.partial(_running_total, Algorithm.RUNNING_PRODUCT))


@rule(aten.sort.default, aten.sort.stable)
def _sort(
    builder: Builder, x: Term, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Term]:
    require(stable or builder.device.type == "cpu")  # On a GPU, ATen may reorder equal elements.
    x = _swapped(x, dim)
    results = builder.new(x.shape, x.dtype), builder.new(x.shape, torch.int64)
    length = x.shape[-1]
    if not stable and are_fixed(length) and length > _LONGEST_STABLE_SORT:
        _for_each_row(Algorithm.SELECT, (length, descending, True, True), results, x, (length,))
    else:
        _for_each_row(Algorithm.SORT, (descending,), results, x)
    return [_swapped(result, dim) for result in results]


@rule(aten.topk.default)
def _topk(
    builder: Builder, x: Term, count: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Term]:
    x = _swapped(x, dim)
    require(are_fixed(x.shape[-1]) and count != 0)
    results = [builder.new((*x.shape[:-1], count), dtype) for dtype in (x.dtype, torch.int64)]
    _for_each_row(Algorithm.SELECT, (x.shape[-1], largest, sorted, False), results, x, (count,))
    return [_swapped(result, dim) for result in results]


@rule(aten.searchsorted.Tensor)
def _search(
    builder: Builder,
    edges: Term,
    values: Term,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Term | None = None,
) -> Term:
    require(sorter is None and edges.shape and 0 not in edges.shape)
    require(edges.view.dtype is values.view.dtype)
    length, batch = edges.shape[-1], math.prod(edges.shape[:-1])
    shape = batch, values.view.numel if batch == 1 else values.shape[-1]
    if batch == 1 and builder.target.is_asynchronous:  # Each of its threads takes a row.
        shape = shape[::-1]
    rows = _widened(edges).reshape((batch, length)).view
    operands = rows.expand((shape[0], length)), _widened(values).reshape(shape).view
    result, options = builder.new(shape, torch.int64), (right or side == "right",)
    builder.add(Linalg(Algorithm.SEARCH, options, (result.view,), operands, (length, shape[1])))
    return result


rule(aten.bucketize.Tensor)(lambda b, values, edges, **kwargs: _search(b, edges, values, **kwargs))
