"""Lowers a whole step, forward and backward, and works out the types of the loop around it."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..._step import Repeat
from ..._step.graphs import ancestors, descendants
from ..autodiff.joint import Joint, is_random, must_run
from ..autodiff.saving import choose_what_to_save, needed_for
from ..autodiff.sums import find_terms, reached_by
from ..autodiff.symbolic import traced
from ..autodiff.zeros import without_zeros
from ..ir.interface import Block, Inputs, Outputs, Signature
from ..ir.sizes import Symbol, symbols_in
from ..ir.steps import BackwardStep, Carry, ForwardStep, LoweredLoop, Saved, Task
from ..ir.values import CPU, Buffer, Type, View
from ..registry import find_plan
from .arrays import Array
from .aten import with_a_generator
from .graph import Lowering
from .masks import Incoming, with_masks
from .sums import add_to_sum, is_matmul


@dataclass
class _Derivative:
    """The backward step for the case that every output has a gradient."""

    joint: Joint
    lowering: Lowering
    tasks: list[Task]
    sums: dict[Node, Buffer]


def _buffers(lowering: Lowering, nodes: Iterable[Node | None]) -> list[Any]:
    return [node and lowering.view_of(node).buffer for node in nodes]


def _lower_forward(
    joint: Joint, count: int, lowering: Lowering, effects: list[Node]
) -> ForwardStep:
    lowering.lower(joint.module.graph.find_nodes(op="placeholder"))
    lowering.lower(ancestors([*joint.new_carries, *joint.ys, *effects]))
    olds, news = _buffers(lowering, joint.carries[:count]), map(lowering.view_of, joint.new_carries)
    return ForwardStep(
        list(lowering.tasks),
        list(map(Carry, olds, news)),
        _buffers(lowering, joint.xs),
        _buffers(lowering, joint.closure),
        [array.block for array in lowering.arrays],
        list(map(lowering.view_of, joint.ys)),
    )


def _lower_derivative(
    joint: Joint,
    lowering: Lowering,
    forward: ForwardStep,
    effects: list[Node],
) -> tuple[_Derivative, list[Saved]]:
    lowering.share_nothing_with_earlier()
    terms = find_terms(joint, lowering.varying)
    wanted: list[Any] = [*joint.carry_gradients, *joint.x_gradients, *effects]
    for term in terms:
        wanted += term.all_input_nodes if is_matmul(term) else [term]
    lowering.lower(ancestors(wanted))
    sums = {term: add_to_sum(lowering, term) for term in terms}

    inputs = [*joint.carries, *joint.xs, *joint.new_carry_gradients, *joint.y_gradients]
    varying = set(_buffers(lowering, filter(None, inputs)))
    for task in lowering.tasks:
        if task.has_effect or not varying.isdisjoint(task.reads):
            varying.update(task.writes)
    results = _buffers(lowering, filter(None, [*joint.carry_gradients, *joint.x_gradients]))
    tasks, saved = choose_what_to_save(
        forward, lowering.tasks[len(forward.tasks) :], {*results, *sums.values()}, varying
    )
    return _Derivative(joint, lowering, tasks, sums), saved


def _used_tasks(forward: ForwardStep, saved: list[Saved]) -> list[Task]:
    """A node is lowered before it is known whether its users read it, or only take its shape."""
    results = {view.buffer for view in (*(new for _, new in forward.carries), *forward.ys)}
    results.update(value for value, _, _ in saved)
    return needed_for(results, forward.tasks)[0]


def _lower_finish(derivative: _Derivative, zero: set[Buffer]) -> tuple[list[Task], list[Any]]:
    """From the sums to the gradients of the closure's tensors, of which some may be None."""
    joint, sums = derivative.joint, derivative.sums
    live = {term for term, total in sums.items() if total not in zero}
    reached, unreached = reached_by(joint, list(sums), live)
    results = [node if node in reached else None for node in joint.closure_gradients]
    needed = ancestors(results, stop=unreached.union(sums))
    lowering = Lowering(joint.module, set(), [])
    lowering.views = {node: derivative.lowering.view_of(node) for node in joint.closure}
    for node in (node for node in joint.module.graph.nodes if node in needed):
        if node in unreached:
            lowering.views[node] = View.filled(traced(node).type, 0)
        elif node in sums:
            total, dtype = sums[node].view, node.meta["val"].dtype
            lowering.views[node] = total if total.dtype is dtype else lowering.copy(total, dtype)
    lowering.lower(needed)
    return lowering.tasks, [node and lowering.view_of(node) for node in results]


