"""Ties what a user's derivative returns to the gradient that it was given.

Backward leaves out what no gradient reaches. A custom function or a hook may return something
that does not depend on its gradient, as for an auxiliary loss, and that is reached all the same.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._step.graphs import descendants, is_number

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")
_library.define("tie(Tensor value, Tensor[] gradients) -> Tensor")
tie = torch.ops._tensorarray_internal.tie.default  # It never runs. It is lowered to a copy.
torch.library.register_fake(tie, lambda value, gradients: torch.empty_like(value), lib=_library)


def tied(value: Tensor | None, gradients: Sequence[Tensor | None]) -> Tensor | None:
    return None if value is None else tie(value, [g for g in gradients if g is not None])


def tie_custom_derivatives(outputs: Sequence[Tensor]) -> None:
    """For a backward pass from `outputs` that is about to be traced."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_hook(lambda results, given: tuple(tied(r, given) for r in results))


def remove_needless_ties(module: GraphModule, cotangents: list[Node]) -> None:
    """Most results do depend on a gradient, and a tie would keep their sums from moving inwards."""
    ties = module.graph.find_nodes(op="call_function", target=tie)
    if not ties:
        return
    # These take only a shape from their tensor.
    factories = {n for n in module.graph.nodes if re.search(r"_like\.|\.new_", str(n.target))}
    factories.update(filter(is_number, module.graph.nodes))
    derived = descendants(module.graph, cotangents, stop=factories)
    for node in ties:
        if node.args[0] in derived:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.recompile()
