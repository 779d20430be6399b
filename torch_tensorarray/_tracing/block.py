"""Elements kept in one tensor, for indices that are known only when the graph runs.

The three tensors are those of csrc/array/block_storage.h, and the graph itself checks the states.
"""

import torch
from torch import Tensor

from . import faults, tracer
from .arguments import MAX_SLOTS
from .slots import SlotStore
from .spec import Spec, same_shape

STATES = ("empty", "written", "read", "cleared")
EMPTY, WRITTEN, READ, CLEARED = range(4)


class BlockStore:
    __slots__ = ("cells", "lengths", "values")

    def __init__(self, values: Tensor, cells: Tensor, lengths: Tensor) -> None:
        self.values = values  # [size, *element shape]
        self.cells = cells  # [size, columns]. There is one column, or one for each row.
        self.lengths = lengths  # [columns]

    @staticmethod
    def of(
        call: str, store: SlotStore, size: int, length: int, spec: Spec, like: Tensor | None
    ) -> "BlockStore":
        """`like` is an element that is about to be written."""
        touched = list(store.slots) if store.view is None else list(range(size))
        slots = [store.at(index) for index in touched]
        if any(state == "edited" for state, _ in slots):
            tracer.refuse(f"{call}an element {faults.EDITED}")
        shapes = [value.shape for _, value in [*slots, (None, like)] if value is not None]
        if spec.knows_shape():
            shapes = [spec.shape]
        if not shapes:
            raise RuntimeError(f"{call}the index {faults.NEVER_WRITTEN}")
        for shape in shapes:
            check_equal_shapes(call, shapes[0], shape)
        values = spec.zeros((size, *shapes[0]))
        cells = values.new_zeros((size, 1), dtype=torch.int32)
        if touched:
            index, zeros = torch.tensor(touched, device=values.device), spec.zeros(shapes[0])
            elements = torch.stack([zeros if value is None else value for _, value in slots])
            states = [[STATES.index(state)] for state, _ in slots]
            values = values.index_copy(0, index, elements)
            cells = cells.index_copy(0, index, torch.tensor(states, device=values.device).int())
        return BlockStore(values, cells, torch.full((1,), length, device=values.device))

    def resized(self, size: int, spec: Spec) -> "BlockStore":
        """Also gives zeros that were made before the first element their dtype and device."""
        values = self.values.to(spec.device, spec.dtype)
        cells, missing = self.cells.to(spec.device), size - self.cells.shape[0]
        if missing > 0:
            values = torch.cat([values, values.new_zeros((missing, *values.shape[1:]))])
            cells = torch.cat([cells, cells.new_zeros((missing, cells.shape[1]))])
        return BlockStore(values, cells, self.lengths.to(spec.device))

    def in_range(self, call: str, indices: Tensor) -> Tensor:
        indices, size = indices.to(self.values.device), self.values.shape[0]
        if size == 0:
            raise IndexError(f"{call}every index is out of range for size 0")
        tracer.require(indices < MAX_SLOTS, f"{call}an index is too large")
        in_range = (indices >= 0) & (indices < size)
        tracer.require(in_range | (indices >= MAX_SLOTS), f"{call}an index is out of range")
        return indices.clamp(0, size - 1)  # The compiler may run the checks after the indexing.

    def require_distinct(self, call: str, indices: Tensor, fault: str) -> None:
        if indices.shape[0] > 1:
            ordered = indices.sort().values
            tracer.require(ordered[1:] != ordered[:-1], f"{call}a repeated index {fault}")

    def write(self, call: str, indices: Tensor, rows: Tensor, overwrite: bool) -> None:
        check_equal_shapes(call, self.values.shape[1:], rows.shape[1:])
        indices = self.in_range(call, indices)
        if not overwrite:
            require_writable(call, self.cells.index_select(0, indices))
            self.require_distinct(call, indices, faults.ALREADY_WRITTEN)
        if overwrite and indices.shape[0] > 1:  # The last row wins, and alone gets a gradient.
            positions = torch.arange(indices.shape[0], device=indices.device)
            winners = indices.new_full(self.cells.shape[:1], -1)
            winners = winners.scatter_reduce(0, indices, positions, "amax")
            self.values = choose(winners >= 0, rows[winners.clamp(min=0)], self.values)
        else:
            self.values = self.values.index_copy(0, indices, rows)
        self.cells = self.cells.index_fill(0, indices, WRITTEN)
        self.lengths = torch.maximum(self.lengths, indices.max() + 1)

    def write_if(
        self, call: str, index: Tensor, value: Tensor, mask: Tensor, overwrite: bool
    ) -> None:
        check_equal_shapes(call, self.values.shape[1:], value.shape)
        if self.values.shape[0] == 0:
            return tracer.require(~mask, f"{call}every index is out of range for size 0")
        index = self.in_range(call, torch.where(mask, index, 0))
        states = self.cells.index_select(0, index)
        if not overwrite:
            require_writable(call, torch.where(mask, states, EMPTY))
        rows = torch.where(mask, value, self.values.index_select(0, index))
        self.values = self.values.index_copy(0, index, rows)
        self.cells = self.cells.index_copy(0, index, torch.where(mask, WRITTEN, states))
        self.lengths = torch.maximum(self.lengths, torch.where(mask, index + 1, 0))

    def read(self, call: str, indices: Tensor, clears: bool, knows_shape: bool) -> Tensor:
        indices = self.in_range(call, indices)
        states = self.cells.index_select(0, indices)
        tracer.require(states != CLEARED, f"{call}an index {faults.CLEARED}")
        if not knows_shape:
            tracer.require(states != EMPTY, f"{call}an index {faults.NEVER_WRITTEN}")
        if clears:
            self.require_distinct(call, indices, faults.CLEARED)
        self.cells = self.cells.index_fill(0, indices, CLEARED if clears else READ)
        return self.values.index_select(0, indices)

    def per_row(self) -> "BlockStore":
        """With a state for each row."""
        rows = self.values.shape[1]
        return BlockStore(
            self.values,
            self.cells.expand(-1, rows).contiguous(),
            self.lengths.expand(rows).contiguous(),
        )

    def cells_at(self, call: str, index: Tensor) -> tuple[Tensor, Tensor]:
        return self.in_range(call, index), torch.arange(index.shape[0], device=self.values.device)

    def write_rows(self, call: str, index: Tensor, value: Tensor, mask: Tensor) -> None:
        where = self.cells_at(call, torch.where(mask, index, 0))
        states = self.cells[where]
        require_writable(call, torch.where(mask, states, EMPTY))
        self.values = self.values.index_put(where, choose(mask, value, self.values[where]))
        self.cells = self.cells.index_put(where, torch.where(mask, WRITTEN, states))
        self.lengths = torch.maximum(self.lengths, torch.where(mask, index + 1, 0))

    def read_rows(self, call: str, index: Tensor) -> Tensor:
        where = self.cells_at(call, index)
        states = self.cells[where]
        tracer.require(states != CLEARED, f"{call}an index {faults.CLEARED}")
        self.cells = self.cells.index_put(where, torch.full_like(states, READ))
        return self.values[where]


def require_writable(call: str, states: Tensor) -> None:
    tracer.require(states != WRITTEN, f"{call}an index {faults.ALREADY_WRITTEN}")
    tracer.require(states <= WRITTEN, f"{call}an index {faults.ALREADY_READ}")


def check_equal_shapes(call: str, a: torch.Size, b: torch.Size) -> None:
    if not same_shape(a, b):
        tracer.refuse(
            f"{call}shape mismatch: in a graph, a tensor index needs elements of one shape; "
            "use int indices"
        )


def choose(first_dimension: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(first_dimension.reshape(-1, *[1] * (if_true.dim() - 1)), if_true, if_false)