def _left_alone(carry: Carry) -> Carry:
    """A gradient that stays zero is one of the zeros, and no step touches its own memory."""
    own = Buffer(carry.old.type)
    return Carry(own, own.view)


def _backward_step(
    derivative: _Derivative, present: tuple[bool, ...], uncertain: Collection[int] = ()
) -> BackwardStep:
    joint, signature, lowering = derivative.joint, derivative.joint.signature, derivative.lowering
    count = len(signature.carries)
    incoming = _buffers(lowering, [*joint.new_carry_gradients[:count], *joint.y_gradients])
    carries = [
        Carry(old, lowering.view_of(new)) if new else None
        for old, new in zip(incoming, joint.carry_gradients[:count])
    ]
    absent = {buffer for buffer, flag in zip(incoming, present) if buffer and not flag}
    live = {*filter(None, incoming), *(array.gradients for array in lowering.arrays)} - absent
    tasks, zero = without_zeros(derivative.tasks, live, absent, list(filter(None, carries)))
    finish, closure_gradients = _lower_finish(derivative, zero)
    x_gradients = [lowering.view_of(node) if node else None for node in joint.x_gradients]
    reached = [carry for carry in carries if carry and carry.old not in zero]
    results = [*(carry.new for carry in reached), *x_gradients, *closure_gradients]
    arriving = Incoming(incoming, live, {incoming[place] for place in uncertain} & live, zero)
    tasks, flags = with_masks(tasks, reached, arriving, set(derivative.sums.values()), results)
    used = dict.fromkeys(buffer for task in (*tasks, *finish) for buffer in task.reads)
    used.update(dict.fromkeys(view.buffer for view in results if view))
    gradient_blocks = [
        array.gradients if flow and (e.dtype.is_floating_point or e.dtype.is_complex) else None
        for array, flow, e in zip(
            lowering.arrays, joint.carry_gradients[count:], signature.elements
        )
    ]
    has_gradient = Inputs(
        False,
        [carry is not None for carry in carries],  # A later segment of the loop may need it.
        [view is not None for view in x_gradients],
        [view is not None for view in closure_gradients],
        [Block(buffer is not None, False, False) for buffer in gradient_blocks],
    )
    runs_again = signature.repeat is Repeat.WHILE
    reads = Inputs(
        True,
        [runs_again] * count,
        [buffer in used for buffer in _buffers(lowering, joint.xs)],
        # Those without elements cost nothing, and some bring a size.
        [runs_again or b in used or b.numel == 0 for b in _buffers(lowering, joint.closure)],
        [Block(runs_again, True, runs_again)] * len(signature.elements),  # The cells give its size.
    )
    return BackwardStep(
        present,
        tasks,
        [c and (_left_alone(c) if c.old in zero else c) for c in carries],
        [buffer if buffer in used and buffer not in zero else None for buffer in incoming[count:]],
        x_gradients,
        gradient_blocks,
        [buffer for buffer in used if buffer in zero],
        [total for total in derivative.sums.values() if total not in zero],
        finish,
        closure_gradients,
        has_gradient.flat(),
        reads.flat(),
        # A loop that takes no step passes on the gradient that it is given.
        [c is not None and (flag or c.new.buffer not in zero) for c, flag in zip(carries, present)],
        flags,
    )


def _random_states(joint: Joint) -> dict[torch.device, Type]:
    nodes = joint.module.graph.nodes
    if not any(map(is_random, nodes)):
        return {}
    examples = [node.meta.get("val") for node in nodes]
    devices = {CPU, *(value.device for value in examples if isinstance(value, torch.Tensor))}
    devices.discard(torch.device("meta"))
    state_of = torch.ops._tensorarray_internal.random_state
    return {device: Type.of(state_of(device)) for device in sorted(devices, key=str)}


def _takes_a_generator(node: Node) -> bool:
    if node.target is torch.ops._tensorarray_internal.random_loop.default:
        return find_plan(node.args[0]).loop.takes_a_generator  # type: ignore[arg-type]
    return with_a_generator(node.target) is not None


