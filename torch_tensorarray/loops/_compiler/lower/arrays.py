"""Reads and writes of an array of the carry, and of its gradient block.

One element at a time is generated code, which keeps the books as csrc/kernels/slot_state.h says.
Several at a time go to the operators of csrc/loop/array_operators.cpp.
"""

from typing import Any, NamedTuple

import torch

from ... import _array_markers as markers
from ..ir.instructions import AtenCall, Fault, Map
from ..ir.interface import Block
from ..ir.operators import Op
from ..ir.sizes import Size, evaluate
from ..ir.values import CPU, Buffer, View
from .indexing import Places
from .terms import Builder, Term, require, where

internal = torch.ops._tensorarray_internal

_EMPTY, _WRITTEN, _READ, _CLEARED = range(4)
_STATE_AFTER = {markers.WRITE: _WRITTEN, markers.READ: _READ, markers.READ_AND_CLEAR: _CLEARED}


class Array(NamedTuple):
    block: Block
    gradients: Buffer


class Access(NamedTuple):
    """What a marker says. `dense` is [items, *element], and is what is read or written."""

    block: Block | None  # None for a gradient block, which keeps no books.
    values: Buffer
    kind: int
    slots: View
    mask: View | None
    dense: View
    names: tuple[str, ...] = ()  # Of the operation and of the array, for errors.


def access_of(marker: Any, arrays: list[Array], args: list[Any], out: Any) -> Access:
    if marker is markers.read_marker:
        _, index, _, _, kind, number, *names = args
        block = arrays[number].block
        return Access(block, block.values, kind, index, None, out[0], tuple(names))
    if marker is markers.write_marker:
        _, index, rows, mask, number, *names = args
        block = arrays[number].block
        return Access(block, block.values, markers.WRITE, index, mask, rows, tuple(names))
    if marker is markers.take_marker:
        return Access(None, arrays[args[4]].gradients, markers.READ, args[1], None, out[0])
    return Access(None, arrays[args[3]].gradients, markers.WRITE, args[1], None, args[2])


def operator_call(access: Access) -> AtenCall:
    """Its views must be contiguous."""
    block, values, kind, index, mask, dense, names = access
    edits = [values.view if kind == markers.WRITE else dense]
    if block is None:
        op = internal.add_gradient if kind == markers.WRITE else internal.take_gradient
        return AtenCall(op.default, [values.view, index, dense], edits=edits, has_effect=True)
    arguments = [*(buffer.view for buffer in block), index, mask, dense, kind, *names]
    edits += [block.cells.view, block.lengths.view]
    return AtenCall(internal.transfer_cells.default, arguments, edits=edits, has_effect=True)


def _fault(access: Access, text: str, state: int = _EMPTY) -> Fault:
    def raise_error(symbols: Any, slot: int, column: int, size: int) -> None:
        """The array's own kernel meets the same fault, in a block that has only this one cell."""
        is_per_row, columns = len(access.slots.shape) == 2, evaluate(_columns(access), symbols)
        cells = torch.zeros(size, columns, dtype=torch.int32, device=CPU)
        if state != _EMPTY:
            cells[slot, column] = state
        block = cells.new_empty(size, columns, 0), cells, cells.new_zeros(columns, dtype=torch.long)
        index = torch.full((1, columns) if is_per_row else (1,), slot, device=CPU)
        mask = torch.arange(columns, device=CPU) == column if is_per_row else None
        dense = cells.new_empty(1, columns, 0)
        internal.transfer_cells(*block, index, mask, dense, access.kind, *access.names)

    return Fault(f"TensorArray: an index {text}", raise_error)


def _columns(access: Access) -> Size:
    return (*access.dense.shape, 1)[1]


def _keep_books(builder: Builder, access: Access, block: Block, slots: Term) -> Term:
    """Checks and marks the cells. Returns their slots, with -1 for those that are masked."""
    size = Term(View.of_size(block.cells.type.shape[0]), builder)
    details = builder.positions(slots.shape), size
    mask = None if access.mask is None else Term(access.mask, builder)
    is_fine = (slots >= 0) & (slots < size)
    is_fine = is_fine if mask is None else is_fine | ~mask
    slots = builder.check(is_fine, _fault(access, "is out of range"), slots, *details)
    slots = slots if mask is None else where(mask, slots, -1)
    cells = Places(block.cells.view.select(0, 0), slots, _columns(access))
    states, is_write = cells.read(), access.kind == markers.WRITE
    refused = {_WRITTEN: "was already written", _READ: "was already read"} if is_write else {}
    for state, text in {
        **refused,
        _CLEARED: "was already read" if is_write else "was cleared",
    }.items():
        slots = builder.check(states.differs(state), _fault(access, text, state), slots, *details)
    cells._replace(indices=slots).write(builder.number(_STATE_AFTER[access.kind], torch.int32))
    if is_write:
        builder.add(Map(Op.COPY, block.lengths.view, ((slots + 1).view,), Op.MAXIMUM, True))
    return slots


def generate(builder: Builder, access: Access) -> None:
    require(access.dense.shape[0] == 1 and access.dense.numel != 0)
    index = access.slots.select(0, 0)
    slots = Term(index.expand([_columns(access)]), builder)
    if access.block is not None:
        slots = _keep_books(builder, access, access.block, slots)
    dense, first_slot = access.dense.select(0, 0), access.values.view.select(0, 0)
    slots = slots.reshape((*dense.shape[:1], *[1] * (len(dense.shape) - 1)))
    places = Places(first_slot, slots, first_slot.numel)
    if access.kind == markers.WRITE:
        places.write(Term(dense, builder), adds=access.block is None)
    else:
        builder.assign(dense, places.read())
