"""Instructions that change some elements of a tensor where it lies, and leave the others alone.

The gradient of a read is a tensor of zeros but for the elements that were read. Adding one is such
an edit too, and the zeros are never made.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Node

from ...._torch.dispatch import OpOverload
from ..autodiff.symbolic import traced
from ..ir.instructions import AtenCall, Map
from ..ir.operators import Op
from ..ir.sizes import typical
from ..ir.steps import Task, is_worth_updating_in_place
from ..ir.values import View
from . import views
from .indexing import SCATTERS, add_embedding_gradient
from .terms import Builder, NotCompiled, Term, copy_instruction, require

if TYPE_CHECKING:
    from .graph import Lowering

aten = torch.ops.aten

# Each operator that writes at indices, with its form that edits its first argument.
AT_INDICES: dict[OpOverload, OpOverload] = {
    op: getattr(getattr(aten, f"{name}_"), overload)
    for op in (*SCATTERS, aten.put.default, aten.scatter_reduce.two, aten.index_reduce.default)
    for name, overload in [op.__name__.split(".")]
}
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
_COPIED_OPERAND: dict[object, int] = {aten.clone.default: 0, aten.copy.default: 1}
_AMONG_ZEROS: dict[object, Any] = {
    aten.select_backward.default: views.select,
    aten.slice_backward.default: views.slice,
}


def copied_node(node: Node) -> Node | None:
    """The operand whose elements it has, if it is a mere copy."""
    position = _COPIED_OPERAND.get(node.target)
    source: Any = None if position is None else node.args[position]
    return source if _has_same_type(node, source) else None


def summands(node: Node) -> list[Node]:
    """Both operands, if it adds two tensors of its own type."""
    operands: Any = node.args
    is_plain = node.target is aten.add.Tensor and not node.kwargs
    return list(operands) if is_plain and all(_has_same_type(node, n) for n in operands) else []


def _has_same_type(node: Node, other: object) -> bool:
    return isinstance(other, Node) and traced(other).type == traced(node).type


def _adds_at_indices(node: Node) -> bool:
    if node.target is aten.embedding_dense_backward.default:
        return node.args[3:] == (-1, False)  # No padding index, and no scaling by frequency.
    if node.target in (aten.index_put.default, aten.put.default):
        return node.args[3:] == (True,)
    return node.target in (aten.index_add.default, aten.scatter_add.default)


def _placed_operand(node: Node, place: View) -> tuple[Node, View]:
    """If the node only puts an operand's elements among zeros: that operand, and where they go."""
    op: Any = node.target
    args: Any = node.args
    if source := copied_node(node):
        require(is_sparse(source))  # Otherwise the copy may be what lets its source be edited.
        return source, place
    if op in _AMONG_ZEROS:
        return args[0], _AMONG_ZEROS[op](place, traced(args[0]), *args[2:])
    if op in views.OF_SCATTERS and args[0].target in _ZEROS:
        if op is aten.as_strided_scatter.default:
            require(place.is_whole() and traced(args[0]).is_whole())
        part = views.OF_SCATTERS[op](place, traced(args[1]), *args[2:], **node.kwargs)
        require(part.has_distinct_elements())
        return args[1], part
    require(op in views.VIEWS or op is aten.as_strided.default)
    # A view that only rearranges its operand is undone, by way of the order in the trace's memory.
    result, operand = traced(node), traced(args[0])
    require(isinstance(result, View) and operand.has_distinct_elements())
    require(result.footprint == operand.footprint)
    order = operand.dims_by_stride()
    undone = place.permute(result.dims_by_stride()).reshape([operand.shape[dim] for dim in order])
    if undone is None:
        raise NotCompiled
    return args[0], undone.permute([order.index(dim) for dim in range(len(order))])


class Addend(NamedTuple):
    node: Node
    place: View
    is_at_indices: bool  # Then it is what the node's operator adds, and otherwise the node's value.


