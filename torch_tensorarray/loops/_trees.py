"""Pytrees, in which a dataclass is a node though nobody has registered it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.pytree import TreeSpec, register_pytree_node, tree_flatten, tree_map, tree_unflatten

Tree = Any  # Containers of any depth, such as a carry, with anything at their leaves.
_USUAL_LEAVES = frozenset([Tensor, type(None), int, str])


class _Kind:
    """A dataclass in a tree's structure. Dynamo of torch 2.11 cannot compare the classes."""

    def __init__(self, value: Any) -> None:
        self.make, self.names = type(value), [field.name for field in dataclasses.fields(value)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kind) and self.make is other.make

    def __hash__(self) -> int:
        return hash(self.make)


class _Fields:
    """Stands for a dataclass while a tree is flattened. Unflattening gives the dataclass."""

    def __init__(self, value: object) -> None:
        self.kind = _Kind(value)
        self.values = [tree_map(_opened, getattr(value, name)) for name in self.kind.names]


with contextlib.suppress(RuntimeError):  # Importing the package needs nothing private of torch's.
    register_pytree_node(
        _Fields,
        lambda fields: (fields.values, fields.kind),
        lambda values, kind: kind.make(**dict(zip(kind.names, values))),
    )


def _is_record(leaf: object) -> bool:
    """Whether it is a dataclass that its fields make again, with no code of its own."""
    if (
        leaf is None
        or isinstance(leaf, (Tensor, type, FunctionType))
        or not dataclasses.is_dataclass(leaf)
    ):
        return False
    return not hasattr(leaf, "__post_init__") and all(f.init for f in dataclasses.fields(leaf))


def _opened(leaf: object) -> object:
    return _Fields(leaf) if _is_record(leaf) else leaf


@functools.cache
def _leaf_structure() -> TreeSpec:
    return tree_flatten(0)[1]


@functools.lru_cache(64)
def _flat_structure(is_a_list: bool, length: int) -> TreeSpec:
    return tree_flatten([0] * length if is_a_list else (0,) * length)[1]


def flatten(tree: Tree) -> tuple[list[Any], TreeSpec]:
    if not is_dynamo_compiling():  # The usual cases, made cheap.
        if type(tree) in _USUAL_LEAVES:
            return [tree], _leaf_structure()
        if type(tree) in (tuple, list) and _USUAL_LEAVES.issuperset(map(type, tree)):
            return list(tree), _flat_structure(type(tree) is list, len(tree))
    leaves, structure = tree_flatten(tree)
    for leaf in leaves:
        if _is_record(leaf):
            return tree_flatten(tree_map(_opened, tree))
    return leaves, structure


def unflatten(leaves: Sequence[object], structure: TreeSpec) -> Tree:
    if not is_dynamo_compiling():  # The usual cases, made cheap.
        if structure is _leaf_structure():
            return leaves[0]
        if structure.type in (tuple, list) and structure.num_nodes == len(leaves) + 1:
            return structure.type(leaves)
    return tree_unflatten(leaves, structure)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """None stays None."""
    leaves, structure = flatten(tree)
    return unflatten([None if leaf is None else function(leaf) for leaf in leaves], structure)


class Positions:
    """Where each leaf of a tree is in a flat list. It is made from a tree of those positions."""

    def __init__(self, positions: Tree) -> None:
        self.positions, self.structure = flatten(positions)

    def among(self, flat: Sequence[object]) -> Tree:
        return unflatten(
            [None if at is None else flat[at] for at in self.positions], self.structure
        )
