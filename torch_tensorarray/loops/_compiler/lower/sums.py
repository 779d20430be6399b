"""Adds a term of a captured tensor's gradient to its sum, if possible without making the term."""

from dataclasses import replace

import torch
from torch.fx import Node

from ..autodiff.symbolic import traced
from ..ir.sizes import typical
from ..ir.values import Buffer, View
from .edits import add_node
from .graph import Lowering

aten = torch.ops.aten

_LEAST_FOR_A_MATMUL = 64  # A smaller sum stays in registers, or nearly.


def is_matmul(term: Node) -> bool:
    """Whether it is a product that goes straight into its sum."""
    if term.target not in (aten.mm.default, aten.bmm.default):
        return False
    sizes = [typical(traced(node).numel) for node in (term, *term.all_input_nodes)]
    return sizes[0] >= _LEAST_FOR_A_MATMUL and 0 not in sizes


def _add_product(lowering: Lowering, term: Node, total: View) -> View:
    if not lowering.product_of(term, total).with_long_rows().is_compiled():
        total = View.new(traced(term).type)  # ATen sums in full precision within a call.
    product = lowering.product_of(term, total)
    lowering.matmuls.multiply(product._replace(addend=product.result).with_long_rows())
    return total


def add_to_sum(lowering: Lowering, term: Node) -> Buffer:
    """Returns the sum. Half precision would lose it, so it is float32 where it can be."""
    type = traced(term).type
    total = View.new(type._replace(dtype=torch.promote_types(type.dtype, torch.float32)))
    if is_matmul(term):
        return _add_product(lowering, term, total).buffer
    task = add_node(lowering, term, total)
    lowering.tasks.append(replace(task, writes=[*task.writes, total.buffer]))
    return total.buffer
