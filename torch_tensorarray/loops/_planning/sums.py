"""The gradient of a captured tensor is a sum over the steps. This moves that sum inwards.

Where f is linear, the sum of f(u) is f of the sum of u. So the transposes, casts, scalings and
reductions that end each step's derivative run once, and what is summed is mostly a bare matmul,
which can take all steps in one call.
"""

from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from .graphs import ancestors, descendants
from .joint import Joint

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


@dataclass
class Sums:
    terms: list[Node]  # Each is summed over the steps.
    joint: Joint

    def finish(self, live: set[Node]) -> tuple[GraphModule, list[bool]]:
        """`(*sums, *captured)` to the captured tensors' gradients, and which of them have one.

        Only the `live` terms count. The others are zero, which an infinite factor would make NaN.
        """
        module, gradients = self.joint.module, self.joint.captured_gradients
        reached = descendants(module.graph, live, stop=self.terms)
        zero = descendants(module.graph, self.terms) - reached
        graph = Graph()
        inputs = enumerate([*self.terms, *self.joint.captured])
        copies = {node: graph.placeholder(f"input_{n}") for n, node in inputs}
        results = [node if node in reached else None for node in gradients]
        needed = ancestors(results, stop=zero.union(self.terms))
        for node in (node for node in module.graph.nodes if node in needed):
            example = node.meta.get("val")
            if node in self.terms:
                copies[node] = graph.call_method("to", (copies[node], example.dtype))
            elif node in zero:
                options = {"dtype": example.dtype, "device": example.device}
                copies[node] = graph.call_function(torch.zeros, (tuple(example.shape),), options)
            elif node not in copies:
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    copy.target = aten.reshape.default  # A sum need not have its term's strides.
        graph.output([None if node is None else copies[node] for node in results])
        return GraphModule(module, graph), [node is not None for node in results]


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
    # In half precision, a sum may overflow before it is scaled down, or cancel badly.
    if node.target not in _KEEP_MAGNITUDE and any(_is_half(n) for n in inputs):
        return False
    varies = [isinstance(arg, Node) and arg in varying for arg in node.args]
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return varies[:2] == [True, True]
    if node.target in (aten.mul.Tensor, aten.mm.default):
        return varies.count(True) == 1
    return node.target in _LINEAR_IN_FIRST and varies[0] and varies.count(True) == 1


def accumulator_dtype(term: Node) -> torch.dtype:
    """Half precision would lose a long sum. A matmul sums in full precision inside."""
    dtype = term.meta["val"].dtype
    return dtype if term.target is aten.mm.default else torch.promote_types(dtype, torch.float32)


def find_sums(joint: Joint, varying: set[Node]) -> Sums:
    terms: dict[Node, None] = {}
    linear: set[Node] = set()
    pending = [node for node in joint.captured_gradients if node is not None]
    while pending:
        if (node := pending.pop()) in linear:
            continue
        if _is_linear(node, varying):
            linear.add(node)
            pending += [n for n in node.all_input_nodes if n in varying]
        else:
            terms[node] = None
    return Sums(list(terms), joint)
