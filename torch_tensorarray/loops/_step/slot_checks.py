"""Checks of slots against numbers that change while a loop runs, such as its array's length."""

import torch
from torch import Tensor

from ..._tracing import faults
from ..._tracing.arguments import MAX_SLOTS, check_not_too_large
from .library import define

# What an index has to stay within. The last is only how many slots the loop has been given.
LENGTH, SIZE, ROOM = "length", "size", "room"
NOT_EMPTY = "not empty"  # For a slice of an array that would not know the shape of an empty one.


class OutOfRoom(Exception):
    """The loop has to run again, with that many slots of that array."""

    def __init__(self, array: int, slots: int) -> None:
        self.array, self.slots = array, slots


def raise_fault(kind: str, call: str, array: int, slot: int, limit: int) -> None:
    if kind == NOT_EMPTY:
        raise RuntimeError(f"{call}{faults.NO_ELEMENTS}")
    check_not_too_large(call, "index", slot, MAX_SLOTS - 1)
    if kind == ROOM:
        raise OutOfRoom(array, slot + 1)
    raise IndexError(f"{call}index {slot} is out of range for {kind} {limit}")


def _check(
    is_fine: Tensor, slots: Tensor, limit: Tensor, kind: str, call: str, array: int
) -> Tensor:
    if not is_fine.all():
        raise_fault(kind, call, array, int(slots[~is_fine][0]), int(limit))
    return slots.clone()


checked = define(  # Whatever follows uses its result.
    "checked(Tensor is_fine, Tensor slots, Tensor limit, str kind, str call, int array) -> Tensor",
    _check,
    lambda _, slots, *rest: torch.empty_like(slots),
)
