"""The loop as torch's own `scan`, `while_loop` or `cond`, which export keeps and ONNX takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import preserve_node_meta

from ....._torch.dispatch import get_proxy_mode
from ....._torch.pytree import tree_map
from ...._compiler import targets
from ...._compiler.autodiff.joint import outside_any_trace
from ...._compiler.ir.interface import Block, Inputs, flatten_blocks
from ...._errors import CANNOT_ROLL
from ...._step import Purpose, Repeat, Step, Tensors, for_purpose, purpose, split
from ...._step.numbers import present_value
from ... import mutations
from ...node import as_planned
from ...plans import specialize, through_aten
from ...table import Options
from . import operators
from .arrays import ExportedFlow
from .graphs import AtenStep, fresh


def _blank(value: object) -> object:
    if not isinstance(value, Tensor):
        return present_value(value)
    shape = list(map(present_value, value.shape))
    return torch.empty((), dtype=value.dtype, device=value.device).expand(shape)


def check(step: Step, given: Inputs, options: Options) -> dict[int, bool]:
    """Plans the step for the example's sizes, so that export refuses whatever rolling does.

    Returns the places of the tensors that it mutates, among its carries and its closure. With each
    goes whether that is quiet, as for the statistics of a batch norm.
    """
    if step.effects.has_slices:
        raise RuntimeError(f"{CANNOT_ROLL}export cannot keep a slice of an array; use a mask")
    elements = [e._replace(shape=tuple(map(present_value, e.shape))) for e in options.elements]
    with outside_any_trace(), for_purpose(Purpose.TRANSFORM), targets.generating_code(False):
        blanks = tree_map(_blank, given._replace(control=None, xs=[]))
        rows = [torch.empty((), dtype=x.dtype, device=x.device) for x in given.xs]
        xs = [row.expand(1, *map(present_value, x.shape[1:])) for row, x in zip(rows, given.xs)]
        function = specialize(through_aten(step), blanks._replace(xs=xs), elements)[0].function
    mutated = {function.place_among_operands(n): n in function.is_quiet for n in function.mutated}
    operands = [t for t in (*given.carries, *given.closure, *given.xs) if isinstance(t, Tensor)]
    is_tensor = [isinstance(item, Tensor) for item in (*given.carries, *given.closure)]
    mutations.check_operands([sum(is_tensor[:place]) for place in mutated], operands)
    return mutated


def _is_in_a_no_grad_block() -> bool:
    """One of the model's own, and not one around the whole export."""
    mode = get_proxy_mode()
    targets = (str(node.target) for node in (mode.tracer.graph.nodes if mode else ()))
    return not torch.is_grad_enabled() and any("set_grad_enabled" in name for name in targets)


def _start_another_block() -> None:
    """Export drops a `no_grad` whose block has a loop in it. So the loop gets a block of its own.

    The blocks before and after it stay, and the results pass through the one after.
    """
    torch.set_grad_enabled(False)


def rule(step: Step, given: Inputs, options: Options) -> Tensors:
    """The tensors of the closure that it mutates, and the arrays' blocks, go round as carries."""
    mutated, operands = check(step, given, options), [*given.carries, *given.closure]
    count, blocks = len(given.carries), list(map(as_planned, options.elements, given.blocks))
    carried = [*range(count), *(place for place in mutated if place >= count)]
    read = [
        place
        for place, item in enumerate(operands)
        if place not in carried and isinstance(item, (Tensor, torch.SymInt))
    ]
    gain_history: dict[int, bool] = {}

    def function(
        state: Tensors, rows: Tensors, constants: Sequence[Any]
    ) -> tuple[Tensors, Tensors]:
        values = dict(enumerate(operands)) | dict(zip(carried, state)) | dict(zip(read, constants))
        copies = {place: values[place].clone() for place in mutated}
        histories = {place: copy.grad_fn for place, copy in copies.items()}
        carries, closure = split(list((values | copies).values()), [count])
        flows = [ExportedFlow(block) for block in Block.all_in(state[len(carried) :])]
        with for_purpose(Purpose.EXPORT), preserve_node_meta():
            new, ys = step.function([*carries, *flows], rows, closure)  # type: ignore[list-item]
        gain_history.update({n: copy.grad_fn is not histories[n] for n, copy in copies.items()})
        hidden = [copies[place] for place in carried[count:]]
        return [*new[:count], *hidden, *flatten_blocks([flow.block() for flow in flows])], ys

    starts = [*(operands[place] for place in carried), *flatten_blocks(blocks)]
    xs = list(given.xs)
    if step.repeat is Repeat.COUNT:  # So that it has a length even without `xs`.
        xs.append(torch.zeros(given.control.shape[0]))
    graph = AtenStep(
        lambda state, rows, constants: function(state, rows[: len(given.xs)], constants),
        starts,
        xs,
        [operands[place] for place in read],
    )
    is_outermost = purpose() is not Purpose.EXPORT
    if is_in_no_grad := is_outermost and _is_in_a_no_grad_block():
        _start_another_block()
    has_gradients = not (mutated or step.effects.has_own_derivatives)
    if step.repeat is Repeat.IF:
        results = operators.branch(graph, given.control, starts)
    elif step.repeat is Repeat.WHILE:
        results, has_gradients = operators.while_loop(graph, starts, graph.constants), False
    else:
        has_gradients = has_gradients and operators.has_right_gradients(graph, xs, options.skipped)
        results = operators.scan(graph, starts, xs, options.skipped, has_gradients)
    if not has_gradients and is_outermost:  # It refuses for the loops in it too.
        results = operators.refusing_backward(results, [*starts, *given.xs, *given.closure])
    if is_in_no_grad:
        _start_another_block()
        results = fresh(results)
    state, ys = map(list, split(results, [len(starts)]))
    for place, is_quiet in mutated.items():
        tensor, last = operands[place], state[carried.index(place)]
        # A later call may want gradients that the example does not, unless the step rules them out.
        if is_quiet or (step.effects.turns_gradients_on and not gain_history[place]):
            tensor.detach().copy_(last.detach())
        else:
            tensor.copy_(last)
        state[carried.index(place)] = tensor
    return [*state[:count], *ys, *state[len(carried) :]]
