"""Hides a function from torch, which sees one differentiable call that saves only its inputs.

Each transform of such a call is another one, of the transformed function. A tracer sees an
operator, so the function always gets real tensors, and may read a count or a generator's state.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..._native import binding
from ..._torch.dispatch import no_function_modes
from ..._torch.dynamo import never_compile_as_frame
from ..._torch.functorch import is_batchedtensor, set_fwd_grad_enabled, within_any_dual_level
from .._compiler import Plan
from .._compiler.ir.interface import Inputs
from .._compiler.ir.values import Type
from .._compiler.registry import find_plan, register
from .._runtime import generators, passes
from .._step import Flags, Tensors, merged, split, spread
from .._step.library import define
from . import derived, outer_graphs
from .batches import Batch, new_noise, without_older_vmap
from .outer_graphs import LOOP_SCHEMA, call_for_a_loop
from .table import Dims, Gradients

Results = Sequence[Tensor | None]  # None stands for zeros that nothing needs to compute with.

Reach = Callable[[Flags, Flags], Flags]


class Opaque:
    """`types` are those of the function's results. It may draw random numbers on `devices`.

    An operator has to return zeros in place of None. So `reach` says beforehand which inputs get a
    gradient, from which results have one and which inputs want one.
    """

    def __init__(
        self,
        function: Callable[..., Results],
        types: Sequence[Type],
        devices: Sequence[torch.device] = (),
        reach: Reach = lambda present, wanted: wanted,
    ) -> None:
        self.function, self.devices, self.reach = function, devices, reach
        self.types = [type.specialized() for type in types]

    def __call__(self, *tensors: Tensor | None) -> Results:
        return self.apply(new_noise(self.devices), *tensors)[: len(self.types)]

    def apply(self, noise: Tensor | None, *tensors: Tensor | None) -> Results:
        """The results, and then the states that the generators had before."""
        return _Call.apply(self, noise, *tensors) if self.types else ()

    def run(self, tensors: Sequence[Tensor]) -> list[Any]:
        states = generators.present(self.devices)
        with torch.no_grad():
            return [*self.function(*(tensor.detach() for tensor in tensors)), *states.values()]

    def again(self, *tensors: Tensor) -> Results:
        """Takes those states first, and draws the same numbers."""
        states, inputs = split(tensors, [len(self.devices)])
        with generators.as_in(dict(zip(self.devices, states))):
            return self.function(*inputs)


def hidden(
    plan: Plan, run: Callable[[Inputs], Tensors], inputs: Inputs, is_transformed: bool
) -> Any:
    """`run(inputs)` as an opaque call, which returns what that plan's loop does."""
    types = passes.sized(plan.loop, plan.loop.users_types, inputs.flat())
    if is_transformed:  # The plan does not know what needs a gradient beneath the wrappers.
        types = [
            t._replace(needs_grad=t.dtype.is_floating_point or t.dtype.is_complex) for t in types
        ]
    opaque = Opaque(
        lambda *flat: run(Inputs.of(plan.signature, flat)), types, plan.step.effects.generators
    )
    if binding.has_dispatch_mode() and not plan.step.effects.obstacle:
        reached = functools.partial(
            derived.reached_inputs, plan.step, derived.types_of(inputs.groups())
        )
        opaque.reach = lambda present, wanted: (False, *reached(present, wanted[1:]))
    return opaque(*inputs.flat())


def _dense(results: Results, types: Sequence[Type]) -> list[Tensor]:
    return [type.empty().zero_() if t is None else t for t, type in zip(results, types)]


