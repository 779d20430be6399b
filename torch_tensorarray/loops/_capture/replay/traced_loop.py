"""Makes a `Step` of Dynamo's graph of `one_step`, and calls the primitive with it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...._torch.pytree import tree_leaves
from ...._torch.sizes import free_unbacked_symbols, holds_a_python_float
from ..._compiler.ir.interface import Block, Inputs
from ..._compiler.ir.values import Type
from ..._errors import Lines, users_lines
from ..._primitive import Options, bind, check_export, constant_results
from ..._step import Groups, Purpose, Repeat, Step, Tensors, purpose, split
from ..._step.numbers import names_in
from ..dynamo.graphs import (
    Storage,
    calls_in,
    edited_storages,
    example,
    kept_with,
    storage_of,
    type_like,
)
from ..tensors.layouts import Layouts
from ..tensors.sharing import Sharing
from ..tracing.markers import enter, enter_array, leave
from .effects import check_branches, check_exportable, effects_of
from .interpreter import Replay

Given = Sequence[Any]  # The values of the graph's inputs.
_SYMBOLIC = Tensor, torch.SymInt, torch.SymFloat
_ONLY_FOR_MARKERS = object()  # Any other use of such an input fails, where None might pass.


def _is_a_float(input: Node) -> bool:
    """Whether it is a tensor that the step uses only as a number, which Dynamo knows."""
    numbers = [example(user) if user.target == "item" else None for user in input.users]
    is_read = [isinstance(n, torch.SymFloat) and not free_unbacked_symbols(n) for n in numbers]
    return holds_a_python_float(example(input)) or (bool(is_read) and all(is_read))


def _sizes_of_inputs(graph: GraphModule) -> list[Any]:
    """Export adds these nodes after Dynamo's trace. Their values are the last of the closure."""
    sizes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    return [node for node in sizes if node.args[0].op == "placeholder"]  # type: ignore[union-attr]


