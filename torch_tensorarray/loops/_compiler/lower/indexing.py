"""Rules for reading and writing at indices that are tensors."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...._torch.dispatch import OpOverload
from ..ir.instructions import Map
from ..ir.operators import REGISTER_DTYPES, Op
from ..ir.sizes import Size
from ..ir.values import View
from .pointwise import scaled
from .terms import RULES, Builder, Operand, Term, require, rule, where

aten = torch.ops.aten


class Places(NamedTuple):
    """Some elements of a tensor: those of `view`, each `indices * scale` elements further on."""

    view: View
    indices: Term
    scale: Size

    def read(self) -> Term:
        builder = self.indices.builder
        result = builder.new(self.view.shape, self.view.dtype)
        operands = self.view, self.indices.view.expand(self.view.shape)
        builder.add(Map(Op.GATHER, result.view, operands, scale=self.scale))
        return result

    def write(self, value: Term, adds: bool = False) -> None:
        dtype, shape = self.view.dtype, self.view.shape
        require(not adds or (REGISTER_DTYPES.get(dtype) is value.dtype and dtype is not torch.bool))
        value = value.to(dtype)
        if len(value.shape) > len(shape):
            value = value.reshape(value.shape[len(value.shape) - len(shape) :])
        operands = value.view.expand(shape), self.indices.view.expand(shape)
        combine = Op.ADD if adds else None
        self.indices.builder.add(Map(Op.SCATTER, self.view, operands, combine, adds, self.scale))


def _checked(index: Term, size: Size, counts_back: bool = False) -> Term:
    require(index.view.dtype in (torch.int32, torch.int64) and size != 0)
    wide = index.to(torch.int64)
    is_fine = (wide >= (-size if counts_back else 0)) & (wide < size)
    wide = index.builder.check_argument(is_fine, wide, "index out of bounds")
    return where(wide < 0, wide + size, wide) if counts_back else wide


def _advanced(tensor: View, indices: list[Any], counts_back: bool = True) -> Places:
    """`tensor[indices]`, where None stands for a whole dimension."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    require(dims and tensor.is_in_memory)
    checked = [_checked(indices[dim], tensor.shape[dim], counts_back) for dim in dims]
    index, scale = checked[0], tensor.strides[dims[0]]
    if len(dims) > 1:
        offsets = (scaled(i, tensor.strides[dim]) for i, dim in zip(checked, dims))
        index, scale = functools.reduce(operator.add, offsets), 1
    # The indices' dimensions take the place of those indexed if these are neighbours.
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    view = tensor.permute([dim for dim in range(len(tensor.shape)) if dim not in dims])
    after = len(view.shape) - at
    for size in reversed(index.shape):
        view = view.unsqueeze(at, size)
    return Places(view, index.reshape(index.shape + (1,) * after), scale)


def _along(tensor: View, dim: int, index: Term, counts_back: bool = False) -> Places:
    """`tensor.index_select(dim, index)`."""
    require(tensor.shape)
    if not index.shape:
        index = Term(index.view.unsqueeze(0), index.builder, index.origin)
    return _advanced(tensor, [*[None] * (dim % len(tensor.shape)), index], counts_back)


def _elementwise(tensor: View, dim: int, index: Term) -> Places:
    """`tensor.gather(dim, index)`."""
    require(tensor.shape and len(index.shape) == len(tensor.shape) and tensor.is_in_memory)
    strides = list(tensor.strides)
    strides[dim] = 0
    view = replace(tensor, shape=index.shape, strides=tuple(strides))
    return Places(view, _checked(index, tensor.shape[dim]), tensor.strides[dim])


def _source(x: Term) -> View:
    """A constant needs memory to be read at an index."""
    return x.view if x.view.is_in_memory else x.copy().view


rule(aten.index.Tensor)(lambda _, x, indices: _advanced(_source(x), indices).read())
rule(aten.index_select.default)(lambda _, x, dim, index: _along(_source(x), dim, index).read())
rule(aten.embedding.default)(lambda _, table, index, *__: _along(_source(table), 0, index).read())


