"""How a run of kernel calls spreads over a GPU. csrc/cuda/fused.cuh describes the scheme."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._native import nvrtc
from .tasks import Call

# One block takes a whole row, so ATen is faster on wider ones, and cuBLAS on larger matmuls.
_WIDEST_ROW = 4096
_LARGEST_MATMUL = 2**26  # In multiply-adds.
_MOST_MATMUL_ROWS = 64  # For one team, which takes them a few at a time.
_MOST_CALLS = 80  # Their addresses must fit in a launch's 4 KiB of arguments.

_MOST_THREADS = 512
_MATMUL_THREADS = 256
_TEAM = 8  # The largest thread block cluster that every GPU with clusters can run.
_FIRST_WITH_CLUSTERS = 90
_MOST_WEIGHTS_FOR_ONE_BLOCK = 2**14  # Up to here, a team's barriers cost more than it saves.


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class MatmulShare(NamedTuple):
    """One block's part of a matmul."""

    inner: int
    columns: int
    depth: int  # `inner`, padded.
    width: int  # How many of the columns it makes, padded.
    group: int  # How many rows it takes at a time.
    splits: int  # How many threads share one sum.

    @staticmethod
    def of(call: Call, tile: int, team: int) -> "MatmulShare":
        inner, columns = call.args[2].shape
        depth, width = _rounded_up(inner, 4), _rounded_up(math.ceil(columns / team), 4)
        splits = max(1, min(_MATMUL_THREADS // (width // 4), depth // 8))
        group = min(tile * team, call.args[0].shape[0], 8)
        return MatmulShare(inner, columns, depth, width, group, splits)

    @property
    def weights(self) -> int:
        return self.depth * self.width

    @property
    def scratch(self) -> int:
        return self.group * (self.depth + self.splits * self.width)


@dataclass
class Launch:
    gpu: nvrtc.Gpu
    rows: int
    tile: int  # Rows for each block.
    team: int
    threads: int
    shares: dict[Call, MatmulShare]

    @property
    def blocks(self) -> int:
        return _rounded_up(math.ceil(self.rows / self.tile), self.team)

    @property
    def shared_bytes(self) -> int:
        """All matmuls keep their weights, and take turns with one scratch space."""
        shares = self.shares.values()
        return 4 * (sum(s.weights for s in shares) + max((s.scratch for s in shares), default=0))


def _is_small(call: Call) -> bool:
    if call.is_matmul and call.args[1].shape[0] * math.prod(call.args[2].shape) > _LARGEST_MATMUL:
        return False
    # The kernels count a step's elements in 32 bits, up to the end of the last tile.
    return all(ref.shape[1] <= _WIDEST_ROW and ref.value.numel < 2**30 for ref in call.args)


def find_launch(calls: list[Call]) -> Launch | None:
    """None if the calls are too much for one launch."""
    gpu = nvrtc.find_gpu(calls[0].device)
    if gpu is None or len(calls) > _MOST_CALLS or not all(map(_is_small, calls)):
        return None
    rows = calls[0].args[0].shape[0]
    widest = max(ref.shape[1] for call in calls for ref in call.args[:2])
    matmuls = [call for call in calls if call.is_matmul]
    has_many_weights = (
        sum(math.prod(call.args[2].shape) for call in matmuls) > _MOST_WEIGHTS_FOR_ONE_BLOCK
    )
    team = _TEAM if has_many_weights and gpu.architecture >= _FIRST_WITH_CLUSTERS else 1
    if matmuls:
        # All blocks should run at once, and teams cannot fill every multiprocessor.
        tile = math.ceil(rows / (gpu.multiprocessors * (0.75 if team > 1 else 1)))
        if tile * team > _MOST_MATMUL_ROWS:
            return None
    else:
        tile = min(math.ceil(rows / gpu.multiprocessors), math.ceil(_MOST_THREADS / widest))
    threads = max(_rounded_up(tile * widest, 32), _MATMUL_THREADS if matmuls else 0)
    shares = {call: MatmulShare.of(call, tile, team) for call in matmuls}
    launch = Launch(gpu, rows, tile, team, min(threads, _MOST_THREADS), shares)
    return launch if launch.shared_bytes <= gpu.shared_bytes else None
