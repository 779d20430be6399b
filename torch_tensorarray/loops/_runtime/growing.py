"""Runs the forward pass of a loop that has been given only the first slots of some arrays.

A while_loop stops when such a block is full, and goes on with one of twice the size. A slot that
lies further out makes a loop start that part anew. Backward sees one run on the last blocks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._tracing.arguments import MAX_SLOTS
from .._compiler import Plan
from .._compiler.ir.interface import Block, Inputs, Outputs
from .._step import Repeat
from .._step.slot_checks import OutOfRoom
from . import generators, passes

# A smaller block would fill in less time than the loop takes to stop and go on.
_LEAST_BYTES = 2**22
GOES_ON, TAKEN, STEPS_LEFT = range(3)  # The first carries of a while_loop.
_Tensors = TypeVar("_Tensors", Inputs, Outputs)


class Part(NamedTuple):
    """An array of which the loop has a part."""

    number: int
    room: int  # Which carry says how many slots the block has.
    size: int  # Before the loop.
    grows: bool
    leading: Callable[[int], Block]  # So many of the real array's slots.


def resized(tensor: Tensor, rows: int) -> Tensor:
    """New rows are zeros."""
    if rows <= len(tensor):
        return tensor if rows == len(tensor) else tensor[:rows]
    larger = tensor.new_empty(rows, *tensor.shape[1:])
    larger[: len(tensor)], larger[len(tensor) :] = tensor, 0
    return larger


def _with_room(tensors: _Tensors, part: Part, slots: int) -> _Tensors:
    blocks, carries = list(tensors.blocks), list(tensors.carries)
    values, cells, lengths = blocks[part.number]
    room, cells = len(cells), resized(cells, slots)
    if room < min(slots, part.size):  # They have no elements, but they may have been read.
        cells[room:] = part.leading(slots).cells[room:]
    blocks[part.number] = Block(resized(values, slots), cells, lengths)
    carries[part.room] = torch.full_like(carries[part.room], slots)
    return tensors._replace(blocks=blocks, carries=carries)


def _grown(inputs: Inputs, part: Part, least: int = 0) -> Inputs:
    values, cells, _ = inputs.blocks[part.number]
    worthwhile = _LEAST_BYTES * len(cells) // max(values.nbytes + cells.nbytes, 1)
    slots = max(least, 2 * len(cells), worthwhile)
    return _with_room(inputs, part, min(slots, MAX_SLOTS if part.grows else part.size))


def _run_until_it_fits(plan: Plan, inputs: Inputs, parts: Sequence[Part]) -> Outputs:
    """Each try draws the same random numbers, or else those that lead far out would be rarer."""
    states = generators.present(plan.loop.random_states)
    while True:
        try:
            return plan.loop.outputs.like(passes.run(plan, None, inputs.flat()))
        except OutOfRoom as wanted:
            (part,) = (part for part in parts if part.number == wanted.array)
            inputs = _grown(inputs, part, wanted.slots)
        generators.restore(states)


def _run_to_the_end(plan: Plan, inputs: Inputs, parts: Sequence[Part]) -> Outputs:
    first = outputs = _run_until_it_fits(plan, inputs, parts)
    while plan.signature.repeat is Repeat.WHILE and outputs.carries[STEPS_LEFT] > 0:
        carries = list(outputs.carries)
        carries[GOES_ON] = ~carries[GOES_ON]
        inputs = inputs._replace(carries=carries, blocks=outputs.blocks)
        for part in parts:
            block = inputs.blocks[part.number]
            if 2 * block.length() >= len(block.cells):
                inputs = _grown(inputs, part)
        outputs = _run_until_it_fits(plan, inputs, parts)
    return outputs if outputs is first else outputs._replace(residuals=first.residuals)


def run(plan: Plan, inputs: Inputs, parts: Sequence[Part]) -> tuple[Inputs, Outputs]:
    """Also returns inputs from which one run would give those outputs."""
    loop, outputs = plan.loop, _run_to_the_end(plan, inputs, parts)
    stops = plan.signature.repeat is Repeat.WHILE
    for part in parts:
        block = outputs.blocks[part.number]
        slots = len(block.cells)
        if stops and part.grows:  # Backward runs it again, and needs no spare slots.
            slots = max(part.size, int(block.length()))
            outputs = _with_room(outputs, part, slots)
        inputs = inputs if loop.backward is None else _with_room(inputs, part, slots)
    if stops and outputs.residuals:
        _, *states = outputs.residuals[: 1 + len(loop.random_states)]
        results = [*outputs.carries, *(block.values for block in outputs.blocks)] if states else []
        taken, *results = (tensor.clone() for tensor in (outputs.carries[TAKEN], *results))
        outputs = outputs._replace(residuals=[taken, *states, *results])
    return inputs, outputs