@rule(aten.gather.default)
def _gather(builder: Builder, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    return _elementwise(_source(x), dim, index).read()


# Each edits its first argument, a view, as the in-place form of the operator would.
SCATTERS: dict[OpOverload, Callable[..., None]] = {}


def _scatter_rule(*operators: OpOverload) -> Callable[[Any], Any]:
    def register(edit: Callable[..., None]) -> Any:
        def on_a_copy(builder: Builder, x: Term, *args: object, **kwargs: object) -> Term:
            result = x.copy()
            edit(result.view, *args, **kwargs)
            return result

        SCATTERS.update(dict.fromkeys(operators, edit))
        RULES.update(dict.fromkeys(operators, on_a_copy))
        return edit

    return register


def _value(index: Term, value: Operand, dtype: torch.dtype) -> Term:
    return value if isinstance(value, Term) else index.builder.number(value, dtype)


@_scatter_rule(aten.index_put.default)
def _index_put(x: View, indices: list[Term | None], values: Term, accumulate: bool = False) -> None:
    _advanced(x, indices).write(values, accumulate)


@_scatter_rule(aten.index_add.default)
def _index_add(x: View, dim: int, index: Term, source: Term, alpha: float = 1) -> None:
    require(len(source.shape) == len(x.shape))
    _along(x, dim, index).write(scaled(source, alpha), adds=True)


@_scatter_rule(aten.index_copy.default)
def _index_copy(x: View, dim: int, index: Term, source: Term) -> None:
    require(len(source.shape) == len(x.shape))
    _along(x, dim, index).write(source)


@_scatter_rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: View, dim: int, index: Term, value: Operand) -> None:
    _along(x, dim, index, counts_back=True).write(_value(index, value, x.dtype))


@_scatter_rule(aten.scatter.src, aten.scatter.value)
def _scatter(x: View, dim: int, index: Term, source: Operand, adds: bool = False) -> None:
    source = _value(index, source, x.dtype)
    if source.shape:  # It may be larger than the index.
        require(len(source.shape) == len(index.shape))
        source = source.viewed(replace(source.view, shape=index.shape))
    _elementwise(x, dim, index).write(source, adds)


_scatter_rule(aten.scatter_add.default)(functools.partial(_scatter, adds=True))


def add_embedding_gradient(table: View, gradient: Term, index: Term) -> None:
    """The forward pass has checked the indices."""
    rows = index.to(torch.int64).reshape((*index.shape, 1))
    Places(table.select(0, 0).expand(gradient.shape), rows, table.strides[0]).write(gradient, True)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(
    builder: Builder, gradient: Term, index: Term, rows: int, padding: int, by_frequency: bool
) -> Term:
    require(padding == -1 and not by_frequency)
    table = builder.new(builder.result.shape, gradient.dtype)
    builder.assign(table.view, builder.number(0, gradient.dtype))
    add_embedding_gradient(table.view, gradient, index)
    return table


def _classes(scores: Term, target: Term, ignored: int) -> tuple[Term, Term]:
    """For a loss, as columns: whether each target counts, and its class or else 0."""
    counts = target.differs(ignored)
    is_fine = ((target >= 0) & (target < scores.shape[-1])) | ~counts
    checked = target.builder.check_argument(is_fine, target, "a target is out of bounds")
    column = (*target.shape, 1)
    return counts.reshape(column), where(counts, checked, 0).reshape(column)


@rule(aten.nll_loss_forward.default)
def _nll_loss(
    builder: Builder, scores: Term, target: Term, weight: Term | None, reduction: int, ignored: int
) -> tuple[Term, Term]:
    require(weight is None and target.dtype is torch.int64)
    require(len(scores.shape) == len(target.shape) + 1)
    counts, classes = _classes(scores, target, ignored)
    source = _source(scores)
    picked = Places(source.narrow(-1, 0, 1), classes, source.strides[-1]).read()
    losses, dims = where(counts, -picked, 0), range(len(scores.shape))
    if reduction == 0 and target.shape:
        return losses, builder.number(0, scores.dtype)
    total, count = losses.sum(dims), counts.to(scores.dtype).sum(dims)
    return total / count if reduction == 1 else total, count


@rule(aten.nll_loss_backward.default)
def _nll_loss_backward(
    builder: Builder,
    gradient: Term,
    scores: Term,
    target: Term,
    weight: Term | None,
    reduction: int,
    ignored: int,
    count: Term,
) -> Term:
    require(weight is None and target.dtype is torch.int64)
    classes = target.reshape((*target.shape, 1))
    gradient = gradient / count if reduction == 1 else gradient.reshape((*gradient.shape, 1))
    is_target = builder.positions(scores.shape, -1).equals(classes) & classes.differs(ignored)
    return where(is_target, -gradient, 0)
