"""The loop and its backward as operators, so that autograd and an outer compile see one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import disable_current_modes, never_compile_as_frame
from .._planning import Plan, find_plan
from . import outer_graphs, passes
from .passes import Inputs, Outputs

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")


def _operator(schema: str, function: Any, fake: Any, *tags: torch.Tag) -> Any:
    """As torch.library.custom_op, whose handling of lists would cost as much as a short loop."""
    # It runs Python, which may wait for the device or capture a graph of its own.
    name = _library.define(schema, tags=[torch.Tag.cudagraph_unsafe, *tags])
    never_compile_as_frame(function)
    _library.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops._tensorarray_internal, name).default
    torch.library.register_fake(
        operator,
        lambda key, *rest: outer_graphs.keep_with_graph(find_plan(key), fake(key, *rest)),
        lib=_library,
    )
    return operator


def run_loop(plan: Plan, *inputs: Any) -> list[Tensor]:
    """Takes the fields of `Inputs`. Returns the carries, the `ys` and the blocks."""
    # Under no_grad, a step may have turned gradients on.
    with torch.set_grad_enabled(plan.saving is not None):
        outputs = Outputs.of(plan, _Loop.apply(plan, *Inputs(*inputs).flat()))
    return outputs._replace(kept=[]).flat()


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    plan = find_plan(key)
    return passes.forward(plan, Inputs.of(plan, inputs)).flat()


def _fake_forward(key: str, flat_inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    plan = find_plan(key)
    inputs = Inputs.of(plan, flat_inputs)
    carries = [type.empty() for type in plan.signature.carries]
    blocks = passes.starting_blocks(plan, inputs.blocks)
    if not plan.signature.stops:
        forward, steps = plan.saving or plan.without_saving, inputs.clock.shape[0]
        ys, saved = passes.allocate_outputs(forward, steps)
        return Outputs(carries, ys, blocks, saved).flat()
    with disable_current_modes():
        states = passes.random_states(plan)
    kept = [torch.empty((), dtype=torch.int64, device="cpu")]
    kept += [torch.empty(state.shape, dtype=state.dtype, device="cpu") for state in states]
    kept += map(torch.empty_like, passes.results_to_compare(plan, Outputs(carries, [], blocks, [])))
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


def _backward(
    key: str,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    plan = find_plan(key)
    results = passes.backward(plan, Inputs.of(plan, inputs), kept, Outputs.of(plan, gradients))
    return [result for result, flag in zip(results.flat(), _has_gradient(plan, gradients)) if flag]


def _fake_backward(key: str, flat_inputs: Sequence[Any], kept: Any, gradients: Any) -> list[Tensor]:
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


_LOOP_SCHEMA = "(str key, Tensor[] inputs, Tensor unique) -> Tensor[]"
_loop = _operator(f"loop{_LOOP_SCHEMA}", _forward, _fake_forward)
_random_loop = _operator(
    f"random_loop{_LOOP_SCHEMA}", _forward, _fake_forward, torch.Tag.nondeterministic_seeded
)
_loop_backward = _operator(
    "loop_backward(str key, Tensor?[] inputs, Tensor[] kept, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_backward,
)


def _inputs_for_backward(plan: Plan, inputs: Inputs) -> Inputs:
    """With copies of those that backward reads, but the plain loop would not have saved.

    Their owner is free to refill them, also in ways that autograd cannot see, as through NumPy.
    """
    backward, runs_again = plan.backward(), plan.signature.stops
    captured = [
        tensor.clone() if (runs_again or is_read) and not is_saved else tensor
        for tensor, is_read, is_saved in zip(
            inputs.captured, backward.reads_captured, plan.read_by_autograd
        )
    ]
    if runs_again:
        return inputs._replace(carries=[c.clone() for c in inputs.carries], captured=captured)
    return Inputs(
        inputs.clock,
        [None] * len(inputs.carries),
        [None if buffer is None else x for buffer, x in zip(backward.xs, inputs.xs)],
        captured,
        [t for cells in inputs.blocks[1::3] for t in (None, cells, None)],
    )


def _keep_for_backward(
    ctx: Any, plan: Plan, inputs: Sequence[Tensor], output: list[Tensor]
) -> None:
    ctx.plan = plan
    if plan.saving is None:
        ctx.mark_non_differentiable(*output)
        return
    backward = plan.backward()
    needed, outputs = _inputs_for_backward(plan, Inputs.of(plan, inputs)), Outputs.of(plan, output)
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


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        # An empty tensor is never merged with another, so neither are two loops that draw numbers.
        operator = _random_loop if plan.is_random else _loop
        outputs = operator(plan.key, inputs, torch.empty(0, device="cpu"))
        if plan.is_random:
            outer_graphs.keep_random_numbers(operator, outputs)
        _keep_for_backward(ctx, plan, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A rolled loop has no double backward (create_graph=True); use compile=False"
            )
        gradients = tuple(None if g is None else g.to_dense() for g in gradients)
        has_gradient = _has_gradient(ctx.plan, gradients)
        inputs, kept = passes.split(ctx.saved_tensors, [len(has_gradient)])
        results = iter(_loop_backward(ctx.plan.key, inputs, kept, gradients))
        return None, *(next(results) if flag else None for flag in has_gradient)


never_compile_as_frame(_Loop.backward)
