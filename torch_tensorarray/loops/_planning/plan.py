"""A loop's passes, and how its inputs, outputs and saved values map to their buffers."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from . import joint as joint_graph
from .array_calls import Array
from .assembly import Assembler, Buffer, Pass, Span
from .backward_tasks import choose_backward_tasks
from .graphs import ancestors, descendants
from .joint import Joint, Signature, Type
from .lowering import Lowering
from .registry import register
from .sum_tasks import adds_in_place, sum_task
from .sums import accumulator_dtype, find_sums
from .tasks import Ref, Task, Value

_lock = threading.RLock()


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
    """It shares the saved values' buffers with the forward pass. None marks what is not needed."""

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
    reads_captured: list[bool]


@dataclass
class Plan:
    signature: Signature
    y_types: list[Type]
    is_random: bool
    read_by_autograd: list[bool]  # For each captured tensor: whether the plain loop saves it.
    without_saving: Forward
    saving: Forward | None
    _plan_backward: Callable[[tuple[bool, ...]], Backward]
    _backwards: dict[tuple[bool, ...], Backward] = field(default_factory=dict)
    key: str = ""

    def backward(self, gradients: Sequence[Any] | None = None) -> Backward:
        """For these gradients of the carries and `ys`, some of which may be None, or for all."""
        count = len(self.signature.carries) + len(self.y_types)
        present = tuple(gradients is None or gradients[n] is not None for n in range(count))
        if present not in self._backwards:
            with _planning():
                self._backwards.setdefault(present, self._plan_backward(present))
        return self._backwards[present]


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    with _lock, joint_graph.outside_any_trace(), torch.inference_mode(False), torch.no_grad():
        yield


def make_plan(step: Any, signature: Signature) -> Plan:
    """`step(carries, flows, xs, captured)` returns the new carries, the new flows, and `ys`."""
    with joint_graph.outside_any_trace():
        joint = joint_graph.trace(step, signature)
    with _planning():
        plan = _Planner(joint, signature).plan()
    saved = plan.saving and [(buffer.type, buffer.span) for buffer in plan.saving.saved]
    plan.key = register(plan, repr((joint.module.code, signature, plan.y_types, saved)))
    return plan


def _is_read_by(readers: set[Node], node: Node) -> bool:
    return any(
        user in readers or (getattr(user.target, "is_view", False) and _is_read_by(readers, user))
        for user in node.users
    )


