"""What stands for a list, or for a tensor that grows by `cat`, while a step is traced."""

from typing import Any

import torch
from torch import Tensor

from ...._tracing.spec import same_shape
from ...._tracing.tracer import for_real
from ....tensor_array import TensorArray
from ..._capture.branches.present import own_predicate
from ..._capture.python.numbers import tensor_for
from ..._carry import cannot_roll
from ..._trees import Tree
from ..site import ListUse
from . import aliasing, traced
from .forms import TENSOR, Block, are_same_forms, described, put_together, take_apart
from .rows import Rows


class Entry:
    """One call that adds to a list. A mask says whether the step has made it."""

    def __init__(self, form: Tree, tensors: list[Tensor], is_block: bool) -> None:
        self.form, self.tensors, self.is_block, self.mask = form, tensors, is_block, own_predicate()

    def element(self) -> list[Tensor]:
        return [tensor[0] for tensor in self.tensors] if self.is_block else self.tensors


class Log:
    """All that a step adds to one list, on whichever path."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.versions: list[tuple[Tensor, int]] = []
        self.has_an_older_container = False


class ListInStep:
    """The loop carries `newest` and `length`, if the step reads those.

    What it adds becomes the loop's `ys`. A list that is read at any index, or that grows for an
    unknown number of steps, is in `arrays` instead. One that is only read is in `table`.
    """

    holds_users_state = True

    def __init__(self, use: ListUse, form: Tree, length: int) -> None:
        self.name, self.growth, self.form, self.length = use.name, use.growth, form, length
        self.counts = use.reads_length
        self.newest: tuple[Any, ...] = ()  # The oldest of them first.
        self.table: Block | None = None
        self.arrays: list[TensorArray] | None = None
        self.log: Any = None

    def refuse(self, what: str) -> None:
        cannot_roll(f"it {what}, `{self.name}`")

    def add(self, value: object) -> None:
        form, leaves, constants = take_apart(value)
        if constants or not leaves:
            self.refuse(
                f"adds {described(value)}, where only tensors and numbers can be stacked, to a list"
            )
        tensors = [tensor_for(leaf, torch.device("cpu")) for leaf in leaves]
        if self.arrays is not None:
            if not are_same_forms(form, self.form):
                self.refuse("adds elements of different types to a list")
            for array, tensor in zip(self.arrays, tensors):
                array.append(tensor)
                self.log.versions.append((tensor, aliasing.version_of(tensor)))
        self.log.entries.append(Entry(form, tensors, is_block=False))
        self.log.has_an_older_container |= for_real(traced.note_element, value)
        if self.newest:
            self.newest = (*self.newest[1:], value)
        if self.counts:
            self.length = self.length + 1

    def is_only_filled(self) -> bool:
        return self.arrays is None and not (self.newest or self.counts)

    def add_block(self, block: Block) -> None:
        self.log.entries.append(Entry(block.form, block.stacked, is_block=True))

    def whole(self) -> Rows:
        return self[:]

    def __getitem__(self, key: Any) -> Any:
        if self.table is not None:
            return (
                Rows([], (self.table.part(key),))
                if isinstance(key, slice)
                else self.table.element(key)
            )
        if self.growth < 0:  # It keeps the elements in the order in which they were added.
            if isinstance(key, slice):
                self.refuse("takes a slice of a list that grows at its front")
            key = -1 - key
        if isinstance(key, int) and -len(self.newest) <= key < 0:
            return self.newest[key]
        if self.arrays is None:
            self.refuse("reads an empty list")
        tensors = [array[key] for array in self.arrays]  # type: ignore[union-attr]
        if isinstance(key, slice):
            return Rows([], (Block(self.form, tensors, is_a_prefix=True),))
        return put_together(self.form, tensors)


class Growing:
    """Its `rows` are its slices along the dimension in which it grows."""

    holds_users_state = True

    def __init__(self, name: str, tensor: Tensor, dim: int) -> None:
        self.name, self.dim, self.rank = name, dim % tensor.dim(), tensor.dim()
        self.rows = Rows([], (Block(TENSOR, [tensor.movedim(dim, 0)]),))
        self.like = tensor.new_empty(tensor.shape[: self.dim] + tensor.shape[self.dim + 1 :])

    def extended(self, cat: Any, more: Any) -> "Growing":
        is_torchs = cat is torch.cat or cat is torch.concat or cat is torch.concatenate
        if not (is_torchs and isinstance(more, Tensor) and more.dim() == self.rank):
            cannot_roll(f"`{self.name}` changes its shape from step to step")
        for row in more.unbind(self.dim):
            if row.dtype != self.like.dtype or not same_shape(row.shape, self.like.shape):
                cannot_roll(f"`{self.name}` gets parts of another type than it has")
            self.rows.append(row.clone())
        return self

    def whole(self) -> Tensor:
        return self.rows.applied(torch.stack, self.dim)

    def __getitem__(self, key: Any) -> Tensor:
        parts = list(key) if isinstance(key, tuple) else [key]
        if parts[0] is ... and len(parts) <= self.rank + 1:
            parts[:1] = [slice(None)] * (self.rank - len(parts) + 1)
        is_simple = all(isinstance(part, (slice, int)) for part in parts[: self.dim + 1])
        if not (is_simple and self.dim < len(parts)) or any(
            isinstance(p, int) for p in parts[: self.dim]
        ):
            return self.whole()[key]
        own, before, after = parts[self.dim], parts[: self.dim], parts[self.dim + 1 :]
        if isinstance(own, int):
            return self.rows[own][(*before, *after)]
        return self.rows[own].applied(torch.stack, self.dim)[(*before, slice(None), *after)]
