"""Pytrees, in which a dataclass is a node though nobody has registered it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import register_pytree_node, tree_flatten, tree_map, tree_unflatten


class _Kind:
    """A dataclass in a tree's structure. Dynamo of torch 2.11 cannot compare the classes."""

    def __init__(self, value: Any) -> None:
        self.make, self.names = type(value), [field.name for field in dataclasses.fields(value)]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Kind) and self.make is other.make

    def __hash__(self) -> int:
        return hash(self.make)


class _Fields:
    """Stands for a dataclass while a tree is flattened. Unflattening gives the dataclass."""

    def __init__(self, value: Any) -> None:
        self.kind = _Kind(value)
        self.values = [tree_map(_opened, getattr(value, name)) for name in self.kind.names]


with contextlib.suppress(RuntimeError):  # Importing the package needs nothing private of torch's.
    register_pytree_node(
        _Fields,
        lambda fields: (fields.values, fields.kind),
        lambda values, kind: kind.make(**dict(zip(kind.names, values))),
    )


def _is_record(leaf: Any) -> bool:
    """Whether it is a dataclass that its fields make again, with no code of its own."""
    if leaf is None or isinstance(leaf, (Tensor, type)) or not dataclasses.is_dataclass(leaf):
        return False
    return not hasattr(leaf, "__post_init__") and all(f.init for f in dataclasses.fields(leaf))


def _opened(leaf: Any) -> Any:
    return _Fields(leaf) if _is_record(leaf) else leaf


@functools.cache
def _leaf_structure() -> Any:
    return tree_flatten(0)[1]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    if not is_dynamo_compiling() and type(tree) is Tensor:  # The usual case, made cheap.
        return [tree], _leaf_structure()
    leaves, structure = tree_flatten(tree)
    for leaf in leaves:
        if _is_record(leaf):
            return tree_flatten(tree_map(_opened, tree))
    return leaves, structure


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """None stays None."""
    leaves, structure = flatten(tree)
    return tree_unflatten([None if leaf is None else function(leaf) for leaf in leaves], structure)
