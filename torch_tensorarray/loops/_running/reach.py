"""Leaves a loop's results and inputs without a gradient wherever the plain loop has none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._torch_private import statically_known_true
from .._compiler import Plan
from .._compiler.autodiff.lineage import Places, places
from .._compiler.ir.interface import Repeat


class Steps(NamedTuple):
    """How many a loop has taken. A graph may know only that there are some."""

    exactly: int | None
    least: int = 0

    @staticmethod
    def of(repeat: Repeat, control: Tensor, taken: Tensor | None) -> "Steps":
        """`taken` is the count of a while_loop, if it is real."""
        if repeat is not Repeat.COUNT:
            return Steps(None if taken is None or repeat is Repeat.IF else int(taken))
        if isinstance(length := control.shape[0], int):
            return Steps(length)
        return Steps(None, sum(statically_known_true(length >= n) for n in (1, 2)))


def _inputs_with_gradients(plan: Plan) -> Places:
    carries, xs, captured, elements = plan.signature[:4]
    return places(type.needs_grad for type in (*carries, *elements, *xs, *captured))


def results_without_gradients(plan: Plan, steps: Steps) -> list[int]:
    """Among the carries and the `ys`: those to which only the plan gives one."""
    if plan.loop.backward is None:
        return []
    (carries, ys, *_), arrays = plan.loop.outputs, len(plan.signature.elements)
    found = plan.traced.lineage.results_of(_inputs_with_gradients(plan), *steps)
    return [
        n
        for n, type in enumerate((*carries, *ys))
        if type.needs_grad and (n if n < len(carries) else n + arrays) not in found
    ]


def unreached_inputs(plan: Plan, gradients: Sequence[Any], steps: Steps) -> list[int]:
    """Among the loop's flat inputs, for these gradients of its flat outputs."""
    carries, xs, captured, arrays = map(len, plan.signature[:4])
    present = [
        gradient is not None for gradient in gradients[: carries + len(plan.loop.outputs.ys)]
    ]
    present[carries:carries] = [True] * arrays
    found = plan.traced.lineage.inputs_of(places(present), *steps)
    count = carries + xs + captured
    return [1 + n for n in range(count) if (n if n < carries else n + arrays) not in found]
