"""The primitive's entry for a captured step, and the one place that chooses how its loop runs."""

import functools

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.functorch import is_only_in_vmaps, wrapped_in
from .._compiler import BuildError, Plan
from .._compiler.autodiff.inner_gradients import check_call
from .._compiler.ir.interface import Inputs
from .._errors import CANNOT_ROLL, only_first_derivatives
from .._runtime import generators
from .._runtime.growing import TAKEN
from .._step import Purpose, Repeat, Step, Steps, Tensors, purpose
from .._step.lineage import places
from . import mutations, node, opaque, transformed
from .plans import specialize, through_aten
from .table import RULES, Options


def _by_its_rule(plan: Plan, inputs: Inputs, options: Options, is_transformed: bool) -> Tensors:
    has_a_backward = torch.is_grad_enabled() if is_transformed else plan.loop.backward is not None
    if options.checkpoint and has_a_backward:
        return RULES.checkpoint(plan, inputs, options, is_transformed)
    if not is_transformed:
        return node.run_freeing_early(plan, inputs, options.parts)
    run = functools.partial(transformed.run_loop, plan.step)
    if binding.has_dispatch_mode() and plan.loop.random_states and not is_only_in_vmaps():
        return opaque.hidden(plan, run, inputs, True)  # A tracer has no generator's state.
    return run(inputs)


def _check(plan: Plan, inputs: Inputs, is_transformed: bool) -> None:
    """What the types of a call do not show."""
    effects = plan.step.effects
    if is_transformed and effects.obstacle:
        raise RuntimeError(only_first_derivatives(effects.obstacle))
    if is_transformed and effects.turns_gradients_on and not torch.is_grad_enabled():
        tensors = *inputs.carries, *inputs.closure
        if any(layer.requires_grad for tensor in tensors for layer in wrapped_in(tensor)):
            raise RuntimeError(
                f"{CANNOT_ROLL}under no_grad and a transform, the step turns gradients on, and its "
                "results would lose that history; turn them on around the whole loop"
            )
    if effects.mutated:
        mutations.check_operands(effects.mutated, [*inputs.carries, *inputs.xs, *inputs.closure])
    if pairs := plan.loop.independences:
        check_call(pairs, [*inputs.carries, *inputs.xs, *inputs.closure])


def bind(step: Step, given: Inputs, options: Options) -> tuple[list[Tensor], Steps]:
    """Runs the loop. Returns its carries, `ys` and blocks, and how many steps it has taken."""
    if purpose() is Purpose.EXPORT or (options.exports and purpose() is Purpose.NONE):
        return list(RULES.export(step, given, options)), Steps(None)
    (call, plan, function), sizes = specialize(step, given, options.elements)
    inputs = call.inputs(given, sizes)
    loop, is_transformed = plan.loop, binding.is_transformed(inputs.flat())
    _check(plan, inputs, is_transformed)
    own, may_repeat = inputs, is_transformed or loop.backward is not None
    is_real = type(given.control) is Tensor and not binding.has_dispatch_mode()
    if function.mutated and may_repeat:
        is_one_node = is_real and not (is_transformed or options.checkpoint)
        with torch.enable_grad():  # A derivative may need them as they are now.
            own = inputs.with_own_carries(plan.unread_carries if is_one_node else ())
    try:
        if loop.takes_a_generator and (may_repeat or options.parts) and is_real:
            results = list(
                generators.undisturbed(lambda: _by_its_rule(plan, own, options, is_transformed))
            )
        else:
            results = list(_by_its_rule(plan, own, options, is_transformed))
    except BuildError as error:
        return bind(through_aten(step, error), given, options)
    is_counted = step.repeat is Repeat.WHILE and is_real and not is_transformed
    steps = Steps.of(step.repeat, given.control, results[TAKEN] if is_counted else None)
    for position in (
        () if is_transformed or loop.backward is None else plan.reach.constant_results(steps)
    ):
        results[position] = results[position].detach()
    for position in function.mutated:
        tensor = inputs.carries[position]
        if is_transformed or not (is_real and steps.exactly == 0):
            mutations.write_back(tensor, results[position], position in function.is_quiet)
        results[position] = tensor
    del results[len(given.carries) : len(inputs.carries)]
    return results, steps


def constant_results(step: Step, given: Inputs, options: Options) -> list[int]:
    """Of the carries and `ys` that `bind` would return, those that require no gradient.

    It raises what `bind` would refuse, and runs nothing.
    """
    call, plan, _ = specialize(step, given, options.elements)[0]
    inputs = call.tensors(given)
    is_transformed = binding.is_transformed(inputs.flat())
    _check(plan, inputs, is_transformed)
    if is_transformed:
        return []
    needless = plan.reach.constant_results(Steps.of(step.repeat, given.control, None))
    types = enumerate((*plan.loop.outputs.carries, *plan.loop.outputs.ys))
    flags = [n in needless or not type.needs_grad for n, type in types]
    return sorted(places([*flags[: len(given.carries)], *flags[len(inputs.carries) :]]))
