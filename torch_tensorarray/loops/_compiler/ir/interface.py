"""What goes into a loop, and what comes out."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .sizes import Size
from .values import Type


class Repeat(enum.Enum):
    """What says how many steps there are."""

    COUNT = enum.auto()  # The control's first size.
    WHILE = enum.auto()  # The first carry says whether to go on, and the second counts the steps.
    IF = enum.auto()  # The control is a bool, and there is one step if it is true.


class Signature(NamedTuple):
    """One step's inputs. `elements` has the element of each array.

    A size that may vary is one of the names in `sizes`. The last tensors of `captured` bring their
    values, as those have the shapes [name, 0].
    """

    carries: tuple[Type, ...]
    xs: tuple[Type, ...]
    captured: tuple[Type, ...]
    elements: tuple[Type, ...]
    repeat: Repeat
    grad_mode: bool
    sizes: tuple[str, ...] = ()
    descends: bool = False  # Whether it takes the rows of `xs` from the last to the first.


class Block(NamedTuple):
    """An array's memory, as in csrc/kernels/transfer.h, with a state for each row of an element."""

    values: Any
    cells: Any
    lengths: Any

    @staticmethod
    def types(element: Type, size: Size) -> "Block":
        columns = element.shape[0] if element.shape and element.shape[0] != 0 else 1
        cells = Type((size, columns), torch.int32, element.device)
        return Block(element.stacked(size), cells, Type((columns,), torch.int64, element.device))

    def length(self) -> torch.Tensor:
        """`len(ta)`, for real tensors."""
        return self.lengths.max() if self.lengths.shape[0] else self.lengths.sum()

    @staticmethod
    def all_in(flat: Sequence[Any]) -> list["Block"]:
        count = len(Block._fields)
        return [Block(*flat[at : at + count]) for at in range(0, len(flat), count)]


def flatten_blocks(blocks: Sequence[Sequence[Any]]) -> list[Any]:
    return [part for block in blocks for part in block]


def split(items: Sequence[Any], counts: Sequence[int]) -> list[Sequence[Any]]:
    """Groups of those lengths, and then the rest."""
    groups = []
    for count in counts:
        groups.append(items[:count])
        items = items[count:]
    return [*groups, items]


class Inputs(NamedTuple):
    """A loop's inputs, or something for each of them."""

    control: Any
    carries: Sequence[Any]
    xs: Sequence[Any]
    captured: Sequence[Any]
    blocks: Sequence[Block]

    def flat(self) -> list[Any]:
        return [self.control, *self.carries, *self.xs, *self.captured, *flatten_blocks(self.blocks)]

    def with_own_carries(self) -> "Inputs":
        """To be saved. Their owner may edit the carries, and so may the loop's own last step."""
        return self._replace(carries=[carry.clone() for carry in self.carries])

    @staticmethod
    def of(signature: Signature, flat: Sequence[Any]) -> "Inputs":
        counts = len(signature.carries), len(signature.xs), len(signature.captured)
        carries, xs, captured, blocks = split(flat[1:], counts)
        return Inputs(flat[0], carries, xs, captured, Block.all_in(blocks))


class Outputs(NamedTuple):
    carries: Sequence[Any]
    ys: Sequence[Any]
    blocks: Sequence[Block]
    kept: Sequence[Any]  # For backward.

    def flat(self) -> list[Any]:
        return [*self.carries, *self.ys, *flatten_blocks(self.blocks), *self.kept]

    def like(self, flat: Sequence[Any]) -> "Outputs":
        """`flat`, in groups of the same lengths."""
        counts = len(self.carries), len(self.ys), len(self.blocks) * len(Block._fields)
        carries, ys, blocks, kept = split(flat, counts)
        return Outputs(carries, ys, Block.all_in(blocks), kept)