def _residual_types(
    signature: Signature, saved: list[Saved], steps: Symbol, states: list[Type], blocks: list[Block]
) -> list[Type]:
    if signature.repeat is not Repeat.WHILE:
        return [value.type(1 if signature.repeat is Repeat.IF else steps) for value in saved]
    # How much a loop that stops would save is not known beforehand, and no outer graph can hold a
    # tensor of such a length. So it keeps its count, and backward runs it again. If it draws random
    # numbers, it also keeps the generators' states, and its results to compare.
    results = [*signature.carries, *(block.values for block in blocks)] if states else []
    return [signature.carries[1], *states, *results]


def _is_read_by(readers: set[Node], node: Node) -> bool:
    return any(
        user in readers or (getattr(user.target, "is_view", False) and _is_read_by(readers, user))
        for user in node.users
    )


def _with_gradients(types: Sequence[Type], gradients: Sequence[Node | None]) -> list[Type]:
    return [type._replace(needs_grad=node is not None) for type, node in zip(types, gradients)]


def _symbols(inputs: Inputs, signature: Signature) -> dict[Symbol, int]:
    """Each with the flat input that brings it. A size that is fixed or tied to others has none."""
    positions = Inputs.of(signature, range(len(inputs.flat())))
    sizes = positions.closure[len(signature.closure) - len(signature.sizes) :]
    firsts = {
        n: inputs.flat()[n].shape[0] for n in (0, *(b.cells for b in positions.blocks), *sizes)
    }
    return {s: n for n, size in firsts.items() for s in symbols_in(size) if size == s.size}


def lower_loop(joint: Joint) -> LoweredLoop:
    graph, signature, count = joint.module.graph, joint.signature, len(joint.signature.carries)
    steps, sizes = Symbol("steps"), [Symbol(f"size{n}") for n in range(len(signature.elements))]
    blocks = [
        Block.types(e._replace(needs_grad=False), s.size) for e, s in zip(signature.elements, sizes)
    ]
    arrays = [Array(Block(*map(Buffer, block)), Buffer(block.values)) for block in blocks]

    effects = [node for node in graph.nodes if must_run(node)]
    cotangents = [*joint.new_carry_gradients, *joint.y_gradients]
    derived = descendants(graph, cotangents)
    sized = [node for node in graph.nodes if node.meta.get("has_step_symbols")]
    varying = descendants(graph, [*joint.carries, *joint.xs, *cotangents, *effects, *sized])
    pairs = [
        *zip(joint.carries[:count], joint.new_carries),
        *zip(joint.new_carry_gradients[:count], joint.carry_gradients),
    ]
    lowering = Lowering(joint.module, varying, arrays, [(a, b) for a, b in pairs if a and b])
    forward = _lower_forward(joint, count, lowering, [n for n in effects if n not in derived])
    states = _random_states(joint)
    saved, backward, residuals = None, None, []
    if any(cotangents):
        backward_effects = [node for node in effects if node in derived]
        derivative, saved = _lower_derivative(joint, lowering, forward, backward_effects)
        backward = functools.partial(_backward_step, derivative)
        residuals = _residual_types(signature, saved, steps, list(states.values()), blocks)
    forward.tasks = _used_tasks(forward, saved or [])

    flows = joint.carry_gradients[count:]
    saved_by_autograd = Inputs(
        True,
        [False] * count,
        [True] * len(joint.xs),
        [_is_read_by(derived, node) for node in joint.closure],
        [Block(True, True, True)] * len(blocks),
    )
    inputs = Inputs(
        Type((steps.size, 0), torch.float32, CPU),
        signature.carries,
        [type.stacked(steps.size) for type in signature.xs],
        signature.closure,
        blocks,
    )
    return LoweredLoop(
        signature,
        forward,
        saved,
        backward,
        states,
        list(states) == [CPU] and all(map(_takes_a_generator, filter(is_random, graph.nodes))),
        saved_by_autograd.flat(),
        joint.independences,
        inputs,
        Outputs(
            _with_gradients(signature.carries, joint.carry_gradients),
            _with_gradients([y.type.stacked(steps.size) for y in forward.ys], joint.y_gradients),
            [b._replace(values=_with_gradients([b.values], [f])[0]) for b, f in zip(blocks, flows)],
            [type._replace(needs_grad=False) for type in residuals],
        ),
        _symbols(inputs, signature),
        joint.quotients,
    )
