"""Lets a step update the elements under a mask, as in `v[mask] -= c`, though their number varies.

Such a selection is computed for all elements, and the mask is applied where it is written back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...._torch.pytree import tree_leaves, tree_map
from ..._errors import CANNOT_ROLL
from ..._step.checks import require
from ..._step.slopes import is_inexact
from ..branches.liveness import edits_its_first_operand
from ..dynamo.graphs import example, name_of

Call = Callable[[Any, Any], Any]

_ELEMENTWISE = """
    abs add clamp clamp_max clamp_min clip clone cos detach div double eq exp expm1 float ge gt le
    log log1p lt maximum minimum mul ne neg pow reciprocal relu rsqrt sigmoid sign sin softplus
    sqrt square sub tanh truediv where
    """.split()
_OTHER_MASK = f"{CANNOT_ROLL}the step combines the elements under two masks that differ"


class _Selection:
    """`whole[mask]`. The mask has as many dimensions as the whole."""

    def __init__(self, whole: Tensor, mask: Tensor, rank: int) -> None:
        self.whole, self.mask, self.rank = whole, mask, rank  # That is the rank of the user's mask.

    def gated(self) -> Tensor:
        """What happens to the other elements must not reach a gradient, even as NaN."""
        whole = self.whole
        return torch.where(self.mask, whole, whole.detach()) if is_inexact(whole) else whole.clone()

    def real(self) -> Tensor:
        return self.whole[self.mask.reshape(self.mask.shape[: self.rank])]


class _Key(NamedTuple):
    mask: Tensor
    rank: int


def _mask_in(tensor: object, key: object) -> _Key | None:
    key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    if not (isinstance(tensor, Tensor) and isinstance(key, Tensor) and key.dtype == torch.bool):
        return None
    if key.dim() == 0 or key.shape != tensor.shape[: key.dim()]:
        return None
    return _Key(key.reshape(*key.shape, *[1] * (tensor.dim() - key.dim())).clone(), key.dim())


def _require_same(a: _Key | _Selection, b: _Key | _Selection) -> None:
    if a.rank != b.rank or a.mask.shape != b.mask.shape:
        raise RuntimeError(_OTHER_MASK)
    if a.mask is not b.mask:
        require(a.mask == b.mask, "RuntimeError", _OTHER_MASK)


def _elementwise(node: Node, args: Any, kwargs: Any, call: Call) -> _Selection | None:
    """None if it is no such call."""
    name, leaves = name_of(node).strip("_"), tree_leaves((args, kwargs))
    first, *others = [leaf for leaf in leaves if isinstance(leaf, _Selection)]
    is_known = name in _ELEMENTWISE or (name[:1] in "ir" and name[1:] in _ELEMENTWISE)
    rest = first.whole.dim() - first.rank
    if not is_known or any(isinstance(leaf, Tensor) and leaf.dim() > rest for leaf in leaves):
        return None
    if any(other.whole.dim() != first.whole.dim() for other in others):
        return None
    for other in others:
        _require_same(first, other)

    def spread(leaf: object) -> Any:
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            wide = leaf.expand(torch.broadcast_shapes(leaf.shape, first.whole.shape))
            kept = wide if leaf.dim() else wide.to(torch.result_type(first.whole, leaf))
            return _Selection(kept, first.mask, first.rank).gated()
        return leaf.gated() if isinstance(leaf, _Selection) else leaf

    whole = call(*tree_map(spread, (args, kwargs)))
    if edits_its_first_operand(node) and args[0] is first:
        first.whole = whole
        return first
    return _Selection(whole, first.mask, first.rank)


def _only_checks_a_size(node: Node) -> bool:
    """Dynamo adds assertions of what it has taken for granted."""
    is_a_number = not isinstance(example(node), Tensor)
    is_passed_on = is_a_number and bool(node.users) and all(map(_only_checks_a_size, node.users))
    return is_passed_on or name_of(node) == "_assert_scalar"


def with_masks(node: Node, call: Call, args: Any, kwargs: Any) -> Any:
    """Makes the node's call. Any other use of a selection needs its size, and is refused."""
    name = name_of(node).strip("_")
    if name == "getitem" and (key := _mask_in(*args)):
        return _Selection(_Selection(args[0], *key).gated(), *key)
    if not any(isinstance(leaf, _Selection) for leaf in tree_leaves((args, kwargs))):
        return call(args, kwargs)
    if _only_checks_a_size(node):
        return next(leaf for leaf in tree_leaves(args) if isinstance(leaf, _Selection))
    if name == "setitem" and isinstance(args[2], _Selection) and (key := _mask_in(*args[:2])):
        tensor, _, value = args
        if value.whole.dim() == tensor.dim() and value.whole.dtype == tensor.dtype:
            _require_same(key, value)
            return call((tensor, ..., torch.where(key.mask, value.whole, tensor)), {})
    if (result := _elementwise(node, args, kwargs, call)) is not None:
        return result
    return call(*tree_map(lambda v: v.real() if isinstance(v, _Selection) else v, (args, kwargs)))
