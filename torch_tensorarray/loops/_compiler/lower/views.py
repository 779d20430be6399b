"""Rules for ATen's views. Each takes a view, the result as it was traced, and the arguments."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from ...._torch.pytree import tree_leaves
from ..ir.sizes import Size, least, most
from ..ir.values import View
from .terms import NotCompiled, require

aten = torch.ops.aten


def _position(index: Size, size: Size) -> Size:
    """A negative one counts from the end, and a slice's stops at the start."""
    if least(index) >= 0:
        return index
    require(most(index) < 0)
    if least(index + size) >= 0:
        return index + size
    require(most(index + size) <= 0)
    return 0


def _stepped(x: View, dim: int, step: Size) -> View:
    strides = list(x.strides)
    strides[dim] *= step
    return replace(x, strides=tuple(strides))


def select(x: View, _: object, dim: int, index: Size) -> View:
    return x.select(dim, _position(index, x.shape[dim]))


def slice(
    x: View,
    result: View,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> View:
    first = 0 if 0 in result.shape else _position(start or 0, x.shape[dim])
    return _stepped(x.narrow(dim, first, result.shape[dim]), dim, step)


def diagonal(x: View, result: View, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> View:
    if not isinstance(offset, int):
        raise NotCompiled
    rank, size = len(x.shape), result.shape[-1]
    if size != 0:
        x = x.narrow(dim1, max(-offset, 0), size).narrow(dim2, max(offset, 0), size)
    others = [dim for dim in range(rank) if dim not in (dim1 % rank, dim2 % rank)]
    return replace(x.permute([*others, dim1, dim2]).diagonal(), shape=result.shape)


def _strided(
    x: View,
    _: object,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> View:
    """For a tensor whose elements lie in its buffer where the trace had them."""
    offset = x.offset if storage_offset is None else storage_offset
    return View(x.buffer, tuple(size), tuple(stride), offset)


def _transpose(x: View, _: object, first: int = 0, second: int = -1) -> View:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


def _split(x: View, results: list[View], _: object, dim: int = 0) -> list[View]:
    sizes = [result.shape[dim] for result in results]
    return [x.narrow(dim, *part) for part in zip(accumulate(sizes, initial=0), sizes)]


def _unbind(x: View, results: list[View], dim: int = 0) -> list[View]:
    return [x.select(dim, position) for position in range(len(results))]


def _unfold(x: View, result: View, dim: int, size: Size, step: Size) -> View:
    require(x.shape)
    strides = *_stepped(x, dim, step).strides, x.strides[dim]
    return View(x.buffer, result.shape, strides, x.offset)


# These return None if they need a copy of their operand.
VIEWS: dict[object, Callable[..., Any]] = {
    **dict.fromkeys(
        [
            aten._unsafe_view.default,
            aten.alias.default,
            aten.detach.default,
            aten.lift_fresh.default,
            aten.squeeze.default,
            aten.squeeze.dim,
            aten.squeeze.dims,
            aten.unsqueeze.default,
            aten.view.default,
        ],
        lambda x, result, *_: x if x.shape == result.shape else x.reshape(result.shape),
    ),
    **dict.fromkeys(
        [
            aten.split.Tensor,
            aten.split_with_sizes.default,
            aten.unsafe_split.Tensor,
            aten.unsafe_split_with_sizes.default,
        ],
        _split,
    ),
    aten.diagonal.default: diagonal,
    aten.expand.default: lambda x, result, *_, **__: x.expand(result.shape),
    aten.permute.default: lambda x, _, dims: x.permute(dims),
    aten.select.int: select,
    aten.slice.Tensor: slice,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unbind.int: _unbind,
    aten.unfold.default: _unfold,
}
# The operators that replace a view of their first argument by their second, each with that view.
OF_SCATTERS: dict[object, Callable[..., View]] = {
    aten.as_strided_scatter.default: _strided,
    aten.diagonal_scatter.default: diagonal,
    aten.select_scatter.default: select,
    aten.slice_scatter.default: slice,
}


def is_view(node: Node) -> bool:
    """Also for one of several views that an operator gives."""
    target: Any = node.target
    if target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if not (target in VIEWS or getattr(target, "is_view", False)) or not node.all_input_nodes:
        return False
    source = node.all_input_nodes[0].meta["val"]
    # We store a conjugate or a negative as it reads, where ATen only marks the tensor.
    is_marked = source.is_conj() or source.is_neg()
    return (target in VIEWS or not is_marked) and all(
        (v.dtype, v.is_conj(), v.is_neg()) == (source.dtype, source.is_conj(), source.is_neg())
        for v in tree_leaves(node.meta["val"])
    )
