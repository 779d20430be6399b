"""Lets a step index with a 0-d tensor such as a counter."""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from .views import Place, copy_rows, pick, put
from .windows import as_counter, window_length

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
        if is_scalar_index(part):
            place.append((dim, part, None))
        elif (length := window_length(part)) is not None:
            start = as_counter(part.start)
            # In a slice, an end of 0 is the start and not the end.
            start = torch.where((start < 0) & (start + length >= 0), _FAR_OUTSIDE, start)
            place.append((dim, start, length))
            rest.append(slice(None, None, part.step))
        else:
            rest.append(part)
        dim += left_out if isinstance(part, EllipsisType) else _dimensions(part)
    return place, tuple(rest)


def assign(tensor: Any, key: Any, value: Any) -> None:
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
