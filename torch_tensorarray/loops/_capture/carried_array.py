"""The backend of an array inside a rolled step. Each call becomes one of `_array_markers`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._tracing import arguments, rules, tracer
from ..._tracing.carried import Description
from ..._tracing.recorder import call_prefix, public_name
from ..._tracing.spec import Spec
from .._array_markers import READ, READ_AND_CLEAR, lengths_marker, read_marker, write_marker
from .._errors import CANNOT_ROLL


class CarriedArray:
    __slots__ = ("description", "flow", "is_run", "is_used", "number", "spec")  # See _tracing.

    def __init__(self, number: int, description: Description, flow: Tensor, is_run: bool) -> None:
        self.number, self.description, self.flow = number, description, flow
        self.spec = Spec(description.dtype, description.device, description.shape, is_run)
        self.is_run = is_run  # Otherwise the step is traced only for the shapes of its outputs.
        self.is_used = False

    def example_element(self) -> Tensor:
        return self.spec.zeros(self.spec.shape if self.spec.knows_shape() else [0])

    def _call(self, operation: str) -> str:
        return call_prefix(operation, self.description.name)

    def _names(self, operation: str) -> tuple[str, str]:
        return public_name(operation), self.description.name

    def _refuse(self, operation: str, cause: str) -> NoReturn:
        tracer.refuse(f"{CANNOT_ROLL}{self._call(operation)}{cause}")

    def _needs_length(self, operation: str) -> int:
        if self.is_run:
            self._refuse(
                operation,
                "in a rolled loop len(ta) is not known, and with it append, slices and negative "
                "indices; carry a counter, or use lengths()",
            )
        return 0

    def _slots(self, slots: Any) -> Tensor:
        return rules.as_tensor(slots, self.spec.device).to(self.spec.device)

    def _one_slot(self, operation: str, index: Any, counts_back: bool = False) -> Any:
        index = arguments.integer(self._call(operation), "index", index)
        if counts_back and not isinstance(index, Tensor) and index < 0:
            self._needs_length(operation)
        return rules.one_slot(index)

    def _admit(self, operation: str, value: Any, stacked: bool = False) -> Tensor:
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
        self.is_used = True
        rows = rows if torch.is_grad_enabled() else rows.detach()
        with torch.enable_grad():  # Even under no_grad, the flow must keep its history.
            self.flow = write_marker(
                self.flow, index, rows, mask, self.number, *self._names(operation)
            )

    def _read(self, operation: str, index: Tensor, clears: bool) -> Tensor:
        if not self.spec.knows_shape():
            self._refuse(operation, "the element shape is not fully defined; pass element_shape")
        example = self.example_element()
        # The loop's block has one dtype, so here a read fixes it.
        self.spec = self.spec.with_type_of(self._call(operation), example)
        self.is_used = True
        access = READ_AND_CLEAR if clears else READ
        element = list(example.shape), example.dtype
        with torch.enable_grad():
            rows, self.flow = read_marker(
                self.flow,
                index.to(example.device),
                *element,
                access,
                self.number,
                *self._names(operation),
            )
        return rows if torch.is_grad_enabled() else rows.detach()

    def _row_index(self, operation: str, index: Any, *others: Tensor) -> Tensor:
        call = self._call(operation)
        index = self._slots(arguments.integers(call, "index", index))
        rules.check_one_per_row(call, self.spec, index, *others)
        return index[None]

    def write(self, index: Any, value: Any, operation: str = "write") -> None:
        slots, value = (
            self._one_slot(operation, index, operation == "set"),
            self._admit(operation, value),
        )
        self._write(operation, self._slots(slots), value[None])

    def set(self, index: Any, value: Any) -> None:
        self.write(index, value, "set")

    def append(self, value: Any) -> None:
        self.write(self._needs_length("append"), value)

    def scatter(self, indices: Any, value: Any) -> None:
        value = self._admit("scatter", value, stacked=True)
        slots = arguments.integers(self._call("scatter"), "indices", indices)
        rules.check_one_index_per_row(self._call("scatter"), slots, value)
        self._write("scatter", self._slots(slots), value)

    def write_rows(self, index: Any, value: Any, mask: Any) -> None:
        value = self._admit("write_rows", value)
        masks = (
            []
            if mask is None
            else [arguments.mask(self._call("write_rows"), mask).to(value.device)]
        )
        self._write("write_rows", self._row_index("write_rows", index, *masks), value[None], *masks)

    def read(self, index: Any) -> Tensor:
        return self._read(
            "read", self._slots(self._one_slot("read", index)), self.description.clears
        )[0]

    def get(self, index: Any) -> Tensor:
        return self._read("get", self._slots(self._one_slot("get", index, True)), False)[0]

    def gather(self, indices: Any) -> Tensor:
        slots = arguments.integers(self._call("gather"), "indices", indices)
        return self._read("gather", self._slots(slots), self.description.clears)

    def stack(self, dim: int) -> Tensor:
        return self.gather(torch.arange(self.size(), device=self.spec.device)).movedim(0, dim)

    def concat(self) -> Tensor:
        return self.stack(0).flatten(0, 1)

    def read_rows(self, index: Any) -> Tensor:
        return self._read("read_rows", self._row_index("read_rows", index), False)[0]

    def lengths(self) -> Tensor:
        rules.check_one_per_row(self._call("lengths"), self.spec)
        example = self.example_element()
        with torch.enable_grad():
            lengths, self.flow = lengths_marker(
                self.flow, example.shape[0], example.device, self.number
            )
        return lengths

    def length(self) -> int:
        return self._needs_length("length")

    def slice(self, start: Any, stop: Any) -> Tensor:
        return self.gather(range(self._needs_length("slice")))

    def size(self) -> int:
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

    def obstacle_to_rolling(self) -> str:
        return "an inner loop carries an array of the outer loop; use it in the outer step"

    def _outside_only(self, *_: Any) -> NoReturn:
        tracer.refuse(
            f"{CANNOT_ROLL}a step can only read and write the elements of a TensorArray; "
            "do anything else with it before or after the loop"
        )

    unstack = split = jagged_parts = close = to = detach = repr = handle = state = _outside_only
    grad = grad_with_shape = retain_grad = _outside_only
