"""What goes into a loop, and what comes out."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from ..._step import Groups, Repeat, split
from .sizes import Size
from .values import CPU, Type


class Signature(NamedTuple):
    """One step's inputs. `elements` has the element of each array.

    A size that may vary is one of the names in `sizes`. The last tensors of `closure` bring their
    values, as those have the shapes [name, 0].
    """

    carries: tuple[Type, ...]
    xs: tuple[Type, ...]
    closure: tuple[Type, ...]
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
    def all_in(flat: Sequence[object]) -> list["Block"]:
        count = len(Block._fields)
        return [Block(*flat[at : at + count]) for at in range(0, len(flat), count)]


def flatten_blocks(blocks: Sequence[Sequence[object]]) -> list[Any]:
    return [part for block in blocks for part in block]


def control_for(steps: int) -> torch.Tensor:
    """What brings a scan its length. A tracer keeps a tensor's size symbolic, and saves it."""
    return torch.empty(steps, 0, dtype=torch.float32, device=CPU)


class Inputs(NamedTuple):
    """A loop's inputs, or something for each of them."""

    control: Any
    carries: Sequence[Any]
    xs: Sequence[Any]
    closure: Sequence[Any]
    blocks: Sequence[Block]

    def flat(self) -> list[Any]:
        control, carries, xs, closure, blocks = self
        return [control, *carries, *xs, *closure, *(blocks and flatten_blocks(blocks))]

    def groups(self) -> Groups[Any]:
        return Groups(self.carries, self.xs, self.closure)

    def with_own_carries(self, exceptions: Container[int] = ()) -> "Inputs":
        """To be saved. Their owner may edit the carries, and so may the loop's own last step."""
        return self._replace(
            carries=[c if n in exceptions else c.clone() for n, c in enumerate(self.carries)]
        )

    @staticmethod
    def of(signature: Signature, flat: Sequence[object]) -> "Inputs":
        counts = len(signature.carries), len(signature.xs), len(signature.closure)
        carries, xs, closure, blocks = split(flat[1:], counts)
        return Inputs(flat[0], carries, xs, closure, Block.all_in(blocks))


class Outputs(NamedTuple):
    carries: Sequence[Any]
    ys: Sequence[Any]
    blocks: Sequence[Block]
    residuals: Sequence[Any]  # For backward.

    def flat(self) -> list[Any]:
        return [*self.carries, *self.ys, *flatten_blocks(self.blocks), *self.residuals]

    def like(self, flat: Sequence[object]) -> "Outputs":
        """`flat`, in groups of the same lengths."""
        counts = len(self.carries), len(self.ys), len(self.blocks) * len(Block._fields)
        carries, ys, blocks, residuals = split(flat, counts)
        return Outputs(carries, ys, Block.all_in(blocks), residuals)
