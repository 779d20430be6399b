"""Runs a `Recurrence` under any transforms, by one rule for each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._native import binding
from ..._torch_private import (
    never_compile_as_frame,
    of_all_members,
    outside_transforms,
    set_fwd_grad_enabled,
)
from .._compiler.autodiff.lineage import places
from .._compiler.ir.interface import Inputs, Repeat, split
from .._errors import CANNOT_ROLL
from .._running import generators, run_loop
from .batches import (
    Batch,
    Following,
    following,
    for_members,
    member_types,
    new_noise,
    with_a_batch,
    without_older_vmap,
)
from .ends import first_steps, with_its_ends_apart
from .opaque import Opaque, Reach, gradients_of
from .probes import Flags, is_inexact
from .steps import Groups, Recurrence, Tensors, control_for, merged, types_of

Gradients = Sequence[Tensor | None]


class Past(NamedTuple):
    """What a derivative needs of the loop's own run, besides its inputs."""

    states: generators.States
    noise: Tensor | None = None
    history: Tensors | None = None  # Without it, backward runs the loop again.


@dataclass  # Torch would take a tuple apart.
class _Facts:
    loop: Recurrence
    groups: Groups  # Only for their lengths.
    states: generators.States
    recorded: int  # How many of the results are the history.


def _by_a_plan(loop: Recurrence, control: Tensor, given: Groups) -> Tensors:
    types = types_of(given)
    if loop.repeat is Repeat.IF and not binding.has_dispatch_mode():
        # A branch runs by itself only in an opaque call, and there the host can read its flag.
        loop, control = loop.counted(types), control_for(int(control))
    return run_loop(loop.plan(types), (), given.as_inputs(control))


def _run(loop: Recurrence, control: Tensor, given: Groups, noise: Tensor | None) -> Tensors:
    """Returns the carries, and then the `ys`."""
    # A plan's own backward would not refuse a derivative of too high an order.
    if loop.orders > 0 and not binding.is_transformed([control, *given.flat()]):
        return _by_a_plan(loop, control, given)
    states = generators.present(() if binding.has_dispatch_mode() else loop.generators)
    types, groups, recorded = types_of(given), given.like([None] * len(given.flat())), 0
    may_record = (
        loop.orders > 0 and loop.repeat is Repeat.COUNT and len(states) == len(loop.generators)
    )
    if may_record and any(type.needs_grad for type in types.flat()):
        loop, recorded = (
            loop.recording(types, True),
            len(given.carries) - len(loop.sums) + len(states),
        )
    results = _Transformed.apply(
        _Facts(loop, groups, states, recorded), control, noise, *given.flat()
    )
    return results[: len(results) - recorded]


def run(loop: Recurrence, inputs: Inputs) -> Tensors:
    control, given, noise = inputs.control, Groups(*inputs[1:4]), new_noise(loop.generators)
    has_steps = loop.repeat is Repeat.WHILE or (loop.repeat is Repeat.COUNT and len(control) > 0)
    if has_steps and (first := first_steps(loop, given)):
        return with_its_ends_apart(
            functools.partial(_run, noise=noise), loop, control, given, first, 0
        )
    return _run(loop, control, given, noise)


def _reached(loop: Recurrence, types: Groups, present: Flags, wanted: Flags) -> Flags:
    return tuple(a and b for a, b in zip(wanted, loop.reach(types, present, wanted)[1]))


def reach_of(loop: Recurrence, inputs: Inputs) -> Reach:
    """For an opaque call on those flat inputs."""
    types = types_of(Groups(*inputs[1:4]))
    return lambda present, wanted: (False, *_reached(loop, types, present, wanted[1:]))


def _again(loop: Recurrence, past: Past) -> Any:
    if len(past.states) != len(loop.generators):
        raise RuntimeError(
            f"{CANNOT_ROLL}inside torch.compile or another loop, a step that draws random numbers "
            "takes no dual tensor through vmap; use torch.func.jvp"
        )
    return generators.as_in(past.states)


def _pull_back_later(
    loop: Recurrence, given: Groups, past: Past, gradients: Gradients, wanted: Sequence[bool]
) -> Gradients:
    """`_pull_back_through_a_while`, as an operator."""
    types, present = types_of(given), tuple(gradient is not None for gradient in gradients)
    reached = _reached(loop, types, present, tuple(wanted))

    def function(*tensors: Tensor) -> Gradients:
        flat, real = split(tensors, [len(wanted)])
        spread = merged([None] * len(present), present, real)
        found = _pull_back_through_a_while(loop, types.like(flat), past, spread, wanted)
        return list(compress(found, reached))

    results = [type._replace(needs_grad=True) for type in compress(types.flat(), reached)]
    found = Opaque(function, results)(*given.flat(), *compress(gradients, present))
    return merged([None] * len(wanted), reached, found)


