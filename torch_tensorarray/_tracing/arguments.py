"""Indices and values, as csrc/array/arguments.cpp and _native/values.py take them."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._native.values import holds_tensor
from .._torch.script import is_tracing
from . import tracer

MAX_SLOTS = 2**26

Index = int | Tensor  # A tensor has one int64, which is known only when the graph runs.
# Some slots, each known while tracing, or else all in a one-dimensional int64 tensor.
Slots = list[int] | Tensor


def _integer_tensor(call: str, what: str, tensor: Tensor, is_list: bool) -> Tensor:
    is_integer = not (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    )
    if not is_integer or (tensor.dim() != 1 if is_list else tensor.numel() != 1):
        wanted = "a list of integers" if is_list else "one integer"
        raise TypeError(
            f"{call}invalid argument: {what} must be {wanted}, "
            f"got a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor.to(torch.int64, copy=True)  # The caller may go on to step it in place.


def integer(call: str, what: str, value: object) -> Any:
    """An int, or a 0-d int64 tensor."""
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    if isinstance(value, Tensor):
        return _integer_tensor(call, what, value, is_list=False).reshape(())
    if isinstance(value, (np.generic, np.ndarray)):
        if torch.compiler.is_dynamo_compiling():  # It holds NumPy's values in tensors.
            return integer(call, what, torch.as_tensor(value))
        return integer(call, what, value.item() if value.ndim == 0 else None)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(
            f"{call}invalid argument: {what} must be an integer, got a {type(value).__name__}"
        )
    return operator.index(value)


def integers(call: str, what: str, values: Any) -> Slots:
    if isinstance(values, np.ndarray):
        values = (
            torch.as_tensor(values) if torch.compiler.is_dynamo_compiling() else values.tolist()
        )
    if isinstance(values, Tensor):
        return _integer_tensor(call, what, values, is_list=True)
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(
            f"{call}invalid argument: {what} must be a list of integers, "
            f"got a {type(values).__name__}"
        )
    items = [integer(call, f"each of {what}", value) for value in values]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not tensors:
        return items
    zero = torch.zeros_like(tensors[0])
    return torch.stack([zero + item for item in items])


def mask(call: str, value: object) -> Tensor:
    value = torch.as_tensor(value).clone()
    if value.dtype != torch.bool:
        raise TypeError(f"{call}invalid argument: mask must be a dense bool tensor")
    return value


def flag(call: str, value: object) -> bool | Tensor:
    """A bool, or a 0-d bool tensor."""
    if isinstance(value, (np.bool_, np.ndarray)) and value.ndim == 0:
        value = torch.as_tensor(value)
    if isinstance(value, Tensor) and value.dtype == torch.bool and value.numel() == 1:
        return value.reshape(()).clone()
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(
            f"{call}invalid argument: mask must be a bool, or a bool tensor with one element; "
            "write_rows takes one for each row"
        )
    return bool(value)


def known(call: str, what: str, value: object) -> Any:
    """`value`, which decides a shape, and so cannot be left to run time."""
    if not isinstance(value, Tensor):
        return value
    if torch.compiler.is_dynamo_compiling() or not is_tracing():
        tracer.refuse(f"{call}a graph needs {what} as Python ints, not as a tensor")
    # Under jit.trace every length of a tensor is itself a tensor.
    fixed = value.tolist()
    tracer.require(
        value == torch.tensor(fixed), f"{call}length mismatch: traced for {what} {fixed}"
    )
    return fixed


def check_not_too_large(call: str, what: str, number: int, limit: int) -> None:
    if number > limit:
        raise (IndexError if what == "index" else ValueError)(
            f"{call}{what} {number} is too large; an array holds at most {MAX_SLOTS} slots"
        )


def wrap_dim(call: str, dim: object, rank: int) -> int:
    dim = known(call, "dim", integer(call, "dim", dim))
    if not -rank <= dim < rank:
        raise IndexError(f"{call}dim {dim} is out of range; expected {-rank} to {rank - 1}")
    return dim + rank if dim < 0 else dim


def from_python(
    call: str, value: object, dtype: torch.dtype | None, device: torch.device | None
) -> Tensor:
    if holds_tensor(value) or value is None or isinstance(value, str):
        raise TypeError(
            f"{call}invalid argument: the value must be a tensor, a number, a list of numbers or "
            "a NumPy array"
        )
    natural = torch.as_tensor(value, device=device)
    if dtype is None:
        return natural.clone()
    kinds = [
        (d != torch.bool) + d.is_floating_point + 2 * d.is_complex for d in (natural.dtype, dtype)
    ]
    if natural.numel() > 0 and kinds[0] > kinds[1]:
        raise TypeError(
            f"{call}dtype mismatch: the array holds {dtype}, got {natural.dtype} values"
        )
    if dtype.is_floating_point or dtype.is_complex:
        return torch.as_tensor(value, dtype=dtype, device=device).clone()
    element = natural.to(dtype, copy=True)
    tracer.require(element == natural, f"{call}dtype mismatch: the value does not fit in {dtype}")
    return element
