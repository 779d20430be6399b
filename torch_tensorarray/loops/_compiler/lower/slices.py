"""Slices of an array at bounds that vary from step to step.

A slice is a view of the block, whose size and offset are symbols that each step reads.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._errors import CANNOT_ROLL
from ..._step import array_markers as markers
from ..autodiff.step_sizes import Slice, new_symbol
from ..ir.instructions import AtenCall, Fault
from ..ir.operators import Op
from ..ir.sizes import Size
from ..ir.steps import Task
from ..ir.values import View
from . import arrays
from .edits import add_to
from .terms import Builder, NotCompiled, Term, copy_instruction, where

_NO_SLOT = 2**31 - 1
_MISFIT = (
    f"{CANNOT_ROLL}shape mismatch: in one step, a slice of a TensorArray has a length that "
    "does not fit its use"
)


def _seal(cells: Tensor, start: int, count: int, has_zeros: bool, name: str) -> None:
    """What `_sealing` generates."""
    size, columns = cells.shape
    block = cells.new_empty(size, columns, 0), cells, cells.new_zeros(columns, dtype=torch.int64)
    slots, nothing = (
        torch.arange(start, start + count, device=cells.device),
        cells.new_empty(count, columns, 0),
    )
    arrays.internal.transfer_cells(
        *block, slots, None, nothing, markers.READ, False, has_zeros, "slice", name
    )


def _require(size: int, least: int, is_zero: bool | None) -> None:
    if size < least or (is_zero is not None and (size == 0) != is_zero):
        raise RuntimeError(_MISFIT)


_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")
_library.define("seal(Tensor(a!) cells, int start, int count, bool has_zeros, str name) -> ()")
_library.impl("seal", _seal, "CompositeExplicitAutograd")
_library.define("require_size(int size, int least, bool? is_zero) -> ()")
_library.impl("require_size", _require, "CompositeExplicitAutograd")


def _first_slot(start: View | None, array: arrays.Array) -> Size:
    if start is None or not start.is_in_memory:
        return 0
    symbol = new_symbol("start")
    symbol.source, symbol.bound = start, array.block.cells.type.shape[0]
    return symbol.size


def _sealing(access: arrays.Access, cells: View, first: Size, size: Size) -> Task:
    """Checks the states of those cells, and marks them as read."""
    builder = Builder(cells.device)
    try:
        states, limit = Term(cells, builder), Term(View.of_size(size), builder)
        slots = (builder.positions(cells.shape, 0) + first).to(torch.int32)
        for state, text in arrays.refused_states(access).items():
            bad = where(states.equals(state), slots, _NO_SLOT).reduce(Op.MINIMUM, [0])
            fault = arrays.fault(access, text, state)
            builder.check(bad.equals(_NO_SLOT), fault, bad, builder.positions(bad.shape), limit)
        read = builder.number(arrays.STATE_AFTER[markers.READ], torch.int32)
        builder.assign(cells, read)
        return Task(builder.instructions, builder.made, has_effect=True)
    except NotCompiled:
        whole = cells.buffer.view
        arguments = [whole, first, cells.shape[0], access.has_zeros, access.names[1]]
        call = AtenCall(arrays.internal.seal.default, arguments, edits=[whole], has_effect=True)
        return Task([call], [], has_effect=True)


def _requirement(start: View, size: Size, least: int, is_zero: bool | None) -> tuple[View, Task]:
    """Also returns `start` anew, so that no read of a slice that does not fit comes before it."""
    builder = Builder(start.device)
    try:
        value = Term(View.of_size(size), builder)
        is_fine = value >= least
        if is_zero is not None:
            is_fine &= value.equals(0) if is_zero else value.differs(0)
        fault = Fault(_MISFIT, lambda _, start, value: _require(value, least, is_zero))
        start = builder.check(is_fine, fault, Term(start, builder), value).view
        return start, Task(builder.instructions, builder.made, has_effect=True)
    except NotCompiled:
        call = AtenCall(
            arrays.internal.require_size.default, [size, least, is_zero], has_effect=True
        )
        return start, Task([call], [], has_effect=True)


def with_length(
    facts: Slice, start: View | None, count: View, most: Size
) -> tuple[Any, list[Task]]:
    """Has each step read a slice's symbol from `count`. It returns `start` anew."""
    facts.symbol.source, facts.symbol.bound = count, most
    tasks = []
    for requirement in facts.requirements:
        start, task = _requirement(start or View.filled(count.type, 0), *requirement)
        tasks.append(task)
    return start, tasks


def read(
    array: arrays.Array, facts: Slice, length: Size, args: list[Any]
) -> tuple[View, list[Task]]:
    """`length` is the slice's first size in the graph, which may be another slice's."""
    _, start, count, _, _, _, has_zeros, overwrites, name = args
    block, size = array.block, array.block.cells.type.shape[0]
    start, tasks = with_length(facts, start, count, size)
    first = _first_slot(start, array)
    rows = block.values.view.narrow(0, first, length)
    names = "slice", name
    access = arrays.Access(block, block.values, markers.READ, count.unsqueeze(0), None, rows, names)
    cells = block.cells.view.narrow(0, first, facts.symbol.size)
    tasks.append(_sealing(access._replace(has_zeros=has_zeros), cells, first, size))
    if not overwrites:
        return rows, tasks
    copy = View.new(rows.type)
    return copy, [*tasks, Task([copy_instruction(copy, rows)], [copy.buffer], has_effect=True)]


def add_gradient(array: arrays.Array, start: View | None, rows: View) -> Task:
    place = array.gradients.view.narrow(0, _first_slot(start, array), rows.shape[0])
    return replace(add_to(place, rows), has_effect=True)
