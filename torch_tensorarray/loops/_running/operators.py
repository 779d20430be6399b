"""The loop and its backward as operators, so that autograd and an outer compile see one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._planning import Plan, find_plan
from . import passes
from .passes import Inputs, Outputs

# They run Python, which may wait for the device or capture a graph of its own.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def run_loop(plan: Plan, *inputs: Any) -> list[Tensor]:
    """Takes the fields of `Inputs`. Returns the carries, the `ys` and the blocks."""
    # An empty tensor is never merged with another, so neither are two loops that draw numbers.
    unique = torch.empty(0, device="cpu")
    return (
        Outputs.of(plan, _loop(plan.key, Inputs(*inputs).flat(), unique))._replace(kept=[]).flat()
    )


@torch.library.custom_op("_tensorarray_internal::loop", mutates_args=(), tags=_TAGS)
def _loop(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    plan = find_plan(key)
    return passes.forward(plan, Inputs.of(plan, inputs)).flat()


@_loop.register_fake
def _(key: str, flat_inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    plan = find_plan(key)
    inputs = Inputs.of(plan, flat_inputs)
    carries = [type.empty() for type in plan.signature.carries]
    blocks = passes.starting_blocks(plan, inputs.blocks)
    if not plan.signature.stops:
        forward, steps = plan.saving or plan.without_saving, inputs.clock.shape[0]
        ys, saved = ([b.empty(steps) for b in group] for group in (forward.ys, forward.saved))
        return Outputs(carries, ys, blocks, saved).flat()
    with _disable_current_modes():
        states = passes.random_states(plan)
    kept = [torch.empty((), dtype=torch.int64, device="cpu")]
    kept += [torch.empty(state.shape, dtype=state.dtype, device="cpu") for state in states]
    kept += [torch.empty_like(carry) for carry in carries if plan.is_random]
    return Outputs(carries, [], blocks, kept).flat()


def _has_gradient(plan: Plan, gradients: Sequence[Any]) -> list[bool]:
    """For each input, whether backward returns its gradient."""
    signature, backward = plan.signature, plan.backward(gradients)
    return Inputs(
        False,
        [type.needs_grad for type in signature.carries],
        [buffer is not None for buffer in backward.x_gradients],
        backward.captured_has_gradient,
        [flag for e in signature.elements for flag in (e.needs_grad, False, False)],
    ).flat()


@torch.library.custom_op("_tensorarray_internal::loop_backward", mutates_args=(), tags=_TAGS)
def _loop_backward(
    key: str,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    plan = find_plan(key)
    results = passes.backward(plan, Inputs.of(plan, inputs), kept, Outputs.of(plan, gradients))
    return [result for result, flag in zip(results.flat(), _has_gradient(plan, gradients)) if flag]


@_loop_backward.register_fake
def _(key: str, flat_inputs: Sequence[Any], kept: Any, gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    signature, inputs = plan.signature, Inputs.of(plan, flat_inputs)
    results = Inputs(
        None,
        [type.empty() for type in signature.carries],
        [type.empty(inputs.clock.shape[0]) for type in signature.xs],
        [type.empty() for type in signature.captured],
        [
            t
            for e, cells in zip(signature.elements, inputs.blocks[1::3])
            for t in (e.empty(cells.shape[0]), None, None)
        ],
    )
    return [result for result, flag in zip(results.flat(), _has_gradient(plan, gradients)) if flag]


def _setup_context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    plan = ctx.plan = find_plan(inputs[0])
    if plan.saving is None:
        ctx.mark_non_differentiable(*output)
        return
    backward = plan.backward()
    needed, outputs = Inputs.of(plan, inputs[1]), Outputs.of(plan, output)
    if not plan.signature.stops:
        needed = needed._replace(
            carries=[None] * len(needed.carries),
            xs=[None if buffer is None else x for buffer, x in zip(backward.xs, needed.xs)],
            blocks=[t for cells in needed.blocks[1::3] for t in (None, cells, None)],
        )
    is_differentiable = Outputs(
        [n in backward.carried for n in range(len(outputs.carries))],
        [type.needs_grad for type in plan.y_types],
        [
            flag
            for buffer in backward.gradient_blocks
            for flag in (buffer is not None, False, False)
        ],
        [False] * len(outputs.kept),
    )
    ctx.mark_non_differentiable(
        *[t for t, flag in zip(output, is_differentiable.flat()) if not flag]
    )
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*needed.flat(), *outputs.kept)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A rolled loop has no double backward (create_graph=True); use compile=False"
        )
    has_gradient = _has_gradient(ctx.plan, gradients)
    inputs, kept = passes.split(ctx.saved_tensors, [len(has_gradient)])
    results = iter(_loop_backward(ctx.plan.key, list(inputs), list(kept), list(gradients)))
    return None, [next(results) if flag else None for flag in has_gradient], None


_loop.register_autograd(_backward, setup_context=_setup_context)