class TracedLoop:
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
        self.sizes_of_inputs = _sizes_of_inputs(graph)
        bystanders = {self.enter, self.leave, *self.sizes_of_inputs}
        self.closure_positions = [
            position
            for position, node in enumerate(self.inputs)
            if set(node.users) - bystanders or node in (*carries, *ys)
        ]
        self.floats = [
            n for n, at in enumerate(self.closure_positions) if _is_a_float(self.inputs[at])
        ]
        results: Any = graph.graph.output_node().args[0]
        self.result_order = [node.args[1] for node in results]

        # The examples of one step's operands. Its carries end with the arrays' counters.
        self.count = len(self.enter.args[0])
        own, xs = map(list, split(example(self.enter), [self.count]))
        closure = [self.examples[position] for position in self.closure_positions]
        closure += map(example, self.sizes_of_inputs)
        self.operands, self.new_carries = Groups(own, xs, closure), list(carries[: self.count])
        examples = self.operands._replace(carries=[*own, *self.counters])
        self.step = Step(
            self._replay,
            Repeat.WHILE if self.stops else Repeat.COUNT,
            effects_of(graph, len(ys)),
            examples.like(list(map(names_in, examples.flat()))),
            tuple(map(names_in, self.elements)),
        )

    @staticmethod
    def of(graph: GraphModule) -> "TracedLoop":
        # Torch's later passes may make the step take a size from another input.
        users = [bool(node.users) for node in graph.graph.find_nodes(op="placeholder")]
        return kept_with(graph, lambda: TracedLoop(graph), (*users, len(_sizes_of_inputs(graph))))

    @functools.cached_property
    def reverse_step(self) -> Step:
        return replace(self.step, descends=True)

    def _step_for(self, options: Options) -> Step:
        return self.reverse_step if options.reverse else self.step

    @functools.cached_property
    def edited(self) -> set[Storage]:
        return edited_storages(self.graph.graph)

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(*self.operands, self.new_carries)

    @functools.cached_property
    def layouts(self) -> Layouts:
        count = self.count + len(self.operands.xs)
        return Layouts(self.graph, self.operands.flat(), self.new_carries, count)

    def _replay(self, carries: Tensors, xs: Tensors, closure: Given) -> tuple[Tensors, Tensors]:
        nodes = [*map(self.inputs.__getitem__, self.closure_positions), *self.sizes_of_inputs]
        counts = [self.count, *(len(entered) - 1 for entered in self.entered_arrays)]
        own, *counters, flows = split(carries, counts)
        arrays = [[flow, *group] for flow, group in zip(flows, counters)]
        replay = Replay(self.graph, [[*own, *xs], *arrays])
        replay.run(
            initial_env=dict.fromkeys(self.inputs, _ONLY_FOR_MARKERS) | dict(zip(nodes, closure))
        )
        carries, ys, flows = replay.left
        return [*carries, *flows], ys

    def closure_for(self, given: Given) -> list[Any]:
        closure = list(map(given.__getitem__, self.closure_positions))
        for place in self.floats:
            if isinstance(number := closure[place], Tensor):
                closure[place] = number.item()
        for size in self.sizes_of_inputs:
            closure.append(given[self.inputs.index(size.args[0])].shape[size.args[1]])
        return closure

    def edited_among(self, carries: Tensors, closure: Sequence[Any]) -> list[Tensor]:
        pairs = *zip(self.operands.carries, carries), *zip(self.operands.closure, closure)
        return [real for fake, real in pairs if storage_of(fake) in self.edited]

    def elements_for(self, given: Given) -> list[Type]:
        return [type_like(element, zip(self.examples, given)) for element in self.elements]

    def where_data_decides_a_size(self) -> Lines:
        """Or a number. It is the first such call."""
        for node in calls_in(self.graph):
            values = (v for v in tree_leaves(example(node)) if isinstance(v, _SYMBOLIC))
            if any(map(free_unbacked_symbols, values)):
                return users_lines(node.stack_trace)
        return ()

    def example_results(self) -> list[Tensor]:
        """One step's new carries and `ys`, in fake tensors."""
        return [example(node) for group in self.leave.args[:2] for node in group]

    def with_counters(self, carries: Tensors, counters: Tensors) -> list[Tensor]:
        moved = [counter.to(wanted.device) for counter, wanted in zip(counters, self.counters)]
        return [*carries, *moved]

    def _call_in_a_graph(self, given: Given) -> tuple[Inputs, Options]:
        values = dict(zip(self.inputs, given))
        groups: Any = torch.fx.map_arg((*self.enter.args, *self.leave.args[4:]), values.get)
        carries, xs, flat_blocks, control, _, first_fields = groups
        blocks = Block.all_in(flat_blocks)
        carries = self.with_counters(carries, [block.length() for block in blocks])
        options = Options(*first_fields)._replace(elements=self.elements_for(given))
        return Inputs(control, carries, xs, self.closure_for(given), blocks), options

    def _check_layouts(self, inputs: Inputs) -> None:
        if self.layouts.has_needs and purpose() is not Purpose.TRANSFORM:
            self.layouts.check(inputs.carries, inputs.xs, inputs.closure)

    def prepare(self, given: Given) -> list[int]:
        """Raises if the loop cannot be rolled. Returns the results that require no gradient."""
        if self.stops is None:
            return []
        inputs, options = self._call_in_a_graph(given)
        self._check_layouts(inputs)
        if not options.exports:
            return constant_results(self._step_for(options), inputs, options)
        check_exportable(self.graph)
        check_export(self.step, inputs, options)
        return []

    def run_as_graph(self, *given: object) -> tuple[Tensor, ...]:
        if self.stops is None:
            return ()
        results = self.run(*self._call_in_a_graph(given), given)
        return tuple(results[position] for position in self.result_order)

    def run(self, inputs: Inputs, options: Options, given: Given) -> list[Tensor]:
        """The results of `leave`, for real."""
        self._check_layouts(inputs)
        results, steps = bind(self._step_for(options), inputs, options)
        if self.sharing.has_any or steps.exactly == 0:
            values = list(zip(self.examples, given))
            self.sharing.restore(results, inputs.groups(), steps, values, options.reverse)
        return results
