"""The loops as ordinary Python, which defines what the other strategies must compute."""

from typing import Any

import torch
from torch import Tensor

from .._torch_private import tree_unflatten
from ._trees import flatten


def step_result(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            f"scan: invalid argument: step must return (carry, y), got a {type(result).__name__}"
        )
    return result[0], result[1]


def output_leaves(y: Any) -> tuple[list[Tensor | None], Any]:
    leaves, structure = flatten(y)
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                f"scan: invalid argument: y holds a {type(leaf).__name__}, not a tensor"
            )
    return leaves, structure


def condition(result: Any) -> Tensor | bool:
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
    first = values[0]
    if any(v is None or v.shape != first.shape or v.dtype != first.dtype for v in values):
        raise ValueError("scan: shape mismatch: y must have the same shape and dtype at every step")
    return torch.stack(values)


def scan(step: Any, carry: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    leaves, x_structure = flatten(xs)
    rows = [None if x is None else x.unbind() for x in leaves]  # x[t] has a quadratic backward.
    outputs, y_structure = [], None
    for t in reversed(range(length)) if reverse else range(length):
        x = tree_unflatten([None if row is None else row[t] for row in rows], x_structure)
        carry, y = step_result(step(carry, x))
        y_leaves, structure = output_leaves(y)
        if y_structure is not None and structure != y_structure:
            raise ValueError("scan: invalid argument: y must have the same structure at every step")
        y_structure = structure
        outputs.append(y_leaves)
    assert y_structure is not None
    columns = zip(*(outputs[::-1] if reverse else outputs))
    return carry, tree_unflatten([_stacked(column) for column in columns], y_structure)


def while_loop(cond: Any, body: Any, carry: Any, max_steps: int | None) -> Any:
    steps = 0
    while condition(cond(carry)) and (max_steps is None or steps < max_steps):
        carry = body(carry)
        steps += 1
    return carry
