"""The loop and its backward as operators, so that an outer compile sees one node for each."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from .._compiler import Plan, find_plan
from .._compiler.ir.steps import BackwardStep
from .._library import define
from . import generators, outer_graphs, passes


def _fake_results(plan: Plan, step: BackwardStep | None, inputs: Sequence[Any]) -> list[Tensor]:
    types = passes.sized(plan.loop, plan.loop.result_types(step), inputs)
    return outer_graphs.keep_with_graph(plan, [type.empty() for type in types])


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    if any(map(binding.has_tangent, inputs)):
        raise RuntimeError(
            "A rolled loop in a compiled graph was given a dual tensor, whose tangent it would "
            "lose; use torch.func.jvp, or call the loop outside torch.compile"
        )
    plan = find_plan(key)
    run = functools.partial(passes.run, plan, None, inputs)
    return generators.undisturbed(run) if plan.loop.takes_a_generator else run()


def _fake_forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    return _fake_results(find_plan(key), None, inputs)


def _backward(key: str, inputs: Sequence[Any], kept: Sequence[Any], gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    return passes.run(plan, plan.backward_step(gradients), [*inputs, *kept, *gradients])


def _fake_backward(key: str, inputs: Sequence[Any], kept: Any, gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    return _fake_results(plan, plan.backward_step(gradients), inputs)


LOOP_SCHEMA = "(str key, Tensor[] inputs, Tensor unique) -> Tensor[]"
_loop = define(f"loop{LOOP_SCHEMA}", _forward, _fake_forward)
_random_loop = define(f"random_loop{LOOP_SCHEMA}", _forward, _fake_forward, is_random=True)
loop_backward = define(
    "loop_backward(str key, Tensor?[] inputs, Tensor[] kept, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_backward,
)


def call_for_a_loop(
    operator: Any, key: str, inputs: Sequence[Tensor], after: Tensor | None = None
) -> list[Tensor]:
    """A compiler cannot move the call in front of whatever makes `after`."""
    # An empty tensor is never merged with another, so neither are two loops that draw numbers.
    unique = torch.empty(0, device="cpu") if after is None else after.reshape(-1)[:0]
    outputs = operator(key, inputs, unique)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        outer_graphs.keep_random_numbers(operator, outputs)
    return outputs


def forward_as_operator(
    plan: Plan, inputs: Sequence[Tensor], after: Tensor | None = None
) -> list[Tensor]:
    operator = _random_loop if plan.loop.random_states else _loop
    return call_for_a_loop(operator, plan.key, inputs, after)
