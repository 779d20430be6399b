"""Types, the buffers that hold values, and views of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .sizes import Size, Symbol, evaluate, for_any_step, least, quotient, step_symbols_in, typical

CPU = torch.device("cpu")
# Of `Size`s. In a signature a name stands for a symbol, and while tracing one of torch's integers.
Shape = tuple[Any, ...]


class Type(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    needs_grad: bool = False

    @staticmethod
    def of(tensor: Tensor, skip: int = 0) -> "Type":
        # Also under no_grad, which the step may turn off.
        needs_grad = tensor.requires_grad and not torch.is_inference_mode_enabled()
        return Type(tuple(tensor.shape)[skip:], tensor.dtype, tensor.device, needs_grad)

    @property
    def nbytes(self) -> Any:
        return math.prod(self.shape) * self.dtype.itemsize

    def stacked(self, rows: Size) -> "Type":
        return self._replace(shape=(rows, *self.shape))

    def with_values(self, symbols: Mapping[Symbol, Any]) -> "Type":
        return self._replace(shape=tuple(evaluate(size, symbols) for size in self.shape))

    def specialized(self) -> "Type":
        """The values of its symbolic sizes become conditions of the graph that is being traced."""
        return self._replace(shape=tuple(map(int, self.shape)))

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


@dataclass(eq=False)
class Buffer:
    """Contiguous memory. Until scheduling, each holds one value of one step."""

    type: Type
    constant: Tensor | None = None
    has_any_strides: bool = False  # For a caller's tensor that only a `Window` reads.

    def __post_init__(self) -> None:
        """One whose size varies from step to step has room for the largest."""
        if step_symbols_in(*self.type.shape):
            self.type = self.type._replace(shape=tuple(map(for_any_step, self.type.shape)))

    @cached_property
    def numel(self) -> Any:
        return math.prod(self.type.shape)

    @property
    def nbytes(self) -> Any:
        return self.type.nbytes

    @property
    def is_constant(self) -> bool:
        return self.constant is not None or self is POSITIONS

    @cached_property
    def number(self) -> Any:
        """Its one element if that is known now, or else None."""
        is_known = self.constant is not None and self.constant.is_cpu and self.numel == 1
        return self.constant.item() if is_known else None  # type: ignore[union-attr]

    @property
    def view(self) -> "View":
        return View(self, self.type.shape, dense_strides(self.type.shape))


# Its element i is i. It takes no memory, since generated code computes what it reads of it.
POSITIONS = Buffer(Type((2**62,), torch.int64, CPU))


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Elements of a buffer. Strides and the offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Any = 0

    @staticmethod
    def new(type: Type, constant: Tensor | None = None) -> "View":
        buffer = Buffer(type._replace(needs_grad=False), constant)
        return View(buffer, type.shape, dense_strides(type.shape))

    @staticmethod
    def filled(type: Type, number: Any) -> "View":
        constant = torch.tensor(number, dtype=type.dtype, device=CPU)
        return View.new(type._replace(shape=()), constant).expand(type.shape)

    @staticmethod
    def of_size(size: Size) -> "View":
        return View(POSITIONS, (), (), size)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.type.dtype

    @property
    def device(self) -> torch.device:
        return self.buffer.type.device

    @property
    def type(self) -> Type:
        return self.buffer.type._replace(shape=self.shape)

    @property
    def numel(self) -> Any:
        return math.prod(self.shape)

    @property
    def is_in_memory(self) -> bool:
        """For generated code, which needs none for a known number or a position."""
        return self.buffer is not POSITIONS and self.buffer.number is None

    @cached_property
    def step_symbols(self) -> set[Symbol]:
        return step_symbols_in(*self.shape, *self.strides, self.offset)

    @cached_property
    def runs(self) -> tuple[tuple[Any, Any], ...]:
        """The fewest sizes and strides that give the same elements in the same order."""
        runs: list[tuple[Any, Any]] = []
        for size, stride in zip(self.shape, self.strides):
            if runs and size != 1 and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return tuple(runs)

    def is_contiguous(self) -> bool:
        return self.runs in ((), ((self.numel, 1),)) or self.numel == 0

    def is_whole(self) -> bool:
        """Whether it covers its buffer, in order."""
        return self.is_contiguous() and self.numel == self.buffer.numel

    def dims_by_stride(self) -> list[int]:
        """From the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -typical(self.strides[dim]))

    @property
    def footprint(self) -> Any:
        """Views of one buffer that agree in this have the same elements, in whatever order."""
        return self.offset, self.permute(self.dims_by_stride()).runs

    def has_distinct_elements(self) -> bool:
        """False if that is not easy to see."""
        extent: Size = 1
        for size, stride in reversed(self.footprint[1]):
            if least(stride - extent) < 0:
                return False
            extent += (size - 1) * stride
        return True

    def expand(self, shape: Iterable[Size]) -> "View":
        shape = tuple(shape)
        padding = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[padding:])
        strides = (0,) * padding + tuple(
            0 if old == 1 != new else stride for old, stride, new in kept
        )
        return View(self.buffer, shape, strides, self.offset)

    def reshape(self, shape: Sequence[Any]) -> "View | None":
        """None if strides cannot express that."""
        if 0 in self.shape:
            return View(self.buffer, tuple(shape), dense_strides(tuple(shape)), self.offset)
        strides, runs = [], list(self.runs)
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1:
                if not runs:
                    return None
                left, stride = runs.pop()
            strides.append(stride)
            if size == left:
                left = 1
            elif size != 1:
                if not (left := quotient(left, size)):
                    return None
                stride *= size
        is_done = left == 1 and not runs
        return (
            View(self.buffer, tuple(shape), tuple(strides[::-1]), self.offset) if is_done else None
        )

    def permute(self, dims: Sequence[int]) -> "View":
        """Dimensions that are left out are taken at 0."""
        shape, strides = (tuple(of[dim] for dim in dims) for of in (self.shape, self.strides))
        return View(self.buffer, shape, strides, self.offset)

    def transposed(self) -> "View":
        rank = len(self.shape)
        return self.permute([*range(rank - 2), rank - 1, rank - 2])

    def narrow(self, dim: int, start: Size, size: Size) -> "View":
        shape = list(self.shape)
        shape[dim] = size
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[dim])

    def select(self, dim: int, index: Size) -> "View":
        rank = len(self.shape)
        return self.narrow(dim, index, 1).permute([d for d in range(rank) if d != dim % rank])

    def unsqueeze(self, dim: int, size: Size = 1, stride: Size = 0) -> "View":
        """With a new dimension at `dim`, which is not negative."""
        shape = (*self.shape[:dim], size, *self.shape[dim:])
        return replace(
            self, shape=shape, strides=(*self.strides[:dim], stride, *self.strides[dim:])
        )

    def diagonal(self) -> "View":
        """Of a stack of square matrices."""
        *strides, row, column = self.strides
        return replace(self, shape=self.shape[:-1], strides=(*strides, row + column))
