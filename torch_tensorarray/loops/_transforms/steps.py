"""A loop's step as a pure function, and the steps that each transform makes of it."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._torch_private import (
    DisableAutocast,
    TorchDispatchMode,
    is_batchedtensor,
    no_function_modes,
    within_any_dual_level,
)
from .._compiler import Plan, make_plan
from .._compiler.ir.interface import Inputs, Repeat, Signature, split
from .._compiler.ir.values import CPU, Type
from .._errors import CANNOT_ROLL
from .._isolation import isolated
from .._running.generators import set_state_in_a_step, state_in_a_step
from . import probes
from .probes import Flags
from .slopes import Slopes

Tensors = Sequence[Tensor]
Function = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
Dims = tuple[int | None, ...]
_ONLY_ONCE = (
    f"{CANNOT_ROLL}a step that uses an autograd.Function has no second derivative and no forward "
    "mode; use compile=False"
)


class Groups(NamedTuple):
    """A step's inputs, or something for each of them."""

    carries: Any
    xs: Any
    closure: Any

    def flat(self) -> list[Any]:
        return [*self.carries, *self.xs, *self.closure]

    def as_inputs(self, control: Tensor) -> Inputs:
        return Inputs(control, self.carries, self.xs, self.closure, ())

    def like(self, flat: Sequence[Any]) -> "Groups":
        return Groups(*map(tuple, split(flat, [len(self.carries), len(self.xs)])))


def types_of(given: Groups) -> Groups:
    rows = (Type.of(x, skip=1) for x in given.xs)
    types = [*map(Type.of, given.carries), *rows, *map(Type.of, given.closure)]
    on = torch.is_grad_enabled()
    return given.like(
        [type.specialized()._replace(needs_grad=on and type.needs_grad) for type in types]
    )


def control_for(steps: int) -> Tensor:
    return torch.empty(steps, 0, dtype=torch.float32, device=CPU)


def merged(items: Sequence[Any], flags: Iterable[bool], others: Iterable[Any]) -> list[Any]:
    """`items`, with one of `others` in each place that has a flag."""
    supply = iter(others)
    return [next(supply) if flag else item for item, flag in zip(items, flags)]


def _dims(flags: Flags) -> Dims:
    return tuple(0 if flag else None for flag in flags)


