"""What a `for` loop goes through, described so that any of its items can be had by its number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._native import binding
from .rows import Rows


def is_a_plain_tensor(value: object) -> bool:
    """No subclass, unless it is one of export's fake tensors."""
    if type(value) in (Tensor, torch.nn.Parameter):
        return True
    return isinstance(value, Tensor) and not is_dynamo_compiling() and binding.is_tracing()


class Lane:
    """Item `i` is `source` at `first + stride * i`, or that number itself if there is no source."""

    def __init__(
        self, source: Any, length: Any, first: Any = 0, stride: int = 1, dim: int = 0
    ) -> None:
        self.source, self.length, self.first, self.stride, self.dim = (
            source,
            length,
            first,
            stride,
            dim,
        )

    def at(self, number: int) -> Any:
        index = self.first + self.stride * number
        if isinstance(self.source, Tensor):
            return self.source.select(self.dim, index)
        return index if self.source is None else self.source[index]


Lanes = Lane | tuple["Lanes", ...]  # Shaped as an item is.


class Deferred:
    """A call in a loop's header that has not been made, since a rolled loop has no need of it."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, lanes: Lanes) -> None:
        self.function, self.args, self.kwargs, self.lanes = function, args, kwargs, lanes


def plain(items: object) -> Any:
    """What the loop's header would have given."""
    if not isinstance(items, Deferred):
        return items
    return items.function(*[plain(argument) for argument in items.args], **items.kwargs)


def lanes_of(items: Any) -> Lanes | None:
    """None for anything that cannot be steps."""
    if isinstance(items, Deferred):
        return items.lanes
    if isinstance(items, range):
        return _counting(items.start, items.stop, items.step)
    if isinstance(items, Tensor):
        return Lane(items, items.shape[0]) if is_a_plain_tensor(items) and items.dim() else None
    if isinstance(items, Rows):
        return Lane(items, items.length())
    return Lane(items, len(items)) if type(items) in (list, tuple) else None


def flat(lanes: Lanes) -> list[Lane]:
    return [lanes] if isinstance(lanes, Lane) else [lane for part in lanes for lane in flat(part)]


def length_of(lanes: Lanes) -> Any:
    if isinstance(lanes, Lane):
        return lanes.length
    first, *others = [lane.length for lane in flat(lanes) if lane.length is not None]
    for other in others:
        first = (min if is_dynamo_compiling() else torch.sym_min)(first, other)  # type: ignore[operator]
    return first


def item_at(lanes: Lanes, number: int) -> object:
    return (
        lanes.at(number) if isinstance(lanes, Lane) else tuple([item_at(p, number) for p in lanes])
    )


def _counting(start: int, stop: Any = None, step: int = 1) -> Lane:
    start, stop = (0, start) if stop is None else (start, stop)
    length = stop - start if step == 1 else -((start - stop) // step)
    if not isinstance(length, Tensor):  # Neither of these makes a condition of a symbol's value.
        is_plain = is_dynamo_compiling() or type(length) is int
        length = max(length, 0) if is_plain else torch.sym_max(length, 0)
    return Lane(None, length, start, step)


def _is_a_bound(value: object) -> bool:
    """A tensor is one only in a step, where it is a number."""
    if isinstance(value, Tensor):
        return is_dynamo_compiling() and value.dim() == 0 and value.dtype == torch.int64
    return isinstance(value, (int, torch.SymInt))


def _along(tensor: Any, dim: Any = 0) -> Lane | None:
    if is_a_plain_tensor(tensor) and type(dim) is int and -tensor.dim() <= dim < tensor.dim():
        return Lane(tensor, tensor.shape[dim], dim=dim % tensor.dim())
    return None


def _pieces(tensor: Any, size: Any, dim: Any = 0) -> Lane | None:
    lane = _along(tensor, dim) if type(size) is int and size == 1 else None
    if lane is None or lane.length == 0:  # Then there is one empty piece.
        return None
    return _along(tensor.unsqueeze(lane.dim + 1), lane.dim)


def _lanes_of_call(function: Any, args: Any, kwargs: Any) -> Lanes | None:
    if function is range:
        is_valid = 0 < len(args) < 4 and not kwargs and all(_is_a_bound(a) for a in args)
        has_a_step = len(args) < 3 or (isinstance(args[2], int) and args[2] != 0)
        return _counting(*args) if is_valid and has_a_step else None
    if function is torch.unbind or function is torch.split:
        is_valid = set(kwargs) <= {"dim"} and len(args) + len(kwargs) - (
            function is torch.split
        ) in (1, 2)
        return (
            (_along if function is torch.unbind else _pieces)(*args, **kwargs) if is_valid else None
        )
    if function is enumerate and args and len(args) + len(kwargs) < 3 and set(kwargs) <= {"start"}:
        start, inner = [*args[1:], *kwargs.values(), 0][0], lanes_of(args[0])
        return (
            (Lane(None, None, start), inner) if inner is not None and _is_a_bound(start) else None
        )
    if function is reversed and len(args) == 1 and not kwargs and not isinstance(args[0], Tensor):
        lane = lanes_of(args[0])
        if not isinstance(lane, Lane) or getattr(args[0], "function", None) is reversed:
            return None
        last = lane.first + lane.stride * (lane.length - 1)
        return Lane(lane.source, lane.length, last, -lane.stride, lane.dim)
    if function is zip and args and set(kwargs) <= {"strict"}:
        parts: Any = tuple([lanes_of(argument) for argument in args])
        if any(part is None for part in parts):
            return None
        is_strict = kwargs.get("strict", False)
        return (
            None if is_strict and any(length_of(p) != length_of(parts[0]) for p in parts) else parts
        )
    return None


def header(owner: object, function: Any, /, *args: Any, **kwargs: object) -> Any:
    """`function(...)`, or else the call of the method of `owner` that has the name `function`."""
    if function is range and not kwargs and not is_dynamo_compiling():
        if not binding.is_tracing():
            return range(*args)
    if isinstance(function, str):
        if (
            isinstance(owner, Tensor)
            and function in ("split", "unbind")
            and "split_size" not in kwargs
        ):
            function, args = getattr(torch, function), (owner, *args)
        else:
            function = getattr(owner, function)
    lanes = _lanes_of_call(function, args, kwargs)
    deferred = Deferred(function, args, kwargs, lanes)  # type: ignore[arg-type]
    return plain(deferred) if lanes is None else deferred
