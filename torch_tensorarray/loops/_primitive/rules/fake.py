"""The loop and its backward pass as operators, so that a tracer sees one node for each."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ...._native import binding
from ..._compiler import Plan, find_plan
from ..._compiler.ir.steps import BackwardStep
from ..._runtime import generators, passes
from ..._step import Purpose, purpose, split
from ..._step.groups import Tensors
from ..._step.library import define
from .. import outer_graphs
from ..outer_graphs import LOOP_SCHEMA
from ..table import RULES, Gradients


def _fake_results(plan: Plan, step: BackwardStep | None, inputs: Gradients) -> list[Tensor]:
    types = passes.sized(plan.loop, plan.loop.result_types(step), inputs)
    return outer_graphs.keep_with_graph(plan, [type.empty() for type in types])


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    if any(map(binding.has_tangent, inputs)):
        raise RuntimeError(
            "A rolled loop in a compiled graph was given a dual tensor, whose tangent it would "
            "lose; use torch.func.jvp, or call the loop outside torch.compile"
        )
    plan = find_plan(key)
    run = functools.partial(RULES.impl, plan, None, inputs, True)
    return generators.undisturbed(run) if plan.loop.takes_a_generator else run()


def _fake_forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    return _fake_results(find_plan(key), None, inputs)


def _backward(
    key: str, inputs: Gradients, residuals: Tensors, gradients: Gradients
) -> list[Tensor]:
    plan = find_plan(key)
    return RULES.impl(plan, plan.backward_step(gradients), [*inputs, *residuals, *gradients], True)


def _fake_backward(
    key: str, inputs: Gradients, residuals: Gradients, gradients: Gradients
) -> list[Tensor]:
    plan = find_plan(key)
    return _fake_results(plan, plan.backward_step(gradients), inputs)


_loop = define(f"loop{LOOP_SCHEMA}", _forward, _fake_forward)
_random_loop = define(f"random_loop{LOOP_SCHEMA}", _forward, _fake_forward, is_random=True)
_loop_backward = define(
    "loop_backward(str key, Tensor?[] inputs, Tensor[] residuals, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_backward,
)


def rule(
    plan: Plan, step: BackwardStep | None, operands: Gradients, after: Tensor | None
) -> list[Tensor]:
    if step is not None:
        counts = len(plan.loop.input_types), len(plan.loop.outputs.residuals)
        return _loop_backward(plan.key, *split(operands, counts))
    if purpose() is Purpose.NONE:
        plan.program()  # If that fails, the graph can still get another plan.
    operator = _random_loop if plan.loop.random_states else _loop
    return outer_graphs.call_for_a_loop(operator, plan.key, operands, after)
