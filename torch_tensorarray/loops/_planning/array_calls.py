"""The calls that reach an array of the carry, or its gradient block.

They are the operators of csrc/loop/array_operators.cpp. On a GPU, one float32 matrix moves as an
elementwise kernel instead, which fuses with its neighbours. `dense` is what is read or written.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .. import _array_markers as markers
from .cuda_launch import find_launch
from .joint import Type
from .tasks import Call, Ref
from .terms import NoKernel, require

internal = torch.ops._tensorarray_internal


class Array(NamedTuple):
    values: Ref
    cells: Ref
    lengths: Ref
    gradients: Ref

    @staticmethod
    def of(element: Type) -> "Array":
        dtypes = (element.dtype, torch.int32, torch.int64, element.dtype)
        return Array(*(Ref.any_size(element._replace(dtype=dtype)) for dtype in dtypes))


def _kernel(name: str, block: Ref, dense: Ref, *per_row: Ref | None, **options: Any) -> Call:
    """Its operands are the target, the source, and a slot and perhaps a mask for each row."""
    require(dense.type.dtype == torch.float32 and len(dense.shape) == 3 and dense.shape[0] == 1)
    shape = dense.shape[1:]
    require(0 not in shape)
    slot, matrix = (replace(ref, shape=shape, strides=(shape[1], 1)) for ref in (block, dense))
    columns = [ref.like(ref.meta().view(-1, 1).expand(shape)) for ref in per_row if ref is not None]
    ends = [matrix, slot] if name == "read_cells" else [slot, matrix]
    call = Call(name, [*ends, *columns], options)
    require(find_launch([call]))
    return call


def transfer_call(
    array: Array, access: int, index: Ref, mask: Ref | None, dense: Ref, names: list[str]
) -> Call:
    with contextlib.suppress(NoKernel):
        name, books = "write_cells" if access == markers.WRITE else "read_cells", array[1:3]
        return _kernel(name, array.values, dense, index, mask, access=access, books=books)
    return Call(internal.transfer_cells.default, [*array[:3], index, mask, dense, access, *names])


def take_call(array: Array, trail: Ref, dense: Ref) -> Call:
    with contextlib.suppress(NoKernel):
        return _kernel("read_cells", array.gradients, dense, trail)
    return Call(internal.take_gradient.default, [array.gradients, trail, dense])


def add_call(array: Array, trail: Ref, dense: Ref) -> Call:
    with contextlib.suppress(NoKernel):
        return _kernel("add_cells", array.gradients, dense, trail)
    return Call(internal.add_gradient.default, [array.gradients, trail, dense])


MARKERS = (
    markers.read_marker,
    markers.write_marker,
    markers.lengths_marker,
    markers.take_marker,
    markers.add_marker,
)


def marker_call(
    marker: Any, arrays: list[Array], args: list[Any], out: Any, dense: Callable[[Any], Any]
) -> Call:
    """`dense` makes an operand contiguous."""
    if marker is markers.lengths_marker:
        return Call(torch.ops.aten.copy_.default, [out[0], arrays[args[3]].lengths])
    if marker is markers.read_marker:
        _, index, _, _, access, array, *names = args
        return transfer_call(arrays[array], access, dense(index), None, out[0], names)
    if marker is markers.write_marker:
        index, rows, mask = map(dense, args[1:4])
        return transfer_call(arrays[args[4]], markers.WRITE, index, mask, rows, args[5:])
    if marker is markers.take_marker:
        return take_call(arrays[args[4]], dense(args[1]), out[0])
    return add_call(arrays[args[3]], dense(args[1]), dense(args[2]))
