"""Dynamo's graph of `one_step`, as a function of flat tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch_private import free_unbacked_symbols, holds_a_python_float
from .._array_markers import slice_marker
from .._compiler.ir.interface import Block, Repeat, split
from .._compiler.ir.values import Type
from .._running.segments import Checkpoint
from .call import Operands
from .graphs import example, type_like
from .layouts import Layouts
from .markers import enter, enter_array, leave
from .planning import Plans
from .questions import is_for_a_transform
from .replay import (
    Replay,
    check_branches,
    has_a_function,
    obstacle_to_transforms,
    turns_gradients_on,
)
from .sharing import Sharing


def _is_a_float(input: Node) -> bool:
    """Whether it is a tensor that the step uses only as a number, which Dynamo knows."""
    numbers = [example(user) if user.target == "item" else None for user in input.users]
    is_read = [isinstance(n, torch.SymFloat) and not free_unbacked_symbols(n) for n in numbers]
    return holds_a_python_float(example(input)) or (bool(is_read) and all(is_read))


class Step:
    """The graph's inputs are the loop's tensors and the step's closure, in Dynamo's own order."""

    def __init__(self, graph: GraphModule) -> None:
        check_branches(graph)
        self.graph = graph
        self.inputs = list(graph.graph.find_nodes(op="placeholder"))
        self.examples = list(map(example, self.inputs))
        (self.enter,) = graph.graph.find_nodes(op="call_function", target=enter)
        (self.leave,) = graph.graph.find_nodes(op="call_function", target=leave)
        carries, ys, _, elements, _, _, self.stops = self.leave.args[:7]
        self.elements = list(map(example, elements))
        self.entered_arrays = [
            example(node) for node in graph.graph.find_nodes(op="call_function", target=enter_array)
        ]
        self.counters = [counter for _, *counters in self.entered_arrays for counter in counters]
        self.closure_positions = [
            position
            for position, node in enumerate(self.inputs)
            if set(node.users) - {self.enter, self.leave} or node in (*carries, *ys)
        ]
        self.float_positions = {n for n, node in enumerate(self.inputs) if _is_a_float(node)}
        results: Any = graph.graph.output_node().args[0]
        self.result_order = [node.args[1] for node in results]
        self.branch_plans: dict[Any, Plans] = {}

    @staticmethod
    def of(graph: GraphModule) -> "Step":
        if getattr(graph.meta.get("rolled_step"), "graph", None) is not graph:
            graph.meta["rolled_step"] = Step(graph)
        return graph.meta["rolled_step"]

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the graph makes its own."""

    @functools.cached_property
    def plans(self) -> Plans:
        carries = len(self.enter.args[0])
        entered = example(self.enter)
        closure = [self.examples[position] for position in self.closure_positions]
        examples = [*entered[:carries], *self.counters], entered[carries:], closure, self.elements
        has_slices = bool(self.graph.graph.find_nodes(op="call_function", target=slice_marker))
        return Plans(
            Repeat.WHILE if self.stops else Repeat.COUNT,
            examples,
            has_slices,
            obstacle_to_transforms(self.graph),
            has_a_function(self.graph),
            turns_gradients_on(self.graph),
        )

    def _examples_of_operands(self) -> tuple[list[Tensor], list[Tensor], list[Any], list[Node]]:
        """The user's carries, the inputs and the closure, and then the nodes of the new carries."""
        count, entered = len(self.enter.args[0]), example(self.enter)
        closure = [self.examples[position] for position in self.closure_positions]
        return entered[:count], entered[count:], closure, list(self.leave.args[0][:count])

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(*self._examples_of_operands())

    @functools.cached_property
    def layouts(self) -> Layouts:
        carries, xs, closure, new = self._examples_of_operands()
        return Layouts(self.graph, [*carries, *xs, *closure], new, len(carries) + len(xs))

    def surroundings(self, given: Sequence[Any]) -> tuple[list[Any], list[Type]]:
        """From the values of the graph's inputs: the closure, and the type of each element."""
        closure = [
            given[n].item()
            if n in self.float_positions and isinstance(given[n], Tensor)
            else given[n]
            for n in self.closure_positions
        ]
        return closure, [type_like(e, zip(self.examples, given)) for e in self.elements]

    def example_output(self, position: int) -> Tensor:
        carries, ys = self.leave.args[:2]
        return example(ys[position - len(carries)])

    def _operands(self, given: Sequence[Any]) -> Operands:
        values = dict(zip(self.inputs, given))
        groups: Any = torch.fx.map_arg((*self.enter.args[:2], *self.leave.args[4:6]), values.get)
        (carries, xs, blocks, control), (closure, elements) = groups, self.surroundings(given)
        blocks = Block.all_in(blocks)
        carries = self.with_counters(carries, [block.length() for block in blocks])
        checkpoint = Checkpoint(*torch.fx.map_arg(self.leave.args[7], values.get))  # type: ignore[misc, arg-type]
        return Operands(control, carries, xs, closure, blocks, elements, (), checkpoint)

    def with_counters(self, carries: Sequence[Tensor], counters: list[Tensor]) -> list[Tensor]:
        moved = [counter.to(wanted.device) for counter, wanted in zip(counters, self.counters)]
        return [*carries, *moved]

    def _check_layouts(self, operands: Operands) -> None:
        if self.layouts.has_needs and not is_for_a_transform():
            self.layouts.check(operands.carries, operands.xs, operands.closure)

    def prepare(self, given: Sequence[Any]) -> list[int]:
        """Raises if the loop cannot be rolled for these values of the graph's inputs.

        Returns the places of the results that will require no gradient.
        """
        if self.stops is None:
            return []
        self._check_layouts(operands := self._operands(given))
        return self.plans.constant_results(self._replay, operands)

    def run_as_graph(self, *given: Any) -> tuple[Tensor, ...]:
        results = self.run(self._operands(given), given)
        return tuple(results[position] for position in self.result_order)

    def run(self, operands: Operands, given: Sequence[Any]) -> Sequence[Tensor]:
        """The results of `leave`, for real. `given` are the values of the graph's inputs."""
        if self.stops is None:
            return []
        self._check_layouts(operands)
        results, steps = self.plans.run(self._replay, operands)
        if self.sharing.has_any or steps.exactly == 0:
            self.sharing.restore(results, operands, steps, list(zip(self.examples, given)))
        return results

    def _replay(
        self, carries: list[Tensor], flows: list[Tensor], xs: list[Tensor], closure: list[Any]
    ) -> Any:
        given = dict(zip(self.closure_positions, closure))
        counts = [len(self.enter.args[0]), *(len(entered) - 1 for entered in self.entered_arrays)]
        own, *counters = split(carries, counts)
        arrays = [[flow, *group] for flow, group in zip(flows, counters)]
        replay = Replay(self.graph, [[*own, *xs], *arrays], self.branch_plans)
        replay.run(*map(given.get, range(len(self.inputs))))
        carries, ys, flows = replay.left
        return carries, flows, ys
