"""The gradient of a captured tensor is a sum over the steps. This moves that sum inwards.

Where f is linear, the sum of f(u) is f of the sum of u. So the transposes, casts, scalings and
reductions that end each step's derivative run once, and what is summed is mostly a bare matmul,
which can take all steps in one call.
"""

import torch
from torch.fx import Node

from ..._step.graphs import descendants
from ..ir.instructions import views_in
from .joint import Joint
from .symbolic import traced

aten = torch.ops.aten

_KEEP_MAGNITUDE = {
    aten._to_copy.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.neg.default,
    aten.permute.default,
    aten.select_backward.default,
    aten.slice_backward.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
}
_LINEAR_IN_FIRST = {
    *_KEEP_MAGNITUDE,
    aten.div.Scalar,
    aten.div.Tensor,
    aten.mul.Scalar,
    aten.sum.default,
    aten.sum.dim_IntList,
}


def _is_half(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)


def _is_linear(node: Node, varying: set[Node]) -> bool:
    """Whether it is linear in those of its inputs that vary from step to step."""
    if node.op != "call_function" or not node.args:
        return False
    inputs = [n for n in node.all_input_nodes if n in varying]
    if not inputs or not all(
        n.meta["val"].is_floating_point()
        for n in (node, *inputs)
        if isinstance(n.meta["val"], torch.Tensor)
    ):
        return False
    if any(view.step_symbols for n in inputs for view in views_in(traced(n))):
        return False  # Terms of different sizes have no sum.
    # In half precision, a sum may overflow before it is scaled down, or cancel badly.
    if node.target not in _KEEP_MAGNITUDE and any(_is_half(n) for n in inputs):
        return False
    varies = [isinstance(arg, Node) and arg in varying for arg in node.args]
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return varies[:2] == [True, True]
    if node.target in (aten.mul.Tensor, aten.mm.default, aten.bmm.default):
        return varies.count(True) == 1
    return node.target in _LINEAR_IN_FIRST and varies[0] and varies.count(True) == 1


def find_terms(joint: Joint, varying: set[Node]) -> list[Node]:
    """What is summed over the steps."""
    terms: dict[Node, None] = {}
    linear: set[Node] = set()
    pending = [node for node in joint.closure_gradients if node is not None]
    while pending:
        if (node := pending.pop()) in linear:
            continue
        if _is_linear(node, varying):
            linear.add(node)
            pending += [n for n in node.all_input_nodes if n in varying]
        else:
            terms[node] = None
    return list(terms)


def reached_by(joint: Joint, terms: list[Node], live: set[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes after the sums that a `live` term reaches, and those that only the others do.

    The others are zero, which an infinite factor would make NaN.
    """
    graph = joint.module.graph
    reached = descendants(graph, live, stop=set(terms))
    return reached, descendants(graph, terms) - reached
