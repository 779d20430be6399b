"""Stores many small systems with the wide axis innermost, so that whole vectors run along it.

A layout only says where an element lies. So each buffer can change by itself, if all its views can.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from .. import targets
from ..ir.instructions import Body, Instruction, Loop, Map, Region, While, own_views, walk
from ..ir.operators import Op
from ..ir.sizes import are_fixed, quotient, typical
from ..ir.values import Buffer, View
from .rows import Batch, ByRow, Rows


def _leaves(body: Body) -> list[Instruction]:
    return [instruction for instruction in walk(body) if not isinstance(instruction, Region)]


def _is_narrow(buffer: Buffer, rows: Rows) -> bool:
    target = targets.find(buffer.type.device)
    return target.wants_rows_innermost(typical(rows.number), rows.pitch, buffer.type.dtype)


def _seeds(body: Body) -> dict[Buffer, Rows]:
    """The values of a step that have many short rows. Those with the fewest come first."""
    found = {}
    for loop in (i for i in walk(body) if isinstance(i, (Loop, While))):
        for map in (i for i in loop.body if isinstance(i, Map)):
            shape = map.result.buffer.type.shape
            if len(shape) > 1 and are_fixed(map.result.offset):
                dim = max(range(len(shape)), key=lambda dim: typical(shape[dim]))
                rows = Rows(shape[dim], math.prod(shape[dim + 1 :]))
                if are_fixed(rows.pitch) and _is_narrow(map.result.buffer, rows):
                    found[map.result.buffer] = rows
    # A matmul joins small dimensions to the batch, and that is not the axis of the others.
    return dict(sorted(found.items(), key=lambda item: typical(item[1].number)))


def _transposed(found: ByRow, chosen: Mapping[Buffer, Rows]) -> Map:
    map, axis = found
    others = [dim for dim in range(len(map.shape)) if dim != axis]

    def change(view: View) -> View:
        if (rows := chosen.get(view.buffer)) is not None:
            view = rows.moved(view, axis, view.buffer, (rows.number * rows.pitch, 1, rows.number))
        return view if map.op is Op.SCATTER else view.permute([*others, axis])

    return map.with_views(change)


def _replaced(body: Body, new: Mapping[Instruction, Instruction]) -> Body:
    return [
        i.with_bodies(lambda part: _replaced(part, new)) if isinstance(i, Region) else new.get(i, i)
        for i in body
    ]


def _with_batch_innermost(
    body: Body, seed: Buffer, rows: Rows, kept: set[Buffer], taken: Mapping[Buffer, Rows]
) -> tuple[Body, Batch, dict[Buffer, Rows]]:
    """A buffer of `taken` changes only if it has those rows."""
    leaves = _leaves(body)
    batch = Batch((i for i in leaves if isinstance(i, Map)), seed, rows, lambda b: b not in kept)
    mixed = set().union(*map(batch.mixed_by, leaves))
    mixed.update(v.buffer for i in walk(body) if isinstance(i, Region) for v in own_views(i))
    chosen = {
        buffer: own
        for buffer, own in batch.rows.items()
        if own.pitch > 1 and buffer not in mixed and taken.get(buffer, own) == own
    }
    # If most of the step would have to go by strides, the user's layout is the better one.
    if 2 * len(chosen) <= sum(own.pitch > 1 for own in batch.rows.values()):
        return body, batch, {}
    new = {map: _transposed(found, chosen) for map, found in batch.by_row.items()}
    return _replaced(body, new), batch, chosen  # type: ignore[arg-type]


def _in_the_usual_layout(body: Body, buffer: Buffer, rows: Rows) -> Body:
    """Reads a copy in place of that transposed buffer."""
    copy, blocks = Buffer(buffer.type), quotient(buffer.numel, rows.number * rows.pitch)
    shape = blocks, rows.number, rows.pitch
    source = View(buffer, shape, (rows.number * rows.pitch, 1, rows.number))
    target = View(copy, shape, (rows.number * rows.pitch, rows.pitch, 1))

    def rename(view: View) -> View:
        return replace(view, buffer=copy) if view.buffer is buffer else view

    users = (i for i in _leaves(body) if any(view.buffer is buffer for view in i.views()))
    renamed = _replaced(body, {user: user.with_views(rename) for user in users})
    return [Map(Op.COPY, target, (source,)), *renamed]


def choose_layouts(
    body: Body, fixed: set[Buffer], transposed: Mapping[Buffer, Rows]
) -> tuple[Body, dict[Buffer, Rows]]:
    """Also returns the buffers that have their rows innermost now.

    Args:
        fixed: The caller's tensors, which stay as they are.
        transposed: The residuals that the forward pass has stored with their rows innermost.
    """
    changed: dict[Buffer, Rows] = {}
    settled = {*fixed, *(v.buffer for i in body for v in i.views() if v.buffer.is_constant)}
    for seed, rows in (dict(transposed) | _seeds(body)).items():
        if seed not in settled:
            body, batch, chosen = _with_batch_innermost(body, seed, rows, settled, transposed)
            changed |= chosen
            settled.update(batch.rows)
    for buffer, rows in transposed.items():
        if buffer not in changed:
            body = _in_the_usual_layout(body, buffer, rows)
    return body, changed
