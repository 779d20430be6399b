"""Groups neighbouring kernel calls into runs in which no row depends on another.

On the CPU a run goes tile by tile, as `FusedKernels` in csrc/loop/program.h. On a GPU it is one
launch.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import count

from .cuda_launch import find_launch
from .tasks import Call, Ref, Value

_TILE_BYTES = 2**15


def _keeps_to_its_rows(ref: Ref) -> bool:
    """Whether row r of `ref` lies within the r-th of equal parts of its value."""
    (rows, *sizes), (row_stride, *strides) = ref.shape, ref.strides
    last = ref.offset + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    return (
        rows == 1 or ref.is_any_size or (rows * row_stride == ref.value.numel and last < row_stride)
    )


def has_independent_rows(run: list[Call], memory_of: Callable[[Value], Hashable]) -> bool:
    """Whether what one row writes matters only to that row."""
    written = {memory_of(call.args[0].value) for call in run}
    if any(call.is_matmul and memory_of(call.args[2].value) in written for call in run):
        return False
    refs = [ref for call in run for ref in call.args if memory_of(ref.value) in written]
    uses = Counter(memory_of(ref.value) for ref in refs)
    return all(uses[memory_of(ref.value)] == 1 or _keeps_to_its_rows(ref) for ref in refs)


def _is_one_run(calls: list[Call]) -> bool:
    if not all(call.is_kernel for call in calls):
        return False
    if len({(call.device, call.args[0].shape[0]) for call in calls}) > 1:
        return False
    if calls[0].device.type == "cpu":
        fits = not any(call.is_matmul for call in calls)
    else:
        fits = find_launch(calls) is not None
    return fits and has_independent_rows(calls, lambda value: value)


def fused_runs(calls: list[Call]) -> list[list[Call]]:
    runs: list[list[Call]] = []
    for call in calls:
        if runs and _is_one_run([*runs[-1], call]):
            runs[-1].append(call)
        else:
            runs.append([call])
    return runs


def scratch_slots(run: list[Call], uses: Counter[Value]) -> dict[Value, Hashable]:
    """For the CPU: the values that live only within `run`, each with a slot that it may share.

    Few slots stay in the cache. `uses` counts the references to each temporary in the whole pass.
    """
    left = Counter(ref.value for call in run for ref in call.args)
    private = {value for value in left if left[value] == uses[value]}
    private -= {ref.value for call in run for ref in call.args if not _keeps_to_its_rows(ref)}
    slots: dict[Value, Hashable] = {}
    for call in run:
        if (result := call.args[0].value) in private and result not in slots:
            taken = {slot for value, slot in slots.items() if left[value]}
            candidates = ((result.type.dtype, result.numel, number) for number in count())
            slots[result] = next(slot for slot in candidates if slot not in taken)
        left.subtract(ref.value for ref in call.args)
    return slots


def tile_rows(run: list[Call]) -> int:
    """How many rows the CPU takes at a time."""
    if len(run) == 1:
        return 2**62
    # A result is mostly used by the next few calls, so a few rows of the widest must fit.
    widest = max(math.prod(ref.shape[1:]) for call in run for ref in call.args)
    return max(1, _TILE_BYTES // (16 * widest))
