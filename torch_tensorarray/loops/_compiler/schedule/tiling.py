"""Lets a tile of independent rows take all steps of a chunk while it is in the cache.

Threads share the tiles, so they meet once for a chunk, and not after each operator.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import targets
from ..ir.instructions import (
    Body,
    Instruction,
    Linalg,
    Loop,
    Map,
    Matmul,
    Nest,
    Region,
    Tiles,
    own_views,
    walk,
)
from ..ir.operators import Op
from ..ir.sizes import Size, Symbol, are_fixed, quotient, typical
from ..ir.steps import Carry, Task, with_inputs
from ..ir.values import Buffer, View
from .rows import Batch, ByRow, Rows, maps_of

_LEAST_RUN = 64  # So many elements of a tile lie side by side, which is a few vectors.
_MOST_RUNS = 32  # A tile in more pieces than these defeats the processor's prefetching.
_LEAST_MATMUL_ROWS, _LEAST_MATMUL_TILES = (
    24,
    8,
)  # With fewer, threads had better share each product.
_MOST_LOCAL_BYTES = 2**17  # They are on a thread's stack.
_MOST_ELEMENTS_TO_REPEAT = 64  # Each tile does such small work for itself.


def _may_be_in_a_tile(instruction: Instruction) -> bool:
    """A check must fail at the step at which the plain loop does."""
    if isinstance(instruction, Matmul):
        return instruction.is_compiled
    maps = maps_of(instruction)
    return isinstance(instruction, (Map, Nest, Linalg)) and not (
        instruction.step_symbols() or any(map.op in (Op.CHECK, Op.SCATTER) for map in maps)
    )


def _batches(instructions: Sequence[Instruction], view: View) -> Iterator[Batch]:
    """For each dimension of the view, from the outermost."""
    written = {view.buffer for instruction in instructions for view in instruction.writes()}
    written.add(view.buffer)
    for dim in view.dims_by_stride():
        size, pitch = view.shape[dim], view.strides[dim]
        if size != 1 and are_fixed(pitch) and pitch > 0:
            if quotient(view.buffer.numel, size * pitch) is not None:
                yield Batch(instructions, view.buffer, Rows(size, pitch), written.__contains__)


def tasks_that_prevent_tiles(tasks: list[Task], carries: list[Carry]) -> set[Task] | None:
    """Those that the recurrence would have to do without. None if it gets no tiles anyway."""
    largest = max((carry.old for carry in carries), key=lambda b: typical(b.nbytes), default=None)
    if largest is None or any(task.stays_in_the_step for task in tasks):
        return None
    tile_bytes = targets.find(largest.type.device).tile_bytes
    if not 0 < tile_bytes < sum(typical(carry.old.nbytes) for carry in carries):
        return None
    updates = [Map(Op.COPY, old.view, (new,)) for old, new in carries if 0 not in new.shape]
    for batch in _batches([*(i for t in tasks for i in t.instructions), *updates], largest.view):
        wide = {new.buffer for old, new in carries if old in batch.rows}
        awaited = with_inputs(tasks, lambda task: not wide.isdisjoint(task.writes))  # noqa: B023
        needed = (instruction for task in awaited for instruction in task.instructions)
        if all(_may_be_in_a_tile(i) and _fits(batch, i) for i in needed):
            return {t for t in tasks if not all(map(batch.has_independent_rows, t.instructions))}
    return None


def _fits(batch: Batch, instruction: Instruction) -> bool:
    """Whether it goes by rows, or is small and has nothing to do with them."""
    return batch.has_independent_rows(instruction) or all(
        view.buffer not in batch.rows and typical(view.numel) <= _MOST_ELEMENTS_TO_REPEAT
        for view in instruction.views()
    )


def _rows_in_a_tile(loop: Loop, batch: Batch, seed: Buffer, tile_bytes: int) -> int | None:
    number, has_matmuls = typical(batch.number), any(isinstance(i, Matmul) for i in loop.body)
    # What a step passes through only once gains nothing by staying in the cache.
    reused = {
        view.buffer
        for found in batch.by_row.values()
        for view, axis in found.views()
        if axis is not None and view.strides[axis] and view.is_in_memory and are_fixed(view.offset)
    }
    total = sum(typical(buffer.nbytes) for buffer in reused)
    unit = -(-16 // batch.rows[seed].pitch)
    least = max(-(-_LEAST_RUN // batch.rows[seed].pitch), _LEAST_MATMUL_ROWS * has_matmuls)
    most = max(tile_bytes * number // max(total, 1), least)
    if number < most * (_LEAST_MATMUL_TILES if has_matmuls else 2):
        return None
    # If all tiles are whole, the generated code knows their size.
    even = (
        size
        for step in (unit, max(unit // 2, 1))
        for size in range((most + most // 2) // step * step, max(most // 2, least - 1), -step)
        if quotient(batch.number, size) is not None
    )
    return next(even, -(-most // unit) * unit)


def _in_a_tile(
    found: ByRow, batch: Batch, first: Size, count: Size, size: int, own: dict[Buffer, Buffer]
) -> Instruction:
    instruction, axis = found

    def narrowed(view: View) -> View:
        if view.buffer not in own:
            return view.narrow(axis, first, count)
        if (rows := batch.rows.get(view.buffer)) is None:
            return replace(view, buffer=own[view.buffer]).narrow(axis, first, count)
        moved = rows.moved(view, axis, own[view.buffer], (size * rows.pitch, rows.pitch, 1))
        return moved.narrow(axis, 0, count)

    if isinstance(instruction, Matmul) and axis == 1:
        b = instruction.b
        return replace(
            instruction.with_views(narrowed), b=replace(b, buffer=own.get(b.buffer, b.buffer))
        )
    return instruction.with_views(narrowed)


def _as_tiles(loop: Loop, batch: Batch, size: int, private: set[Buffer]) -> Tiles | None:
    own = {}
    for buffer in dict.fromkeys(view.buffer for view in loop.writes()):
        if buffer in private:
            numel = (
                quotient(buffer.numel * size, batch.number)
                if buffer in batch.rows
                else buffer.numel
            )
            own[buffer] = Buffer(buffer.type._replace(shape=(numel,)))
        elif buffer not in batch.rows:
            return None
    local_bytes = sum(buffer.nbytes for buffer in own.values())
    if not are_fixed(local_bytes) or local_bytes > _MOST_LOCAL_BYTES:
        return None
    first = Symbol("row")
    count = None if quotient(batch.number, size) is not None else Symbol("rows", size, size)
    body = [
        _in_a_tile(batch.by_row[i], batch, first.size, count.size if count else size, size, own)
        if i in batch.by_row
        else i.with_views(lambda view: replace(view, buffer=own.get(view.buffer, view.buffer)))
        for i in loop.body
    ]
    return Tiles([replace(loop, body=body)], first, batch.number, size, count, list(own.values()))


def _tiled(loop: Loop, private: set[Buffer]) -> Tiles | None:
    states = [view for view in loop.writes() if view.buffer not in private]
    if not states or len({view.device for view in loop.views() if view.is_in_memory}) > 1:
        return None
    seed = max(states, key=lambda view: typical(view.numel))
    tile_bytes = targets.find(seed.device).tile_bytes
    choices = []
    for batch in _batches(loop.body, seed) if tile_bytes else ():
        runs = typical(seed.numel) // typical(batch.number) // batch.rows[seed.buffer].pitch
        if runs <= _MOST_RUNS and all(_fits(batch, instruction) for instruction in loop.body):
            if size := _rows_in_a_tile(loop, batch, seed.buffer, tile_bytes):
                choices.append(_as_tiles(loop, batch, size, private))
    return min(filter(None, choices), key=lambda t: _excess(t, seed, tile_bytes), default=None)


def _excess(tiles: Tiles, seed: View, tile_bytes: int) -> int:
    """Zero if a tile of the state is about as small as it should be."""
    return typical(seed.type.nbytes) * tiles.size // typical(tiles.total) // (2 * tile_bytes)


def with_tiles(body: Body, given: set[Buffer]) -> Body:
    """For a body whose nests have been formed."""

    def count_uses(part: Body) -> Counter[Buffer]:
        return Counter(view.buffer for instruction in walk(part) for view in own_views(instruction))

    uses = count_uses(body) + Counter(given)

    def changed(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Loop) and all(map(_may_be_in_a_tile, instruction.body)):
            private = {b for b, count in count_uses(instruction.body).items() if count == uses[b]}
            return _tiled(instruction, private) or instruction
        if isinstance(instruction, Region):
            return instruction.with_bodies(lambda part: list(map(changed, part)))
        return instruction

    return list(map(changed, body))