class _OrdinaryZeros(TorchDispatchMode):  # type: ignore[misc]
    """Forward mode has a special tensor for a missing tangent, which fails on fake tensors."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile runs eagerly in all threads while this is on.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_special = op.name() == "aten::_efficientzerotensor"
        return (torch.ops.aten.zeros.default if is_special else op)(*args, **(kwargs or {}))


def _remembered(method: Any) -> Any:
    """A size may decide what follows from what, as the length of an inner loop does."""

    @functools.wraps(method)
    def remembered(self: "Recurrence", types: Groups, *arguments: Any) -> Any:
        key = method, tuple([type.shape for type in types.flat()]), *arguments
        if key not in self.derived:
            self.derived[key] = method(self, types, *arguments)
        return self.derived[key]

    return remembered


@dataclass(eq=False)
class Recurrence:
    """`function(carries, xs, closure)` returns the new carries and the `ys`."""

    function: Function
    repeat: Repeat
    generators: Sequence[torch.device]  # Those from which it may draw random numbers.
    orders: float  # How often it can be differentiated. An autograd.Function allows once.
    edited: Collection[int]  # The places of the carries that it edits in place.
    descends: bool = False
    # The places of the carries that are only added to. No derivative needs their history.
    sums: Collection[int] = ()
    # An edit in place cannot give its tensor a batch, so under vmap such a tangent starts with one.
    edited_tangents: Collection[int] = ()
    slopes: Slopes | None = None  # None if no steps at its ends have to run apart.
    plans: dict[Signature, Plan] = field(default_factory=dict, init=False)
    derived: dict[Any, Any] = field(default_factory=dict, init=False)

    def without_sums(self, carries: Tensors) -> Tensors:
        return [carry for n, carry in enumerate(carries) if n not in self.sums]

    def plan(self, types: Groups) -> Plan:
        def step(carries: Any, flows: Any, xs: Any, closure: Any) -> Any:
            carries, ys = self.function(carries, xs, closure)
            return carries, flows, ys

        needs_grad = any(type.needs_grad for type in types.flat())
        signature = Signature(*types, (), self.repeat, needs_grad, descends=self.descends)
        if signature not in self.plans:
            with DisableAutocast():
                plan = isolated(make_plan)(step, signature)
            plan.recurrence, self.plans[signature] = self, plan
        return self.plans[signature]

    @_remembered
    def batched(
        self, types: Groups, flags: Flags, closure_dims: Dims, randomness: str
    ) -> tuple["Recurrence", Flags, Flags]:
        """Also says which carries and `ys` have a batch, which is their first dimension.

        `flags` are for the carries and `xs`. Its closure ends with one more tensor, of the batch's
        length, since only its random numbers may have one.
        """
        carry_flags, x_flags = map(tuple, split(flags, [len(types.carries)]))

        def mapped(carries: Flags, function: Any) -> Any:
            dims = list(_dims(carries)), list(_dims(x_flags)), list(closure_dims), 0
            over = torch.vmap(lambda *given: function(*given[:3]), dims, randomness=randomness)
            return lambda c, x, k: over(list(c), list(x), list(k[:-1]), k[-1])

        def step(carries: Flags) -> Flags:
            def with_a_batch(type: Type, dim: int | None) -> Type:
                sizes = type.shape if dim is None else (*type.shape[:dim], 2, *type.shape[dim:])
                return type._replace(shape=sizes)

            def look(*given: Tensors) -> Tensor:
                found.extend(is_batchedtensor(t) for group in self.function(*given) for t in group)
                return torch.zeros(())

            found: list[bool] = []
            dims = *_dims((*carries, *x_flags)), *closure_dims
            given = types.like(list(map(with_a_batch, types.flat(), dims)))
            closure = *given.closure, Type((2, 0), torch.bool, torch.device("cpu"))
            probes.on_fakes(mapped(carries, look), given.carries, given.xs, closure)
            return tuple(found)

        first = tuple(flag or n in self.edited_tangents for n, flag in enumerate(carry_flags))
        carries, ys = probes.spread(first, step)

        def function(*given: Tensors) -> Any:
            # Within another vmap, torch cannot return a result without a batch.
            groups = zip(mapped(carries, self.function)(*given), (carries, ys))
            return [[t if flag else t[0] for t, flag in zip(*group)] for group in groups]

        return replace(self, function=function), carries, ys

    @_remembered
    def with_tangents(self, types: Groups, flags: Flags) -> tuple["Recurrence", Flags, Flags]:
        """Also says which carries and `ys` have a tangent. Those come last in their group."""
        if self.orders != math.inf:
            raise RuntimeError(_ONLY_ONCE)
        given = types.like(flags)

        def pushed(carries: Flags, groups: Groups, tangents: Tensors, choose: Any) -> Any:
            chosen = [*carries, *given.xs, *given.closure]

            def function(*primals: Tensor) -> Any:
                results = self.function(*groups.like(merged(groups.flat(), chosen, primals)))
                flat = [*results[0], *results[1]]
                return [torch.zeros(()), *choose(flat)], flat

            # A dual tensor cannot have elements that share memory.
            primals = tuple(tensor.contiguous() for tensor in compress(groups.flat(), chosen))
            with within_any_dual_level(), _OrdinaryZeros():
                _, derivatives, values = torch.func.jvp(  # type: ignore[misc]
                    function, primals, tuple(tangents), has_aux=True
                )
            return values, derivatives[1:]

        def step(carries: Flags) -> Flags:
            def look(results: Tensors) -> Tensors:
                found.extend(unpack_dual(result).tangent is not None for result in results)
                return []

            def run(*groups: Tensors) -> None:
                chosen = compress(Groups(*groups).flat(), [*carries, *given.xs, *given.closure])
                pushed(carries, Groups(*groups), list(map(torch.zeros_like, chosen)), look)

            found: list[bool] = []
            probes.on_fakes(run, *types)
            return tuple(found)

        carries, ys = probes.spread(given.carries, step)
        counts = list(map(len, types))

        def function(*doubled: Tensors) -> tuple[Tensors, Tensors]:
            primals, tangents = zip(*(split(group, [n]) for group, n in zip(doubled, counts)))
            values, derivatives = pushed(
                carries,
                Groups(*primals),
                Groups(*tangents).flat(),
                lambda results: compress(results, (*carries, *ys)),
            )
            new, outputs = split(values, [len(carries)])
            d_new, d_outputs = split(derivatives, [sum(carries)])
            return [*new, *d_new], [*outputs, *d_outputs]

        def tangents_of(places: Collection[int]) -> list[int]:
            return [len(carries) + sum(carries[:place]) for place in places if carries[place]]

        sums = [*self.sums, *tangents_of(self.sums)]
        edited = [*self.edited_tangents, *tangents_of([*self.edited, *self.edited_tangents])]
        forward = replace(self, function=function, sums=sums, edited_tangents=edited, slopes=None)
        return forward, carries, ys

    @_remembered
    def recording(self, types: Groups, keeps_ys: bool) -> "Recurrence":
        """Its last `ys` are the history: each step's old carries, and the generators' states."""

        def function(carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            states = list(map(state_in_a_step, self.generators))
            new, ys = self.function(carries, xs, closure)
            return new, [*(ys if keeps_ys else []), *self.without_sums(carries), *states]

        return replace(self, function=function)

    @_remembered
    def reach(self, types: Groups, present: Flags, wanted: Flags) -> tuple[Flags, Flags]:
        """The results and the inputs that lie between a gradient and an input that wants one."""
        if self.orders == 0:
            raise RuntimeError(_ONLY_ONCE)
        sources, count = list[set[int]](), len(types.carries)

        def follow(carries: Flags) -> Flags:
            sources[:] = probes.sources(self.function, (*carries, *wanted[count:]), *types)
            return tuple(map(bool, sources))

        def go_back(carries: Flags) -> Flags:
            flags = (a and b for a, b in zip((*carries, *present[count:]), (*varied, *varied_ys)))
            reached = set().union(*compress(sources, flags))
            return tuple(n in reached for n in range(len(wanted)))

        varied, varied_ys = probes.spread(wanted[:count], follow)
        reached, others = probes.spread(present[:count], go_back)
        carries = tuple(a and b for a, b in zip(varied, reached))
        ys = tuple(a and b for a, b in zip(varied_ys, present[count:]))
        return (*carries, *ys), (*carries, *(a and b for a, b in zip(others, wanted[count:])))

    @_remembered
    def transposed(self, types: Groups, results: Flags, inputs: Flags) -> "Recurrence":
        """Takes a step back, for the `reach` of a gradient.

        It carries the carries' gradients, and then the sums for the closure. It reads the history,
        the `xs` and the gradients of the `ys`. A branch has those in its closure. That
        starts with a tensor in place of each carry that has no history.
        """
        count, chosen = len(types.carries), types.like(inputs)
        counts = [count - len(self.sums), len(self.generators), len(types.xs)]
        counts += [sum(results[count:]), len(self.sums)]

        def function(state: Tensors, rows: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            history, states, xs, d_ys, first_sums, closure = split([*rows, *closure], counts)
            supplies = iter(history), iter(first_sums)
            carries = [next(supplies[n in self.sums]) for n in range(count)]
            groups = Groups(carries, xs, closure)
            d_carries, sums = split(state, [sum(chosen.carries)])
            for pair in zip(states, self.generators):
                set_state_in_a_step(*pair)

            def step(*primals: Tensor) -> Tensors:
                new, ys = self.function(*groups.like(merged(groups.flat(), inputs, primals)))
                return list(compress([*new, *ys], results))

            with torch.enable_grad():
                back = torch.func.vjp(step, *compress(groups.flat(), inputs))[1]
            with no_function_modes():  # They would take it for a gradient of the user's.
                gradients = back([*d_carries, *d_ys], create_graph=True)
            d_carries, d_xs, terms = split(gradients, [sum(chosen.carries), sum(chosen.xs)])
            return [*d_carries, *(total + term for total, term in zip(sums, terms))], d_xs

        sums = range(sum(chosen.carries), sum(chosen.carries) + sum(chosen.closure))
        orders, descends = self.orders - 1, not self.descends
        return Recurrence(function, self.repeat, self.generators, orders, (), descends, sums)

    @_remembered
    def counted(self, types: Groups) -> "Recurrence":
        """A while_loop's step or a branch, for a number of steps that is known."""
        return replace(self, repeat=Repeat.COUNT)

    @_remembered
    def once(self, types: Groups) -> "Recurrence":
        """One step, or for a while_loop at most one. Its closure starts with the old carries."""
        count = len(types.carries)

        def function(_: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            return self.function(closure[:count], xs, closure[count:])

        repeat = Repeat.IF if self.repeat is Repeat.WHILE else self.repeat
        return replace(self, function=function, repeat=repeat, slopes=None)

    @_remembered
    def between_its_ends(self, types: Groups) -> "Recurrence":
        return replace(self, slopes=None)

    @_remembered
    def standing_still(self, types: Groups) -> "Recurrence":
        """A while_loop's step that changes nothing once the loop has stopped.

        It also carries what its last real step was given, and then takes that step again. The last
        carry itself might give an error, or a NaN that would spoil the gradients.
        """

        def function(both: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            carries, last = split(both, [len(both) // 2])
            given = [torch.where(carries[0], now, then) for now, then in zip(carries, last)]
            new = self.function(given, xs, closure)[0]
            kept = [torch.where(carries[0], *pair) for pair in zip(new, carries)]
            return [*kept, *(tensor.detach() for tensor in given)], []

        return replace(self, function=function, repeat=Repeat.COUNT, slopes=None)

    @_remembered
    def while_any(self, types: Groups) -> "Recurrence":
        """For a batch of `standing_still`. A flag and a count for the whole batch come first."""

        def function(carries: Tensors, xs: Tensors, closure: Tensors) -> tuple[Tensors, Tensors]:
            new = self.function(carries[2:], xs, closure)[0]
            return [new[0].any(), carries[1] + 1, *new], []

        return Recurrence(function, Repeat.WHILE, self.generators, self.orders, ())
