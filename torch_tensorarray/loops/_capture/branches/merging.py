"""Makes one path of two that have come to the same instruction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._torch.dynamo import Frame, VariableTracker, call_traced, fake_of
from ...._torch.sizes import statically_known_true
from ..python.heap import CELL, Heap, Snapshot, are_same
from ..python.numbers import mark, number_type, tensor_for
from .markers import select


class Predicate(NamedTuple):
    flag: VariableTracker
    parent: "Predicate | None"
    fork: object  # The two sides of one branch share it.


class Path(NamedTuple):
    """One way through a frame, while it waits for its turn."""

    at: int  # Its next instruction. After the last one, its stack has only the result.
    rank: float  # The lowest goes next, so that paths wait for each other where they meet.
    stack: list[VariableTracker]
    variables: dict[str, VariableTracker]
    blocks: list[object]
    heap: Snapshot
    predicate: Predicate | None
    modes: object


class Apart(Exception):
    """The paths have values that no one tensor can stand for."""


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    # Two symbols that are equal in this call become a condition of the trace.
    pairs = [(m, n) for m, n in zip(a.shape, b.shape) if not statically_known_true(m == n)]
    hints = [[getattr(getattr(n, "node", None), "hint", n) for n in pair] for pair in pairs]
    return all(m is not None and m == n for m, n in hints) and all(m == n for m, n in pairs)


class Merger:
    """Without `emits`, it only finds out whether the paths can be merged."""

    def __init__(self, frame: Frame, first: Path, second: Path, emits: bool) -> None:
        self.frame, self.first, self.second, self.emits = frame, first, second, emits
        self.merged: dict[tuple[int, int], VariableTracker] = {}
        self.partners: dict[int, int] = {}

    def value(self, a: VariableTracker | None, b: VariableTracker | None) -> Any:
        if a is None or b is None:
            raise Apart("a value that only one side has set")
        if are_same(a, b):
            return a
        a, b = a.realize(), b.realize()
        if (id(a), id(b)) not in self.merged:
            try:
                self.merged[id(a), id(b)] = self._different(a, b)
            except NotImplementedError:  # Dynamo knows no type for some things on its stack.
                raise Apart("different values") from None
        return self.merged[id(a), id(b)]

    def _different(self, a: VariableTracker, b: VariableTracker) -> VariableTracker:
        kinds = number_type(a), number_type(b)
        if kinds[0] is not None and kinds[0] is kinds[1]:
            return mark(self._selected(a, b)) if self.emits else a
        if kinds == (None, None) and a.is_tensor() and b.is_tensor():
            fakes = [fake_of(v) for v in (a, b)]
            if not _are_alike(*fakes):
                raise Apart(" and ".join(f"a {t.dtype} of shape {list(t.shape)}" for t in fakes))
            return self._selected(a, b) if self.emits else a
        if type(a) is type(b) and a.python_type() in (tuple, list):
            if len(a.items) == len(b.items) and (a.python_type() is tuple or self._are_new(a, b)):
                items = list(map(self.value, a.items, b.items))
                return call_traced(
                    self.frame, _tuple if a.python_type() is tuple else _list, *items
                )
        names = [k.__name__ if k else v.python_type_name() for k, v in zip(kinds, (a, b))]
        raise Apart(f"a {names[0]} and a {names[1]}")

    def _are_new(self, a: VariableTracker, b: VariableTracker) -> bool:
        """Whether each side has made its own list, so that one list can replace both."""
        if self.second.heap.knows(a) or self.first.heap.knows(b):
            return False
        return all(self.partners.setdefault(id(v), id(w)) == id(w) for v, w in ((a, b), (b, a)))

    def _selected(self, a: VariableTracker, b: VariableTracker) -> VariableTracker:
        flags = [path.predicate and path.predicate.flag for path in (self.first, self.second)]
        return call_traced(self.frame, _select, *flags, a, b)

    def stack(self) -> list[VariableTracker]:
        if len(self.first.stack) != len(self.second.stack):
            raise Apart("different values on their stacks")
        return list(map(self.value, self.first.stack, self.second.stack))

    def variables(self) -> dict[str, VariableTracker]:
        a, b = self.first.variables, self.second.variables
        return {name: self.value(a.get(name), b.get(name)) for name in {**a, **b}}

    def heap(self, heap: Heap) -> None:
        """The heap has to be in the second path's state. It leaves the merged one there."""
        states = self.first.heap, self.second.heap
        for owner, name, key in list(heap.changes(*states)):
            if name is not None:
                a, b = (heap.attribute_in(state, owner, name) for state in states)
                # A variable that one side has not bound is an error to read on that side.
                is_one_sided = name == CELL and None in (a, b)
                value = (b if a is None else a) if is_one_sided else self.value(a, b)
                if self.emits:
                    heap.record.store_attr_mutations.setdefault(owner, {})[name] = value
            elif key is None:
                raise Apart(f"a {owner.python_type_name()} that only one side has changed")
            else:
                value = self.value(*(heap.contents_in(state, owner)[key] for state in states))
                if self.emits:
                    owner.items[key] = value


def _select(first: Tensor, second: Tensor, a: Any, b: Any) -> Tensor:
    device: torch.device = first.device
    return select(first, second, tensor_for(a, device), tensor_for(b, device))


def _tuple(*items: object) -> tuple[object, ...]:
    return items


def _list(*items: object) -> list[object]:
    return list(items)
