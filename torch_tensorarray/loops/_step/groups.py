"""A step's inputs by their roles, and the flat lists that autograd and torch's operators take."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from torch import Tensor
from typing_extensions import NamedTuple

from ..._torch.pytree import tree_leaves

Tensors = Sequence[Tensor]
Flags = tuple[bool, ...]
_Item = TypeVar("_Item", covariant=True)
_Other = TypeVar("_Other")


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def split(items: Sequence[_Other], counts: Sequence[int]) -> list[Sequence[_Other]]:
    """Groups of those lengths, and then the rest."""
    groups = []
    for count in counts:
        groups.append(items[:count])
        items = items[count:]
    return [*groups, items]


def merged(
    items: Iterable[_Other], flags: Iterable[bool], others: Iterable[_Other]
) -> list[_Other]:
    """`items`, with one of `others` in each place that has a flag."""
    supply = iter(others)
    return [next(supply) if flag else item for item, flag in zip(items, flags)]


def spread(flags: Iterable[bool], items: Iterable[_Other]) -> list[_Other | None]:
    """One of `items` in each place that has a flag, and None in the others."""
    supply = iter(items)
    return [next(supply) if flag else None for flag in flags]


class Groups(NamedTuple, Generic[_Item]):
    """A step's inputs, or something for each of them."""

    carries: Sequence[_Item]
    xs: Sequence[_Item]
    closure: Sequence[_Item]

    def flat(self) -> list[_Item]:
        return [*self.carries, *self.xs, *self.closure]

    def like(self, flat: Sequence[_Other]) -> "Groups[_Other]":
        return Groups(*map(tuple, split(flat, [len(self.carries), len(self.xs)])))
