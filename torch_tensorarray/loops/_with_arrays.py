"""Runs a rolled loop on the blocks of its arrays, and stores those once it has succeeded."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._torch_private import peek_interpreter_stack
from .._tracing import carried
from .._tracing.arguments import MAX_SLOTS
from .._tracing.block import EMPTY
from .._tracing.carried import Description
from ..tensor_array import TensorArray
from . import _carry
from ._capture import Loop, Results, capture, roll_in_graph
from ._compiler.ir.interface import Block
from ._errors import only_first_derivatives
from ._running.growing import Part, resized
from ._running.segments import Checkpoint

_FIRST_ROOM = 32  # For a while_loop, in slots beyond the elements.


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


def _leading(core: Any, slots: int) -> Block:
    values, cells, lengths = core.leading_slots(slots)
    return Block(resized(values, slots), resized(cells, slots), lengths)


def _first_block(core: Any, array: Description, loop: Loop, steps: int) -> Block:
    slots = array.size
    if loop.takes_part_of(array):
        wanted = core.length() + (_FIRST_ROOM if loop.stops else steps)
        slots = min(max(wanted, slots), MAX_SLOTS) if array.grows else min(wanted, slots)
    with torch.set_grad_enabled(torch.is_grad_enabled() or array.overwrite):
        block = _leading(core, slots)
    _check_history(array, block.values)
    return block


def eagerly(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], arrays: list[TensorArray]
) -> Results | None:
    captured = capture(loop, carries, xs)
    if captured is None:
        return None
    cores = [*(array._core for array in arrays), *captured.closure_arrays]
    _carry.check_distinct(cores)
    if cores and peek_interpreter_stack() is not None:
        raise RuntimeError(only_first_derivatives("uses a TensorArray"))
    descriptions = [*loop.descriptions, *map(carried.describe, captured.closure_arrays)]
    blocks, counters, parts = [], list[Tensor](), []
    for number, (core, array) in enumerate(zip(cores, descriptions)):
        blocks.append(_first_block(core, array, loop, len(control)))
        counters.append(length := blocks[-1].length())
        if loop.takes_part_of(array):
            room, leading = len(carries) + len(counters), functools.partial(_leading, core)
            parts.append(Part(number, room, array.size, array.grows, leading))
            counters += [torch.full_like(length, n) for n in (len(blocks[-1].cells), array.size)]
    checkpoint = Checkpoint(*loop.checkpoint_for(descriptions))
    results = captured.run(control, carries, xs, blocks, counters, parts, checkpoint)
    for core, array, block in zip(cores, descriptions, results.blocks):
        if block is not None:
            size = max(array.size, int(block.length())) if array.grows else len(block.cells)
            core.assign(resized(block.values, size), resized(block.cells, size), block.lengths)
    return results
