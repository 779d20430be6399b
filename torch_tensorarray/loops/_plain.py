"""The loops as ordinary Python, which defines what the other strategies must compute."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.pytree import TreeSpec, tree_unflatten
from ..tensor_array import TensorArray
from ._segments import segment_length, segment_lengths
from ._trees import Tree, flatten

ScanStep = Callable[[Tree, Tree], tuple[Tree, Tree]]
Body = Callable[[Tree], Tree]
Condition = Callable[[Tree], Tensor | bool]

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
# Before the rest of a loop is rolled. A carry such as the last two values settles at the second.
MOST_PLAIN_STEPS = 2


def step_result(result: object) -> tuple[Tree, Tree]:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            f"scan: invalid argument: step must return (carry, y), got a {type(result).__name__}"
        )
    return result[0], result[1]


def output_leaves(y: Tree) -> tuple[list[Any], TreeSpec]:
    leaves, structure = flatten(y)
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor) and type(leaf) not in NUMBER_DTYPES:
            raise TypeError(
                f"scan: invalid argument: y holds a {type(leaf).__name__}, not a tensor or a number"
            )
    return leaves, structure


def as_row(y: Any, like: Tensor | None = None) -> Tensor:
    """A number takes the type of the other steps' tensors, as it would in arithmetic with them."""
    if type(y) not in NUMBER_DTYPES:
        return y
    if like is None:
        return torch.full((), y, dtype=NUMBER_DTYPES[type(y)], device="cpu")
    return torch.full(like.shape, y, dtype=torch.result_type(like, y), device=like.device)


def condition(result: object) -> Tensor | bool:
    if isinstance(result, Tensor) and result.dtype == torch.bool and result.numel() == 1:
        return result.reshape(())
    if not isinstance(result, (bool, torch.SymBool)):
        raise TypeError(
            "while_loop: invalid argument: cond must return a bool, or a bool tensor with one "
            "element; reduce it with any() or all()"
        )
    return result  # type: ignore[return-value]


def _stacked(values: Any) -> Tensor | None:
    if all(value is None for value in values):
        return None
    like = next((value for value in values if isinstance(value, Tensor)), None)
    if like is None and all(value is not None for value in values):
        like = as_row(sum(values) if any(type(v) is not bool for v in values) else False)
    values = [as_row(value, like) for value in values]
    first = values[0]
    if any(v is None or v.shape != first.shape or v.dtype != first.dtype for v in values):
        raise ValueError("scan: shape mismatch: y must have the same shape and dtype at every step")
    return torch.stack(values)


def _again_in_backward(segment: Callable[[Tree], Tree], carry: Tree) -> Tree:
    if any(isinstance(leaf, TensorArray) for leaf in flatten(carry)[0]):
        raise ValueError(
            "invalid argument: a plain loop with a TensorArray in its carry takes no checkpoint, "
            "since backward would use the array again; pass compile=True"
        )
    from torch.utils.checkpoint import checkpoint

    leaves, structure = flatten(carry)  # A step may edit the containers that it is given.
    return checkpoint(
        lambda *leaves: segment(tree_unflatten(leaves, structure)), *leaves, use_reentrant=False
    )


def scan(
    step: ScanStep, carry: Tree, xs: Tree, length: int, reverse: bool, checkpoint: int = False
) -> tuple[Tree, Tree]:
    leaves, x_structure = flatten(xs)
    rows = [None if x is None else x.unbind() for x in leaves]  # x[t] has a quadratic backward.
    order = range(length - 1, -1, -1) if reverse else range(length)

    def take(times: range, carry: Tree) -> tuple[Tree, list[Any]]:
        ys = []
        for t in times:
            x = tree_unflatten([None if row is None else row[t] for row in rows], x_structure)
            carry, y = step_result(step(carry, x))
            ys.append(output_leaves(y))
        return carry, ys

    if checkpoint:
        ys, steps = [], segment_length(checkpoint, length)
        for first in range(0, length, steps):
            carry, more = _again_in_backward(
                functools.partial(take, order[first : first + steps]), carry
            )
            ys += more
    else:
        carry, ys = take(order, carry)
    outputs, y_structure = [leaves for leaves, _ in ys], ys[0][1]
    if any(structure != y_structure for _, structure in ys):
        raise ValueError("scan: invalid argument: y must have the same structure at every step")
    columns = zip(*(outputs[::-1] if reverse else outputs))
    return carry, tree_unflatten([_stacked(column) for column in columns], y_structure)


def while_loop(
    cond: Condition, body: Body, carry: Tree, max_steps: int | None, checkpoint: int
) -> Tree:
    def take(most: int | None, carry: Tree) -> tuple[Tree, bool]:
        """Also returns whether the condition still holds."""
        steps = 0
        while most is None or steps < most:
            carry, steps = body(carry), steps + 1
            if not condition(cond(carry)):
                return carry, False
        return carry, True

    if not condition(cond(carry)):
        return carry
    if not checkpoint:
        return take(max_steps, carry)[0]
    left = math.inf if max_steps is None else max_steps
    for steps in segment_lengths(checkpoint):
        carry, goes_on = _again_in_backward(functools.partial(take, int(min(steps, left))), carry)
        left -= steps
        if not goes_on or left <= 0:
            break
    return carry
