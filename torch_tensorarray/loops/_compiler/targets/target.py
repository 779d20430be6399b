"""What the compiler asks of a kind of device."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from ..ir.instructions import AtenCall, Body, Fault, Instruction, Kernel, Map, Matmul
from ..ir.sizes import Size
from ..ir.values import Buffer

_MOST_CHANNEL_PAIRS = 16  # With more, a convolution is mostly a matmul, which ATen does better.

_Result = TypeVar("_Result")


def tried_or_warn(trial: Callable[[], _Result]) -> _Result | None:
    """None if a target fails its trial. This comes first, since lowering relies on the target."""
    try:
        return trial()
    except torch.OutOfMemoryError:  # That may pass, so it must not decide for good.
        raise
    except RuntimeError as error:
        warnings.warn(
            "torch_tensorarray: rolled loops call ATen for every operator, which is slower, "
            f"because native code does not work here: {error}",
            stacklevel=1,
        )
        return None


class ProductShape(NamedTuple):
    """Of a matmul in one step."""

    batch: Size
    rows: Size
    depth: Size
    columns: Size


class Target:
    """This one generates nothing, so that every operator is a call of ATen."""

    chunk_bytes = 2**19  # How much the temporaries of a chunk of steps should take.
    separates_scalars = False  # Whether a counter or a total in the carry wants a loop of its own.
    tile_bytes = 0  # How much a tile of independent rows should use. 0 is for no tiles.
    is_asynchronous = False  # Then the host has to wait to read a flag.

    def takes(self, instruction: Instruction) -> bool:
        """Whether it generates this map or this linear algebra, and is the faster for it."""
        return False

    def multiplies(self, shape: ProductShape, dtype: torch.dtype, reuses_b: bool) -> bool:
        """The same for a matmul. If it `reuses_b`, all steps share the second factor."""
        return False

    def convolves(self, channel_pairs: int, multiply_adds: int, width: int) -> bool:
        """The same for a convolution. The pairs are of one group, and `width` is the last size."""
        return channel_pairs <= _MOST_CHANNEL_PAIRS

    def sums_in_double(self, length: Size) -> bool:
        """Whether a sum of so many float32 should, to keep its rounding error small."""
        return False

    def panel_width(self, dtype: torch.dtype) -> int:
        """How many columns of a shared factor its matmul wants side by side, or 0."""
        return 0

    def wants_rows_innermost(self, rows: int, pitch: int, dtype: torch.dtype) -> bool:
        """Whether a value of the shape [rows, pitch] is better stored as [pitch, rows]."""
        return False

    def can_batch(self, instruction: Instruction) -> bool:
        """Whether the target can do this for many steps at once."""
        return True

    def gains_by_batching(self, instruction: Instruction) -> bool:
        """Whether it pays to do this for many steps at once, outside the recurrence."""
        return isinstance(instruction, (Matmul, AtenCall))

    def can_fuse(self, nest: list[Map], map: Map) -> bool:
        """Whether one nest can have them all, as far as the target is concerned."""
        return True

    def can_launch(self, body: Body) -> bool:
        """Whether this body of nests, matmuls, linear algebra and regions can be one kernel."""
        return False

    def split(self, body: Body) -> list[Body]:
        """Into as few kernels as it can. Each instruction can be launched by itself."""
        return [body]

    def shares(self, buffer: Buffer) -> bool:
        """Whether this temporary may take turns with others on one piece of memory."""
        return True

    def compile(self, kernels: list[Kernel], private: set[Buffer], faults: list[Fault]) -> None:
        """Gives each kernel its arguments and its code, and adds its checks to `faults`.

        A `private` buffer is used by one kernel alone.
        """
        raise NotImplementedError
