"""Adds a term of a captured tensor's gradient to its sum, if possible without making the term."""

import contextlib
from typing import Any

import torch
from torch.fx import Node

from ...._torch_private import OpOverload
from ..autodiff.symbolic import traced
from ..ir.instructions import AtenCall, Map
from ..ir.operators import Op
from ..ir.sizes import typical
from ..ir.steps import Task
from ..ir.values import Buffer, View
from .graph import Lowering
from .indexing import SCATTERS, add_embedding_gradient
from .terms import Builder, NotCompiled

aten = torch.ops.aten

_IN_PLACE: dict[Any, OpOverload] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
_LEAST_FOR_A_MATMUL = 64  # A smaller sum stays in registers, or nearly.


def _is_matmul(term: Node) -> bool:
    if term.target not in (aten.mm.default, aten.bmm.default):
        return False
    sizes = [typical(traced(node).numel) for node in (term, *term.all_input_nodes)]
    return sizes[0] >= _LEAST_FOR_A_MATMUL and 0 not in sizes


def adds_in_place(term: Node) -> bool:
    """Whether a term can go straight into its sum. Otherwise each step makes a whole one."""
    if _is_matmul(term):
        return True
    if term.meta["val"].dtype.itemsize < 4:  # Its sum has another dtype.
        return False
    if term.target is aten.embedding_dense_backward.default:
        return term.args[3:] == (-1, False)  # No padding index, and no scaling by frequency.
    accumulates = term.target is not aten.index_put.default or term.args[3:] == (True,)
    return term.target in _IN_PLACE and accumulates and term.all_input_nodes[0].target in _ZEROS


def _add_product(lowering: Lowering, term: Node, total: View) -> View:
    if not lowering.product_of(term, total).with_long_rows().is_compiled():
        total = View.new(traced(term).type)  # ATen sums in full precision within a call.
    product = lowering.product_of(term, total)
    lowering.matmuls.multiply(product._replace(addend=product.result).with_long_rows())
    return total


def _add_at_indices(lowering: Lowering, term: Node, total: View) -> Any:
    builder, terms, options = lowering.builder_for(term, total)
    is_embedding = term.target is aten.embedding_dense_backward.default
    with contextlib.suppress(NotCompiled):
        if is_embedding:
            add_embedding_gradient(total, *terms[:2])
        else:
            SCATTERS[term.target](total, *terms[1:], **options)
        return Task(builder.instructions, [*builder.made, total.buffer])
    args, kwargs = lowering.arguments(term)
    op = aten.index_put_.default if is_embedding else _IN_PLACE[term.target]
    args = [[args[1]], args[0], True] if is_embedding else args[1:]
    return Task([AtenCall(op, [total, *args], kwargs, edits=[total])], [total.buffer])


def _add_whole(addend: View, total: View) -> Task:
    builder = Builder(total.device)
    with contextlib.suppress(NotCompiled):
        builder.add(Map(Op.COPY, total, (addend,), Op.ADD, accumulates=True))
        return Task(builder.instructions, [total.buffer])
    return Task([AtenCall(aten.add_.Tensor, [total, addend], edits=[total])], [total.buffer])


def add_to_sum(lowering: Lowering, term: Node) -> Buffer:
    """Returns the sum. Half precision would lose it, so it is float32 where it can be."""
    type = traced(term).type
    total = View.new(type._replace(dtype=torch.promote_types(type.dtype, torch.float32)))
    if _is_matmul(term):
        return _add_product(lowering, term, total).buffer
    if adds_in_place(term):
        lowering.tasks.append(_add_at_indices(lowering, term, total))
    else:
        lowering.tasks.append(_add_whole(lowering.view_of(term), total))
    return total.buffer
