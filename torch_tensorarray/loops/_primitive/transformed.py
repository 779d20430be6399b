"""Runs a pure step under any transforms, and hands each of them to its rule.

Torch.func takes only an autograd.Function whose forward has no context. That costs as much as a
short loop, and could not save a plan's residuals, so `node.py` has another one for the rest.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._native import binding
from ..._torch.dynamo import never_compile_as_frame
from ..._torch.functorch import set_fwd_grad_enabled
from .._compiler import BuildError
from .._compiler.ir.interface import Inputs, control_for
from .._runtime import generators
from .._step import Groups, Repeat, Step, Tensors, split
from .._step.slopes import is_inexact
from . import derived, node
from .batches import new_noise, without_older_vmap
from .derived import types_of
from .ends import first_steps, with_its_ends_apart
from .plans import specialize, through_aten
from .table import RULES, Dims, Gradients, Run


def _by_a_plan(step: Step, control: Tensor, given: Groups[Tensor]) -> Tensors:
    if step.repeat is Repeat.IF and not binding.has_dispatch_mode():
        # A branch runs by itself only in an opaque call, and there the host can read its flag.
        step, control = derived.counted(step), control_for(int(control))
    choice, sizes = specialize(step, inputs := Inputs(control, *given, ()))
    try:
        return node.run(choice.plan, choice.call.inputs(inputs, sizes))
    except BuildError as error:
        return _by_a_plan(through_aten(step, error), control, given)


def run_pure(step: Step, control: Tensor, given: Groups[Tensor], noise: Tensor | None) -> Tensors:
    """Returns the carries, and then the `ys`."""
    devices, orders = step.effects.generators, step.effects.orders
    # A plan's own backward would not refuse a derivative of too high an order.
    if orders > 0 and not binding.is_transformed([control, *given.flat()]):
        return _by_a_plan(step, control, given)
    states = generators.present(() if binding.has_dispatch_mode() else devices)
    recorded, may_record = 0, orders > 0 and step.repeat is Repeat.COUNT
    if may_record and len(states) == len(devices):
        if any(type.needs_grad for type in types_of(given).flat()):
            recorded = len(given.carries) - len(step.sums) + len(states)
            step = derived.recording(step, True)
    facts = _Facts(step, given.like([None] * len(given.flat())), states, recorded)
    results = _Transformed.apply(facts, control, noise, *given.flat())
    return results[: len(results) - recorded]


def run_loop(step: Step, inputs: Inputs) -> Tensors:
    """As `run_pure`, for the user's own loop."""
    control, given, noise = inputs.control, inputs.groups(), new_noise(step.effects.generators)
    has_steps = step.repeat is Repeat.WHILE or (
        step.repeat is Repeat.COUNT and control.shape[0] > 0
    )
    if has_steps and (first := first_steps(step, given)):
        return with_its_ends_apart(run_pure, Run(step, control, given, noise), first, 0)
    return run_pure(step, control, given, noise)


@dataclass  # Torch would take a tuple apart.
class _Facts:
    step: Step
    groups: Groups[None]  # Only for their lengths.
    states: generators.States
    recorded: int  # How many of the results are the history.

    def run(
        self, control: Tensor, noise: Tensor | None, flat: Tensors, history: Tensors = ()
    ) -> Run:
        return Run(self.step, control, self.groups.like(flat), noise, self.states, history or None)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(facts: _Facts, control: Tensor, noise: Tensor | None, *flat: Tensor) -> Tensors:
        with torch.no_grad():
            return tuple(_by_a_plan(facts.step, control, facts.groups.like(flat)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Tensors) -> None:
        ctx.facts, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[tensor for tensor in outputs if not is_inexact(tensor)])
        ctx.save_for_backward(*tensors, *outputs[len(outputs) - ctx.facts.recorded :])
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        control, noise, *rest = ctx.saved_tensors
        run = ctx.facts.run(control, noise, *split(rest, [len(rest) - ctx.facts.recorded]))
        return None, None, None, *RULES.vjp(run, gradients, ctx.needs_input_grad[3:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
        control, noise, *duals = ctx.saved_tensors
        # Torch has turned forward mode off, which would lose the tangents of an outer transform.
        with set_fwd_grad_enabled(True):
            run = ctx.facts.run(control, noise, [unpack_dual(t, level=0).primal for t in duals])
            return tuple(without_older_vmap(lambda *given: RULES.jvp(run, given), tangents[3:]))

    @staticmethod
    def vmap(
        info: Any, dims: Dims, facts: _Facts, control: Tensor, noise: Tensor | None, *flat: Tensor
    ) -> Any:
        results, found = RULES.vmap(facts.run(control, noise, flat), dims[1:], info.batch_size)
        return tuple(results), tuple(found)


for _rule in (_Transformed.backward, _Transformed.jvp, _Transformed.vmap):
    never_compile_as_frame(_rule)
