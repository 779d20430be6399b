"""Reverse mode: a scan over the step's `vjp`, backwards through the recorded carries.

A plan's own backward pass is faster, so `node.py` comes here only for a derivative that has to be
differentiable or batched itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from ...._native import binding
from ...._torch.dispatch import no_function_modes
from ...._torch.functorch import outside_transforms, unwrapped
from ..._compiler.ir.interface import control_for
from ..._runtime.generators import set_state_in_a_step
from ..._step import Flags, Groups, Repeat, Step, Tensors, merged, split, spread
from ..._step.lineage import places
from ..._step.slopes import is_inexact
from .. import derived
from ..batches import Following, without_older_vmap
from ..derived import same_numbers, types_of
from ..ends import first_steps, with_its_ends_apart
from ..opaque import Opaque, gradients_of
from ..table import Gradients, Run
from ..transformed import run_pure


@derived.remembered
def _transposed(step: Step, chosen: Groups[bool], results: Flags) -> Step:
    """Takes a step back, from those results to the chosen inputs.

    It carries the carries' gradients, and then the sums for the closure. It reads the history, the
    `xs` and the gradients of the `ys`. A branch has those in its closure. That starts with a tensor
    in place of each carry that has no history.
    """
    count, inputs, devices = len(chosen.carries), chosen.flat(), step.effects.generators
    counts = [count - len(step.sums), len(devices), len(chosen.xs)]
    counts += [sum(results[count:]), len(step.sums)]

    def function(state: Tensors, rows: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        history, states, xs, d_ys, first_sums, closure = split([*rows, *closure], counts)
        supplies = iter(history), iter(first_sums)
        groups = Groups([next(supplies[n in step.sums]) for n in range(count)], xs, closure)
        d_carries, sums = split(state, [sum(chosen.carries)])
        for pair in zip(states, devices):
            set_state_in_a_step(*pair)

        def forward(*primals: Tensor) -> Tensors:
            new, ys = step.function(*groups.like(merged(groups.flat(), inputs, primals)))
            return list(compress([*new, *ys], results))

        with torch.enable_grad():
            back = torch.func.vjp(forward, *compress(groups.flat(), inputs))[1]
        with no_function_modes():  # They would take it for a gradient of the user's.
            gradients = back([*d_carries, *d_ys], create_graph=True)
        d_carries, d_xs, terms = split(gradients, [sum(chosen.carries), sum(chosen.xs)])
        return [*d_carries, *(total + term for total, term in zip(sums, terms))], d_xs

    return replace(
        step,
        function=function,
        effects=step.effects._replace(orders=step.effects.orders - 1, mutated=()),
        descends=not step.descends,
        sums=tuple(range(sum(chosen.carries), sum(chosen.carries) + sum(chosen.closure))),
        mutated_tangents=(),
        slopes=None,
    )


def _present(gradients: Gradients) -> Flags:
    return tuple(gradient is not None for gradient in gradients)


def _at_once(run: Run, gradients: Gradients, wanted: Flags) -> Gradients:
    step, control, given, noise, states, history = run
    results, inputs = derived.reach(step, types_of(given), _present(gradients), wanted)
    if not any(results):
        return [None] * len(wanted)
    chosen, count = given.like(inputs), len(given.carries)
    starts = [torch.zeros_like(c) if g is None else g for c, g in zip(given.carries, gradients)]
    closure = list(compress(given.closure, chosen.closure))
    # Half precision would lose the sums.
    sums = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in closure]
    state = [*compress(starts, results), *sums]
    fixed = [*(given.carries[n].detach() for n in sorted(step.sums)), *given.closure]
    with same_numbers(run):
        if step.repeat is Repeat.IF:
            before = [*step.without_sums(given.carries), *(states or {}).values()]
            read = Groups(state, [], [*before, *fixed])
        else:
            if history is None:
                history = run_pure(derived.recording(step, False), control, given, noise)[count:]
            d_ys = (g for g in compress(gradients[count:], results[count:]) if g is not None)
            read = Groups(state, [*history, *given.xs, *d_ys], fixed)
        found = run_pure(_transposed(step, chosen, results), control, read, noise)
    d_carries, summed, d_xs = split(found, [sum(chosen.carries), len(closure)])
    totals = [total.to(tensor.dtype) for total, tensor in zip(summed, closure)]
    flat = spread(inputs, [*d_carries, *d_xs, *totals])
    return [gradient if flag else None for gradient, flag in zip(flat, wanted)]


def _has_nan(gradients: Gradients) -> bool:
    with outside_transforms():
        return any(unwrapped(g).detach().sum().isnan() for g in gradients if g is not None)


def _pull_back(run: Run, gradients: Gradients, wanted: Flags) -> Gradients:
    step, control, given, *_ = run
    if step.repeat is Repeat.WHILE:
        is_traced = binding.has_dispatch_mode()  # A tracer cannot count its steps.
        return (_later if is_traced else _through_a_while)(run, gradients, wanted)
    if step.slopes is None or step.repeat is Repeat.IF or control.shape[0] == 0:
        return _at_once(run, gradients, wanted)
    last = step.slopes.last_steps(places(_present(gradients)))
    first = first_steps(step, given) if torch.is_grad_enabled() else 0
    is_traced = binding.has_dispatch_mode()
    # Zeros in the last steps seldom do harm, so those run apart only after a NaN, if we can see it.
    if not first and not (last and is_traced and step.slopes.steep):
        found = _at_once(run, gradients, wanted)
        if not last or is_traced or not _has_nan(found):
            return found

    def whole(*primals: Tensor) -> Tensors:
        operands = given.like(merged(given.flat(), wanted, primals))
        return with_its_ends_apart(run_pure, run._replace(given=operands), first, last)

    with same_numbers(run):
        return spread(wanted, gradients_of(whole, [*compress(given.flat(), wanted)], gradients))


def _through_a_while(run: Run, gradients: Gradients, wanted: Flags) -> Gradients:
    """As through a scan of the steps that it has taken."""
    step, _, given, noise, *_ = run
    count, takes_steps = len(given.carries), given.carries[0]
    with torch.no_grad(), same_numbers(run):
        taken = run_pure(step, control_for(0), given, noise)[1] - given.carries[1]
    with outside_transforms():
        counts = unwrapped(taken).flatten().tolist()
    run = run._replace(control=control_for(max(counts, default=0)))
    if unwrapped(taken).dim() == 0:
        return _pull_back(run._replace(step=derived.counted(step)), gradients, wanted)
    if 0 in counts:
        pairs = ((own, Following.apply(takes_steps, own.detach())) for own in given.flat())
        given = given.like(
            [torch.where(takes_steps, a, b) if is_inexact(a) else b for a, b in pairs]
        )
    both = given._replace(carries=[*given.carries, *(t.detach() for t in given.carries)])
    flags = (*wanted[:count], *[False] * count, *wanted[count:])
    run = run._replace(step=derived.standing_still(step), given=both)
    results = _pull_back(run, [*gradients, *[None] * count], flags)
    through = [*gradients, *[None] * len(given.closure)]
    return [
        None if own is None else torch.where(takes_steps, own, 0 if direct is None else direct)
        for own, direct in zip([*results[:count], *results[2 * count :]], through)
    ]


def _later(run: Run, gradients: Gradients, wanted: Flags) -> Gradients:
    """`_through_a_while`, as an operator."""
    types, present, bare = types_of(run.given), _present(gradients), run._replace(given=None)  # type: ignore[arg-type]
    reached = derived.reached_inputs(run.step, types, present, wanted)

    def function(*tensors: Tensor) -> Gradients:
        flat, real = split(tensors, [len(wanted)])
        found = _pull_back(bare._replace(given=types.like(flat)), spread(present, real), wanted)
        return list(compress(found, reached))

    results = [type._replace(needs_grad=True) for type in compress(types.flat(), reached)]
    return spread(
        reached, Opaque(function, results)(*run.given.flat(), *compress(gradients, present))
    )


def rule(run: Run, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
    return without_older_vmap(lambda *given: _pull_back(run, given, tuple(wanted)), gradients)
