"""Lets a step index with a 0-d tensor such as a counter."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._errors import CANNOT_ROLL
from ..._step.checks import require
from .prefixes import stretch
from .views import Place, copy_rows, pick, put
from .windows import VARYING, as_counter, window_length

_FAR_OUTSIDE = 2**40  # An index at which a read raises.


def is_scalar_index(part: object) -> bool:
    return isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64)


def _is_everything(part: object) -> bool:
    if isinstance(part, slice):
        return all(isinstance(n, NoneType) for n in (part.start, part.stop, part.step))
    return isinstance(part, EllipsisType)


def _dimensions(part: object) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return int(not isinstance(part, (NoneType, EllipsisType, bool)))


def at_counters(tensor: Tensor, key: object) -> tuple[Place, tuple[Any, ...]]:
    """Where `key` has 0-d tensors or slices at them, and what it takes of that part in turn."""
    parts = key if isinstance(key, tuple) else (key,)
    left_out = tensor.dim() - sum([_dimensions(part) for part in parts])
    if left_out < 0:  # Torch has the error for that.
        return [], parts
    place: Place = []
    rest, dim = [], 0
    for part in parts:
        if isinstance(part, np.ndarray) and part.ndim == 0:  # As Dynamo has a NumPy scalar.
            part = torch.as_tensor(part)
        if is_scalar_index(part):
            place.append((dim, part, None))
        elif length := window_length(part):
            start = as_counter(part.start)
            # In a slice, an end of 0 is the start and not the end.
            start = torch.where((start < 0) & (start + length >= 0), _FAR_OUTSIDE, start)
            place.append((dim, start, length))
            rest.append(slice(None, None, part.step))
        else:
            rest.append(part)
        dim += left_out if isinstance(part, EllipsisType) else _dimensions(part)
    return place, tuple(rest)


def _position(bound: Any, size: int) -> Tensor:
    position = as_counter(bound)
    return torch.where(position < 0, position + size, position).clamp(0, size)


def get(tensor: Tensor, key: object) -> Tensor | None:
    """`tensor[key]`, or None if that key has no 0-d tensor."""
    if isinstance(key, int):  # Dynamo is slow to trace the rest.
        return None
    place, rest = at_counters(tensor, key)
    varying = [n for n, part in enumerate(rest) if window_length(part) == VARYING]
    if not (place or varying):
        return None
    tensor, parts = pick(tensor, place) if place else tensor, list(rest)
    for n in varying:
        after = sum([_dimensions(part) for part in parts[n:]])
        has_dots = any(isinstance(part, EllipsisType) for part in parts[:n])
        dim = tensor.dim() - after if has_dots else sum([_dimensions(part) for part in parts[:n]])
        size, part = tensor.shape[dim], parts[n]
        start = _position(0 if isinstance(part.start, NoneType) else part.start, size)
        stop = _position(size if isinstance(part.stop, NoneType) else part.stop, size)
        tensor = stretch(
            tensor, dim, start.to(tensor.device), (stop - start).clamp(min=0).to(tensor.device)
        )
        parts[n] = slice(None, None, part.step)
    return tensor if all(_is_everything(part) for part in parts) else tensor[tuple(parts)]


def bincount(values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """For values that are all below `minlength`, so that its shape is known."""
    if values.dim() != 1 or values.is_floating_point():
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    require(values >= 0, "RuntimeError", "bincount only supports 1-d non-negative integral inputs.")
    require(values < minlength, "RuntimeError", f"{CANNOT_ROLL}bincount outgrows its minlength")
    added = torch.ones_like(values, dtype=torch.int64) if weights is None else weights
    added = added if weights is None or added.dtype == torch.float32 else added.double()
    return added.new_zeros(minlength).index_add(0, values.long().clamp(0, minlength - 1), added)


def assign(tensor: Tensor, key: Any, value: Any) -> None:
    """`tensor[key] = value`. Torch would turn a 0-d tensor in the key into a Python int."""
    place, rest = at_counters(tensor, key) if isinstance(tensor, Tensor) else ([], ())
    if not place:
        tensor[key] = value
        return
    part = copy_rows(tensor, place)
    if all(_is_everything(other) for other in rest):
        part = torch.empty_like(part)  # Then neither pass has to read what it replaces.
    part[rest or ...] = value
    put(tensor, place, part)


def narrow(tensor: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    start = torch.where((start < 0) & (start + length > 0), _FAR_OUTSIDE, start.long())
    return pick(tensor, [(dim % tensor.dim(), start, length)])
