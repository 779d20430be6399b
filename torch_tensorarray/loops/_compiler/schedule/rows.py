"""Finds a batch axis that runs through many instructions, such as the 10,000 of [10000, 3].

Each index along it is a *row*. A buffer has rows if it is an array of [any, rows, pitch] elements,
and an instruction keeps to them if its row r touches only the buffer's row r.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..ir.instructions import Instruction, Linalg, Map, Matmul, Nest
from ..ir.sizes import Size, are_fixed, constant_of, quotient
from ..ir.values import Buffer, View


class Rows(NamedTuple):
    """How a buffer holds them."""

    number: Size
    pitch: int  # How many elements of a row lie side by side.

    def _parts(self, distance: Size) -> tuple[Size, int]:
        """How many whole sets of rows it passes, or None, and how many elements besides."""
        block = self.number * self.pitch
        rest = constant_of(distance) % block if isinstance(block, int) else constant_of(distance)
        return quotient(distance - rest, block), rest

    def are_kept_by(self, view: View, axis: int) -> bool:
        others = [run for dim, run in enumerate(zip(view.shape, view.strides)) if dim != axis]
        blocks, last = self._parts(view.offset)
        if blocks is None or view.strides[axis] != self.pitch:
            return False
        first = last
        for size, stride in others:
            if size != 1 and quotient(stride, self.number * self.pitch) is None:
                if not are_fixed(size, stride):
                    return False
                first += min((size - 1) * stride, 0)
                last += max((size - 1) * stride, 0)
        return first >= 0 and last < self.pitch

    def moved(self, view: View, axis: int, buffer: Buffer, strides: tuple[Size, ...]) -> View:
        """A view that keeps to the rows, in a buffer that has those three strides instead."""
        of_blocks, of_rows, of_elements = strides

        def stride_for(old: Size) -> Size:
            blocks = quotient(old, self.number * self.pitch)
            return old * of_elements if blocks is None else blocks * of_blocks

        new = [of_rows if dim == axis else stride_for(s) for dim, s in enumerate(view.strides)]
        blocks, rest = self._parts(view.offset)
        return View(buffer, view.shape, tuple(new), blocks * of_blocks + rest * of_elements)


class ByRow(NamedTuple):
    """An instruction with its rows as one dimension."""

    instruction: Any
    axis: int

    def views(self) -> list[tuple[View, int | None]]:
        """Each with its dimension for the rows, if a row does not use all of it."""
        instruction, axis = self
        if isinstance(instruction, Matmul) and axis == 1:
            own = filter(None, (instruction.result, instruction.a, instruction.addend))
            return [*((view, axis) for view in own), (instruction.b, None)]
        moved = [map.indirect for map in maps_of(instruction)]
        return [(v, None if any(v is m for m in moved) else axis) for v in instruction.views()]


def maps_of(instruction: Instruction) -> list[Map]:
    if isinstance(instruction, Nest):
        return instruction.maps
    return [instruction] if isinstance(instruction, Map) else []


def _by_row(instruction: Instruction, view: View, rows: Rows) -> ByRow | None:
    """From one of its views, whose buffer has those rows."""
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides)):
        inner = quotient(rows.pitch, stride) if isinstance(stride, int) and stride > 0 else None
        if not inner or not (outer := quotient(size, rows.number * inner)):
            continue
        if maps_of(instruction):
            sizes = [*[outer] * (outer != 1), rows.number, *[inner] * (inner != 1)]
            shape = (*view.shape[:dim], *sizes, *view.shape[dim + 1 :])
            return ByRow(_with_dim_split(instruction, dim, shape), dim + (outer != 1))
        last_dim = {Matmul: int(view is not getattr(instruction, "b", None)), Linalg: 0}
        if size == rows.number and dim <= last_dim.get(type(instruction), -1):
            return ByRow(instruction, dim)
    return None


def _with_dim_split(instruction: Any, dim: int, shape: tuple[Size, ...]) -> Instruction:
    def split(view: View) -> View:
        strides = [view.strides[dim]]
        for size in reversed(shape[dim + 1 : dim + 1 + len(shape) - len(view.shape)]):
            strides.insert(0, strides[0] * size)
        whole = (*view.strides[:dim], *strides, *view.strides[dim + 1 :])
        return View(view.buffer, shape, whole, view.offset)

    return instruction.with_views(split)


class Batch:
    """What follows from the rows of one buffer. They spread only through those that `matter`."""

    def __init__(
        self,
        instructions: Iterable[Instruction],
        seed: Buffer,
        rows: Rows,
        matters: Callable[[Buffer], bool],
    ) -> None:
        self.number, self.matters = rows.number, matters
        self.rows = {seed: rows}
        self.by_row: dict[Instruction, ByRow] = {}
        users = defaultdict(list)
        for instruction in instructions:
            for view in instruction.views():
                users[view.buffer].append((instruction, view))
        pending = [seed]
        while pending:
            for instruction, view in users[buffer := pending.pop()]:
                if instruction not in self.by_row:
                    if found := _by_row(instruction, view, self.rows[buffer]):
                        self.by_row[instruction] = found
                        pending += self._spread(found)

    def _spread(self, found: ByRow) -> list[Buffer]:
        new = []
        for view, axis in found.views():
            pitch = 0 if axis is None else view.strides[axis]
            if are_fixed(pitch) and pitch > 0 and view.buffer not in self.rows:
                is_whole = quotient(view.buffer.numel, self.number * pitch) is not None
                if is_whole and view.is_in_memory and self.matters(view.buffer):
                    self.rows[view.buffer] = Rows(self.number, pitch)
                    new.append(view.buffer)
        return new

    def mixed_by(self, instruction: Instruction) -> set[Buffer]:
        """The buffers to whose rows it does not keep."""
        found = self.by_row.get(instruction)
        views = found.views() if found else [(view, None) for view in instruction.views()]
        return {
            view.buffer
            for view, axis in views
            if view.buffer in self.rows
            and (axis is None or not self.rows[view.buffer].are_kept_by(view, axis))
        }

    def has_independent_rows(self, instruction: Instruction) -> bool:
        """Whether any of its rows can run without the others."""
        return (
            instruction in self.by_row
            and not self.mixed_by(instruction)
            and all(view.buffer in self.rows for view in instruction.writes())
        )