def _run_operator(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    opaque = find_plan(key)
    results = binding.call_with_all_of_torch(
        lambda: opaque.run([t.clone() if t.is_inference() else t for t in inputs])
    )
    results[: len(opaque.types)] = _dense(results, opaque.types)
    # An operator's results share no memory.
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _fake_operator(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    opaque = find_plan(key)
    fakes = [*(type.empty() for type in opaque.types), *map(generators.fake_state, opaque.devices)]
    return outer_graphs.keep_with_graph(opaque, fakes)


_operator = define(f"opaque{LOOP_SCHEMA}", _run_operator, _fake_operator)
_random_operator = define(
    f"random_opaque{LOOP_SCHEMA}", _run_operator, _fake_operator, is_random=True
)


def gradients_of(
    function: Callable[..., Results], primals: Sequence[Tensor], given: Results
) -> Results:
    """As torch.func.vjp, but with None for a primal that no gradient reaches."""
    found: list[Any] = [None] * len(primals)
    options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}

    def take(*leaves: Tensor) -> tuple[Tensor, list[Tensor]]:
        pairs = zip(function(*leaves), given)
        live = [(y, g) for y, g in pairs if g is not None and y is not None and y.requires_grad]
        if live:
            outputs, gradients = zip(*live)
            with no_function_modes():  # They would take it for a gradient of the user's.
                found[:] = torch.autograd.grad(outputs, leaves, gradients, **options)
        return torch.zeros(()), [gradient for gradient in found if gradient is not None]

    with torch.enable_grad():
        if binding.is_transformed([*primals, *given]):
            reached: Any = torch.func.vjp(take, *primals, has_aux=True)[-1]
            return merged(found, (gradient is not None for gradient in found), reached)
        # Without a transform, a loop takes its plan's own backward.
        tracked = (t if t.requires_grad else t.detach().requires_grad_() for t in primals)
        take(*(tensor.view_as(tensor) for tensor in tracked))
    return found


def _of_some(
    opaque: Opaque, inputs: Sequence[Tensor], chosen: Sequence[bool]
) -> Callable[..., Results]:
    """`opaque.again`, as a function of the chosen ones of its inputs."""
    return lambda *primals: opaque.again(*merged(inputs, chosen, primals))


def _pull_back(ctx: Any, *gradients: Tensor | None) -> Results:
    opaque, (noise, *saved) = ctx.opaque, ctx.saved_tensors
    count, present = len(saved), [gradient is not None for gradient in gradients]
    reached = opaque.reach(tuple(present[: len(opaque.types)]), ctx.needs_input_grad[2:])
    wanted = [*[False] * len(opaque.devices), *reached]

    def function(*tensors: Tensor) -> Results:
        inputs, given = split(tensors, [count])
        gradients = spread(present, given)
        return gradients_of(
            _of_some(opaque, inputs, wanted), [*compress(inputs, wanted)], gradients
        )

    types = [Type.of(tensor)._replace(needs_grad=True) for tensor in compress(saved, wanted)]
    found = Opaque(function, types).apply(noise, *saved, *compress(gradients, present))
    return spread(wanted, found)[len(opaque.devices) :]


def _push_forward(ctx: Any, *tangents: Tensor | None) -> Results:
    opaque, (noise, *duals) = ctx.opaque, ctx.saved_tensors
    saved = [unpack_dual(tensor, level=0).primal for tensor in duals]
    count, varies = len(saved), ctx.varies
    present = [*[False] * len(opaque.devices), *(tangent is not None for tangent in tangents)]
    types = list(compress(opaque.types, varies))

    def function(*tensors: Tensor) -> Results:
        inputs, directions = split(tensors, [count])
        whole = _of_some(opaque, inputs, present)
        # A dual tensor cannot have elements that share memory.
        primals = tuple(tensor.contiguous() for tensor in compress(inputs, present))
        with within_any_dual_level():
            return torch.func.jvp(
                lambda *primals: _dense([*compress(whole(*primals), varies)], types),
                primals,
                tuple(directions),
            )[1]

    found = Opaque(function, types).apply(noise, *saved, *(t for t in tangents if t is not None))
    return spread(varies, found)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(opaque: Opaque, noise: Tensor | None, *tensors: Tensor) -> tuple[Any, ...]:
        if not binding.has_dispatch_mode():
            return tuple(opaque.run(tensors))
        key, is_random = register(opaque, repr(opaque.types)), bool(opaque.devices)
        operator = _random_operator if is_random else _operator
        return tuple(call_for_a_loop(operator, key, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Tensors) -> None:
        ctx.opaque, noise, *tensors = inputs
        results, states = split(outputs, [len(ctx.opaque.types)])
        ctx.varies = [
            t is not None and type.needs_grad for t, type in zip(results, ctx.opaque.types)
        ]
        ctx.varies += [False] * len(states)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[t for t, varies in zip(outputs, ctx.varies) if t is not None and not varies]
        )
        ctx.save_for_backward(noise, *states, *tensors)
        ctx.save_for_forward(noise, *states, *tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return None, None, *without_older_vmap(lambda *given: _pull_back(ctx, *given), gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
        # Torch has turned forward mode off, which would lose the tangents of an outer transform.
        with set_fwd_grad_enabled(True):
            return tuple(
                without_older_vmap(lambda *given: _push_forward(ctx, *given), tangents[2:])
            )

    @staticmethod
    def vmap(info: Any, dims: Dims, opaque: Opaque, noise: Tensor | None, *tensors: Tensor) -> Any:
        batch = Batch.of(info.batch_size, dims[1])
        size, randomness = batch.size, batch.randomness
        has_a_batch = [True] * len(opaque.types)  # A tracer cannot wait to see which have none.

        def function(marker: Tensor, *batches: Tensor) -> Results:
            present: list[bool] = []

            def on_elements(_: Tensor, *elements: Tensor) -> list[Tensor]:
                results = opaque.function(*elements)
                present.extend(result is not None for result in results)
                has_a_batch[:] = (t is None or is_batchedtensor(t) for t in results)
                return [torch.zeros(()), *compress(results, present)]  # type: ignore[list-item]

            found = torch.vmap(on_elements, (0, *dims[2:]), randomness=randomness)(marker, *batches)
            return spread(present, found[1:])

        batched = Opaque(
            function,
            [type.stacked(size) for type in opaque.types],
            opaque.devices,
            lambda present, wanted: (False, *opaque.reach(present, wanted[1:])),
        )
        results = list(batched.apply(noise, batch.marker(), *tensors))
        places: list[int | None] = [None] * len(results)
        for n, (result, flag) in enumerate(zip(results, has_a_batch)):
            if result is not None:
                is_shared = size > 0 and not flag and not binding.has_dispatch_mode()
                results[n], places[n] = (result[0], None) if is_shared else (result, 0)
        return tuple(results), tuple(places)


for _rule in (_Call.backward, _Call.jvp, _Call.vmap):
    never_compile_as_frame(_rule)
