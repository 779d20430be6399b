"""Calls torch's `scan` and `while_loop` operators, within what they get right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._torch_private import scan_op, statically_known_true, while_loop_op
from .graphs import shares_memory

# From carries, inputs and constants to new carries and outputs. It edits and aliases nothing.
PureStep = Callable[[Any, Any, Any], tuple[list[Tensor], list[Tensor]]]

# Earlier versions of torch's scan give wrong gradients when the first carry needs none.
_SCAN_HAS_GRADIENTS = torch.__version__ >= "2.13"


def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Torch's loops refuse results that alias anything, or whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _first_carry(tensor: Tensor) -> Tensor:
    """A tracer remembers the value of `torch.tensor(0)`, and would use it at every step."""
    (tensor,) = fresh([tensor])
    if not statically_known_true(tensor.numel() == 1):
        return tensor
    true = torch.ones((), dtype=torch.bool, device=tensor.device)
    # ONNX Runtime has no `where` of bools.
    return tensor & true if tensor.dtype == torch.bool else torch.where(true, tensor, tensor)


def _apart(operands: Sequence[Any]) -> list[Any]:
    """They also refuse inputs that alias each other, and real tensors among the fake ones."""
    return [
        value.clone()
        if type(value) in (Tensor, Parameter) or shares_memory(value, operands[:position])
        else value
        for position, value in enumerate(operands)
    ]


def _refusing_backward(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Adds a zero that ATen cannot differentiate, so that backward raises instead of being wrong.

    The gradients of torch's while_loop are wrong if its first carry needs none, or at no steps.
    """
    return [t + t.flatten()[:0].sum() // 1 if t.is_floating_point() else t for t in tensors]


def while_loop(step: PureStep, carries: list[Tensor], constants: list[Any]) -> list[Tensor]:
    """Goes on while the first carry is true."""
    count = len(carries)

    def body(*operands: Any) -> tuple[Tensor, ...]:
        return tuple(step(operands[:count], [], operands[count:])[0])

    def goes_on(*operands: Any) -> Tensor:
        return operands[0].clone()

    starts = tuple(map(_first_carry, carries))
    return _refusing_backward(while_loop_op(goes_on, body, starts, tuple(_apart(constants))))


def _scan_by_while_loop(
    step: PureStep,
    carries: list[Tensor],
    xs: list[Tensor],
    constants: list[Any],
    ys: list[Tensor],
    first: int,
) -> tuple[list[Tensor], list[Tensor]]:
    count = len(carries)

    def body(state: Any, _: Any, operands: Any) -> tuple[list[Tensor], list[Tensor]]:
        t, carries, buffers = state[1], state[2:][:count], state[2:][count:]
        rows = [x.index_select(0, t.to(x.device))[0] for x in operands[: len(xs)]]
        carries, ys = step(carries, rows, operands[len(xs) :])
        buffers = [b.index_copy(0, t.to(b.device), y[None]) for b, y in zip(buffers, ys)]
        return [t[0] + 1 < operands[0].shape[0], t + 1, *carries, *buffers], []

    length, start = xs[0].shape[0], torch.full((1,), first, dtype=torch.int64, device="cpu")
    buffers = [torch.zeros((length, *y.shape), dtype=y.dtype, device=y.device) for y in ys]
    state = while_loop(body, [start[0] < length, start, *carries, *buffers], [*xs, *constants])[2:]
    return state[:count], state[count:]


def scan(
    step: PureStep,
    carries: list[Tensor],
    xs: list[Tensor],
    constants: list[Any],
    ys: list[Tensor],
    first: int,
    is_differentiable: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """`ys` are examples of a step's outputs, whose rows before step `first` are left zero."""
    xs = [x.contiguous() for x in xs]
    needs_gradients = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in (*carries, *xs, *constants)
    )
    # Export would rule out the lengths at which the rest of `xs` has one row or none.
    may_be_short = first > 0 and not statically_known_true(xs[0].shape[0] > first + 1)
    if may_be_short or (needs_gradients and not (_SCAN_HAS_GRADIENTS and is_differentiable)):
        return _scan_by_while_loop(step, carries, xs, constants, ys, first)
    count, x_count = len(carries), len(xs)

    def body(unused: Tensor, *operands: Any) -> list[Tensor]:
        rest = operands[count:]
        carries, ys = step(operands[:count], rest[:x_count], rest[x_count:])
        return [unused.clone(), *carries, *ys]

    starts = [torch.zeros(()), *map(_first_carry, carries)]  # It needs at least one carry.
    operands = _apart([*(x[first:] if first else x for x in xs), *constants])
    _, *results = scan_op(body, starts, operands[:x_count], tuple(operands[x_count:]))
    ys = results[count:]
    if first:
        ys = [torch.cat([y.new_zeros((first, *y.shape[1:])), y]) for y in ys]
    return results[:count], ys
