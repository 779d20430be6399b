"""The loop and its backward as operators, so that autograd and an outer compile see one node."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import never_compile_as_frame
from .._compiler import Plan, find_plan
from .._compiler.ir.instructions import Program
from .._compiler.ir.interface import Block, Inputs, Repeat, split
from .._compiler.ir.steps import BackwardStep, LoweredLoop
from .._compiler.ir.values import Type
from .._errors import too_large
from . import cuda_graphs, outer_graphs
from .loading import Executable

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")


def _operator(schema: str, function: Any, fake: Any, *tags: torch.Tag) -> Any:
    """As torch.library.custom_op, whose handling of lists would cost as much as a short loop."""
    # It runs Python, which may wait for the device or capture a graph of its own.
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


_executables: "weakref.WeakKeyDictionary[Program, Executable]" = weakref.WeakKeyDictionary()


def _load(program: Program) -> Executable:
    if program not in _executables:
        _executables[program] = Executable(cuda_graphs.with_graphs(program))
    return _executables[program]


def _as_planned(element: Type, block: Block) -> Block:
    """With the elements' type, and a state for each row. Another type means that it is unwritten."""
    values, cells, lengths = block
    types = Block.types(element, cells.shape[0])
    if values.dtype != element.dtype or values.shape[1:] != element.shape:
        values = values.new_zeros(types.values.shape, dtype=element.dtype)
    cells, lengths = cells.expand(types.cells.shape), lengths.expand(types.lengths.shape)
    return Block(*(tensor.to(element.device) for tensor in (values, cells, lengths)))


def run_loop(plan: Plan, inputs: Inputs) -> list[Tensor]:
    """Returns the carries, the `ys` and the blocks."""
    # Under no_grad, a step may have turned gradients on.
    with torch.set_grad_enabled(plan.loop.backward is not None):
        blocks = list(map(_as_planned, plan.signature.elements, inputs.blocks))
        outputs = _Loop.apply(plan, *inputs._replace(blocks=blocks).flat())
    return list(outputs[: len(outputs) - len(plan.loop.outputs.kept)])


def _sizes(loop: LoweredLoop, inputs: Sequence[Any]) -> list[Any]:
    """The values of the loop's symbols."""
    control, *_, blocks = Inputs.of(loop.signature, inputs)
    steps = control.shape[0] if loop.signature.repeat is Repeat.COUNT else 0
    return [steps, *(block.cells.shape[0] for block in blocks)]


def _allocate(loop: LoweredLoop, types: Sequence[Type], sizes: list[Any]) -> list[Tensor]:
    symbols = dict(zip(loop.symbols, sizes))
    try:
        return [type.empty(symbols) for type in types]
    except RuntimeError as error:
        raise too_large(error, sizes[0]) from None


def _gradient_types(loop: LoweredLoop, step: BackwardStep) -> list[Type]:
    return [type for type, flag in zip(loop.inputs.flat(), step.has_gradient.flat()) if flag]


def _run(
    plan: Plan, step: BackwardStep | None, types: Sequence[Type], *operands: Sequence[Any]
) -> list[Tensor]:
    executable, sizes = _load(plan.program(step)), _sizes(plan.loop, operands[0])
    results = _allocate(plan.loop, types, sizes)
    binding.prepare_to_fill(results)
    executable.run([tensor for group in (*operands, results) for tensor in group], sizes)
    return results


def _forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    plan = find_plan(key)
    return _run(plan, None, plan.loop.outputs.flat(), inputs)


def _fake_forward(key: str, inputs: Sequence[Tensor], unique: Tensor) -> list[Tensor]:
    loop = find_plan(key).loop
    return _allocate(loop, loop.outputs.flat(), _sizes(loop, inputs))


def _backward(
    key: str,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    plan = find_plan(key)
    step = plan.backward_step(gradients)
    return _run(plan, step, _gradient_types(plan.loop, step), inputs, kept, gradients)


def _fake_backward(key: str, inputs: Sequence[Any], kept: Any, gradients: Any) -> list[Tensor]:
    plan = find_plan(key)
    types = _gradient_types(plan.loop, plan.backward_step(gradients))
    return _allocate(plan.loop, types, _sizes(plan.loop, inputs))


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


def _inputs_for_backward(plan: Plan, flat: Sequence[Tensor]) -> list[Tensor | None]:
    """With copies of those that backward reads, but the plain loop would not have saved.

    Their owner is free to refill them, also in ways that autograd cannot see, as through NumPy.
    """
    reads = plan.backward_step().reads.flat()
    inputs = Inputs.of(plan.signature, [t if flag else None for t, flag in zip(flat, reads)])
    captured = [
        tensor if tensor is None or is_saved else tensor.clone()
        for tensor, is_saved in zip(inputs.captured, plan.loop.saved_by_autograd)
    ]
    carries = [None if carry is None else carry.clone() for carry in inputs.carries]
    return inputs._replace(carries=carries, captured=captured).flat()


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        # An empty tensor is never merged with another, so neither are two loops that draw numbers.
        operator = _random_loop if plan.loop.random_states else _loop
        outputs = operator(plan.key, inputs, torch.empty(0, device="cpu"))
        if operator is _random_loop:
            outer_graphs.keep_random_numbers(operator, outputs)
        types = plan.loop.outputs
        ctx.mark_non_differentiable(
            *[t for t, type in zip(outputs, types.flat()) if not type.needs_grad]
        )
        if plan.loop.backward is not None:
            ctx.plan = plan
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*_inputs_for_backward(plan, inputs), *types.like(outputs).kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *flat: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A rolled loop has no double backward (create_graph=True); use compile=False"
            )
        loop: LoweredLoop = ctx.plan.loop
        has_gradient = ctx.plan.backward_step(flat).has_gradient.flat()
        inputs, kept = split(ctx.saved_tensors, [len(has_gradient)])
        gradients = loop.outputs.like([None if g is None else g.to_dense() for g in flat])
        if gradients.blocks:  # The steps read an array's gradient, so it has to be there.
            symbols = dict(zip(loop.symbols, _sizes(loop, inputs)))
            blocks = [
                Block(types.values.empty(symbols).zero_(), None, None)
                if block.values is None and types.values.needs_grad
                else block
                for block, types in zip(gradients.blocks, loop.outputs.blocks)
            ]
            gradients = gradients._replace(blocks=blocks)
        results = iter(_loop_backward(ctx.plan.key, inputs, kept, gradients.flat()))
        return None, *(next(results) if flag else None for flag in has_gradient)


never_compile_as_frame(_Loop.backward)