def _pull_back_through_a_while(
    loop: Recurrence, given: Groups, past: Past, gradients: Gradients, wanted: Sequence[bool]
) -> Gradients:
    """As through a scan of the steps that it has taken."""
    if binding.has_dispatch_mode():  # A tracer cannot count them.
        return _pull_back_later(loop, given, past, gradients, wanted)
    types, count, takes_steps = types_of(given), len(given.carries), given.carries[0]
    with torch.no_grad(), _again(loop, past):
        taken = _run(loop, control_for(0), given, past.noise)[1] - given.carries[1]
    with outside_transforms():
        counts = of_all_members(taken).flatten().tolist()
    control = control_for(max(counts, default=0))
    if of_all_members(taken).dim() == 0:
        return _pull_back(loop.counted(types), control, given, past, gradients, wanted)
    if 0 in counts:
        followed = (Following.apply(takes_steps, t.detach()) for t in given.flat())
        given = given.like(
            [
                torch.where(takes_steps, own, other) if is_inexact(own) else other
                for own, other in zip(given.flat(), followed)
            ]
        )
    both = given._replace(carries=[*given.carries, *(t.detach() for t in given.carries)])
    flags = [*wanted[:count], *[False] * count, *wanted[count:]]
    results = _pull_back(
        loop.standing_still(types), control, both, past, [*gradients, *[None] * count], flags
    )
    through = [*gradients, *[None] * len(given.closure)]
    return [
        None
        if result is None
        else torch.where(takes_steps, result, 0 if direct is None else direct)
        for result, direct in zip([*results[:count], *results[2 * count :]], through)
    ]


