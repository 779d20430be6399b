"""Dynamo's graph of `one_step`, as a function of flat tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ..._native import binding
from ..._torch_private import (
    as_a_compilation,
    cond_op,
    free_unbacked_symbols,
    is_functorch_wrapped_tensor,
    is_traceable_wrapper_subclass,
    tag_activation_checkpoint,
)
from .._compiler import Plan, make_plan
from .._compiler.autodiff.ties import tied
from .._compiler.ir.interface import Block, Inputs, Repeat, Signature
from .._compiler.ir.values import Type
from .._errors import CANNOT_ROLL
from .._running import run_loop
from .branches import run_cond
from .indexing import assign
from .markers import enter, leave
from .windows import is_only_a_bound

# For each trace. They differ in what needs gradients, and in the sizes of a dynamic graph.
_MOST_PLANS = 16


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _pinned(number: Any) -> float:
    """A plan is for fixed numbers. Under an outer compile, `int` and `float` add the guards."""
    return float(number) if isinstance(number, (float, torch.SymFloat)) else int(number)


def _register_hook(tensor: Tensor, hook: Any) -> Tensor:
    if tensor.requires_grad:  # Dynamo has told the step that every carry does.
        tensor.register_hook(lambda gradient: tied(hook(gradient), [gradient]))
    return tensor


class _Replay(Interpreter):
    """Runs the graph with given tensors in place of `enter`, and notes what reaches `leave`."""

    def __init__(self, graph: GraphModule, entered: list[Tensor], plans: dict[Any, Plan]) -> None:
        super().__init__(graph)
        self.entered, self.branch_plans, self.extra_traceback = entered, plans, False
        self.left: Any = None

    def _call_region(self, region: GraphModule, *operands: Any) -> Any:
        return _Replay(region, [], self.branch_plans).run(*operands)

    def run_node(self, node: Any) -> Any:
        # An outer compile may make a tensor of a Python float. Pinning it adds a guard.
        if node.op == "call_method" and node.target == "item":
            if isinstance(_example(node), torch.SymFloat):
                if not free_unbacked_symbols(_example(node)):
                    return _pinned(_example(node))
        if is_only_a_bound(node):
            return self.env[node.args[0]]
        if getattr(node.target, "__name__", node.target) == "register_hook":
            return _register_hook(*self.fetch_args_kwargs_from_env(node)[0])
        if node.target is enter:
            return self.entered
        if node.target is leave:
            self.left = self.fetch_args_kwargs_from_env(node)[0][:3]
        if node.target is leave or (
            node.target is operator.getitem and node.args[0].target is leave
        ):
            return None
        if node.target is tag_activation_checkpoint:
            (region, *operands), _ = self.fetch_args_kwargs_from_env(node)
            return self._call_region(region, *operands)  # The plan decides what is saved.
        if node.target is cond_op:
            (predicate, *branches, operands), _ = self.fetch_args_kwargs_from_env(node)
            call, plans = self._call_region, self.branch_plans
            return run_cond(predicate, branches, call, operands, _example(node), plans)
        if node.target is operator.setitem:  # From torch 2.14 on, Dynamo hides these from the mode.
            return assign(*self.fetch_args_kwargs_from_env(node)[0])
        return super().run_node(node)


class Step:
    """The graph's inputs are the loop's tensors and the step's closure, in Dynamo's own order."""

    def __init__(self, graph: GraphModule) -> None:
        self.graph = graph
        self.inputs = list(graph.graph.find_nodes(op="placeholder"))
        (self.enter,) = graph.graph.find_nodes(op="call_function", target=enter)
        (self.leave,) = graph.graph.find_nodes(op="call_function", target=leave)
        carries, ys, _, elements, _, _, self.stops = self.leave.args
        self.elements = [_example(node) for node in elements]
        self.closure_positions = [
            position
            for position, node in enumerate(self.inputs)
            if set(node.users) - {self.enter, self.leave} or node in (*carries, *ys)
        ]
        results: Any = graph.graph.output_node().args[0]
        self.result_order = [node.args[1] for node in results]
        self.plans: dict[Any, Plan] = {}  # The oldest first.

    @staticmethod
    def of(graph: GraphModule) -> "Step":
        if getattr(graph.meta.get("rolled_step"), "graph", None) is not graph:
            graph.meta["rolled_step"] = Step(graph)
        return graph.meta["rolled_step"]

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the graph makes its own."""

    def closure(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[position] for position in self.closure_positions]

    def example_output(self, position: int) -> Tensor:
        carries, ys = self.leave.args[:2]
        return _example(ys[position - len(carries)])

    def run_on_operands(self, *operands: Any) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, operands))
        carries, xs, blocks, control = torch.fx.map_arg(
            (*self.enter.args[:2], *self.leave.args[4:6]), given.__getitem__
        )
        results = self.run(control, carries, xs, blocks, self.closure(operands))  # type: ignore[arg-type]
        return tuple(results[position] for position in self.result_order)

    def run(
        self,
        control: Tensor,
        carries: list[Tensor],
        xs: list[Tensor],
        blocks: list[Tensor],
        closure: list[Any],
    ) -> Sequence[Tensor]:
        """The results of `leave`, for real."""
        if self.stops is None:
            return []
        captured = [value for value in closure if isinstance(value, Tensor)]
        numbers = tuple(None if isinstance(value, Tensor) else _pinned(value) for value in closure)
        _check_plain([*carries, *xs, *captured])
        arrays = Block.all_in(blocks)
        signature = Signature(
            carries=tuple(Type.of(carry) for carry in carries),
            xs=tuple(map(_row_type, xs)),
            captured=tuple(Type.of(tensor) for tensor in captured),
            elements=tuple(
                Type.of(element)._replace(needs_grad=_row_type(block.values).needs_grad)
                for element, block in zip(self.elements, arrays)
            ),
            repeat=Repeat.WHILE if self.stops else Repeat.COUNT,
            grad_mode=torch.is_grad_enabled(),
        )
        return run_loop(
            self._plan(signature, numbers), Inputs(control, carries, xs, captured, arrays)
        )

    def _plan(self, signature: Signature, numbers: tuple[Any, ...]) -> Plan:
        key = signature, repr(numbers)  # As text, 0.0 differs from -0.0, and NaN equals NaN.
        plan = self.plans.get(key)
        if plan is None:
            with as_a_compilation():
                plan = self.plans[key] = make_plan(self._flat_function(numbers), signature)
                if len(self.plans) > _MOST_PLANS:
                    del self.plans[next(iter(self.plans))]
        return plan

    def _flat_function(self, numbers: tuple[Any, ...]) -> Any:
        branch_plans: dict[Any, Plan] = {}

        def step(
            carries: list[Tensor], flows: list[Tensor], xs: list[Tensor], captured: list[Tensor]
        ) -> Any:
            tensors = iter(captured)
            closure = [next(tensors) if number is None else number for number in numbers]
            given = dict(zip(self.closure_positions, closure))
            replay = _Replay(self.graph, [*carries, *xs, *flows], branch_plans)
            replay.run(*[given.get(position) for position in range(len(self.inputs))])
            carries, ys, flows = replay.left
            return carries, flows, ys

        return step


def _row_type(stacked: Tensor) -> Type:
    """The plain loop takes a row outside the step, so it has no gradient under no_grad."""
    row = Type.of(stacked, skip=1)
    return row if torch.is_grad_enabled() else row._replace(needs_grad=False)


def _check_plain(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        is_wrapper = type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)
        if is_wrapper or tensor.layout != torch.strided:
            raise RuntimeError(
                f"{CANNOT_ROLL}it takes only plain, dense tensors; use compile=False"
            )
        if is_functorch_wrapped_tensor(tensor) or binding.has_tangent(tensor):
            raise RuntimeError(
                f"{CANNOT_ROLL}it has no forward mode and no torch.func; use compile=False"
            )
