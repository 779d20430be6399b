"""How a kernel's work spreads over a GPU. csrc/prelude/cuda_block.cuh describes the scheme."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...._native.nvrtc import Gpu
from ..ir.instructions import (
    Body,
    Branch,
    Instruction,
    Let,
    Linalg,
    Matmul,
    Nest,
    Region,
    While,
    walk,
)
from ..ir.sizes import are_fixed, constant_of, is_bounded, terms_of, typical
from ..ir.values import Buffer, View

WARP = 32
# One block takes a whole row, so wider ones get launches of their own.
_WIDEST_ROW = 8192
_LARGEST_MATMUL = 2**26  # In multiply-adds. Beyond it, cuBLAS is the faster.
_MOST_MATMUL_ROWS = 64  # For one team, which takes them a few at a time.
_MOST_BUFFERS = 400  # Their addresses must fit in a launch's 4 KiB of arguments.
_MOST_STAGES = 80
_FEWEST_FOR_A_THREAD_EACH = 4096  # Fewer reductions would leave most of the GPU idle.

_MOST_THREADS = 512
_MATMUL_THREADS = 256
_MOST_THREADS_WITH_MATMULS = 384  # Each then has 168 registers. With 128, a GRU's backward spills.
_LARGEST_TEAM = 8  # A larger thread block cluster needs an attribute that is not portable.
FIRST_WITH_CLUSTERS = 90
_MOST_WEIGHTS_FOR_ONE_BLOCK = 2**14  # Up to here, a team's barriers cost more than it saves.


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class MatmulShare(NamedTuple):
    """One block's part of a matmul."""

    per_row: int  # How many of its rows belong to each row of the kernel.
    inner: int
    columns: int
    depth: int  # `inner`, padded.
    width: int  # How many of the columns it makes, padded.
    group: int  # How many rows it takes at a time.
    splits: int  # How many threads share one sum.

    @staticmethod
    def of(matmul: Matmul, rows: int, tile: int, team: int) -> "MatmulShare":
        (_, own_rows, inner), columns = matmul.a.shape, matmul.b.shape[2]
        depth, width = _rounded_up(inner, 4), _rounded_up(math.ceil(columns / team), 4)
        splits = max(1, min(_MATMUL_THREADS // (width // 4), depth // 8))
        group = min(tile * team * own_rows // rows, own_rows, 8)
        return MatmulShare(own_rows // rows, inner, columns, depth, width, group, splits)

    @property
    def weights(self) -> int:
        return self.depth * self.width

    @property
    def scratch(self) -> int:
        return self.group * (self.depth + self.splits * self.width)


@dataclass
class Launch:
    rows: int
    tile: int  # Rows for each block.
    team: int
    threads: int
    shares: dict[Matmul, MatmulShare]
    shared_bytes: int = 0

    @property
    def blocks(self) -> int:
        return _rounded_up(math.ceil(self.rows / self.tile), self.team)


def largest_launch(gpu: Gpu) -> Launch:
    """Its blocks ask for as much as any kernel's."""
    return Launch(_LARGEST_TEAM, 1, 1, _MOST_THREADS, {}, gpu.shared_bytes)


def _shared_bytes(shares: Collection[MatmulShare]) -> int:
    """All matmuls keep their weights, and take turns with one scratch space."""
    return 4 * (sum(s.weights for s in shares) + max((s.scratch for s in shares), default=0))


def reduced_dims(nest: Nest) -> list[int]:
    """All of a nest's reductions have the same."""
    return next(filter(None, (map.reduced_dims() for map in nest.maps)), [])


def items_of(stage: Instruction) -> int:
    """How many things threads can take separately, typically: result elements, or matrices."""
    if isinstance(stage, Nest):
        reduced = reduced_dims(stage)
        return math.prod(
            typical(size) for dim, size in enumerate(stage.shape) if dim not in reduced
        )
    result = stage.writes()[0]
    return typical(result.shape[0]) if isinstance(stage, Linalg) else typical(result.numel)


def threads_per_item(stage: Instruction) -> int:
    """A warp shares a long reduction, unless many threads can read side by side without that."""
    if not isinstance(stage, Nest) or not (reduced := reduced_dims(stage)):
        return 1
    is_long = math.prod(typical(stage.shape[dim]) for dim in reduced) >= WARP // 2
    are_few = items_of(stage) < _FEWEST_FOR_A_THREAD_EACH
    return WARP if is_long and (len(stage.shape) - 1 in reduced or are_few) else 1


def _is_fixed(stage: Instruction) -> bool:
    """Whether it has no symbol, except in its offsets."""
    maps = stage.maps if isinstance(stage, Nest) else []
    parts: list[Instruction] = [*maps] or [stage]
    views = [view for part in parts for view in part.views()]
    sizes = [size for view in views for size in (*view.shape, *view.strides)]
    return are_fixed(*sizes, *(map.scale for map in maps))


def _leading_dims(stage: Instruction, depth: int) -> int:
    """How many of its first dimensions, up to `depth`, may together count the rows."""
    return min(depth, len(stage.shape), *reduced_dims(stage)) if isinstance(stage, Nest) else 1


def _leading_size(stage: Instruction, depth: int) -> int:
    if isinstance(stage, Nest):
        return math.prod(stage.shape[: _leading_dims(stage, depth)])
    return stage.writes()[0].shape[isinstance(stage, Matmul)]


def _accesses(stage: Instruction) -> list[tuple[View, Any]]:
    """Views with the stage's first dimensions, each with the scale of an index that moves it."""
    if isinstance(stage, Nest):
        return [
            (v, map.scale if v is map.indirect else 0) for map in stage.maps for v in map.views()
        ]
    if isinstance(stage, Matmul):
        return [(view.select(0, 0), 0) for view in (stage.result, stage.a, stage.addend) if view]
    return [(view, 0) for view in stage.views()]


def _pitch(view: View, scale: int, rows: int) -> int | None:
    """If row r of the view lies in the r-th of each `rows` equal parts of memory: their size."""
    per_row = view.shape[0] // rows
    pitch, sizes = per_row * view.strides[0], (per_row, *view.shape[1:])
    if pitch <= 0 or min(view.strides) < 0:
        return None
    last = constant_of(view.offset) % (rows * pitch) + sum(
        (n - 1) * s for n, s in zip(sizes, view.strides)
    )
    moves = [scale, *(factor for _, factor in terms_of(view.offset))]
    return pitch if last < pitch and not any(move % (rows * pitch) for move in moves) else None


def _has_independent_rows(body: Body, stages: list[Instruction], rows: int, depth: int) -> bool:
    """Whether what one row writes matters only to that row."""
    written = {view.buffer for stage in stages for view in stage.writes()}
    shared = [stage.b for stage in stages if isinstance(stage, Matmul)]
    shared += [view for i in walk(body) if isinstance(i, Region) for view in i.own_reads()]
    if any(view.buffer in written for view in shared):
        return False
    pitches: dict[Buffer, set[int | None]] = defaultdict(set)
    for stage in stages:
        dims = _leading_dims(stage, depth)
        for view, scale in _accesses(stage):
            if view.buffer in written:
                flat = view.reshape((math.prod(view.shape[:dims]), *view.shape[dims:]))
                pitches[view.buffer].add(_pitch(flat, scale, rows) if flat else None)
    return all(len(found) == 1 and None not in found for found in pitches.values())


def _fits(matmul: Matmul) -> bool:
    sizes = *matmul.a.shape, matmul.b.shape[2]
    if not _is_fixed(matmul) or sizes[0] != 1 or math.prod(sizes) > _LARGEST_MATMUL:
        return False
    # A `Matrix` finds its elements in 32 bits.
    return all(
        sum(n * abs(s) for n, s in zip(v.shape[1:], v.strides[1:])) < 2**31 for v in matmul.views()
    )


def _with_rows(
    gpu: Gpu, stages: list[Instruction], rows: int, may_have_teams: bool
) -> Launch | None:
    widest = max(items_of(stage) * threads_per_item(stage) // rows for stage in stages)
    matmuls = [stage for stage in stages if isinstance(stage, Matmul)]
    has_many_weights = sum(matmul.b.numel for matmul in matmuls) > _MOST_WEIGHTS_FOR_ONE_BLOCK
    team = min(_LARGEST_TEAM, gpu.cluster_blocks) if has_many_weights and may_have_teams else 1
    if matmuls:
        # All blocks should run at once, and teams cannot fill every multiprocessor.
        tile = math.ceil(rows / (gpu.multiprocessors * (0.75 if team > 1 else 1)))
        if min(tile * team, rows) * max(m.a.shape[1] for m in matmuls) // rows > _MOST_MATMUL_ROWS:
            return None
    else:
        tile = min(math.ceil(rows / gpu.multiprocessors), math.ceil(_MOST_THREADS / widest))
        tile = min(_rounded_up(tile, max(WARP // widest, 1)), rows)
    threads = max(_rounded_up(tile * widest, WARP), _MATMUL_THREADS if matmuls else 0)
    threads = min(threads, _MOST_THREADS_WITH_MATMULS if matmuls else _MOST_THREADS)
    shares = {matmul: MatmulShare.of(matmul, rows, tile, team) for matmul in matmuls}
    launch = Launch(rows, tile, team, threads, shares, _shared_bytes(shares.values()))
    return launch if widest <= _WIDEST_ROW and launch.shared_bytes <= gpu.shared_bytes else None


def find_launch(gpu: Gpu, body: Body) -> Launch | None:
    """None if the body is too much for one launch."""
    match body:
        case [Branch(inner, scalar, []) | Let(inner, _, scalar, [])]:
            if all(view.buffer is not scalar.buffer for view in body[0].writes()):
                return find_launch(gpu, inner)  # All blocks read the same.
    everything = list(walk(body))
    stages = [i for i in everything if not isinstance(i, Region)]
    views = [view for stage in stages for view in stage.views()]
    # Ctrl-C could not end a loop within a kernel that has no end.
    if not stages or len(stages) > _MOST_STAGES or any(isinstance(i, While) for i in everything):
        return None
    if not all(_fits(stage) for stage in stages if isinstance(stage, Matmul)):
        return None
    if body == stages[:1] and not isinstance(
        body[0], Matmul
    ):  # Nothing waits, so an item is a row.
        items, per_item = items_of(body[0]), threads_per_item(body[0])
        tile = min(items, _MATMUL_THREADS // per_item)
        return Launch(items, tile, 1, _rounded_up(tile * per_item, WARP), {})
    if not all(map(_is_fixed, stages)) or len({v.buffer for v in views}) > _MOST_BUFFERS:
        return None
    if not all(is_bounded(i.total) for i in everything if hasattr(i, "total")):
        return None
    reads_flags = any(
        v.is_in_memory for i in everything if isinstance(i, Region) for v in i.own_reads()
    )
    ranks = [len(stage.shape) for stage in stages if isinstance(stage, Nest)]
    depths = {
        math.gcd(*(_leading_size(stage, depth) for stage in stages)): depth
        for depth in range(max(ranks, default=1), 0, -1)
    }
    for rows, depth in depths.items():  # The shortest rows first, which spread most evenly.
        if rows > 1 and _has_independent_rows(body, stages, rows, depth):
            return _with_rows(gpu, stages, rows, not reads_flags)
    return _with_rows(gpu, stages, 1, not reads_flags)  # One block can take a small step whole.
