"""Runs a scan as several nodes of autograd's graph, so that backward holds less at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.functorch import wrapped_in
from .._compiler import Plan
from .._compiler.ir.interface import Inputs, Outputs
from .._runtime import passes
from .._step import Step
from .._step.groups import Tensors
from .table import Gradients

_LEAST_BYTES_TO_FREE, _MOST_SEGMENTS_TO_FREE = 2**19, 32
Segment = Callable[[Inputs], Outputs]


def length_that_frees(plan: Plan, inputs: Inputs) -> int:
    """Where `xs` are as large as layers, their gradients can take the place of what was saved."""
    steps, loop = inputs.control.shape[0], plan.loop
    gradients = [x.nbytes for x in inputs.xs if x.requires_grad]
    if inputs.blocks or steps < 2 or sum(gradients) < steps * _LEAST_BYTES_TO_FREE:
        return steps
    saved = sum(type.nbytes for type in passes.sized(loop, loop.outputs.residuals, inputs.flat()))
    # In the end each gradient is joined from its pieces, and so is there twice for a moment.
    return -(-steps // _MOST_SEGMENTS_TO_FREE) if saved >= max(gradients) else steps


class _Narrowed(torch.autograd.Function):
    """Gives `tensor` without a copy, and passes its gradient to `wide`, its value in float32."""

    generate_vmap_rule = True

    @staticmethod
    def forward(wide: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensor) -> None:
        ctx.dtype = output.dtype
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Gradients:  # type: ignore[override]
        return None if gradient is None else gradient.float(), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: object) -> Tensor:  # type: ignore[override]
        return tangent.to(ctx.dtype)


def summing_in_float32(inputs: Inputs, run: Segment) -> Segment:
    """Autograd would add up the segments' gradients of the closure in half precision."""
    wide = {
        n: tensor.float()
        for n, tensor in enumerate(inputs.closure)
        if tensor.dtype in (torch.bfloat16, torch.float16)
        and any(layer.requires_grad for layer in wrapped_in(tensor))
    }

    def run_narrowed(part: Inputs) -> Outputs:
        closure = [
            _Narrowed.apply(wide[n], tensor.detach()) if n in wide else tensor
            for n, tensor in enumerate(part.closure)
        ]
        return run(part._replace(closure=closure))

    return run_narrowed if wide and torch.is_grad_enabled() else run


def scan_in_segments(step: Step, inputs: Inputs, length: int, run: Segment) -> Outputs:
    pieces, run = [], summing_in_float32(inputs, run)
    parts = zip(*(rows.split(length) for rows in (inputs.control, *inputs.xs)))
    for control, *xs in step.in_its_order(parts):
        outputs = run(inputs._replace(control=control, xs=xs))
        inputs = inputs._replace(carries=outputs.carries, blocks=outputs.blocks)
        pieces.append(outputs.ys)
    return outputs._replace(ys=[torch.cat(column) for column in zip(*step.in_its_order(pieces))])
