"""Arithmetic on references that writes kernel calls instead of computing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._native import binding
from .cuda_launch import find_launch
from .joint import Type
from .tasks import COLUMN_REDUCTIONS, Call, Ref

_CPU = torch.device("cpu")
_CODES = {torch.float32: "f", torch.bool: "b"}
_LARGEST_IN_A_STACK = 2**16  # One thread takes a whole matrix, and a reduction rereads it.
_LONGEST_COLUMN = 256  # Its sum is a plain running one, whose rounding error grows with the length.


class NoKernel(Exception):
    """Our kernels cannot do this."""


def require(condition: Any) -> None:
    if not condition:
        raise NoKernel


def number(value: Any) -> Ref:
    require(
        isinstance(value, (int, float))
        and not (math.isfinite(value) and abs(value) > torch.finfo().max)
    )
    return Ref.new(
        Type((), torch.float32, _CPU), torch.tensor(value, dtype=torch.float32, device=_CPU)
    )


def _as_matrices(refs: Sequence[Ref], forms: list[tuple[int, ...]]) -> Any:
    """In the first of `forms` that fits them all. The CPU also takes stacks of matrices."""
    for starts in forms:
        merged: Any = [ref.merged(*starts) for ref in refs]
        if None not in merged:
            if len(starts) > 1:
                require(refs[0].type.device == _CPU)
                require(math.prod(merged[1].shape[1:]) <= _LARGEST_IN_A_STACK)
            return merged
    raise NoKernel


def kernel_call(
    name: str, *refs: Ref, column_strides: Any = (0, 1), starts: tuple[int, ...] = ()
) -> Call:
    """A call on `refs` as matrices. The first is the result.

    `column_strides` are those that the CPU's kernel takes. None allows any. `starts` fixes which
    dimensions are merged, as in `Ref.merged`.
    """
    stacks = [] if name == "matmul" else [(d, -1) for d in range(1, len(refs[0].shape) - 1)]
    matrices = _as_matrices(refs, [starts] if starts else [(-1,), *stacks])
    name += ":" + "".join(_CODES.get(ref.type.dtype, "?") for ref in refs)
    require(binding.has_kernel(name) and all(0 not in ref.shape for ref in refs))
    require(matrices[0].strides[-1] == 1)
    call = Call(name, matrices)
    elsewhere = [ref for ref in refs if ref.type.device != call.device]
    if call.device == _CPU:
        require(not elsewhere)
        require(column_strides is None or all(m.strides[-1] in column_strides for m in matrices))
    else:
        require(all(ref.value.number is not None and not call.is_matmul for ref in elsewhere))
        require(find_launch([call]))
    return call


class Term:
    def __init__(self, ref: Ref, calls: list[Call]) -> None:
        self.ref, self.shape = ref, ref.shape
        self.calls = calls  # Shared by all terms of one rule.

    def reduced(self, name: str, dims: Any) -> "Term":
        """Over one dimension, which is kept."""
        require(self.shape and dims is not None and len(dims) == 1)
        dim = dims[0] % len(self.shape)
        shape = (*self.shape[:dim], 1, *self.shape[dim + 1 :])
        result = Ref.new(self.ref.type._replace(shape=shape))
        starts: tuple[int, ...] = (dim,)
        if math.prod(shape[dim:]) > 1:
            require(self.shape[dim] <= _LONGEST_COLUMN)
            name, starts = COLUMN_REDUCTIONS[name], (dim, dim + 1)
        self.calls.append(kernel_call(name, result, self.ref, column_strides=[1], starts=starts))
        return Term(result, self.calls)

    def sum_of_rows(self) -> "Term":
        result = Ref.new(self.ref.type._replace(shape=self.shape[-1:]))
        ones = replace(number(1), shape=(1, math.prod(self.shape[:-1])), strides=(0, 0))
        self.calls.append(kernel_call("matmul", result, ones, self.ref, column_strides=None))
        return Term(result, self.calls)

    def __add__(self, other: Any) -> "Term":
        return kernel("add", self, other)

    def __sub__(self, other: Any) -> "Term":
        return kernel("sub", self, other)

    def __rsub__(self, other: Any) -> "Term":
        return kernel("sub", other, self)

    def __mul__(self, other: Any) -> "Term":
        return kernel("mul", self, other)

    def __truediv__(self, other: Any) -> "Term":
        return kernel("div", self, other)

    def __rtruediv__(self, other: Any) -> "Term":
        return kernel("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def kernel(name: str, *operands: Any, result: torch.dtype = torch.float32) -> Term:
    """An elementwise kernel on terms and numbers, which broadcast."""
    calls = next(operand.calls for operand in operands if isinstance(operand, Term))
    refs = [operand.ref if isinstance(operand, Term) else number(operand) for operand in operands]
    shape = tuple(torch.broadcast_shapes(*(ref.shape for ref in refs)))
    device = next((ref.type.device for ref in refs if ref.type.device != _CPU), _CPU)
    out = Ref.new(Type(shape, result, device))
    calls.append(kernel_call(name, out, *(ref.expand(shape) for ref in refs)))
    return Term(out, calls)
