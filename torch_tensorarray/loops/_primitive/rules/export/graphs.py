"""A step as a graph of ATen's operators, in the form that torch's own loops take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from ....._torch.control_flow import reenter_make_fx
from ....._torch.dispatch import disable_proxy_modes_tracing
from ...._step import Tensors, split
from ...._step.step import Function

_aten = torch.ops.aten


def stand_in(value: object, requires_grad: bool = False, skip: int = 0) -> Any:
    """It has memory of its own. A tracer would remember the value of `torch.tensor(0)`."""
    if not isinstance(value, Tensor):
        return value
    blank = torch.empty(value.shape[skip:], dtype=value.dtype, device=value.device)
    return blank.requires_grad_(requires_grad or value.requires_grad).clone()


def fresh(tensors: Tensors) -> list[Tensor]:
    """Torch's loops refuse results that alias anything, or whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


class AtenStep:
    """Its `constants` are those that it is given, and the tensors that it makes of Python data.

    Torch cannot decompose a loop whose step holds any of those.
    """

    def __init__(
        self, function: Function, carries: Tensors, xs: Tensors, constants: Sequence[object]
    ) -> None:
        self.counts = len(carries), len(xs)

        def flat(*given: Any) -> list[Tensor]:
            new, ys = function(*split(given, self.counts))
            return fresh([*new, *ys])

        with disable_proxy_modes_tracing():
            rows = [stand_in(x, skip=1) for x in xs]
            given = *map(stand_in, carries), *rows, *map(stand_in, constants)
            self.module: GraphModule = reenter_make_fx(flat)(*given)
        graph = self.module.graph
        attributes = {n: getattr(self.module, n.target) for n in graph.find_nodes(op="get_attr")}
        literals = {node: value for node, value in attributes.items() if isinstance(value, Tensor)}
        contiguous = (c.contiguous() if isinstance(c, Tensor) else c for c in constants)
        self.constants = [*contiguous, *literals.values()]
        self.inputs = [*graph.find_nodes(op="placeholder"), *literals]
        outputs: Any = graph.output_node().args[0]
        self.results: Tensors = [node.meta["val"] for node in outputs]  # Examples.
        for node in graph.find_nodes(op="call_function", target=_aten.lift_fresh_copy.default):
            node.target = _aten.clone.default

    def __call__(self, *operands: object) -> list[Tensor]:
        """From the carries, the rows and the constants to the new carries and the `ys`."""
        results = Interpreter(self.module).run(initial_env=dict(zip(self.inputs, operands)))
        return list(results)
