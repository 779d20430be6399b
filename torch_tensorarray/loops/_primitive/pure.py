"""Makes a pure step of a captured one, for the calls that have one plan."""

import contextlib
import functools
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..._native import binding
from ..._torch.functorch import peek_interpreter_stack
from ..._torch.names import member
from .._compiler import Plan
from .._compiler.autodiff.inner_gradients import note_copy
from .._compiler.autodiff.joint import EDITS_UNSEEN, layouts
from .._step import Purpose, Step, Tensors, for_purpose, purpose, split
from .._step.ancestry import choices_keep_history
from .._step.numbers import Float
from .._step.slopes import Slopes
from . import mutations
from .call import Call, Role


def _can_follow_history(call: Call) -> bool:
    """Under no_grad. A graph cannot ask what a run has chosen, and an array is one block."""
    if purpose() is not Purpose.NONE:
        return choices_keep_history.get()
    is_real = not (binding.has_dispatch_mode() or torch.is_inference_mode_enabled())
    return is_real and not call.signature.elements


class PureFunction:
    """The step's function, on a plan's inputs. It mutates only copies, which it returns."""

    def __init__(
        self, step: Step, call: Call, mutated: Container[int], floats: list[float]
    ) -> None:
        self.step, self.call, self.floats = step, call, floats
        total = len(call.signature.carries) if call.ancestry is None else call.ancestry.place
        self.count = total - call.roles.count(Role.MUTATED)  # Of the step's own carries.
        self.mutated = tuple(n for n in range(total) if n >= self.count or n in mutated)
        self.keeps_history = call.signature.grad_mode or _can_follow_history(call)
        # Its calls find these two.
        self.fixed: dict[int, float] = {}  # The floats whose values the step has needed.
        self.is_quiet: set[int] = set()  # The mutations that move no version counter.

    def place_among_operands(self, place: int) -> int:
        """From the plan's carries and closure to the step's own."""
        items = range(self.count, self.count + len(self.call.roles))
        closure = (self.call.items(items, role) for role in (Role.MUTATED, Role.TENSOR))
        if self.call.ancestry is not None and place > self.call.ancestry.place:
            place -= 1
        return [*range(self.count), *(n for group in closure for n in group)][place]

    def _closure(self, mutated: Tensors, given: Tensors) -> list[Any]:
        roles = self.call.roles
        tensors, floats, sizes = split(given, [roles.count(Role.TENSOR), len(self.floats)])
        supplies: dict[object, Iterator[object]] = {
            Role.TENSOR: iter(tensors),
            Role.MUTATED: iter(mutated),
            Role.FLOAT: (
                Float(tensor, value, [functools.partial(self.fixed.setdefault, n, value)])
                for n, (tensor, value) in enumerate(zip(floats, self.floats))
            ),
        }
        numbers: dict[object, int] = dict(
            zip(self.call.signature.sizes, (t.shape[0] for t in sizes))
        )
        return [next(supplies[r]) if r in supplies else numbers.get(r, r) for r in roles]

    def __call__(self, carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        if (ancestry := self.call.ancestry) is None:
            return self._one_step(carries, xs, closure)
        own, (sets,), flows = split(carries, [ancestry.place, 1])
        inputs = [tensor.grad_fn for tensor in (*own, *flows, *xs, *closure)]
        new, ys = self._one_step([*own, *flows], xs, closure)
        if purpose() is not Purpose.TRANSFORM:  # A rule's loop has no use for them.
            sets = ancestry.after_a_step(sets, inputs, [*new, *ys])
        return [*new[: ancestry.place], sets, *new[ancestry.place :]], ys

    def _one_step(self, carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
        with torch.enable_grad():  # Under no_grad too, the step may ask for a gradient.
            copies = {position: carries[position].clone() for position in self.mutated}
        histories = {position: copy.grad_fn for position, copy in copies.items()}
        # Those of a transform have no storage, and the plan's own trace has checked the step.
        watched = {} if peek_interpreter_stack() is not None else copies
        for position, copy in watched.items():
            note_copy(copy, carries[position])
        before = layouts(list(watched.values()))
        counts = [self.count, self.call.roles.count(Role.MUTATED)]
        own, hidden, flows = split([copies.get(*pair) for pair in enumerate(carries)], counts)
        token = choices_keep_history.set(self.keeps_history)
        try:
            new, ys = self.step.function([*own, *flows], xs, self._closure(hidden, closure))
        finally:
            choices_keep_history.reset(token)
        if before != layouts(list(watched.values())):
            raise RuntimeError(EDITS_UNSEEN)
        results = [*new[: self.count], *hidden]
        if watched:
            mutations.check_results(watched, results, ys)
            self.is_quiet = {n for n, copy in copies.items() if member(copy, "_version") == 0}
        for position, copy in copies.items():
            if not torch.is_grad_enabled() and copy.grad_fn is histories[position]:
                results[position] = copy.detach()
        return [*results, *new[self.count :]], ys


def pure_step(function: PureFunction, plan: Plan) -> Step:
    """The step as it runs now, whatever the modes are when a derivative is taken."""
    step, signature, traced = function.step, plan.signature, plan.traced
    if step.is_pure:
        return replace(step, function=function) if signature.sizes else step
    types = {type.device.type for group in signature[:3] for type in group}
    casts = {t: torch.get_autocast_dtype(t) for t in types if torch.is_autocast_enabled(t)}

    def in_those_modes(*groups: Tensors) -> tuple[Tensors, Tensors]:
        with torch.set_grad_enabled(signature.grad_mode), contextlib.ExitStack() as stack:
            stack.enter_context(for_purpose(Purpose.TRANSFORM))
            for device_type, dtype in casts.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            return function(*groups)

    effects = step.effects._replace(
        obstacle="uses a TensorArray" if signature.elements else step.effects.obstacle,
        generators=tuple(plan.loop.random_states),
        mutated=function.mutated,
    )
    inputs = [*traced.carries, *traced.xs, *traced.closure]
    slopes = None if function.mutated else Slopes(inputs, traced.new_carries, traced.ys)
    return replace(
        step, function=in_those_modes, effects=effects, sizes=None, element_sizes=(), slopes=slopes
    )
