"""Estimates from a step's graph what rolling would gain."""

import math
import re

import torch
from torch import Tensor
from torch.fx import Node

from ...._torch.control_flow import dynamo_bypassing_wrapper
from ...._torch.dynamo import current_graph, current_output
from ..._capture.branches.liveness import predicates_in
from ..._capture.dynamo.graphs import example, is_a_view, name_of
from ..._capture.tensors.generators import count_draws

_CALLS_IN_AN_INNER_LOOP = 100  # At a guess.
_PRODUCTS = re.compile("mm|matmul|linear|conv|einsum|cell|attention")
_TERMS_FOR_AN_ELEMENT = 16  # A product takes about as long for these as another call for one.


def _work(node: Node) -> int:
    """The elements of its result, and for a product about how many terms each has."""
    result, operands = example(node), [example(other) for other in node.all_input_nodes]
    sizes = [_present(t.numel()) for t in operands if isinstance(t, Tensor)]
    elements = _present(result.numel())
    if len(sizes) > 1 and _PRODUCTS.search(name_of(node)):
        return int(math.sqrt(elements * math.prod(sorted(sizes)[-2:]))) // _TERMS_FOR_AN_ELEMENT
    return elements


def _present(size: int) -> int:
    return size if isinstance(size, int) else size.node.hint or 1


@torch.compiler.assume_constant_result
def cost_of_the_step() -> tuple[int, int, int, int, bool]:
    """As the fields of `Cost`."""
    graph = current_graph(current_output())
    calls = [
        node
        for node in graph.nodes
        if node.op.startswith("call") and isinstance(example(node), Tensor)
        if "stands_for_a_number" not in node.meta and "_roll_step" in (node.stack_trace or "")
    ]
    loops = len(graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper))
    predicates = predicates_in(graph)
    computing = [node for node in calls if not is_a_view(node)]
    return (
        len(calls) + loops * _CALLS_IN_AN_INNER_LOOP,
        len(graph.find_nodes(op="placeholder")),
        sum(_present(example(node).numel()) for node in computing),
        sum(_work(node) for node in computing if predicates[node] is not None),
        count_draws() > 0,
    )
