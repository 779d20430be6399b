"""Chooses how a planned loop runs: by its plan, by the transforms' rules, or hidden from both."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import binding
from .._torch_private import is_only_in_vmaps
from . import _transforms
from ._compiler import Plan
from ._compiler.ir.interface import Inputs, Repeat
from ._compiler.ir.values import Type
from ._running import passes, run_loop
from ._running.growing import Part
from ._running.segments import Checkpoint, in_checkpoints, in_segments

Run = Callable[[Inputs], Sequence[Tensor]]


def _hidden(plan: Plan, types: Sequence[Type], run: Run, inputs: Inputs) -> Any:
    """`run(inputs)`, as a call that gets real tensors, and that each derivative makes again."""
    opaque = _transforms.Opaque(
        lambda *flat: run(Inputs.of(plan.signature, flat)),
        passes.sized(plan.loop, types, inputs.flat()),
        list(plan.loop.random_states),
    )
    if binding.has_dispatch_mode() and not isinstance(plan.recurrence, str):
        opaque.reach = _transforms.reach_of(plan.recurrence, inputs)
    return opaque(*inputs.flat())


def run_by_the_plan(
    plan: Plan, inputs: Inputs, parts: Sequence[Part], checkpoint: Checkpoint
) -> Sequence[Tensor]:
    """Returns the carries, the `ys` and the blocks."""
    loop = plan.loop
    if checkpoint.steps and loop.backward is not None and binding.has_dispatch_mode() and not parts:
        # A graph can hold neither an unknown number of segments, nor each one's generator.
        if plan.signature.repeat is Repeat.WHILE or loop.random_states:
            with torch.enable_grad():  # Under no_grad, a step may have turned gradients on.
                run = functools.partial(run_by_the_plan, plan, parts=(), checkpoint=checkpoint)
                return _hidden(plan, loop.users_types, run, inputs.with_own_carries())
    return in_segments(plan, inputs, checkpoint, functools.partial(run_loop, plan, parts))


def run_transformed(plan: Plan, inputs: Inputs, checkpoint: Checkpoint) -> Sequence[Tensor]:
    """Returns the carries and the `ys`."""
    run = functools.partial(_transforms.run, plan.recurrence)
    # The plan does not know what needs a gradient beneath a transform's wrappers.
    types = [t._replace(needs_grad=_transforms.is_inexact(t)) for t in plan.loop.users_types]
    if binding.has_dispatch_mode():
        if checkpoint.steps or (plan.loop.random_states and not is_only_in_vmaps()):
            whole = functools.partial(run_transformed, plan, checkpoint=checkpoint)
            return _hidden(plan, types, whole, inputs)
    if not checkpoint.steps:
        return run(inputs)

    def segment(part: Inputs, _: Any) -> Sequence[Tensor]:
        steps = len(part.control) if plan.signature.repeat is Repeat.COUNT else None
        given, results = _transforms.Groups(*part[1:4]), _hidden(plan, types, run, part)
        return _transforms.without_needless_derivatives(plan.recurrence, given, results, steps)

    return in_checkpoints(plan, inputs, checkpoint, segment)
