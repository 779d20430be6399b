"""The `ys` of a plain scan of no steps, whose carry need not be fit to roll."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._tracing import carried
from . import _carry, _rolled
from ._capture import Request, capture, origin_of, remember
from ._compiler.ir.values import Type
from ._plain import ScanStep
from ._trees import Tree, map_leaves


class _NoSteps(torch.autograd.Function):
    """Stacks no elements of that type. The sources get zero gradients, as from a rolled loop."""

    @staticmethod
    def forward(type: Type, *sources: Tensor) -> Tensor:
        return type.stacked(0).empty()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.type, *ctx.sources = inputs

    @staticmethod
    def jvp(ctx: Any, *_: object) -> Tensor:
        return ctx.type.stacked(0).empty()

    @staticmethod
    def vmap(info: Any, dims: Any, type: Type, *sources: Tensor) -> tuple[Tensor, None]:
        return _NoSteps.apply(type, *sources), None

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *map(torch.zeros_like, ctx.sources)


def outputs(step: ScanStep, init: Tree, xs: Tree) -> Tree:
    if is_dynamo_compiling():
        return _rolled.scan(step, init, xs, 0, reverse=False)[1]
    carry_layout, x_layout = _carry.Layout(init, allows_constants=True), _carry.Layout(xs)
    (carries, arrays), (inputs, _) = carry_layout.take_apart(init), x_layout.take_apart(xs)
    descriptions = [carried.describe(array._core) for array in arrays]
    request = Request(carry_layout, x_layout, descriptions, origin_of(step), checks_carry=False)
    remember(request, carries, inputs, None)
    loop, _, closure, ys, *_ = capture(step, request)
    assert ys is not None
    sources = [
        t for t in (*carries, *inputs, *closure) if isinstance(t, Tensor) and t.requires_grad
    ]
    if arrays:  # Their elements may need gradients too.
        sources.append(torch.empty(0, requires_grad=True))

    def stacked(y: Tensor) -> Tensor:
        return _NoSteps.apply(Type.of(y), *(sources if y.requires_grad else []))

    return map_leaves(stacked, ys.among(loop.example_results()))
