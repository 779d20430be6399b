"""A plan as one node of autograd's graph, whose backward is the plan's own backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.dynamo import is_in_compiled_autograd, never_compile_as_frame
from .._compiler import BuildError, Plan
from .._compiler.ir.interface import Block, Inputs
from .._compiler.ir.steps import BackwardStep, LoweredLoop
from .._compiler.ir.values import Type
from .._errors import only_first_derivatives
from .._runtime import generators, growing, passes
from .._step import Flags, Repeat, Step, Steps, Tensors, spread
from .plans import through_aten
from .segments import length_that_frees, scan_in_segments
from .table import RULES, Gradients, Run


class Again(NamedTuple):
    """Tells a node to run again in backward. It saves its blocks too, unless it can recall them."""

    recall_blocks: Callable[[list[int]], list[tuple[Tensor, Tensor]]] | None = None


def as_planned(element: Type, block: Block) -> Block:
    """With the elements' type, and a state for each row. Only an unwritten one has another."""
    values, cells, lengths = block
    types = Block.types(element, cells.shape[0])
    if values.dtype != element.dtype or values.shape[1:] != element.shape:
        values = values.new_zeros(types.values.shape, dtype=element.dtype)
    if lengths.shape[0] == 0:  # Elements without rows have no states of their own.
        cells, lengths = cells.new_zeros(types.cells.shape), lengths.new_zeros(1)
    cells, lengths = cells.expand(types.cells.shape), lengths.expand(types.lengths.shape)
    return Block(*(tensor.to(element.device) for tensor in (values, cells, lengths)))


def run(
    plan: Plan, inputs: Inputs, parts: Sequence[growing.Part] = (), again: Again | None = None
) -> Tensors:
    """Returns the carries, the `ys` and the blocks."""
    loop = plan.loop
    if loop.backward is None and not inputs.blocks and not binding.has_dispatch_mode():
        return RULES.impl(plan, None, inputs.flat(), True)
    if loop.backward is not None and not torch.is_grad_enabled():  # The step has turned them on.
        with torch.enable_grad():
            return run(plan, inputs, parts, again)
    if inputs.blocks:
        elements = passes.sized(loop, plan.signature.elements, inputs.flat())
        inputs = inputs._replace(blocks=list(map(as_planned, elements, inputs.blocks)))
    outputs = _apply(plan, (parts, again), *inputs.flat())
    return outputs[: len(loop.users_types)]


def run_freeing_early(plan: Plan, inputs: Inputs, parts: Sequence[growing.Part]) -> Tensors:
    """As several nodes where that pays, since each frees its residuals after its own backward."""
    is_a_real_scan = plan.signature.repeat is Repeat.COUNT and type(inputs.control) is Tensor
    if is_a_real_scan and plan.loop.backward is not None:
        if (length := length_that_frees(plan, inputs)) < inputs.control.shape[0]:
            like = plan.loop.outputs.like
            return scan_in_segments(
                plan.step, inputs, length, lambda part: like(run(plan, part))
            ).flat()
    return run(plan, inputs, parts)


def _pass(
    plan: Plan,
    step: BackwardStep | None,
    operands: Gradients,
    saves: bool = True,
    after: Tensor | None = None,
) -> list[Tensor]:
    """Only a tracer or another mode needs to see an operator. Calling one takes a while."""
    if binding.has_dispatch_mode():
        return RULES.fake(plan, step, operands, after)
    return RULES.impl(plan, step, operands, saves)


def _with_array_gradients(loop: LoweredLoop, inputs: Gradients, flat: Gradients) -> Gradients:
    """The steps read an array's gradient, so it has to be there."""
    gradients = loop.outputs.like(flat)
    types = passes.sized(loop, [block.values for block in loop.outputs.blocks], inputs)
    blocks = [
        Block(type.empty().zero_(), None, None)
        if block.values is None and type.needs_grad
        else block
        for block, type in zip(gradients.blocks, types)
    ]
    return gradients._replace(blocks=blocks).flat()


