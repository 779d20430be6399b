"""Chooses the order of a nest's loops on the CPU, and which of them goes by vectors."""

import math
from collections.abc import Container

from ..ir.instructions import Map, Nest
from ..ir.operators import Cost, Op
from ..ir.sizes import are_fixed, quotient, typical
from ..ir.values import Buffer, View
from .statements import Traversal, widest_register

_FEWEST_LANES = 4
# Estimates, in simple instructions.
_STRIDED_LANE, _MASKED_ACCESS, _COMBINING_LANES = 2, 2, 8
# So much may be read again for each vector of a reduction's result.
_MOST_BYTES_TO_REREAD = 2**15
_MOST_STREAMS = 8  # The processor follows so many places in memory at once.


def _allows_vectors_along(map: Map, dim: int, in_registers: Container[Buffer] = ()) -> bool:
    if map.op in (Op.CHECK, Op.QUOTIENT, Op.MODULO):
        return False
    if not are_fixed(
        *(view.strides[dim] for view in map.views() if view.buffer not in in_registers)
    ):
        return False
    if map.indirect is None:
        return True
    # All lanes must have one index, and write to different elements.
    return map.operands[1].strides[dim] == 0 and map.result.strides[dim] != 0


def is_scalar(map: Map) -> bool:
    return not any(_allows_vectors_along(map, dim) for dim in range(len(map.shape)))


def _accesses(nest: Nest) -> set[View]:
    return {view for view in nest.views() if view.is_in_memory}


def work_per_element(nest: Nest) -> int:
    return sum(map.op.cost for map in nest.maps) + len(_accesses(nest))


def _order(nest: Nest, vector_dim: int | None, lanes: int) -> list[int]:
    """The vectors go innermost, unless a reduction can stay in a register by going there."""
    dims = [dim for dim in range(len(nest.shape)) if dim != vector_dim]
    vector = [] if vector_dim is None else [vector_dim]
    reductions = {tuple(map.reduced_dims()) for map in nest.maps if map.reduced_dims()}
    if len(reductions) != 1 or any(map.op is Op.SCATTER for map in nest.maps):
        return dims + vector
    (reduced,) = reductions
    kept, inner = ([dim for dim in dims if (dim in reduced) == flag] for flag in (False, True))
    sizes = [typical(size) for size in nest.shape]
    if vector_dim in reduced:
        return kept + inner + vector if reduced[0] > max(kept, default=-1) else dims + vector
    bytes = math.prod(sizes[reduced[0] :]) * widest_register(nest.views())
    is_short = math.prod(sizes[dim] for dim in reduced) <= _MOST_STREAMS
    return kept + vector + inner if is_short or bytes <= _MOST_BYTES_TO_REREAD else dims + vector


def _along(nest: Nest, dim: int, most_lanes: int) -> tuple[float, Traversal]:
    """The cost for each element, and the traversal."""
    size = typical(nest.shape[dim])
    lanes = max(min(most_lanes, 1 << (size - 1).bit_length()), min(_FEWEST_LANES, most_lanes))
    has_tail = quotient(nest.shape[dim], lanes) is None
    traversal = Traversal(_order(nest, dim, lanes), dim, lanes, has_tail)
    cost = work_per_element(nest)
    cost += sum(map.op.cost * (lanes - 1) for map in nest.maps if map.op.cost is Cost.ONE_LANE)
    for view in _accesses(nest):
        stride = view.strides[dim]
        cost += _MASKED_ACCESS * has_tail if stride == 1 else _STRIDED_LANE * lanes * (stride != 0)
    combining = sum(dim in map.reduced_dims() for map in nest.maps) * _COMBINING_LANES
    return (cost * math.ceil(size / lanes) + combining) / size, traversal


def choose_traversal(nest: Nest, vector_bytes: int) -> Traversal:
    most_lanes = vector_bytes // widest_register([v for map in nest.maps for v in map.views()])
    choices = [(float(work_per_element(nest)), Traversal(_order(nest, None, 1)))]
    choices += [
        _along(nest, dim, most_lanes)
        for dim in reversed(range(len(nest.shape)))
        if all(_allows_vectors_along(map, dim, nest.in_registers) for map in nest.maps)
        # A few scalars stay in registers. A vector of them would wait for memory.
        if typical(nest.shape[dim]) >= _FEWEST_LANES
        or typical(math.prod(nest.shape)) > _FEWEST_LANES**2
    ]
    return min(choices, key=lambda choice: choice[0])[1]
