"""The loop as one node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import is_in_compiled_autograd, never_compile_as_frame
from .._compiler import Plan
from .._compiler.ir.interface import Block, Inputs, Repeat, split
from .._compiler.ir.steps import LoweredLoop
from .._compiler.ir.values import Type
from . import generators, growing, passes
from .operators import forward_as_operator, loop_backward
from .reach import Steps, unreached_inputs
from .segments import Again


def _as_planned(element: Type, block: Block) -> Block:
    """With the elements' type, and a state for each row. Only an unwritten one has another."""
    values, cells, lengths = block
    types = Block.types(element, cells.shape[0])
    if values.dtype != element.dtype or values.shape[1:] != element.shape:
        values = values.new_zeros(types.values.shape, dtype=element.dtype)
    if lengths.shape[0] == 0:  # Elements without rows have no states of their own.
        cells, lengths = cells.new_zeros(types.cells.shape), lengths.new_zeros(1)
    cells, lengths = cells.expand(types.cells.shape), lengths.expand(types.lengths.shape)
    return Block(*(tensor.to(element.device) for tensor in (values, cells, lengths)))


def run_loop(
    plan: Plan,
    parts: Sequence[growing.Part],
    inputs: Inputs,
    again: Again | None = None,
) -> Sequence[Tensor]:
    """Returns the carries, the `ys` and the blocks."""
    loop = plan.loop
    if loop.backward is None and not inputs.blocks and not binding.has_dispatch_mode():
        return passes.run(plan, None, inputs.flat())
    # Under no_grad, a step may have turned gradients on.
    with torch.set_grad_enabled(torch.is_grad_enabled() or loop.backward is not None):
        if inputs.blocks:
            elements = passes.sized(loop, plan.signature.elements, inputs.flat())
            inputs = inputs._replace(blocks=list(map(_as_planned, elements, inputs.blocks)))
        outputs = _Loop.apply(plan, (parts, again), *inputs.flat())
    return outputs[: len(loop.users_types)]


