"""Slices of a fixed length at a tensor, such as `x[t : t + 2]`.

Dynamo has called `item` on both bounds by the time that the step's mode sees one. The graph still
shows how far apart they are, and which tensor the start came from.
"""

from collections.abc import Hashable
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from ...._torch.dynamo import Frame, VariableTracker
from ...._torch.names import member
from ...._tracing.tracer import for_real

VARYING = 0  # In place of a length.

_SIGNS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
_SCALINGS = ("mul", "__mul__", "__rmul__")
# Both bounds may spell out such a term, as in `ring[t % n : t % n + 2]`.
_OTHER_ARITHMETIC = (*_SCALINGS, "mod", "__mod__", "remainder", "floordiv", "__floordiv__")


def _as_sum(value: Any) -> dict[Hashable, int]:
    """As multiples of terms, with the constant under None. Nothing may have edited them."""
    if not isinstance(value, Node):
        return {None: value}
    name = getattr(value.target, "__name__", value.target)
    is_plain = len(value.args) == 2 and not value.kwargs and _is_an_unedited_index(value)
    if is_plain and all(_is_int(a) or _is_an_unedited_index(a) for a in value.args):
        left, right = map(_as_sum, value.args)
        if name in _SIGNS:
            return {
                key: left.get(key, 0) + _SIGNS[name] * right.get(key, 0) for key in left | right
            }
        if name in _SCALINGS and [None] in (list(left), list(right)):
            terms, factor = (left, right[None]) if list(right) == [None] else (right, left[None])
            return {key: factor * count for key, count in terms.items()}
        if name in _OTHER_ARITHMETIC:
            return {(name, frozenset(left.items()), frozenset(right.items())): 1}
    return {value: 1}


def _is_int(value: object) -> bool:
    """Also one that varies from call to call, such as a size."""
    number = value.meta.get("example_value") if isinstance(value, Node) else value
    return type(number) in (int, torch.SymInt)


def _is_an_unedited_index(node: object) -> bool:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return (
        isinstance(example, Tensor)
        and example.dtype in (torch.int32, torch.int64)
        and not member(example, "_version")
    )


def _tensor_behind(bound: VariableTracker) -> Node | None:
    node = getattr(getattr(bound, "proxy", None), "node", None)
    return node.args[0] if node is not None and node.target == "item" else None


def _length_of(_: Frame, part: VariableTracker) -> int | None:
    nodes = list(map(_tensor_behind, part.items[:2]))
    if not all(nodes):
        return VARYING if any(nodes) else None
    start, stop = map(_as_sum, nodes)
    difference = {key: stop.get(key, 0) - start.get(key, 0) for key in start | stop}
    length = difference.pop(None, 0)
    return length if length > 0 and not any(difference.values()) else VARYING


def window_length(part: object) -> int | None:
    """None unless this part of a key is a slice at a tensor."""
    if not (is_dynamo_compiling() and isinstance(part, slice)):
        return None
    if isinstance(part.start, NoneType) and isinstance(part.stop, NoneType):
        return None
    return for_real(_length_of, part)


@torch.compiler.allow_in_graph
def as_counter(start: Tensor | int) -> Tensor:
    """Undoes `item`. When a step is planned, it is given the tensor itself."""
    if isinstance(start, Tensor):
        return start.reshape(()).long()
    return torch.full((), start, dtype=torch.int64, device="cpu")


def is_only_a_bound(node: Node) -> bool:
    """Whether it is a call of `item` that nothing but such a slice needs."""
    is_item = node.op == "call_method" and node.target == "item"
    return is_item and all(user.target is as_counter for user in node.users)
