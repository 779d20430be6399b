"""Elements kept one by one, for indices known while tracing. It compiles as a list does."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._torch.sizes import guard_scalar
from . import faults
from .spec import Spec

Slot = tuple[str, Tensor | None]


class SlotStore:
    __slots__ = ("has_history", "slots", "view")

    def __init__(self, view: Any = None) -> None:
        self.view = view  # Of the real array, for the slots that this graph has not touched.
        self.slots: dict[int, Slot] = {}
        self.has_history = view is not None

    def at(self, index: int) -> Slot:
        if index in self.slots:
            return self.slots[index]
        return ("empty", None) if self.view is None else getattr(self.view, f"slot_{index}")

    def write(
        self, call: str, indices: list[int], values: Sequence[Tensor], overwrite: bool
    ) -> None:
        staged: dict[int, Slot] = {}
        for index, value in zip(indices, values):
            index = int(guard_scalar(index))
            state = "empty" if overwrite else "written" if index in staged else self.at(index)[0]
            if state != "empty":
                fault = (
                    faults.ALREADY_READ if state in ("read", "cleared") else faults.ALREADY_WRITTEN
                )
                raise RuntimeError(f"{call}index {index} {fault}")
            staged[index] = ("written", value)
        self.slots.update(staged)
        self.has_history = self.has_history or any(value.requires_grad for value in values)

    def read(
        self, call: str, indices: list[int], clears: bool, spec: Spec
    ) -> tuple[list[Tensor], dict[int, Slot]]:
        """The elements, and the update to `slots` that the caller makes if all else succeeds."""
        values = []
        staged: dict[int, Slot] = {}
        for index in indices:
            index = int(guard_scalar(index))
            state, value = staged[index] if index in staged else self.at(index)
            if state in ("cleared", "edited"):
                fault = faults.CLEARED if state == "cleared" else faults.EDITED
                raise RuntimeError(f"{call}index {index} {fault}")
            staged[index] = ("cleared", None) if clears else ("read", value)
            if value is None and not spec.knows_shape():
                raise RuntimeError(f"{call}index {index} {faults.NEVER_WRITTEN}")
            values.append(spec.zeros(spec.shape) if value is None else value)
        return values, staged