def _pull_back(
    loop: Recurrence,
    control: Tensor,
    given: Groups,
    past: Past,
    gradients: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    if loop.repeat is Repeat.WHILE:
        return _pull_back_through_a_while(loop, given, past, gradients, wanted)
    if loop.slopes is None or loop.repeat is Repeat.IF or control.shape[0] == 0:
        return _pull_back_at_once(loop, control, given, past, gradients, wanted)
    last = loop.slopes.last_steps(places(gradient is not None for gradient in gradients))
    first = first_steps(loop, given) if torch.is_grad_enabled() else 0
    is_traced = binding.has_dispatch_mode()
    # Zeros in the last steps seldom do harm, so those run apart only after a NaN, if we can see it.
    if not first and not (last and is_traced and loop.slopes.steep):
        found = _pull_back_at_once(loop, control, given, past, gradients, wanted)
        if not last or is_traced or not _has_nan(found):
            return found

    def whole(*primals: Tensor) -> Tensors:
        operands = given.like(merged(given.flat(), wanted, primals))
        run = functools.partial(_run, noise=past.noise)
        return with_its_ends_apart(run, loop, control, operands, first, last)

    with _again(loop, past):
        found = gradients_of(whole, [*compress(given.flat(), wanted)], gradients)
    return merged([None] * len(wanted), wanted, found)


def _has_nan(gradients: Gradients) -> bool:
    with outside_transforms():
        return any(of_all_members(g).detach().sum().isnan() for g in gradients if g is not None)


def _pull_back_at_once(
    loop: Recurrence,
    control: Tensor,
    given: Groups,
    past: Past,
    gradients: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    types, count = types_of(given), len(given.carries)
    results, inputs = loop.reach(types, tuple(g is not None for g in gradients), tuple(wanted))
    if not any(results):
        return [None] * len(wanted)
    chosen = given.like(inputs)
    starts = [torch.zeros_like(c) if g is None else g for c, g in zip(given.carries, gradients)]
    closure = list(compress(given.closure, chosen.closure))
    # Half precision would lose the sums.
    sums = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in closure]
    state, back = [*compress(starts, results), *sums], loop.transposed(types, results, inputs)
    fixed = [*(given.carries[n].detach() for n in sorted(loop.sums)), *given.closure]
    with _again(loop, past):
        if loop.repeat is Repeat.IF:
            before = [*loop.without_sums(given.carries), *past.states.values()]
            read = Groups(state, [], [*before, *fixed])
        else:
            history = past.history
            if history is None:
                history = _run(loop.recording(types, False), control, given, past.noise)[count:]
            rows: list[Any] = [*history, *given.xs, *compress(gradients[count:], results[count:])]
            read = Groups(state, rows, fixed)
        found = _run(back, control, read, past.noise)
    d_carries, summed, d_xs = split(found, [sum(chosen.carries), len(closure)])
    totals = [total.to(tensor.dtype) for total, tensor in zip(summed, closure)]
    flat = merged([None] * len(wanted), inputs, [*d_carries, *d_xs, *totals])
    return [gradient if flag else None for gradient, flag in zip(flat, wanted)]


def pull_back(
    loop: Recurrence,
    inputs: Inputs,
    past: Past,
    gradients: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    """For the carries, `xs` and the closure. Unlike a plan's backward, it is differentiable."""
    given = Groups(*inputs[1:4])
    return without_older_vmap(
        lambda *gradients: _pull_back(loop, inputs.control, given, past, gradients, wanted),
        gradients,
    )


def _push_forward(
    loop: Recurrence, control: Tensor, given: Groups, past: Past, *tangents: Tensor | None
) -> Gradients:
    flags, directions = tuple(t is not None for t in tangents), given.like(tangents)
    forward, carries, ys = loop.with_tangents(types_of(given), flags)
    starts = [torch.zeros_like(c) if t is None else t for c, t in zip(given.carries, tangents)]
    doubled = Groups(
        [*given.carries, *compress(starts, carries)],
        *(
            [*own, *(t for t in more if t is not None)]
            for own, more in zip(given[1:], directions[1:])
        ),
    )
    with _again(loop, past):
        results = _run(forward, control, doubled, past.noise)
    new, d_new, outputs, d_outputs = split(results, [len(carries), sum(carries), len(ys)])
    zeros = [torch.zeros_like(t) if is_inexact(t) else None for t in (*new, *outputs)]
    return merged(zeros, (*carries, *ys), [*d_new, *d_outputs])


def _until_all_have_stopped(
    loop: Recurrence, control: Tensor, given: Groups, dims: Groups, batch: Batch
) -> Tensors:
    takes_steps = with_a_batch(given.carries[0], dims.carries[0], 0, batch.size)
    firsts, both = following(given, dims, batch.size, takes_steps)
    both = both._replace(carries=[*both.carries, *(carry.detach() for carry in both.carries)])
    count = len(firsts)
    types = member_types(both, Groups([0] * 2 * count, [], dims.closure))
    step = loop.standing_still(types).batched(
        types, (True,) * 2 * count, dims.closure, batch.randomness
    )[0]
    whole = [takes_steps.any(), torch.zeros((), dtype=torch.int64, device=takes_steps.device)]
    given = Groups([*whole, *both.carries], [], [*both.closure, batch.marker()])
    lasts = _run(step.while_any(types), control, given, batch.noise)[2 : 2 + count]
    return for_members(takes_steps, lasts, firsts)


def _over_a_batch(
    loop: Recurrence, control: Tensor, given: Groups, dims: Groups, batch: Batch
) -> tuple[Tensors, Sequence[int | None]]:
    """Returns the results, and where each has its batch."""
    flags = tuple(dim is not None for dim in (*dims.carries, *dims.xs))
    types = member_types(given, dims)
    step, carries, ys = loop.batched(types, flags, dims.closure, batch.randomness)
    if loop.repeat is Repeat.WHILE and carries[0]:
        return _until_all_have_stopped(loop, control, given, dims, batch), [0] * len(carries)
    mapped = Groups(
        [
            with_a_batch(carry, dim, 0, batch.size) if flag else carry
            for carry, dim, flag in zip(given.carries, dims.carries, carries)
        ],
        [x if dim is None else x.movedim(dim, 1) for x, dim in zip(given.xs, dims.xs)],
        [*given.closure, batch.marker()],
    )
    found = [*(0 if flag else None for flag in carries), *(1 if flag else None for flag in ys)]
    return _run(step, control, mapped, batch.noise), found


def _for_some_members(
    loop: Recurrence, flags: Tensor, given: Groups, dims: Groups, batch: Batch
) -> tuple[Tensors, Sequence[int | None]]:
    """A branch of a torch.cond. It runs if any member takes it."""
    firsts, followers = following(given, dims, batch.size, flags)
    dims = dims._replace(carries=[0] * len(firsts))
    lasts = _over_a_batch(loop, flags.any(), followers, dims, batch)[0]
    return for_members(flags, lasts, firsts), [0] * len(firsts)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(facts: Any, control: Tensor, noise: Any, *flat: Tensor) -> tuple[Tensor, ...]:
        loop, given = facts.loop, facts.groups.like(flat)
        with torch.no_grad():
            return tuple(_by_a_plan(loop, control, given))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        ctx.facts, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[tensor for tensor in outputs if not is_inexact(tensor)])
        ctx.save_for_backward(*tensors, *outputs[len(outputs) - ctx.facts.recorded :])
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        facts, (control, noise, *rest) = ctx.facts, ctx.saved_tensors
        flat, history = split(rest, [len(rest) - facts.recorded])
        inputs, wanted = facts.groups.like(flat).as_inputs(control), ctx.needs_input_grad[3:]
        past = Past(facts.states, noise, history or None)
        return None, None, None, *pull_back(facts.loop, inputs, past, gradients, wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        facts, (control, noise, *flat) = ctx.facts, ctx.saved_tensors
        # Torch has turned forward mode off, which would lose the tangents of an outer transform.
        with set_fwd_grad_enabled(True):
            given = facts.groups.like([unpack_dual(tensor, level=0).primal for tensor in flat])
            push = functools.partial(
                _push_forward, facts.loop, control, given, Past(facts.states, noise)
            )
            return tuple(without_older_vmap(push, tangents[3:]))

    @staticmethod
    def vmap(info: Any, dims: Any, facts: Any, control: Tensor, noise: Any, *flat: Tensor) -> Any:
        loop, groups = facts.loop, facts.groups
        batch = Batch.of(info.batch_size, noise, dims[2])
        rule = _over_a_batch if dims[1] is None else _for_some_members
        results, found = rule(loop, control, groups.like(flat), groups.like(dims[3:]), batch)
        return tuple(results), tuple(found)


for _rule in (_Transformed.backward, _Transformed.jvp, _Transformed.vmap):
    never_compile_as_frame(_rule)
