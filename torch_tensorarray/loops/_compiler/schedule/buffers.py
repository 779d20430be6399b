"""Finds the temporaries that need no memory, that one kernel owns, or that can take turns."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from .. import targets
from ..ir.instructions import Body, Kernel, Nest, Region, Tiles, Window, own_views, walk
from ..ir.operators import Op
from ..ir.sizes import are_fixed, is_bounded, typical
from ..ir.values import Buffer, View


def _buffers_of(views: list[View]) -> dict[Buffer, None]:
    return dict.fromkeys(view.buffer for view in views if not view.buffer.is_constant)


def keep_in_registers(body: Body, given: set[Buffer]) -> None:
    """Marks in each nest the values that no other instruction uses."""
    users = Counter(buffer for i in walk(body) for buffer in _buffers_of(own_views(i)))
    for nest in walk(body):
        if isinstance(nest, Nest):
            written: set[View] = set()
            in_memory = set(given)
            for map in nest.maps:
                in_memory.update(view.buffer for view in map.operands if view not in written)
                if map.combine is not None or map.op is Op.SCATTER:
                    in_memory.add(map.result.buffer)
                written.add(map.result)
            private = (view.buffer for view in written if users[view.buffer] == 1)
            nest.in_registers = frozenset(private) - in_memory


def private_to_kernels(body: Body, given: set[Buffer]) -> set[Buffer]:
    """The temporaries that only one kernel uses. None of them outlives a call of it."""
    users: Counter[Buffer] = Counter(given)
    for instruction in walk(body, into_kernels=False):
        views = instruction.views() if isinstance(instruction, Kernel) else own_views(instruction)
        users.update(_buffers_of(views).keys())
    return {buffer for buffer, count in users.items() if count == 1} - given


def _lifetimes(body: Body, candidates: set[Buffer]) -> Iterator[tuple[Buffer, bool]]:
    """Each candidate when its life starts, with True, and when it ends.

    Whatever a step hands to the next is set before the loop. So a buffer that only one body uses is
    dead between its runs.
    """
    used = [[b for b in _buffers_of(i.views()) if b in candidates] for i in body]
    users = Counter(buffer for buffers in used for buffer in buffers)
    left = users.copy()
    for instruction, buffers in zip(body, used):
        inner: list[tuple[Body, set[Buffer]]] = []
        if isinstance(instruction, Region):
            parts = [
                set(_buffers_of([v for i in b for v in i.views()])) for b in instruction.bodies()
            ]
            counts = Counter(
                b for part in (*parts, _buffers_of(instruction.own_reads())) for b in part
            )
            confined = {b for b in buffers if users[b] == counts[b] == 1}
            inner = [(part, confined & found) for part, found in zip(instruction.bodies(), parts)]
            buffers = [b for b in buffers if not any(b in found for _, found in inner)]
        yield from ((buffer, True) for buffer in buffers if left[buffer] == users[buffer])
        for part, found in inner:
            yield from _lifetimes(part, found)
        left.subtract(buffers)
        yield from ((buffer, False) for buffer in buffers if not left[buffer])


def _best_fit(buffer: Buffer, free: list[list[Buffer]]) -> list[Buffer] | None:
    """The smallest memory that holds it, or else the largest, which has to grow the least."""

    def misfit(group: list[Buffer]) -> tuple[bool, int]:
        spare = typical(group[0].numel) - typical(buffer.numel)
        return spare < 0, abs(spare)

    return min(reversed(free), key=misfit, default=None)


def share_memory(body: Body, given: set[Buffer]) -> dict[Buffer, Buffer]:
    """Lets a temporary take over the memory of a dead one, which is probably still in the cache."""
    candidates = {
        buffer
        for buffer in _buffers_of([view for instruction in body for view in instruction.views()])
        if is_bounded(buffer.numel) and targets.find(buffer.type.device).shares(buffer)
    }
    candidates -= given | {i.window for i in walk(body) if isinstance(i, Window)}
    candidates -= {buffer for i in walk(body) if isinstance(i, Tiles) for buffer in i.locals}
    groups: dict[Buffer, list[Buffer]] = {}  # Those that take turns. The first is the largest.
    free: dict[Any, list[list[Buffer]]] = defaultdict(list)
    for buffer, starts in _lifetimes(body, candidates):
        # Sizes that vary can only be known to be equal.
        pool = free[are_fixed(buffer.numel) or buffer.numel, buffer.type.dtype, buffer.type.device]
        if not starts:
            pool.append(groups[buffer])
        elif (group := _best_fit(buffer, pool)) is None:
            groups[buffer] = [buffer]
        else:
            pool.remove(group)
            group.insert(0 if typical(buffer.numel) > typical(group[0].numel) else 1, buffer)
            groups[buffer] = group
    return {buffer: group[0] for buffer, group in groups.items() if group[0] is not buffer}