def addends(node: Node, place: View) -> Iterator[Addend]:
    """To add these is to add the node's value to `place`."""
    if node.target in _ZEROS or 0 in place.shape:
        return
    if _adds_at_indices(node):
        if node.target in AT_INDICES:
            yield from addends(node.all_input_nodes[0], place)
        yield Addend(node, place, True)
    elif operands := summands(node):
        for operand in operands:
            yield from addends(operand, place)
    else:
        try:
            operand, inner = _placed_operand(node, place)
        except NotCompiled:
            yield Addend(node, place, False)
        else:
            yield from addends(operand, inner)


def is_sparse(node: Node) -> bool:
    """Whether its value can be added to a tensor without going through all of that."""
    whole = View.new(traced(node).type)
    return all(
        is_at_indices or typical(place.numel) < typical(whole.numel)
        for _, place, is_at_indices in addends(node, whole)
    )


def write_at_indices(lowering: "Lowering", node: Node, place: View) -> Task:
    """Does to `place` what the node's operator does to its first argument."""
    builder, terms, options = lowering.builder_for(node, place)
    is_embedding = node.target is aten.embedding_dense_backward.default
    with contextlib.suppress(NotCompiled):
        if is_embedding:
            add_embedding_gradient(place, *terms[:2])
        else:
            require(node.target in SCATTERS)
            SCATTERS[node.target](place, *terms[1:], **options)
        return Task(builder.instructions, builder.made)
    args, kwargs = lowering.arguments(node)
    op = aten.index_put_.default if is_embedding else AT_INDICES[node.target]
    args = [[args[1]], args[0], True] if is_embedding else args[1:]
    if place.dtype is not traced(node).dtype:  # A sum is wider than its terms in half precision.
        position = 1 if op in (aten.index_put_.default, aten.put_.default) else 2
        args[position] = lowering.copy(args[position], place.dtype)
    return Task([AtenCall(op, [place, *args], kwargs, edits=[place])], [])


def add_to(place: View, addend: View) -> Task:
    builder = Builder(place.device)
    with contextlib.suppress(NotCompiled):
        held = Term(place, builder)
        if held.dtype is place.dtype and place.dtype is not torch.bool:
            builder.add(Map(Op.COPY, place, (addend,), Op.ADD, accumulates=True))
        else:  # A narrow type has to be rounded.
            builder.assign(place, held + Term(addend, builder))
        return Task(builder.instructions, builder.made)
    return Task([AtenCall(aten.add_.Tensor, [place, addend], edits=[place])], [])


def _terms_of(node: Node) -> list[Node]:
    """Those of a sum whose partial sums nothing else uses."""
    terms, pending = [], summands(node)
    while pending:
        term = pending.pop()
        inner = summands(term) if len(term.users) == 1 else []
        pending += inner
        terms += [] if inner else [term]
    return terms[::-1]


def sum_with_sparse_terms(lowering: "Lowering", node: Node, result: View) -> Task:
    """As the gradient of a tensor of which the step reads several slices. No zeros are added."""
    operands = summands(node)
    # After the loop, a term stands for its sum over the steps.
    require(node in lowering.varying and operands and is_worth_updating_in_place(result.type))
    require(any(_is_mostly_zeros(operand) for operand in operands))
    terms = _terms_of(node)
    whole = next((term for term in terms if not is_sparse(term)), None)
    start = (
        lowering.view_of(terms.pop(terms.index(whole))) if whole else View.filled(result.type, 0)
    )
    parts = [add_node(lowering, term, result) for term in terms]
    instructions = [copy_instruction(result, start), *(i for p in parts for i in p.instructions)]
    return Task(instructions, [result.buffer, *(value for part in parts for value in part.writes)])


def _is_mostly_zeros(node: Node) -> bool:
    return not summands(node) and is_sparse(node)


def add_node(lowering: "Lowering", node: Node, place: View) -> Task:
    """The task does not count the buffer of `place` among its writes."""
    parts = [
        write_at_indices(lowering, part, where)
        if is_at_indices
        else add_to(where, lowering.view_of(part))
        for part, where, is_at_indices in (
            addends(node, place) if is_sparse(node) else [Addend(node, place, False)]
        )
    ]
    instructions = [instruction for part in parts for instruction in part.instructions]
    return Task(instructions, [value for part in parts for value in part.writes])
