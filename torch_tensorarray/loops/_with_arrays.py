"""Runs a rolled loop on the blocks of its arrays, and stores those once it has succeeded.

A growing array gets a block with room for the steps. A while_loop stops when a block is full, and
goes on with one of twice the size. A slot that lies further out makes it start that part anew.
"""

from typing import Any

import torch
from torch import Tensor

from .._tracing import carried
from .._tracing.arguments import MAX_SLOTS
from .._tracing.block import EMPTY
from .._tracing.carried import Description
from ..tensor_array import TensorArray
from . import _carry
from ._capture import Captured, Loop, Results, capture, roll_in_graph
from ._compiler.ir.interface import Block
from ._slot_checks import OutOfRoom

# Beyond its elements, a while_loop's first block has this many slots. A later one has at least this
# many bytes, which take about as long to fill as the loop takes to stop and go on.
_FIRST_ROOM, _LEAST_BYTES = 32, 2**21


def _check_history(array: Description, values: Tensor) -> None:
    if array.overwrite and values.requires_grad and not torch.is_grad_enabled():
        _carry.cannot_roll(
            "under no_grad, an array with overwrite=True would lose its elements' history; use "
            "ta.detach()"
        )


def _store_in_graph(array: TensorArray, before: list[Tensor], after: Block) -> None:
    (old_values, old_cells, _), (values, cells, lengths) = before, after
    if torch.is_grad_enabled() or not old_values.requires_grad:
        array._backend().assign(values, cells, lengths)
        return
    with torch.enable_grad():  # What was written before the loop keeps its history.
        shape = (*old_cells.shape, *[1] * values.dim())[: values.dim()]
        values = torch.where((old_cells != EMPTY).reshape(shape), old_values, values)
        array._backend().assign(values, cells, lengths)


def in_a_graph(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], arrays: list[TensorArray]
) -> Results | None:
    if any(description.grows for description in loop.descriptions):
        _carry.cannot_roll(
            "a graph cannot hold an array that grows in a loop; give it a fixed size, or allow a "
            "graph break (fullgraph=False)"
        )
    blocks = [carried.block_of(array._core) for array in arrays]
    for description, block in zip(loop.descriptions, blocks):
        _check_history(description, block[0])
    results = roll_in_graph(loop, control, carries, xs, blocks)
    for array, before, after in zip(arrays, blocks, results.blocks if results is not None else []):
        if after is not None:
            _store_in_graph(array, before, after)
    return results


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


class _Taken:
    """The first slots of a real array, as far as the loop has got with them."""

    def __init__(self, core: Any, description: Description, loop: Loop, steps: int) -> None:
        self.core, self.description, self.is_used = core, description, False
        self.is_partial, slots = loop.takes_part_of(description), description.size
        if self.is_partial:
            wanted = core.length() + (_FIRST_ROOM if loop.stops else steps)
            slots = min(max(wanted, slots), MAX_SLOTS) if description.grows else min(wanted, slots)
        with torch.set_grad_enabled(torch.is_grad_enabled() or description.overwrite):
            self.block = self._leading(slots)
        _check_history(description, self.block.values)

    def _leading(self, slots: int) -> Block:
        values, cells, lengths = self.core.leading_slots(slots)
        return Block(_padded(values, slots), _padded(cells, slots), lengths)

    @property
    def room(self) -> int:
        return len(self.block.cells)

    def counters(self) -> list[Tensor]:
        length = self.block.length()
        limits = (self.room, self.description.size) if self.is_partial else ()
        return [length, *(torch.full_like(length, limit) for limit in limits)]

    def grow(self, least: int) -> None:
        values, cells, lengths = self.block
        worthwhile = (
            _LEAST_BYTES * self.room // (values.nbytes + cells.nbytes) if values.numel() else 0
        )
        slots = max(least, 2 * self.room, worthwhile)
        slots = min(slots, MAX_SLOTS if self.description.grows else self.description.size)
        if self.room < self.description.size:  # Slots that the loop has not seen may have a state.
            later = self._leading(slots).cells[self.room :]
            cells = torch.cat([cells, later.to(cells.device).expand(-1, cells.shape[1])])
        self.block = Block(_padded(values, slots), _padded(cells, slots), lengths)

    def is_nearly_full(self) -> bool:
        return self.is_partial and 2 * int(self.block.length()) >= self.room

    def store(self) -> None:
        values, cells, lengths = self.block
        if self.description.grows:
            size = max(self.description.size, int(self.block.length()))
            values, cells = values[:size], cells[:size]
        self.core.assign(values, cells, lengths)


def _with_room(captured: Captured, arrays: list[_Taken], *operands: Any) -> Results:
    """Each try draws the same random numbers, or else those that lead far out would be rarer."""
    is_partial, has_gpus = any(a.is_partial for a in arrays), torch.cuda.is_initialized()
    if is_partial:
        on_cpu, on_gpus = torch.get_rng_state(), torch.cuda.get_rng_state_all() if has_gpus else []
    while True:
        counters = [counter for array in arrays for counter in array.counters()]
        try:
            return captured.run(*operands, [array.block for array in arrays], counters)
        except OutOfRoom as wanted:
            arrays[wanted.array].grow(wanted.slots)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_gpus)


def eagerly(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], arrays: list[TensorArray]
) -> Results | None:
    captured = capture(loop, carries, xs)
    if captured is None:
        return None
    cores = [*(array._core for array in arrays), *captured.closure_arrays]
    if not cores:
        return captured.run(control, carries, xs, [], [])
    _carry.check_distinct(cores)
    descriptions = [*loop.descriptions, *map(carried.describe, captured.closure_arrays)]
    taken = [_Taken(*pair, loop, len(control)) for pair in zip(cores, descriptions)]
    may_pause = loop.stops and any(array.is_partial for array in taken)
    while True:
        results = _with_room(captured, taken, control, carries, xs)
        for array, block in zip(taken, results.blocks):
            if block is not None:
                array.block, array.is_used = block, True
        if not (may_pause and results.carries[2] > 0):
            break
        stopped, steps, *rest = results.carries
        carries = [~stopped, torch.zeros_like(steps), *rest]
        for array in filter(_Taken.is_nearly_full, taken):
            array.grow(0)
    for array in taken:
        if array.is_used:
            array.store()
    return results
