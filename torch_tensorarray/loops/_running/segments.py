"""Runs a loop as several nodes of autograd's graph, so that backward holds less at a time.

With a checkpoint, each node saves only its inputs and runs again in backward. Without one, each
frees what it has saved as soon as its own backward is done.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import of_all_members, outside_transforms, wrapped_in
from ..._tracing.block import EMPTY, WRITTEN
from .._compiler import Plan
from .._compiler.ir.interface import Block, Inputs, Outputs, Repeat
from .._segments import segment_length, segment_lengths
from . import passes
from .growing import GOES_ON, STEPS_LEFT, TAKEN, resized

_LEAST_BYTES_TO_FREE, _MOST_SEGMENTS_TO_FREE = 2**19, 32


class Checkpoint(NamedTuple):
    steps: int = False  # As the option.
    overwrites: bool = False  # Whether an array does.


class BlockHistory:
    """The arrays as they were before each segment, in the memory of one copy.

    A cell is written once. So the last values serve all segments, if each knows what was empty.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.count = 0
        self.ages = [torch.zeros_like(block.cells) for block in blocks]
        self.values: list[Tensor] = []

    def note(self, blocks: Sequence[Block]) -> Callable[[list[int]], list[tuple[Tensor, Tensor]]]:
        """Returns a function from each block's size to its values and cells as they are now."""
        self.ages = [
            resized(age, len(block.cells)) + (block.cells.to(age.device) != EMPTY)
            for age, block in zip(self.ages, blocks)
        ]
        earlier, self.count = self.count, self.count + 1

        def recalled(sizes: list[int]) -> list[tuple[Tensor, Tensor]]:
            return [
                (
                    resized(values, size),
                    (resized(age, size) >= self.count - earlier).int() * WRITTEN,
                )
                for values, age, size in zip(self.values, self.ages, sizes)
            ]

        return recalled

    def finish(self, blocks: Sequence[Block]) -> None:
        self.values = [block.values.detach().clone() for block in blocks]


class Again(NamedTuple):
    """Tells a node to run again in backward. It saves its blocks too, unless it can recall them."""

    recall_blocks: Callable[[list[int]], list[tuple[Tensor, Tensor]]] | None = None


Run = Callable[[Inputs, Again | None], Sequence[Tensor]]
Segment = Callable[[Inputs], Outputs]


def _length_that_frees(plan: Plan, inputs: Inputs) -> int:
    """Where `xs` are as large as layers, their gradients can take the place of what was saved."""
    steps, loop = inputs.control.shape[0], plan.loop
    gradients = [x.nbytes for x in inputs.xs if x.requires_grad]
    if inputs.blocks or steps < 2 or sum(gradients) < steps * _LEAST_BYTES_TO_FREE:
        return steps
    saved = sum(type.nbytes for type in passes.sized(loop, loop.outputs.kept, inputs.flat()))
    # In the end each gradient is joined from its pieces, and so is there twice for a moment.
    return -(-steps // _MOST_SEGMENTS_TO_FREE) if saved >= max(gradients) else steps


class _Narrowed(torch.autograd.Function):
    """Gives `tensor` without a copy, and passes its gradient to `wide`, its value in float32."""

    generate_vmap_rule = True

    @staticmethod
    def forward(wide: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.dtype = output.dtype
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        return None if gradient is None else gradient.float(), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Tensor:  # type: ignore[override]
        return tangent.to(ctx.dtype)


def _summing_in_float32(inputs: Inputs, run: Segment) -> Segment:
    """Autograd would add up the segments' gradients of the closure in half precision."""
    wide = {
        n: tensor.float()
        for n, tensor in enumerate(inputs.captured)
        if tensor.dtype in (torch.bfloat16, torch.float16)
        and any(layer.requires_grad for layer in wrapped_in(tensor))
    }

    def run_narrowed(part: Inputs) -> Outputs:
        captured = [
            _Narrowed.apply(wide[n], tensor.detach()) if n in wide else tensor
            for n, tensor in enumerate(part.captured)
        ]
        return run(part._replace(captured=captured))

    return run_narrowed if wide and torch.is_grad_enabled() else run


def _scan(inputs: Inputs, length: int, run: Segment) -> Outputs:
    pieces, run = [], _summing_in_float32(inputs, run)
    for control, *xs in zip(*(rows.split(length) for rows in (inputs.control, *inputs.xs))):
        outputs = run(inputs._replace(control=control, xs=xs))
        inputs = inputs._replace(carries=outputs.carries, blocks=outputs.blocks)
        pieces.append(outputs.ys)
    return outputs._replace(ys=[torch.cat(column) for column in zip(*pieces)])


def _while(inputs: Inputs, checkpoint: int, run: Segment) -> Outputs:
    left, taken = inputs.carries[STEPS_LEFT], inputs.carries[TAKEN]
    run = _summing_in_float32(inputs, run)
    for length in segment_lengths(checkpoint):
        carries, allowed = list(inputs.carries), left.clamp(max=length)
        carries[GOES_ON], carries[STEPS_LEFT] = allowed > 0, allowed
        carries[TAKEN] = torch.zeros_like(carries[TAKEN])
        outputs = run(inputs._replace(carries=carries))
        left = torch.where(outputs.carries[STEPS_LEFT] < 0, -1, left - allowed)
        taken = taken + outputs.carries[TAKEN]
        with outside_transforms():
            if not (of_all_members(left) > 0).any():
                break
        inputs = inputs._replace(carries=outputs.carries, blocks=outputs.blocks)
    return outputs._replace(
        carries=[taken if n == TAKEN else c for n, c in enumerate(outputs.carries)]
    )


def in_checkpoints(plan: Plan, inputs: Inputs, checkpoint: Checkpoint, run: Run) -> list[Tensor]:
    history = BlockHistory(inputs.blocks) if inputs.blocks and not checkpoint.overwrites else None
    inputs = inputs.with_own_carries()

    def run_again(part: Inputs) -> Outputs:
        again = Again(history.note(part.blocks) if history else None)
        return plan.loop.outputs.like(run(part, again))

    if plan.signature.repeat is Repeat.WHILE:
        outputs = _while(inputs, checkpoint.steps, run_again)
    else:
        length = segment_length(checkpoint.steps, int(inputs.control.shape[0]))
        outputs = _scan(inputs, length, run_again)
    if history is not None:
        history.finish(outputs.blocks)
    return outputs.flat()


def in_segments(plan: Plan, inputs: Inputs, checkpoint: Checkpoint, run: Run) -> Sequence[Tensor]:
    """`run` takes one segment, and returns its carries, `ys` and blocks."""
    if plan.loop.backward is not None:
        if checkpoint.steps:
            return in_checkpoints(plan, inputs, checkpoint, run)
        if plan.signature.repeat is Repeat.COUNT and type(inputs.control) is Tensor:
            if (length := _length_that_frees(plan, inputs)) < inputs.control.shape[0]:
                return _scan(
                    inputs, length, lambda part: plan.loop.outputs.like(run(part, None))
                ).flat()
    return run(inputs, None)