def _with_array_gradients(loop: LoweredLoop, inputs: Any, flat: list[Any]) -> list[Any]:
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
    """Only a tracer or another mode needs to see the operators. Calling one takes a while.

    A second derivative needs every input, with its history. But saving an input that the plain loop
    would not save would forbid its edits. So such an input is saved as one more result, its *echo*.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, options: Any, *inputs: Any) -> tuple[Tensor, ...]:
        parts, ctx.again = options
        loop, is_watched = plan.loop, binding.has_dispatch_mode()
        has_rules = not (is_watched or loop.backward is None or isinstance(plan.recurrence, str))
        ctx.states = generators.present(loop.random_states if has_rules or ctx.again else ())
        if parts:
            ctx.shapes = [tensor.shape for tensor in inputs]
            grown = growing.run(plan, Inputs.of(plan.signature, inputs), parts)
            inputs, outputs = (tensors.flat() for tensors in grown)  # type: ignore[assignment]
        elif is_watched:
            outputs = forward_as_operator(plan, inputs)
        else:
            outputs = passes.run(plan, None, inputs, ctx.again is None or _is_a_while(plan))
        ctx.mark_non_differentiable(
            *[t for t, type in zip(outputs, loop.output_types) if not type.needs_grad]
        )
        if loop.backward is None:
            return tuple(outputs)
        ctx.plan, ctx.echoed, ctx.watches = plan, [], []
        ctx.set_materialize_grads(False)
        kept = outputs[len(loop.users_types) :]
        if ctx.again is not None:
            _save_to_run_again(ctx, Inputs.of(plan.signature, inputs), kept)
            return tuple(outputs)
        saved, facts = [], zip(inputs, plan.backward_step().reads, loop.saved_by_autograd)
        for position, (tensor, is_read, is_safe) in enumerate(facts):
            if is_read:
                # What the plain loop would not have saved is copied. Its owner is free to refill
                # it, also in ways that autograd cannot see, as through NumPy.
                saved.append(tensor if is_safe and not tensor.is_inference() else tensor.clone())
            elif has_rules and not tensor.is_inference():
                saved.append(tensor.data)
                ctx.watches.append(binding.EditWatch(tensor))
            else:
                saved.append(tensor.clone() if has_rules else None)
            if has_rules and saved[-1] is not tensor and tensor.requires_grad:
                ctx.echoed.append(position)
        ctx.save_for_backward(*saved, *kept)
        return *outputs, *[saved[position] for position in ctx.echoed]

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        loop = ctx.plan.loop
        gradients = [*given[: len(loop.users_types)], *[None] * len(loop.outputs.kept)]
        of_echoes = given[len(loop.output_types) :]
        inputs, kept = split(ctx.saved_tensors, [len(loop.input_types)])
        if all(gradient is None for gradient in gradients) and (ctx.echoed or ctx.again):
            results: list[Any] = [None] * len(inputs)
        elif torch.is_grad_enabled() or binding.is_transformed(gradients):
            results = _by_the_general_rule(ctx, inputs, gradients)
        else:
            results = _by_the_plan(ctx, inputs, kept, gradients)
        if not is_in_compiled_autograd():  # That counts on every gradient.
            for position in _unreached(ctx.plan, inputs[0], kept, gradients):
                results[position] = None
        for position, gradient in zip(ctx.echoed, of_echoes):
            if gradient is not None:
                own = results[position]
                results[position] = gradient if own is None else own + gradient
        return None, None, *results


def _save_to_run_again(ctx: Any, inputs: Inputs, kept: Sequence[Tensor]) -> None:
    ctx.sizes = [len(block.cells) for block in inputs.blocks]
    if ctx.again.recall_blocks is not None:
        inputs = inputs._replace(blocks=[Block(None, None, b.lengths) for b in inputs.blocks])
    # The backward pass of a while_loop runs it again by itself, and keeps next to nothing.
    saved = [t.clone() if t is not None and t.is_inference() else t for t in inputs.flat()]
    ctx.save_for_backward(*saved, *(kept if _is_a_while(ctx.plan) else []))


def _is_a_while(plan: Plan) -> bool:
    return plan.signature.repeat is Repeat.WHILE


def _run_again(ctx: Any, flat: Any, kept: Any, gradients: Sequence[Any]) -> tuple[Any, Any]:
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
        return flat, kept
    with generators.as_in(ctx.states):
        if binding.has_dispatch_mode():
            outputs = forward_as_operator(plan, flat, next(g for g in gradients if g is not None))
        else:
            outputs = passes.run(plan, None, flat)
    return flat, plan.loop.outputs.like(outputs).kept


def _unreached(plan: Plan, control: Tensor, kept: Any, gradients: Sequence[Any]) -> list[int]:
    """Zeros would make what came before compute what nothing reaches, which may give NaN."""
    taken = kept[0] if _is_a_while(plan) and not binding.has_dispatch_mode() else None
    return unreached_inputs(plan, gradients, Steps.of(plan.signature.repeat, control, taken))


def _by_the_plan(ctx: Any, inputs: Any, kept: Any, given: Sequence[Tensor | None]) -> list[Any]:
    plan: Plan = ctx.plan
    step, gradients = (
        plan.backward_step(given),
        [None if g is None else g.to_dense() for g in given],
    )
    if ctx.again is not None:
        inputs, kept = _run_again(ctx, inputs, kept, gradients)
    if plan.signature.elements:
        gradients = _with_array_gradients(plan.loop, inputs, gradients)
    if binding.has_dispatch_mode():
        results = iter(loop_backward(plan.key, inputs, kept, gradients))
    else:
        results = iter(passes.run(plan, step, [*inputs, *kept, *gradients]))
    spread = [next(results) if flag else None for flag in step.has_gradient]
    for position, is_reached in enumerate(step.is_reached, 1):
        if not is_reached and not is_in_compiled_autograd():
            spread[position] = None
    for position, shape in enumerate(getattr(ctx, "shapes", ())):
        if (gradient := spread[position]) is not None and gradient.shape != shape:
            spread[position] = growing.resized(gradient, shape[0])
    return spread


def _by_the_general_rule(ctx: Any, inputs: Any, given: Sequence[Tensor | None]) -> list[Any]:
    from .._transforms import Past, pull_back  # It runs loops itself.

    plan: Plan = ctx.plan
    if isinstance(plan.recurrence, str):
        raise RuntimeError(plan.recurrence)
    if any(tensor is None for tensor in inputs):
        raise RuntimeError("Inside torch.compile or a mode, a rolled loop has no double backward")
    if any(watch.saw_an_edit() for watch in ctx.watches):
        raise RuntimeError(
            "An input of a rolled loop has been modified by an inplace operation, and create_graph "
            "needs it; pass the loop a clone"
        )
    outputs = plan.loop.outputs.like(
        [None if g is None else g.to_dense() if g.is_sparse else g for g in given]
    )
    arguments = Inputs.of(plan.signature, inputs), Past(ctx.states), [*outputs.carries, *outputs.ys]
    return [None, *pull_back(plan.recurrence, *arguments, ctx.needs_input_grad[3:])]


never_compile_as_frame(_Loop.backward)
