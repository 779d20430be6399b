"""The array's rules in traceable Python, following csrc/array/tensor_array.cpp.

Arguments arrive parsed, and values are the array's own copies. The recorded TensorFlow cases run
against both sets of rules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.sizes import guard_scalar, has_static_value
from . import faults, tracer
from .arguments import MAX_SLOTS, Index, Slots, check_not_too_large, known, wrap_dim
from .block import BlockStore, check_equal_shapes
from .slots import SlotStore
from .spec import Spec, same_shape


class Flags(NamedTuple):
    grows: bool
    clears: bool
    overwrite: bool
    contiguous: bool
    is_live: bool  # Whether the array was there before the graph, and so differs between calls.


class TracedArray:
    __slots__ = ("flags", "slot_count", "spec", "store", "view", "written_length")

    def __init__(self, spec: Spec, flags: Flags, size: int, view: Any = None) -> None:
        self.spec, self.flags, self.slot_count = spec, flags, size
        self.store: SlotStore | BlockStore = SlotStore(view)
        self.view = view
        self.written_length: Any = 0  # A tensor after a write at a tensor index.

    def current_length(self) -> Any:
        if self.view is None or isinstance(self.written_length, Tensor):
            return self.written_length
        # Looked up only now, so that a graph that does not use it has no guard on it.
        return larger(self.written_length, self.view.length.shape[0] - 2)

    def has_history(self) -> bool:
        """Whether an element may need a gradient."""
        if isinstance(self.store, BlockStore):
            return self.store.values.requires_grad
        return self.store.has_history

    def takes_any_index(self) -> bool:
        """Whether one graph serves all indices. With a live block, a graph break is cheaper."""
        return isinstance(self.store, BlockStore) and (
            not self.flags.is_live or (self.flags.contiguous and tracer.wants_one_graph())
        )

    def fixed(self, call: str, number: int) -> Any:
        """`number` as the plain int that picks a slot while tracing."""
        if isinstance(number, Tensor) or has_static_value(number):
            return number
        if self.takes_any_index():
            return number
        if self.flags.is_live and not tracer.may_specialize():
            refuse_live_read(call)
        return guard_scalar(number)

    def check_tensor_index(self, call: str) -> None:
        if self.flags.is_live and not self.takes_any_index():
            if not (tracer.wants_one_graph() and tracer.may_specialize()):
                refuse_live_read(call)

    def located(self, call: str, slots: Slots, limit: int) -> Slots:
        """`slots`, checked if they are known."""
        if isinstance(slots, Tensor):
            self.check_tensor_index(call)
            return slots
        slots = [self.fixed(call, slot) for slot in slots]
        for slot in slots:
            check_not_too_large(call, "index", slot, MAX_SLOTS - 1)
        for slot in slots:
            if slot < 0 or slot >= limit:
                raise IndexError(
                    f"{call}index {slot} is out of range for size {self.slot_count}; only a write "
                    "with dynamic_size=True goes past the end, and only ta[i] counts back from it"
                )
        return slots

    def as_block(self, call: str, spec: Spec, like: Tensor | None = None) -> BlockStore:
        if isinstance(self.store, BlockStore):
            return self.store
        size = self.fixed(call, self.slot_count) if self.flags.is_live else self.slot_count
        return BlockStore.of(call, self.store, size, self.current_length(), spec, like)

    def check_fixed_size(self, call: str) -> None:
        if self.flags.grows:
            tracer.refuse(
                f"{call}a graph cannot grow an array by a tensor index or mask; give the array "
                "a fixed size, or use Python's numbers"
            )

    def store_elements(
        self, call: str, slots: Slots, elements: Tensor | list[Tensor], spec: Spec
    ) -> None:
        """`elements` is a list of them, or one tensor of them stacked."""
        slots = self.located(call, slots, MAX_SLOTS if self.flags.grows else self.slot_count)
        if isinstance(elements, Tensor):
            spec = spec.with_shape(call, elements.shape[1:])
        else:
            for element in elements:
                spec = spec.with_shape(call, element.shape)
        if count(slots) > 0:
            if isinstance(slots, Tensor):
                self.check_fixed_size(call)
            end = slots.max() + 1 if isinstance(slots, Tensor) else max(slots) + 1
            size = larger(self.slot_count, end) if self.flags.grows else self.slot_count
            if isinstance(self.store, SlotStore) and not isinstance(slots, Tensor):
                values = elements.unbind() if isinstance(elements, Tensor) else elements
                self.store.write(call, slots, values, self.flags.overwrite)
            else:
                rows = elements if isinstance(elements, Tensor) else stack_equal(call, elements)
                block = self.as_block(call, spec, rows[0]).resized(size, spec)
                block.write(call, as_tensor(slots, rows.device), rows, self.flags.overwrite)
                self.store = block
            length = self.current_length() if isinstance(end, Tensor) else self.written_length
            self.slot_count, self.written_length = size, larger(length, end)
        self.spec = spec

    def load(self, call: str, slots: Slots, clears: bool, join: Any) -> Any:
        """Reads some slots, and returns `join` of their elements: a list, or a tensor of them."""
        slots = self.located(call, slots, self.slot_count)
        if isinstance(self.store, SlotStore) and not isinstance(slots, Tensor):
            elements, staged = self.store.read(call, slots, clears, self.spec)
            result = join(elements)
            self.store.slots.update(staged)
            return result
        block = self.as_block(call, self.spec)
        block = BlockStore(block.values, block.cells, block.lengths)
        indices = as_tensor(slots, block.values.device)
        result = join(block.read(call, indices, clears, self.spec.knows_shape()))
        self.store = block
        return result

    def check_shape_of_nothing(self, call: str, first_needed: int) -> None:
        if not self.spec.knows_shape(first_needed):
            raise RuntimeError(f"{call}{faults.NO_ELEMENTS}")

    def load_one(self, call: str, index: Index, clears: bool) -> Tensor:
        return self.load(call, one_slot(index), clears, lambda elements: elements[0])

    def load_stacked(self, call: str, slots: Slots, clears: bool, dim: object = 0) -> Tensor:
        def join(elements: Tensor | list[Tensor]) -> Tensor:
            if isinstance(elements, Tensor):
                return elements.movedim(0, wrap_dim(call, dim, elements.dim())).contiguous()
            for element in elements[1:]:
                if not same_shape(elements[0].shape, element.shape):
                    raise_unequal(call, elements[0], element)
            return torch.stack(elements, wrap_dim(call, dim, elements[0].dim() + 1))

        if count(slots) == 0:
            self.check_shape_of_nothing(call, 0)
            return join(self.spec.zeros((0, *self.spec.shape)))
        return self.load(call, slots, clears, join)

    def load_concatenated(self, call: str, stop: int, clears: bool) -> tuple[Tensor, list[int]]:
        def join(elements: Tensor | list[Tensor]) -> tuple[Tensor, list[int]]:
            check_concatenable(call, elements[0].shape)
            if isinstance(elements, Tensor):
                return elements.flatten(0, 1), [elements.shape[1]] * elements.shape[0]
            for element in elements[1:]:
                check_concatenable(call, element.shape)
                if not same_shape(elements[0].shape[1:], element.shape[1:]):
                    raise_unequal(call, elements[0], element)
            return torch.cat(elements), [element.shape[0] for element in elements]

        if stop > 0:
            return self.load(call, self.slot_range(call, 0, stop), clears, join)
        if self.spec.shape is not None:
            check_concatenable(call, self.spec.shape)
        self.check_shape_of_nothing(call, 1)
        return self.spec.zeros((0, *self.spec.shape[1:])), []

    def slot_range(self, call: str, start: int, stop: int) -> Slots:
        start, stop = self.fixed(call, start), self.fixed(call, stop)
        if has_static_value(start) and has_static_value(stop):
            return list(range(start, stop))
        return torch.arange(start, larger(start, stop))

    def from_end(self, call: str, index: Index) -> Index:
        if isinstance(index, Tensor):
            return torch.where(index < 0, index + self.current_length(), index)
        return index + self.current_length() if index < 0 else index

    def write(self, call: str, index: Index, value: Tensor) -> None:
        self.store_elements(call, one_slot(index), [value], self.spec.with_type_of(call, value))

    def write_if(self, call: str, index: Index, value: Tensor, mask: bool | Tensor) -> None:
        if mask is True:
            return self.write(call, index, value)
        spec = self.spec.with_type_of(call, value).with_shape(call, value.shape)
        if mask is False:
            self.spec = spec
            return
        self.check_tensor_index(call)
        self.check_fixed_size(call)
        block = self.as_block(call, spec, value).resized(self.slot_count, spec)
        slot = as_tensor(one_slot(index), value.device).to(value.device)
        block.write_if(call, slot, value, mask.to(value.device), self.flags.overwrite)
        self.adopt(block, spec)

    def read(self, call: str, index: Index) -> Tensor:
        return self.load_one(call, index, self.flags.clears)

    def scatter(self, call: str, indices: Slots, value: Tensor) -> None:
        spec = self.spec.with_type_of(call, value)
        check_has_rows(call, value)
        check_one_index_per_row(call, indices, value)
        self.store_elements(call, indices, value, spec)

    def gather(self, call: str, indices: Slots) -> Tensor:
        return self.load_stacked(call, indices, self.flags.clears)

    def unstack(self, call: str, value: Tensor, dim: object) -> None:
        self.spec.with_type_of(call, value)
        check_has_rows(call, value)
        rows = value.movedim(wrap_dim(call, dim, value.dim()), 0)
        check_not_too_large(call, "size", rows.shape[0], MAX_SLOTS)
        self.scatter(call, list(range(rows.shape[0])), rows)

    def stack(self, call: str, dim: object) -> Tensor:
        slots = self.slot_range(call, 0, self.slot_count)
        return self.load_stacked(call, slots, self.flags.clears, dim)

    def split(self, call: str, value: Tensor, lengths: Any) -> None:
        spec = self.spec.with_type_of(call, value)
        check_has_rows(call, value)
        lengths = known(call, "lengths", lengths)
        if any(length < 0 for length in lengths):
            raise ValueError(f"{call}invalid argument: a length in {lengths} is negative")
        fits = len(lengths) == self.slot_count or (
            self.flags.grows and len(lengths) > self.slot_count
        )
        if sum(lengths) != value.shape[0] or not fits:
            raise ValueError(
                f"{call}length mismatch: lengths {lengths} must add up to {value.shape[0]} rows, "
                f"with one for each of {self.slot_count} slots"
            )
        pieces = list(value.split(lengths)) if lengths else []
        self.store_elements(call, list(range(len(lengths))), pieces, spec)

    def concat(self, call: str) -> Tensor:
        return self.load_concatenated(call, self.slot_count, self.flags.clears)[0]

    def size(self, call: str) -> int:
        return self.slot_count

    def length(self, call: str) -> int:
        length = self.current_length()
        if isinstance(length, Tensor):
            tracer.refuse(
                f"{call}after a write at a tensor index, len(ta) is not known in a graph; "
                "use size(), stack() or gather()"
            )
        return length

    def append(self, call: str, value: Tensor) -> None:
        self.write(call, self.current_length(), value)

    def append_if(self, call: str, value: Tensor, mask: bool | Tensor) -> None:
        self.write_if(call, self.current_length(), value, mask)

    def get(self, call: str, index: Index) -> Tensor:
        return self.load_one(call, self.from_end(call, index), clears=False)

    def set(self, call: str, index: Index, value: Tensor) -> None:
        self.write(call, self.from_end(call, index), value)

    def slice(self, call: str, start: Any, stop: Any) -> Tensor:
        length = self.length(call)

        def clamp(bound: Any, if_none: int) -> int:
            bound = if_none if bound is None else known(call, "a slice's bounds", bound)
            return larger(bound + length, 0) if bound < 0 else bound if bound < length else length

        return self.load_stacked(
            call, self.slot_range(call, clamp(start, 0), clamp(stop, length)), False
        )

    def jagged_parts(self, call: str) -> tuple[Tensor, list[int]]:
        return self.load_concatenated(call, self.length(call), clears=False)

    def block_by_rows(self, call: str, spec: Spec, *per_row: Tensor) -> BlockStore:
        check_is_contiguous(call, self.flags.contiguous)
        check_one_per_row(call, spec, *per_row)
        self.check_tensor_index(call)
        return self.as_block(call, spec).resized(self.slot_count, spec).per_row()

    def read_rows(self, call: str, index: Slots) -> Tensor:
        index = as_tensor(index, self.spec.device)
        block = self.block_by_rows(call, self.spec, index)
        rows = block.read_rows(call, index)
        self.store = block
        return rows

    def write_rows(self, call: str, index: Slots, value: Tensor, mask: Tensor | None) -> None:
        spec = self.spec.with_type_of(call, value).with_shape(call, value.shape)
        index = as_tensor(index, value.device).to(value.device)
        mask = torch.ones_like(index, dtype=torch.bool) if mask is None else mask.to(value.device)
        block = self.block_by_rows(call, spec, index, mask)
        self.check_fixed_size(call)
        block.write_rows(call, index, value, mask)
        self.adopt(block, spec)

    def lengths(self, call: str) -> Tensor:
        return self.block_by_rows(call, self.spec).lengths.clone()

    def assign(self, call: str, values: Tensor, cells: Tensor, lengths: Tensor) -> None:
        spec = self.spec.with_type_of(call, values).with_shape(call, values.shape[1:])
        self.adopt(BlockStore(values, cells, lengths), spec)

    def adopt(self, block: BlockStore, spec: Spec) -> None:
        self.store, self.spec, self.written_length = block, spec, block.lengths.max()


def refuse_live_read(call: str) -> None:
    tracer.refuse(
        f"{call}reading an array from outside the graph, at an index that changes between calls, "
        "needs a graph for each index; allow a graph break here (fullgraph=False), or use "
        "contiguous=True"
    )


def larger(a: Index, b: Index) -> Any:
    if isinstance(a, Tensor):
        return a.clamp(min=b)
    # Both tracers make this a sym_max, which the Dynamo of torch 2.11 refuses on two constants.
    return b.clamp(min=a) if isinstance(b, Tensor) else max(a, b)


def count(slots: Slots) -> int:
    return slots.shape[0] if isinstance(slots, Tensor) else len(slots)


def one_slot(index: Index) -> Slots:
    return index.reshape(1) if isinstance(index, Tensor) else [index]


def as_tensor(slots: Slots, device: torch.device | None) -> Tensor:
    if isinstance(slots, Tensor):
        return slots
    if len(slots) == 1:  # It may be symbolic.
        return torch.full((1,), slots[0], dtype=torch.int64, device=device)
    return torch.tensor(slots, dtype=torch.int64, device=device)


def stack_equal(call: str, elements: list[Tensor]) -> Tensor:
    for element in elements[1:]:
        check_equal_shapes(call, elements[0].shape, element.shape)
    return torch.stack(elements)


def raise_unequal(call: str, a: Tensor, b: Tensor) -> None:
    raise ValueError(
        f"{call}shape mismatch: cannot join elements of shapes {list(a.shape)} and {list(b.shape)}"
    )


def check_is_contiguous(call: str, is_contiguous: bool) -> None:
    if not is_contiguous:
        raise ValueError(f"{call}invalid argument: this needs an array made with contiguous=True")


def check_has_rows(call: str, value: Tensor) -> None:
    if value.dim() == 0:
        raise ValueError(f"{call}a scalar has no rows to divide; use write()")


def check_concatenable(call: str, shape: Sequence[int]) -> None:
    if len(shape) == 0:
        raise ValueError(
            f"{call}a scalar element has no first dimension to join along; use stack()"
        )


def check_one_per_row(call: str, spec: Spec, *per_row: Tensor) -> None:
    if not spec.knows_shape():
        raise RuntimeError(f"{call}the element shape is not fully defined; pass element_shape")
    if len(spec.shape) == 0:
        raise ValueError(f"{call}a scalar element has no rows")
    for tensor in per_row:
        if not same_shape(tensor.shape, spec.shape[:1]):
            raise ValueError(
                f"{call}length mismatch: got shape {list(tensor.shape)} for {spec.shape[0]} rows"
            )


def check_one_index_per_row(call: str, indices: Slots, value: Tensor) -> None:
    if count(indices) != value.shape[0]:
        raise ValueError(
            f"{call}length mismatch: {count(indices)} indices for {value.shape[0]} rows"
        )
