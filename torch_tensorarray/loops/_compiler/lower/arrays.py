"""Reads and writes of an array of the carry, and of its gradient block.

One element at a time is generated code, which tracks the cells as csrc/kernels/slot_state.h says.
Several at a time go to the operators of csrc/loop/array_operators.cpp.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...._torch.dispatch import OpOverload
from ..._step import array_markers as markers
from ..._step import slot_checks as _slot_checks
from ..ir.instructions import AtenCall, Fault, Map
from ..ir.interface import Block
from ..ir.operators import Op
from ..ir.sizes import Size, Symbol, evaluate
from ..ir.values import CPU, Buffer, View
from .indexing import Places
from .terms import Builder, Term, require, rule, where

internal = torch.ops._tensorarray_internal

_EMPTY, _WRITTEN, _READ, _CLEARED = range(4)
STATE_AFTER = {markers.WRITE: _WRITTEN, markers.READ: _READ, markers.READ_AND_CLEAR: _CLEARED}


class Array(NamedTuple):
    block: Block
    gradients: Buffer


class Access(NamedTuple):
    """What a marker says. `dense` is [items, *element], and is what is read or written."""

    block: Block | None  # None for a gradient block, which tracks no cells.
    values: Buffer
    kind: int
    slots: View
    mask: View | None
    dense: View
    names: tuple[str, ...] = ()  # Of the operation and of the array, for errors.
    overwrites: bool = False
    has_zeros: bool = True  # Whether an empty slot can be read.


def access_of(marker: OpOverload, arrays: list[Array], args: list[Any], out: Any) -> Access:
    if marker is markers.read_marker:
        _, index, _, _, kind, number, has_zeros, *names = args
        block = arrays[number].block
        return Access(
            block, block.values, kind, index, None, out[0], tuple(names), False, has_zeros
        )
    if marker is markers.write_marker:
        _, index, rows, mask, number, overwrites, *names = args
        block = arrays[number].block
        return Access(
            block, block.values, markers.WRITE, index, mask, rows, tuple(names), overwrites
        )
    if marker is markers.take_marker:
        gradients = arrays[args[4]].gradients
        return Access(None, gradients, markers.READ, args[1], None, out[0], (), args[5])
    return Access(None, arrays[args[3]].gradients, markers.WRITE, args[1], None, args[2])


def operator_call(access: Access) -> AtenCall:
    """Its views must be contiguous."""
    block, values, kind, index, mask, dense, names, *rules = access
    edits = [values.view if kind == markers.WRITE else dense]
    arguments: list[Any]
    if block is None:
        op, arguments = internal.add_gradient, [values.view, index, dense]
        if kind != markers.WRITE:
            op, arguments = internal.take_gradient, [*arguments, access.overwrites]
            edits += [values.view] * access.overwrites
        return AtenCall(op.default, arguments, edits=edits, has_effect=True)
    arguments = [*(buffer.view for buffer in block), index, mask, dense, kind, *rules, *names]
    edits += [block.cells.view, block.lengths.view]
    return AtenCall(internal.transfer_cells.default, arguments, edits=edits, has_effect=True)


def fault(access: Access, text: str, state: int = _EMPTY) -> Fault:
    def raise_error(symbols: Mapping[Symbol, int], slot: int, column: int, size: int) -> None:
        """The array's own kernel meets the same fault, in a block that has only this one cell."""
        is_per_row, columns = len(access.slots.shape) == 2, evaluate(_columns(access), symbols)
        cells = torch.zeros(size, columns, dtype=torch.int32, device=CPU)
        if state != _EMPTY:
            cells[slot, column] = state
        block = cells.new_empty(size, columns, 0), cells, cells.new_zeros(columns, dtype=torch.long)
        index = torch.full((1, columns) if is_per_row else (1,), slot, device=CPU)
        mask = torch.arange(columns, device=CPU) == column if is_per_row else None
        dense = cells.new_empty(1, columns, 0)
        rules = access.overwrites, access.has_zeros
        internal.transfer_cells(*block, index, mask, dense, access.kind, *rules, *access.names)

    return Fault(f"TensorArray: an index {text}", raise_error)


def _columns(access: Access) -> Size:
    return (*access.dense.shape, 1)[1]


def refused_states(access: Access) -> dict[int, str]:
    if access.kind != markers.WRITE:
        return {_CLEARED: "was cleared"} | (
            {} if access.has_zeros else {_EMPTY: "was never written"}
        )
    taken = {
        _WRITTEN: "was already written",
        **dict.fromkeys([_READ, _CLEARED], "was already read"),
    }
    return {} if access.overwrites else taken


def _track_cells(builder: Builder, access: Access, block: Block, slots: Term) -> Term:
    """Checks and marks the cells. Returns their slots, with -1 for those that are masked."""
    size = Term(View.of_size(block.cells.type.shape[0]), builder)
    details = builder.positions(slots.shape), size
    mask = None if access.mask is None else Term(access.mask, builder)
    is_fine = (slots >= 0) & (slots < size)
    is_fine = is_fine if mask is None else is_fine | ~mask
    slots = builder.check(is_fine, fault(access, "is out of range"), slots, *details)
    slots = slots if mask is None else where(mask, slots, -1)
    cells = Places(block.cells.view.select(0, 0), slots, _columns(access))
    states, is_write = cells.read(), access.kind == markers.WRITE
    for state, text in refused_states(access).items():
        slots = builder.check(states.differs(state), fault(access, text, state), slots, *details)
    cells._replace(indices=slots).write(builder.number(STATE_AFTER[access.kind], torch.int32))
    if is_write:
        builder.add(Map(Op.COPY, block.lengths.view, ((slots + 1).view,), Op.MAXIMUM, True))
    return slots


def generate(builder: Builder, access: Access) -> None:
    require(access.dense.shape[0] == 1 and access.dense.numel != 0)
    index = access.slots.select(0, 0)
    slots = Term(index.expand([_columns(access)]), builder)
    if access.block is not None:
        slots = _track_cells(builder, access, access.block, slots)
    dense, first_slot = access.dense.select(0, 0), access.values.view.select(0, 0)
    slots = slots.reshape((*dense.shape[:1], *[1] * (len(dense.shape) - 1)))
    places = Places(first_slot, slots, first_slot.numel)
    if access.kind == markers.WRITE:
        places.write(Term(dense, builder), adds=access.block is None)
    else:
        builder.assign(dense, places.read())
        if access.overwrites:
            places.write(builder.number(0, dense.dtype))


@rule(_slot_checks.checked)
def _checked(
    builder: Builder, is_fine: Term, slots: Term, limit: Term, kind: str, call: str, array: int
) -> Term:
    # A GPU can only assert, and a lack of room is no error.
    require(kind != _slot_checks.ROOM or not builder.target.is_asynchronous)
    is_a_slice = kind == _slot_checks.NOT_EMPTY
    fault = Fault(
        f"TensorArray: {'a slice is empty' if is_a_slice else 'an index is out of range'}",
        lambda _, slot, limit: _slot_checks.raise_fault(kind, call, array, slot, limit),
    )
    return builder.check(is_fine, fault, slots, limit)
