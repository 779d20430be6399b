"""The loop and its backward as operators, so that an outer compile sees one node for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import never_compile_as_frame
from .._compiler import Plan, find_plan
from . import outer_graphs, passes

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")


def _operator(schema: str, function: Any, fake: Any, *tags: torch.Tag) -> Any:
    """As torch.library.custom_op, whose handling of lists would cost as much as a short loop."""
    # It runs Python, and may wait for the device.
    name = _library.define(schema, tags=[torch.Tag.cudagraph_unsafe, *tags])
    never_compile_as_frame(function)
    _library.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops._tensorarray_internal, name).default
    torch.library.register_fake(
        operator,
        lambda key, *rest: outer_graphs.keep_with_graph(find_plan(key), fake(key, *rest)),
        lib=_library,
    )
    return operator


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    if any(map(binding.has_tangent, inputs)):
        raise RuntimeError(
            "A rolled loop in a compiled graph was given a dual tensor, whose tangent it would "
            "lose; use torch.func.jvp, or call the loop outside torch.compile"
        )
    return passes.run(find_plan(key), None, inputs)


def _fake_forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    loop = find_plan(key).loop
    return passes.allocate(loop, loop.result_types(None), passes.sizes_of(loop, inputs))


def _backward(key: str, inputs: Sequence[Any], kept: Sequence[Any], gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    return passes.run(plan, plan.backward_step(gradients), [*inputs, *kept, *gradients])


def _fake_backward(key: str, inputs: Sequence[Any], kept: Any, gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    types = plan.loop.result_types(plan.backward_step(gradients))
    return passes.allocate(plan.loop, types, passes.sizes_of(plan.loop, inputs))


_LOOP_SCHEMA = "(str key, Tensor[] inputs, Tensor unique) -> Tensor[]"
_loop = _operator(f"loop{_LOOP_SCHEMA}", _forward, _fake_forward)
_random_loop = _operator(
    f"random_loop{_LOOP_SCHEMA}", _forward, _fake_forward, torch.Tag.nondeterministic_seeded
)
loop_backward = _operator(
    "loop_backward(str key, Tensor?[] inputs, Tensor[] kept, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_backward,
)


def forward_as_operator(
    plan: Plan, inputs: Sequence[Tensor], after: Tensor | None = None
) -> list[Tensor]:
    """A compiler cannot move the call in front of whatever makes `after`."""
    operator = _random_loop if plan.loop.random_states else _loop
    # An empty tensor is never merged with another, so neither are two loops that draw numbers.
    unique = torch.empty(0, device="cpu") if after is None else after.reshape(-1)[:0]
    outputs = operator(plan.key, inputs, unique)
    if operator is _random_loop:
        outer_graphs.keep_random_numbers(operator, outputs)
    return outputs
