"""The backend of an array inside a rolled step. Each call becomes one of `_array_markers`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ...._tracing import arguments, rules, tracer
from ...._tracing.arguments import Index, Slots
from ...._tracing.carried import Description
from ...._tracing.recorder import call_prefix, public_name
from ...._tracing.spec import Spec
from ..._errors import CANNOT_ROLL
from ..._step.array_markers import (
    READ,
    READ_AND_CLEAR,
    lengths_marker,
    read_marker,
    slice_marker,
    write_marker,
)
from ..._step.slot_checks import LENGTH, NOT_EMPTY, ROOM, SIZE, checked
from ..branches.present import predicate
from ..python.numbers import as_number
from .windows import as_counter


def _as_python_int(counter: Tensor) -> Tensor:
    tracer.remember("has_numbers", True)
    return as_number(counter.clone())


class CarriedArray:
    """`entered` has its flow, and then its counters, which the loop carries for it.

    The first counter is its length. If the loop may have been given only some of its slots, there
    are two more: how many those are, and its size before the loop.
    """

    __slots__ = (  # See _tracing.
        "counters",
        "description",
        "flow",
        "is_run",
        "is_used",
        "keeps_history",
        "number",
        "slots_written",
        "spec",
        "uses_length",
        "written_length",
    )

    def __init__(
        self, number: int, description: Description, entered: list[Tensor], is_run: bool
    ) -> None:
        self.number, self.description = number, description
        self.flow, self.counters, self.written_length = entered[0], entered[1:], entered[1]
        self.spec = Spec(description.dtype, description.device, description.shape, is_run)
        self.is_run = is_run  # Otherwise the step is traced only for the shapes of its outputs.
        self.is_used, self.uses_length, self.slots_written = False, False, 0
        # The default storage refers to its tensors, also where gradients are off.
        self.keeps_history = not description.contiguous

    def _is_partial(self) -> bool:
        return len(self.counters) > 1

    def _length(self) -> Tensor:
        self.uses_length = True
        return self.written_length

    def _size(self) -> Tensor:
        size = self.counters[2]
        return torch.maximum(size, self._length()) if self.description.grows else size

    def new_counters(self) -> list[Tensor]:
        """A length that no step asks for is not kept up."""
        return [self.written_length if self.uses_length else self.counters[0], *self.counters[1:]]

    def has_room(self) -> Tensor | None:
        """For another step like this one, if it goes on from the end. None if that is certain."""
        if not (self._is_partial() and self.slots_written):
            return None
        _, room, size = self.counters
        fits = self._length() + self.slots_written <= room
        return fits if self.description.grows else fits | (room >= size)

    def example_element(self) -> Tensor:
        return self.spec.zeros(self.spec.shape if self.spec.knows_shape() else [0])

    def _call(self, operation: str) -> str:
        return call_prefix(operation, self.description.name)

    def _names(self, operation: str) -> tuple[str, str]:
        return public_name(operation), self.description.name

    def _refuse(self, operation: str, cause: str) -> NoReturn:
        tracer.refuse(f"{CANNOT_ROLL}{self._call(operation)}{cause}")

    def _slots(self, slots: Slots) -> Tensor:
        return rules.as_tensor(slots, self.spec.device).to(self.spec.device)

    def _require(
        self, operation: str, is_fine: Tensor, slots: Tensor, limit: Tensor, kind: str
    ) -> Tensor:
        if (is_reached := predicate()) is not None:
            is_fine = is_fine | ~is_reached
        if tracer.is_exporting():
            tracer.require(is_fine, f"{self._call(operation)}an index is out of range")
            return slots
        return checked(is_fine, slots, limit, kind, self._call(operation), self.number)

    def _one_slot(self, operation: str, index: object, counts_back: bool = False) -> Tensor:
        index = arguments.integer(self._call(operation), "index", index)
        slot = self._slots(rules.one_slot(index))
        if not counts_back or (not isinstance(index, Tensor) and index >= 0):
            return slot
        length = self._length().to(slot.device)
        slot = self._require(operation, slot >= -length, slot, length, LENGTH)
        return torch.where(slot < 0, slot + length, slot)

    def _within_room(
        self, operation: str, slots: Tensor, mask: Tensor | None, may_grow: bool
    ) -> Tensor:
        """The block checks its slots against its own size, which may not be the array's."""
        if not self._is_partial():
            return slots
        size, room = self._size().to(slots.device), self.counters[1].to(slots.device)
        in_range = slots >= 0 if may_grow else (slots >= 0) & (slots < size)
        for is_fine, limit, kind in ((in_range, size, SIZE), (slots < room, room, ROOM)):
            is_fine = is_fine if mask is None else is_fine | ~mask
            slots = self._require(operation, is_fine, slots, limit, kind)
        return slots

    def _admit(self, operation: str, value: object, stacked: bool = False) -> Tensor:
        call = self._call(operation)
        if not isinstance(value, Tensor):
            value = arguments.from_python(call, value, self.spec.dtype, self.spec.device)
        if stacked:
            rules.check_has_rows(call, value)
        self.spec = self.spec.with_type_of(call, value).with_shape(
            call, value.shape[int(stacked) :]
        )
        if not self.is_run and not self.spec.knows_shape():
            self.spec = Spec(value.dtype, value.device, value.shape[int(stacked) :], False)
        return value

    def _write(
        self, operation: str, index: Tensor, rows: Tensor, mask: Tensor | None = None
    ) -> None:
        """`rows` has lost its history if it is to."""
        self.is_used = True
        if index.numel() == 0:
            return
        if (is_reached := predicate()) is not None:
            mask = is_reached.to(index.device) if mask is None else mask & is_reached
        index = self._within_room(operation, index, mask, self.description.grows)
        ends = index + 1 if mask is None else torch.where(mask, index + 1, 0)
        end = ends.max().to(self.written_length.device)
        self.written_length = torch.maximum(self.written_length, end)
        self.slots_written += index.shape[0]
        overwrites = self.description.overwrite
        with torch.enable_grad():  # Even under no_grad, the flow must keep its history.
            self.flow = write_marker(
                self.flow, index, rows, mask, self.number, overwrites, *self._names(operation)
            )

    def _write_one(
        self, operation: str, slot: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> None:
        if not (torch.is_grad_enabled() or self.keeps_history):
            value = value.detach()
        with torch.enable_grad():
            rows = value[None]
        self._write(operation, slot, rows, mask)

    def _element_to_read(self, operation: str) -> Tensor:
        if not self.spec.knows_shape():
            self._refuse(operation, "the element shape is not fully defined; pass element_shape")
        example = self.example_element()
        # The loop's block has one dtype, so here a read fixes it.
        self.spec = self.spec.with_type_of(self._call(operation), example)
        self.is_used = True
        return example

    def _read(self, operation: str, index: Tensor, clears: bool, is_one: bool = False) -> Tensor:
        example = self._element_to_read(operation)
        index = self._within_room(operation, index.to(example.device), None, may_grow=False)
        if (is_reached := predicate()) is not None:
            if clears:
                self._refuse(operation, "a branch on data cannot clear a slot; use ta[i]")
            index = torch.where(is_reached.to(index.device), index, 0)
        access = READ_AND_CLEAR if clears else READ
        arguments = index, list(example.shape), example.dtype, access, self.number
        with torch.enable_grad():
            rows, self.flow = read_marker(
                self.flow, *arguments, self.description.has_zeros, *self._names(operation)
            )
            rows = rows[0] if is_one else rows
        return rows if torch.is_grad_enabled() or (is_one and self.keeps_history) else rows.detach()

    def _row_index(self, operation: str, index: object, *others: Tensor) -> Tensor:
        index = self._slots(arguments.integers(self._call(operation), "index", index))
        self._check_has_rows(operation, index, *others)
        return index[None]

    def _check_has_rows(self, operation: str, *per_row: Tensor) -> None:
        rules.check_is_contiguous(self._call(operation), self.description.contiguous)
        rules.check_one_per_row(self._call(operation), self.spec, *per_row)

    def write(self, index: Any, value: object, operation: str = "write") -> None:
        value = self._admit(operation, value)
        self._write_one(operation, self._one_slot(operation, index, operation == "set"), value)

    def write_if(
        self, index: object, value: object, mask: object, operation: str = "write"
    ) -> None:
        mask = arguments.flag(self._call(operation), mask)
        value, self.is_used = self._admit(operation, value), True
        if mask is not False:
            mask = None if mask is True else mask.to(value.device)
            self._write_one(operation, self._one_slot(operation, index), value, mask)

    def set(self, index: object, value: object) -> None:
        self.write(index, value, "set")

    def append(self, value: object) -> None:
        self.write(self._length(), value, "append")

    def append_if(self, value: object, mask: object) -> None:
        self.write_if(self._length(), value, mask, "append")

    def scatter(self, indices: object, value: object) -> None:
        value = self._admit("scatter", value, stacked=True)
        slots = arguments.integers(self._call("scatter"), "indices", indices)
        rules.check_one_index_per_row(self._call("scatter"), slots, value)
        slots, value = self._slots(slots), value if torch.is_grad_enabled() else value.detach()
        if not self.description.overwrite:
            return self._write("scatter", slots, value)
        for k, row in enumerate(value.unbind()):  # Of a repeated index, the last has to win.
            self._write("scatter", slots[k : k + 1], row[None])

    def write_rows(self, index: object, value: object, mask: object) -> None:
        value, call = self._admit("write_rows", value), self._call("write_rows")
        masks = [] if mask is None else [arguments.mask(call, mask).to(value.device)]
        self._write_one("write_rows", self._row_index("write_rows", index, *masks), value, *masks)

    def read(self, index: object) -> Tensor:
        return self._read("read", self._one_slot("read", index), self.description.clears, True)

    def get(self, index: object) -> Tensor:
        return self._read("get", self._one_slot("get", index, True), False, True)

    def gather(self, indices: object) -> Tensor:
        slots = arguments.integers(self._call("gather"), "indices", indices)
        return self._read("gather", self._slots(slots), self.description.clears)

    def stack(self, dim: int) -> Tensor:
        if self.description.grows and self.is_run:
            self._refuse("stack", "the size of a growing array is not known in a step; use ta[:]")
        slots = torch.arange(self.description.size, device=self.spec.device)
        return self.gather(slots).movedim(0, dim)

    def concat(self) -> Tensor:
        return self.stack(0).flatten(0, 1)

    def read_rows(self, index: object) -> Tensor:
        index = self._row_index("read_rows", index)
        if index.numel() == 0:
            return self.example_element()
        return self._read("read_rows", index, False, True)

    def lengths(self) -> Tensor:
        self._check_has_rows("lengths")
        example = self.example_element()
        if example.shape[0] == 0:
            return example.new_zeros(0, dtype=torch.int64)
        with torch.enable_grad():
            lengths, self.flow = lengths_marker(
                self.flow, example.shape[0], example.device, self.number
            )
        return lengths

    def length(self) -> Index:
        return _as_python_int(self._length()) if self.is_run else 0

    def _bound(self, bound: object, length: Tensor) -> Tensor:
        position = as_counter(arguments.integer(self._call("slice"), "a slice's bound", bound))
        position = position.to(length.device)
        return torch.where(position < 0, position + length, position).clamp(min=0).minimum(length)

    def slice(self, start: object, stop: object) -> Tensor:
        if not self.is_run:
            return self.gather([])
        example, description = self._element_to_read("slice"), self.description
        length = self._length().to(example.device)
        count = length if stop is None else self._bound(stop, length)
        if start is not None:
            start = self._bound(start, length)
            count = (count - start).clamp(min=0)
        if not description.has_zeros:
            count = self._require("slice", count > 0, count, length, NOT_EMPTY)
        element = list(example.shape), example.dtype
        options = description.has_zeros, description.overwrite, description.name
        with torch.enable_grad():
            rows, self.flow = slice_marker(self.flow, start, count, *element, self.number, *options)
        return rows if torch.is_grad_enabled() else rows.detach()

    def size(self) -> Any:
        if self.description.grows and self.is_run:
            return _as_python_int(self._size())
        return self.description.size

    def dtype(self) -> torch.dtype | None:
        return self.spec.dtype

    def device(self) -> torch.device | None:
        return self.spec.device

    def element_shape(self) -> list[int] | None:
        return None if self.spec.shape is None else list(self.spec.shape)

    def name(self) -> str:
        return self.description.name

    def closed(self) -> bool:
        return False

    def _outside_only(self, *_: object) -> NoReturn:
        tracer.refuse(
            f"{CANNOT_ROLL}a step can only read and write the elements of a TensorArray; "
            "do anything else with it before or after the loop"
        )

    unstack = split = jagged_parts = close = to = detach = repr = handle = state = _outside_only
    grad = grad_with_shape = retain_grad = _outside_only
