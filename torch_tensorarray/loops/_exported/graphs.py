"""A step as a graph of ATen's operators, and what that graph shows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ..._torch_private import (
    OpOverload,
    disable_proxy_modes_tracing,
    reenter_make_fx,
    scan_op,
    while_loop_op,
)
from .._compiler.autodiff.functional import named_arguments, written_parameters

_aten = torch.ops.aten


def _stand_in(value: Any) -> Any:
    """It has memory of its own, and no known value."""
    if not isinstance(value, Tensor):
        return value
    blank = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return blank.requires_grad_(value.requires_grad).clone()


class AtenGraph:
    """Its inputs are those of the function, and then `literals`.

    Those are the tensors that the function makes of Python data. Torch cannot decompose a loop
    whose step holds any.
    """

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        def traced(*given: Any) -> Any:
            histories = [getattr(value, "grad_fn", None) for value in given]
            results = function(*given)
            self.need_gradients = [result.requires_grad for result in results]
            self.gain_history = [
                getattr(v, "grad_fn", None) is not old for v, old in zip(given, histories)
            ]
            return results

        with disable_proxy_modes_tracing():
            self.module: GraphModule = reenter_make_fx(traced)(*map(_stand_in, operands))
        graph = self.module.graph
        attributes = {n: getattr(self.module, n.target) for n in graph.find_nodes(op="get_attr")}
        literals = {node: value for node, value in attributes.items() if isinstance(value, Tensor)}
        self.literals = list(literals.values())
        self.inputs: list[Node] = [*graph.find_nodes(op="placeholder"), *literals]
        self.outputs: Any = graph.output_node().args[0]
        for node in graph.find_nodes(op="call_function", target=_aten.lift_fresh_copy.default):
            node.target = _aten.clone.default

    def run(self, *operands: Any) -> Any:
        return Interpreter(self.module).run(initial_env=dict(zip(self.inputs, operands)))

    def edits(self) -> dict[int, Node]:
        """The positions of the inputs that are edited in place, each with a call that does it."""
        return {
            position: call
            for call in self.module.graph.nodes
            for written in _written_by(call)
            for position, node in enumerate(self.inputs)
            if shares_memory(example(node), [example(written)])
        }

    def has_gradients_in_a_scan(self) -> bool:
        """Torch's scan traces its backward pass even to run forward, which fails on these."""
        modules = [module for module in self.module.modules() if isinstance(module, GraphModule)]
        return all(self.need_gradients) and not any(
            node.target in (scan_op, while_loop_op, _aten.copy_.default)
            or (isinstance(example(node), Tensor) and example(node).is_complex())
            for module in modules
            for node in module.graph.nodes
        )


def example(node: Node) -> Any:
    return node.meta.get("val")


def shares_memory(value: Any, others: Sequence[Any]) -> bool:
    storages = [other.untyped_storage() for other in others if isinstance(other, Tensor)]
    return isinstance(value, Tensor) and value.untyped_storage() in storages


def _written_by(call: Node) -> list[Node]:
    if not isinstance(call.target, OpOverload):
        return []
    given = named_arguments(call.target, call.args, call.kwargs)
    names = written_parameters(call.target)
    if given.get("training") or given.get("use_input_stats"):  # The norms do not declare these.
        names += ["running_mean", "running_var"]
    written: list[Node] = []
    torch.fx.map_arg([given.get(name) for name in names], written.append)
    return written
