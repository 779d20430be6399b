"""Runs a rolled loop on the blocks of its arrays, and stores those once it has succeeded."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._native import binding
from .._torch.functorch import peek_interpreter_stack
from .._tracing import carried
from .._tracing.arguments import MAX_SLOTS
from .._tracing.block import EMPTY
from .._tracing.carried import Description
from ..tensor_array import TensorArray
from . import _carry
from ._capture import Captured, Request, roll_in_graph
from ._capture.request import GraphOptions
from ._compiler.ir.interface import Block, Inputs
from ._errors import only_first_derivatives
from ._plain import ScanStep
from ._primitive import Options
from ._runtime.growing import Part, resized
from ._trees import Positions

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


def any_overwrites(arrays: list[Description]) -> bool:
    return any(array.overwrite for array in arrays)


def _last_blocks(flat: list[Tensor], used: list[bool]) -> list[Block | None]:
    """Among a loop's results. None stands for an array that the step does not use."""
    blocks = Block.all_in(flat[len(flat) - len(Block._fields) * len(used) :])
    return [block if flag else None for block, flag in zip(blocks, used)]


def in_a_graph(
    step: ScanStep,
    request: Request,
    control: Tensor,
    carries: list[Tensor],
    xs: list[Tensor],
    arrays: list[TensorArray],
    options: GraphOptions,
) -> tuple[list[Tensor], Positions | None, Any]:
    """Returns the loop's tensors, where its `ys` are, and its note, as in `Captured`."""
    if any(description.grows for description in request.descriptions):
        _carry.cannot_roll(
            "a graph cannot hold an array that grows in a loop; give it a fixed size, or allow a "
            "graph break (fullgraph=False)"
        )
    blocks = [carried.block_of(array._core) for array in arrays]
    for description, block in zip(request.descriptions, blocks):
        _check_history(description, block[0])
    flat, found, note = roll_in_graph(step, request, control, carries, xs, blocks, options)
    if found is None:
        return flat, None, note
    for array, before, after in zip(arrays, blocks, _last_blocks(flat, found[1])):
        if after is not None:
            _store_in_graph(array, before, after)
    return flat, Positions(found[0]), note


def _leading(core: binding.Core, slots: int) -> Block:
    values, cells, lengths = core.leading_slots(slots)
    return Block(resized(values, slots), resized(cells, slots), lengths)


def _first_block(core: binding.Core, array: Description, request: Request, steps: int) -> Block:
    slots = array.size
    if request.takes_part_of(array):
        wanted = core.length() + (_FIRST_ROOM if request.stops else steps)
        slots = min(max(wanted, slots), MAX_SLOTS) if array.grows else min(wanted, slots)
    with torch.set_grad_enabled(torch.is_grad_enabled() or array.overwrite):
        block = _leading(core, slots)
    _check_history(array, block.values)
    return block


def eagerly(
    captured: Captured,
    request: Request,
    inputs: Inputs,
    arrays: list[TensorArray],
    options: Options,
) -> list[Tensor]:
    cores = [*(array._core for array in arrays), *captured.arrays]
    _carry.check_distinct(cores)
    if peek_interpreter_stack() is not None:
        raise RuntimeError(only_first_derivatives("uses a TensorArray"))
    descriptions = [*request.descriptions, *map(carried.describe, captured.arrays)]
    blocks, counters, parts = [], list[Tensor](), []
    for number, (core, array) in enumerate(zip(cores, descriptions)):
        blocks.append(_first_block(core, array, request, len(inputs.control)))
        counters.append(length := blocks[-1].length())
        if request.takes_part_of(array):
            room, leading = len(inputs.carries) + len(counters), functools.partial(_leading, core)
            parts.append(Part(number, room, array.size, array.grows, leading))
            counters += [torch.full_like(length, n) for n in (len(blocks[-1].cells), array.size)]
    elements, overwrites = captured.loop.elements_for(captured.given), any_overwrites(descriptions)
    inputs = inputs._replace(
        carries=captured.loop.with_counters(inputs.carries, counters), blocks=blocks
    )
    options = options._replace(overwrites=overwrites, elements=elements, parts=parts)
    flat = captured.loop.run(inputs, options, captured.given)
    for core, array, block in zip(cores, descriptions, _last_blocks(flat, captured.used)):
        if block is not None:
            size = max(array.size, int(block.length())) if array.grows else len(block.cells)
            core.assign(resized(block.values, size), resized(block.cells, size), block.lengths)
    return flat