class _Loop(torch.autograd.Function):
    """A second derivative needs every input, with its history.

    But saving an input that the plain loop would not save would forbid its mutation. So such an
    input is saved as one more result, its *echo*.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, options: Any, *inputs: Any) -> tuple[Tensor, ...]:
        parts, ctx.again = options
        loop, is_watched = plan.loop, binding.has_dispatch_mode()
        has_rules = not (is_watched or loop.backward is None or plan.step.effects.obstacle)
        ctx.states = generators.present(loop.random_states if has_rules or ctx.again else ())
        if parts:
            ctx.shapes = [tensor.shape for tensor in inputs]
            grown = growing.run(plan, Inputs.of(plan.signature, inputs), parts)
            inputs, outputs = (tensors.flat() for tensors in grown)  # type: ignore[assignment]
        else:
            outputs = _pass(plan, None, inputs, ctx.again is None or _is_a_while(plan))
        constants = [t for t, type in zip(outputs, loop.output_types) if not type.needs_grad]
        if plan.ancestry is not None:  # The next segment has inputs of its own.
            ctx.sets = outputs[plan.ancestry.place]
            outputs[plan.ancestry.place] = torch.zeros_like(ctx.sets)
            if is_watched:
                plan.ancestry.note_inner_loop(ctx, ctx.sets)
            elif not (plan.signature.grad_mode or binding.is_capturing(ctx.sets.device)):
                places = plan.ancestry.constant_carries(ctx.sets, ctx.needs_input_grad[2:])
                constants += map(outputs.__getitem__, places)
        ctx.mark_non_differentiable(*constants)
        if loop.backward is None:
            return tuple(outputs)
        ctx.plan, ctx.echoed, ctx.watches = plan, [], []
        ctx.set_materialize_grads(False)
        residuals = outputs[len(loop.users_types) :]
        if ctx.again is not None:
            _save_to_run_again(ctx, Inputs.of(plan.signature, inputs), residuals)
            return tuple(outputs)
        saved, facts = [], zip(inputs, plan.backward_step().reads, loop.saved_by_autograd)
        for position, (tensor, is_read, is_safe) in enumerate(facts):
            if is_read:
                # What the plain loop would not have saved is copied. Its owner is free to refill
                # it, also in ways that autograd cannot see, as through NumPy.
                saved.append(tensor if is_safe and not tensor.is_inference() else tensor.clone())
            elif has_rules and position - 1 in plan.unread_carries:
                saved.append(tensor.new_zeros(()).expand(tensor.shape))
            elif has_rules and not tensor.is_inference():
                saved.append(tensor.data)
                ctx.watches.append(binding.EditWatch(tensor))
            else:
                saved.append(tensor.clone() if has_rules else None)
            if has_rules and saved[-1] is not tensor and tensor.requires_grad:
                ctx.echoed.append(position)
        ctx.save_for_backward(*saved, *residuals)
        return *outputs, *[saved[position] for position in ctx.echoed]

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Gradients:
        loop = ctx.plan.loop
        gradients = [*given[: len(loop.users_types)], *[None] * len(loop.outputs.residuals)]
        of_echoes = given[len(loop.output_types) :]
        saved, count = ctx.saved_tensors, len(loop.input_types)
        inputs, residuals = saved[:count], saved[count:]
        present = tuple([gradient is not None for gradient in gradients])
        if not any(present) and (ctx.echoed or ctx.again):
            results: list[Any] = [None] * len(inputs)
        elif torch.is_grad_enabled() or binding.is_transformed(gradients):
            results = _by_the_rule(ctx, ctx.plan.step, inputs, gradients)
        else:
            try:
                results = _by_the_plan(ctx, inputs, residuals, gradients)
            except BuildError as error:
                has_inputs = not any(t is None for t in inputs) and not _saw_an_edit(ctx)
                if ctx.plan.step.effects.obstacle or not has_inputs:
                    raise
                results = _by_the_rule(ctx, through_aten(ctx.plan.step, error), inputs, gradients)
        _drop(results, _unreached(ctx, inputs[0], residuals, present))
        for position, gradient in zip(ctx.echoed, of_echoes):
            if gradient is not None:
                own = results[position]
                results[position] = gradient if own is None else own + gradient
        return None, None, *results


def _save_to_run_again(ctx: Any, inputs: Inputs, residuals: Sequence[Tensor]) -> None:
    ctx.sizes = [len(block.cells) for block in inputs.blocks]
    if ctx.again.recall_blocks is not None:
        inputs = inputs._replace(blocks=[Block(None, None, b.lengths) for b in inputs.blocks])
    # The backward pass of a while_loop runs it again by itself, and keeps next to nothing.
    saved = [t.clone() if t is not None and t.is_inference() else t for t in inputs.flat()]
    ctx.save_for_backward(*saved, *(residuals if _is_a_while(ctx.plan) else []))


def _is_a_while(plan: Plan) -> bool:
    return plan.signature.repeat is Repeat.WHILE


def _run_again(
    ctx: Any, flat: Gradients, residuals: Gradients, gradients: Sequence[Tensor | None]
) -> tuple[Gradients, Gradients]:
    """Returns the inputs, and what the backward pass needs of the forward one."""
    plan: Plan = ctx.plan
    if ctx.again.recall_blocks is not None:
        inputs = Inputs.of(plan.signature, flat)
        pairs = zip(ctx.again.recall_blocks(ctx.sizes), inputs.blocks)
        blocks = [
            Block(values, cells.to(values.device).expand(-1, len(block.lengths)), block.lengths)
            for (values, cells), block in pairs
        ]
        flat = inputs._replace(blocks=blocks).flat()
    if _is_a_while(plan):
        return flat, residuals
    with generators.as_in(ctx.states):
        outputs = _pass(plan, None, flat, after=next((g for g in gradients if g is not None), None))
    return flat, plan.loop.outputs.like(outputs).residuals


def _unreached(ctx: Any, control: Tensor, residuals: Tensors, present: Flags) -> list[int]:
    """Zeros would make what came before compute what nothing reaches, which may give NaN."""
    plan: Plan = ctx.plan
    is_real = not binding.has_dispatch_mode()
    if plan.ancestry is not None and is_real and not binding.is_capturing(ctx.sets.device):
        return plan.ancestry.unreached_inputs(ctx.sets, present)
    taken = residuals[0] if _is_a_while(plan) and is_real else None
    return plan.reach.unreached_inputs(present, Steps.of(plan.signature.repeat, control, taken))


def _drop(gradients: list[Tensor | None], places: list[int]) -> None:
    for place in places:
        if gradients[place] is not None and not is_in_compiled_autograd():  # That counts on all.
            gradients[place] = None


def _by_the_plan(
    ctx: Any, inputs: Gradients, residuals: Gradients, given: Sequence[Tensor | None]
) -> list[Tensor | None]:
    plan: Plan = ctx.plan
    step = plan.backward_step(given)
    gradients = [g.to_dense() if g is not None and g.layout != torch.strided else g for g in given]
    if ctx.again is not None:
        inputs, residuals = _run_again(ctx, inputs, residuals, gradients)
    if plan.signature.elements:
        gradients = list(_with_array_gradients(plan.loop, inputs, gradients))
    results = spread(step.has_gradient, _pass(plan, step, [*inputs, *residuals, *gradients]))
    if not all(step.is_reached):
        _drop(results, [n for n, is_reached in enumerate(step.is_reached, 1) if not is_reached])
    for position, shape in enumerate(getattr(ctx, "shapes", ())):
        if (gradient := results[position]) is not None and gradient.shape != shape:
            results[position] = growing.resized(gradient, shape[0])
    return results


def _saw_an_edit(ctx: Any) -> bool:
    return any(watch.saw_an_edit() for watch in ctx.watches)


def _by_the_rule(ctx: Any, step: Step, inputs: Gradients, given: Gradients) -> list[Tensor | None]:
    plan: Plan = ctx.plan
    if step.effects.obstacle:
        raise RuntimeError(only_first_derivatives(step.effects.obstacle))
    if any(tensor is None for tensor in inputs):
        raise RuntimeError("Inside torch.compile or a mode, a rolled loop has no double backward")
    if _saw_an_edit(ctx):
        raise RuntimeError(
            "An input of a rolled loop has been modified by an inplace operation, and create_graph "
            "needs it; pass the loop a clone"
        )
    outputs = plan.loop.outputs.like(
        [None if g is None else g.to_dense() if g.is_sparse else g for g in given]
    )
    own = Inputs.of(plan.signature, inputs)
    run = Run(step, own.control, own.groups(), states=ctx.states)
    return [None, *RULES.vjp(run, [*outputs.carries, *outputs.ys], ctx.needs_input_grad[3:])]


never_compile_as_frame(_Loop.backward)
# Torch's wrapper in Python only looks for torch.func, whose tensors never come here.
_apply = super(torch.autograd.Function, _Loop).apply  # type: ignore[misc]
