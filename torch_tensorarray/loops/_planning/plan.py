"""A loop's passes, and how its inputs, outputs and saved values map to their buffers."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from . import joint as joint_graph
from .assembly import Assembler, Buffer, Pass, Span
from .graphs import ancestors, descendants
from .joint import Joint, Signature, Type
from .lowering import Lowering, adds_in_place
from .sums import accumulator_dtype, find_sums
from .tasks import Ref, Task, Value

_plans: dict[str, "Plan"] = {}


@dataclass
class Forward:
    program: Pass
    xs: list[Buffer]
    captured: list[Buffer]
    blocks: list[Buffer]
    ys: list[Buffer]
    saved: list[Buffer]


@dataclass
class Backward:
    """It shares the buffers of saved values with the forward pass. None marks what is not needed."""

    program: Pass
    carried: list[int]  # Which carries have a gradient.
    xs: list[Buffer | None]
    captured: list[Buffer]
    y_gradients: list[Buffer | None]
    x_gradients: list[Buffer | None]
    gradient_blocks: list[Buffer | None]
    sums: list[Buffer]
    finish: torch.fx.GraphModule
    captured_has_gradient: list[bool]


@dataclass
class Plan:
    key: str  # Names the plan to its operator, which can take only plain arguments.
    signature: Signature
    y_types: list[Type]
    is_random: bool
    without_saving: Forward
    saving: Forward | None
    backward: Backward | None


def find_plan(key: str) -> Plan:
    if key not in _plans:
        raise RuntimeError(
            "invalid state: a rolled loop came from a cache or a file, but its plan lives in the "
            "process that traced it; use torch.export to save a loop"
        )
    return _plans[key]


def make_plan(step: Any, signature: Signature) -> Plan:
    """`step(carries, flows, xs, captured)` returns the new carries, the new flows, and `ys`."""
    with joint_graph.outside_any_trace():
        joint = joint_graph.trace(step, signature)
        constants = [
            getattr(joint.module, node.target)
            for node in joint.module.graph.find_nodes(op="get_attr")
        ]
        contents = [(c.dtype, getattr(c, "constant", c).tolist()) for c in constants]
        text = repr((joint.module.code, signature, contents, torch.get_default_dtype()))
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        if key not in _plans:
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                _plans.setdefault(key, _Planner(joint, signature).plan(key))
    return _plans[key]


class _Planner:
    def __init__(self, joint: Joint, signature: Signature) -> None:
        self.joint, self.signature = joint, signature
        graph = joint.module.graph
        effects = [node for node in graph.nodes if joint_graph.must_run(node)]
        cotangents = [*joint.new_carry_gradients, *joint.y_gradients]
        derived = descendants(graph, cotangents)
        self.varying = descendants(graph, [*joint.carries, *joint.xs, *cotangents, *effects])
        self.backward_effects = [node for node in effects if node in derived]

        self.arrays = [self._block_refs(element) for element in signature.elements]
        self.lowering = Lowering(joint.module, self.varying, self.arrays)
        self.lowering.lower(graph.find_nodes(op="placeholder"))
        self.lowering.lower(
            ancestors([*joint.new_carries, *joint.ys, *(n for n in effects if n not in derived)])
        )
        self.forward_tasks = list(self.lowering.tasks)

    @staticmethod
    def _block_refs(element: Type) -> list[Ref]:
        dtypes = (element.dtype, torch.int32, torch.int64, element.dtype)
        return [Ref.any_size(element._replace(dtype=dtype)) for dtype in dtypes]

    def _ref(self, node: Any) -> Ref:
        return self.lowering.ref(node)

    def _varying_values(self, tasks: list[Task]) -> set[Value]:
        joint = self.joint
        inputs = [*joint.carries, *joint.xs, *joint.new_carry_gradients, *joint.y_gradients]
        varying = {self._ref(node).value for node in inputs if node is not None}
        for task in tasks:
            if task.kind == "effect" or not varying.isdisjoint(task.reads()):
                varying.update(task.writes)
        return varying

    def plan(self, key: str) -> Plan:
        joint = self.joint
        saving = backward = None
        if any(node is not None for node in (*joint.new_carry_gradients, *joint.y_gradients)):
            saving, backward = self._training_passes()
        y_types = [
            self._ref(y).type._replace(needs_grad=g is not None)
            for y, g in zip(joint.ys, joint.y_gradients)
        ]
        is_random = any(map(joint_graph.is_random, joint.module.graph.nodes))
        return Plan(
            key, self.signature, y_types, is_random, self._forward(set())[0], saving, backward
        )

    def _forward(self, needed: set[Value]) -> tuple[Forward, Assembler]:
        """A forward pass that keeps `needed` for every step."""
        joint, assembler = self.joint, Assembler(self.forward_tasks, descends=False)
        varying = self._varying_values(self.forward_tasks)
        xs = [assembler.stepped_input(self._ref(x).value) for x in joint.xs]
        captured = [assembler.fixed_input(self._ref(node).value) for node in joint.captured]
        blocks = [
            assembler.fixed_input(ref.value, changes=True)
            for refs in self.arrays
            for ref in refs[:3]
        ]
        new_values = []
        for old_node, new_node in zip(
            joint.carries[: len(self.signature.carries)], joint.new_carries
        ):
            old, new = self._ref(old_node).value, assembler.own_value(self._ref(new_node), varying)
            assembler.carry(old, new, Span.CHUNK if needed.isdisjoint([old, new]) else Span.LOOP)
            new_values.append(new)
        saved = [buffer for buffer in assembler.carries if buffer.span is Span.LOOP]
        for value in (v for task in self.forward_tasks for v in task.writes):
            if value in needed and value not in assembler.homes:
                saved.append(assembler.place(value, Buffer(value.type, Span.LOOP)))
        # After the saved values, so that the user may edit an output.
        ys = [self._output(assembler, self._ref(y), varying) for y in joint.ys]
        flag = Ref(new_values[0], (), ()) if self.signature.stops else None
        return Forward(assembler.finish(flag), xs, captured, blocks, ys, saved), assembler

    @staticmethod
    def _output(assembler: Assembler, ref: Ref, varying: set[Value]) -> Buffer:
        return assembler.place(assembler.own_value(ref, varying), Buffer(ref.type, Span.LOOP))

    def _backward_tasks(self, terms: list[Node]) -> tuple[list[Task], list[Value]]:
        joint, lowering = self.joint, self.lowering
        wanted: list[Any] = [*joint.carry_gradients, *joint.x_gradients, *self.backward_effects]
        for term in terms:
            wanted += term.all_input_nodes if adds_in_place(term) else [term]
        lowering.lower(ancestors(wanted))
        totals = [
            Ref.new(Type.of(t.meta["val"])._replace(dtype=accumulator_dtype(t))) for t in terms
        ]
        for total, term in zip(totals, terms):
            lowering.add_to(total, term)

        # What is the same at every step is computed again, not saved. What nothing uses is not.
        varying = self._varying_values(lowering.tasks)
        results = [*joint.carry_gradients, *joint.x_gradients]
        used = {total.value for total in totals} | {
            self._ref(n).value for n in results if n is not None
        }
        tasks: list[Task] = []
        for position, task in reversed(list(enumerate(lowering.tasks))):
            is_forward = position < len(self.forward_tasks)
            if is_forward and (task.kind == "effect" or not varying.isdisjoint(task.writes)):
                continue
            if task.kind == "effect" or not used.isdisjoint(task.writes):
                tasks.insert(0, task)
                used.update(task.reads())
        return tasks, [total.value for total in totals]

    def _training_passes(self) -> tuple[Forward, Backward]:
        joint = self.joint
        sums = find_sums(joint, self.varying)
        tasks, totals = self._backward_tasks(sums.terms)
        varying = self._varying_values(self.lowering.tasks)
        results = [
            self._ref(n) for n in (*joint.carry_gradients, *joint.x_gradients) if n is not None
        ]
        needed = varying & {
            *(v for task in tasks for v in task.reads()),
            *(r.value for r in results),
        }
        forward, forward_assembler = self._forward(needed)

        assembler = Assembler(tasks, descends=True)
        for value, (buffer, shift) in forward_assembler.homes.items():
            if value in needed and buffer in forward.saved:
                assembler.stepped_input(value, buffer, shift)

        def stepped(node: Node | None) -> Buffer | None:
            is_needed = node is not None and self._ref(node).value in needed
            return assembler.stepped_input(self._ref(node).value) if is_needed else None

        xs, y_gradients = list(map(stepped, joint.xs)), list(map(stepped, joint.y_gradients))
        captured = [assembler.fixed_input(self._ref(node).value) for node in joint.captured]
        flows = joint.carry_gradients[len(self.signature.carries) :]
        gradient_blocks = [
            assembler.fixed_input(refs[3].value, changes=True)
            if flow is not None and (e.dtype.is_floating_point or e.dtype.is_complex)
            else None
            for refs, flow, e in zip(self.arrays, flows, self.signature.elements)
        ]
        sum_buffers = [assembler.fixed_input(total, changes=True) for total in totals]
        carried = [
            n for n in range(len(self.signature.carries)) if joint.carry_gradients[n] is not None
        ]
        for n in carried:
            new = assembler.own_value(self._ref(joint.carry_gradients[n]), varying)
            assembler.carry(self._ref(joint.new_carry_gradients[n]).value, new, Span.CHUNK)
        x_gradients = [
            None if n is None else self._output(assembler, self._ref(n), varying)
            for n in joint.x_gradients
        ]
        return forward, Backward(
            assembler.finish(),
            carried,
            xs,
            captured,
            y_gradients,
            x_gradients,
            gradient_blocks,
            sum_buffers,
            sums.finish,
            [n is not None for n in joint.captured_gradients],
        )