class _Planner:
    def __init__(self, joint: Joint, signature: Signature) -> None:
        self.joint, self.signature = joint, signature
        graph = joint.module.graph
        effects = [node for node in graph.nodes if joint_graph.must_run(node)]
        cotangents = [*joint.new_carry_gradients, *joint.y_gradients]
        derived = descendants(graph, cotangents)
        self.varying = descendants(graph, [*joint.carries, *joint.xs, *cotangents, *effects])
        self.backward_effects = [node for node in effects if node in derived]

        self.read_by_autograd = [_is_read_by(derived, node) for node in joint.captured]

        self.arrays = [Array.of(element) for element in signature.elements]
        self.lowering = Lowering(joint.module, self.varying, self.arrays)
        self.lowering.lower(graph.find_nodes(op="placeholder"))
        self.lowering.lower(
            ancestors([*joint.new_carries, *joint.ys, *(n for n in effects if n not in derived)])
        )
        self.forward_tasks = list(self.lowering.tasks)

    def _ref(self, node: Any) -> Ref:
        return self.lowering.ref(node)

    def _values(self, nodes: Sequence[Node | None]) -> set[Value]:
        return {self._ref(node).value for node in nodes if node is not None}

    def _varying_values(self, tasks: list[Task]) -> set[Value]:
        joint = self.joint
        inputs = [*joint.carries, *joint.xs, *joint.new_carry_gradients, *joint.y_gradients]
        varying = self._values(inputs)
        for task in tasks:
            if task.kind == "effect" or not varying.isdisjoint(task.reads()):
                varying.update(task.writes)
        return varying

    def plan(self) -> Plan:
        joint = self.joint
        saving = None
        without_saving, assembler = self._forward(set())
        if any(node is not None for node in (*joint.new_carry_gradients, *joint.y_gradients)):
            saving = self._plan_training(list(map(assembler.values_in, assembler.carries)))
        y_types = [
            self._ref(y).type._replace(needs_grad=g is not None)
            for y, g in zip(joint.ys, joint.y_gradients)
        ]
        is_random = any(map(joint_graph.is_random, joint.module.graph.nodes))
        return Plan(
            self.signature,
            y_types,
            is_random,
            self.read_by_autograd,
            without_saving,
            saving,
            self.backward,
        )

    def _forward(self, needed: set[Value]) -> tuple[Forward, Assembler]:
        """A forward pass that keeps `needed`: for every step, or once if they all share it."""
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
                span = Span.LOOP if value in varying else Span.ONE
                saved.append(assembler.place(value, Buffer(value.type, span)))
        # After the saved values, so that the user may edit an output.
        ys = [self._output(assembler, self._ref(y), varying) for y in joint.ys]
        flag = Ref(new_values[0], (), ()) if self.signature.stops else None
        return Forward(assembler.finish(flag), xs, captured, blocks, ys, saved), assembler

    @staticmethod
    def _output(assembler: Assembler, ref: Ref, varying: set[Value]) -> Buffer:
        return assembler.place(assembler.own_value(ref, varying), Buffer(ref.type, Span.LOOP))

    def _lower_backward(self, terms: list[Node]) -> list[Value]:
        """Returns the terms' sums."""
        joint, lowering = self.joint, self.lowering
        wanted: list[Any] = [*joint.carry_gradients, *joint.x_gradients, *self.backward_effects]
        for term in terms:
            wanted += term.all_input_nodes if adds_in_place(term) else [term]
        lowering.lower(ancestors(wanted))
        totals = [
            Ref.new(Type.of(t.meta["val"])._replace(dtype=accumulator_dtype(t))) for t in terms
        ]
        for total, term in zip(totals, terms):
            lowering.tasks.append(sum_task(total, term, lowering.ref))
        return [total.value for total in totals]

    def _plan_training(self, carries: list[set[Value]]) -> Forward:
        joint = self.joint
        self.sums = find_sums(joint, self.varying)
        self.totals = self._lower_backward(self.sums.terms)
        self.varying_values = varying = self._varying_values(self.lowering.tasks)
        results = self._values([*joint.carry_gradients, *joint.x_gradients])
        self.backward_tasks, self.needed = choose_backward_tasks(
            self.forward_tasks,
            self.lowering.tasks[len(self.forward_tasks) :],
            results | set(self.totals),
            varying,
            carries,
        )
        forward, assembler = self._forward(self.needed)
        self.saved_homes = {
            value: home
            for value, home in assembler.homes.items()
            if value in self.needed and home[0] in forward.saved
        }
        return forward

    def _without_zeros(self, present: tuple[bool, ...]) -> tuple[list[Task], set[Value]]:
        """The backward tasks that an output with a gradient reaches, and the values left zero.

        Autograd skips what no gradient reaches. Running it on zeros would turn an infinite
        derivative into NaN.
        """
        joint, count = self.joint, len(self.signature.carries)
        cotangents = [*joint.new_carry_gradients[:count], *joint.y_gradients]
        absent = {
            self._ref(n).value for n, flag in zip(cotangents, present) if n is not None and not flag
        }
        while True:
            zero, kept = set(absent), []
            live = self._values(cotangents) - zero
            live |= {array.gradients.value for array in self.arrays}
            for task in self.backward_tasks:
                is_live = not live.isdisjoint(task.reads())
                if is_live or zero.isdisjoint(task.reads()):
                    kept.append(task)
                    live.update(task.writes if is_live else ())
                else:
                    zero.update(task.writes)
            # A carry that gets a gradient from its own step passes it to the step before.
            carries = zip(joint.new_carry_gradients[:count], joint.carry_gradients)
            revived = absent & {
                self._ref(new).value
                for new, old in carries
                if old is not None and self._ref(old).value in live
            }
            if not revived:
                return kept, zero
            absent -= revived

    def backward(self, present: tuple[bool, ...]) -> Backward:
        joint, (tasks, zero) = self.joint, self._without_zeros(present)
        varying = self.varying_values - zero
        assembler = Assembler(tasks, descends=True)
        for value, home in self.saved_homes.items():
            assembler.saved_input(value, *home)
        for value in (zero & self.needed).difference(self.totals):
            assembler.fixed_input(value).constant = value.type.empty().zero_()

        def stepped(node: Node | None) -> Buffer | None:
            is_needed = node is not None and self._ref(node).value in self.needed - zero
            return assembler.stepped_input(self._ref(node).value) if is_needed else None

        xs, y_gradients = list(map(stepped, joint.xs)), list(map(stepped, joint.y_gradients))
        captured = [assembler.fixed_input(self._ref(node).value) for node in joint.captured]
        flows = joint.carry_gradients[len(self.signature.carries) :]
        gradient_blocks = [
            assembler.fixed_input(array.gradients.value, changes=True)
            if flow is not None and (e.dtype.is_floating_point or e.dtype.is_complex)
            else None
            for array, flow, e in zip(self.arrays, flows, self.signature.elements)
        ]
        sums = [assembler.fixed_input(total, changes=True) for total in self.totals]
        carried = [
            n for n in range(len(self.signature.carries)) if joint.carry_gradients[n] is not None
        ]
        for n in carried:
            old = self._ref(joint.new_carry_gradients[n]).value
            new = assembler.own_value(self._ref(joint.carry_gradients[n]), varying)
            assembler.carry(Value(old.type) if old in zero else old, new, Span.CHUNK)
        x_gradients = [
            None if n is None else self._output(assembler, self._ref(n), varying)
            for n in joint.x_gradients
        ]
        live_terms = {
            term for term, total in zip(self.sums.terms, self.totals) if total not in zero
        }
        finish, captured_has_gradient = self.sums.finish(live_terms)
        read = {value for task in assembler.tasks for value in task.reads()}
        in_finish = finish.graph.find_nodes(op="placeholder")[len(sums) :]
        reads_captured = [
            self._ref(node).value in read or bool(twin.users)
            for node, twin in zip(joint.captured, in_finish)
        ]
        return Backward(
            assembler.finish(),
            carried,
            xs,
            captured,
            y_gradients,
            x_gradients,
            gradient_blocks,
            sums,
            finish,
            captured_has_gradient,
            reads_captured,
        )
