"""The loop and its backward as operators, so that autograd and an outer compile see one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import never_compile_as_frame
from .._compiler import Plan, find_plan
from .._compiler.ir.interface import Block, Inputs, split
from .._compiler.ir.steps import LoweredLoop
from .._compiler.ir.values import Type
from . import growing, outer_graphs, passes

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


def _as_planned(element: Type, block: Block) -> Block:
    """With the elements' type, and a state for each row. Only an unwritten one has another."""
    values, cells, lengths = block
    types = Block.types(element, cells.shape[0])
    if values.dtype != element.dtype or values.shape[1:] != element.shape:
        values = values.new_zeros(types.values.shape, dtype=element.dtype)
    if lengths.shape[0] == 0:  # Elements without rows have no states of their own.
        cells, lengths = cells.new_zeros(types.cells.shape), lengths.new_zeros(1)
    cells, lengths = cells.expand(types.cells.shape), lengths.expand(types.lengths.shape)
    return Block(*(tensor.to(element.device) for tensor in (values, cells, lengths)))


def run_loop(plan: Plan, inputs: Inputs, parts: Sequence[growing.Part] = ()) -> Sequence[Tensor]:
    """Returns the carries, the `ys` and the blocks."""
    loop = plan.loop
    if loop.backward is None and not inputs.blocks and not binding.has_dispatch_mode():
        return passes.run(plan, None, inputs.flat())
    # Under no_grad, a step may have turned gradients on.
    with torch.set_grad_enabled(loop.backward is not None):
        if inputs.blocks:
            symbols = dict(zip(loop.symbols, passes.sizes_of(loop, inputs.flat())))
            elements = [element.with_values(symbols) for element in plan.signature.elements]
            inputs = inputs._replace(blocks=list(map(_as_planned, elements, inputs.blocks)))
        outputs = _Loop.apply(plan, parts, *inputs.flat())
    return outputs[: len(outputs) - len(loop.outputs.kept)]


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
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
_loop_backward = _operator(
    "loop_backward(str key, Tensor?[] inputs, Tensor[] kept, Tensor?[] gradients) -> Tensor[]",
    _backward,
    _fake_backward,
)


def _forward_as_operator(plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
    operator = _random_loop if plan.loop.random_states else _loop
    # An empty tensor is never merged with another, so neither are two loops that draw numbers.
    outputs = operator(plan.key, inputs, torch.empty(0, device="cpu"))
    if operator is _random_loop:
        outer_graphs.keep_random_numbers(operator, outputs)
    return outputs


def _with_array_gradients(loop: LoweredLoop, inputs: Any, flat: list[Any]) -> list[Any]:
    """The steps read an array's gradient, so it has to be there."""
    gradients, symbols = (
        loop.outputs.like(flat),
        dict(zip(loop.symbols, passes.sizes_of(loop, inputs))),
    )
    blocks = [
        Block(types.values.empty(symbols).zero_(), None, None)
        if block.values is None and types.values.needs_grad
        else block
        for block, types in zip(gradients.blocks, loop.outputs.blocks)
    ]
    return gradients._replace(blocks=blocks).flat()


class _Loop(torch.autograd.Function):
    """Only a tracer or another mode needs to see the operators. Calling one takes a while."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, parts: Any, *inputs: Any) -> tuple[Tensor, ...]:
        loop, is_watched = plan.loop, binding.has_dispatch_mode()
        if parts:
            ctx.shapes = [tensor.shape for tensor in inputs]
            grown = growing.run(plan, Inputs.of(plan.signature, inputs), parts)
            inputs, outputs = (tensors.flat() for tensors in grown)  # type: ignore[assignment]
        elif is_watched:
            outputs = _forward_as_operator(plan, inputs)
        else:
            outputs = passes.run(plan, None, inputs)
        ctx.mark_non_differentiable(
            *[t for t, type in zip(outputs, loop.output_types) if not type.needs_grad]
        )
        if loop.backward is not None:
            ctx.plan = plan
            ctx.set_materialize_grads(False)
            # What the plain loop would not have saved is copied. Its owner is free to refill it,
            # also in ways that autograd cannot see, as through NumPy.
            needed = [
                (tensor if is_safe else tensor.clone()) if is_read else None
                for tensor, is_read, is_safe in zip(
                    inputs, plan.backward_step().reads, loop.saved_by_autograd
                )
            ]
            ctx.save_for_backward(*needed, *outputs[len(outputs) - len(loop.outputs.kept) :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A rolled loop has no double backward (create_graph=True); use compile=False"
            )
        plan: Plan = ctx.plan
        step, gradients = (
            plan.backward_step(given),
            [None if g is None else g.to_dense() for g in given],
        )
        inputs, kept = split(ctx.saved_tensors, [len(step.reads)])
        if plan.signature.elements:
            gradients = _with_array_gradients(plan.loop, inputs, gradients)
        if binding.has_dispatch_mode():
            results = iter(_loop_backward(plan.key, inputs, kept, gradients))
        else:
            results = iter(passes.run(plan, step, [*inputs, *kept, *gradients]))
        spread = [next(results) if flag else None for flag in step.has_gradient]
        for position, shape in enumerate(getattr(ctx, "shapes", ())):
            if (gradient := spread[position]) is not None and gradient.shape != shape:
                spread[position] = growing.resized(gradient, shape[0])
        return None, None, *spread


never_compile_as_frame(_Loop.backward)
