"""The loop in segments. Each saves only its inputs, and backward takes its steps again."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...._native import binding
from ...._torch.functorch import outside_transforms, unwrapped
from ...._tracing.block import EMPTY, WRITTEN
from ..._compiler import Plan
from ..._compiler.ir.interface import Block, Inputs, Outputs
from ..._runtime.growing import GOES_ON, STEPS_LEFT, TAKEN, resized
from ..._segments import segment_length, segment_lengths
from ..._step import Repeat, Tensors
from .. import node, opaque, transformed
from ..ends import without_needless_derivatives
from ..segments import Segment, scan_in_segments, summing_in_float32
from ..table import Options


class _BlockHistory:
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


def _while(inputs: Inputs, checkpoint: int, run: Segment) -> Outputs:
    left, taken = inputs.carries[STEPS_LEFT], inputs.carries[TAKEN]
    run = summing_in_float32(inputs, run)
    for length in segment_lengths(checkpoint):
        carries, allowed = list(inputs.carries), left.clamp(max=length)
        carries[GOES_ON], carries[STEPS_LEFT] = allowed > 0, allowed
        carries[TAKEN] = torch.zeros_like(carries[TAKEN])
        outputs = run(inputs._replace(carries=carries))
        left = torch.where(outputs.carries[STEPS_LEFT] < 0, -1, left - allowed)
        taken = taken + outputs.carries[TAKEN]
        with outside_transforms():
            if not (unwrapped(left) > 0).any():
                break
        inputs = inputs._replace(carries=outputs.carries, blocks=outputs.blocks)
    return outputs._replace(
        carries=[taken if n == TAKEN else c for n, c in enumerate(outputs.carries)]
    )


def _transformed_segment(plan: Plan, part: Inputs) -> Tensors:
    """Torch.func allows none of autograd's hooks, but an opaque call saves only its inputs."""
    steps = len(part.control) if plan.signature.repeat is Repeat.COUNT else None
    results = opaque.hidden(plan, functools.partial(transformed.run_loop, plan.step), part, True)
    return without_needless_derivatives(plan.step, part.groups(), results, steps)


def rule(plan: Plan, inputs: Inputs, options: Options, is_transformed: bool) -> Tensors:
    stops = plan.signature.repeat is Repeat.WHILE
    # A graph can hold neither an unknown number of segments, nor each one's generator.
    if binding.has_dispatch_mode() and not options.parts:
        if is_transformed or stops or plan.loop.random_states:
            whole = functools.partial(rule, plan, options=options, is_transformed=is_transformed)
            with torch.enable_grad():  # Under no_grad, a step may have turned gradients on.
                return opaque.hidden(plan, whole, inputs.with_own_carries(), is_transformed)
    history = _BlockHistory(inputs.blocks) if inputs.blocks and not options.overwrites else None

    def segment(part: Inputs) -> Outputs:
        if is_transformed:
            return plan.loop.outputs.like(_transformed_segment(plan, part))
        again = node.Again(history.note(part.blocks) if history else None)
        return plan.loop.outputs.like(node.run(plan, part, options.parts, again))

    if stops:
        outputs = _while(inputs.with_own_carries(), options.checkpoint, segment)
    else:
        length = segment_length(options.checkpoint, int(inputs.control.shape[0]))
        outputs = scan_in_segments(plan.step, inputs.with_own_carries(), length, segment)
    if history is not None:
        history.finish(outputs.blocks)
    return outputs.flat()
