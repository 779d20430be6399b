"""`out = a @ b + addend`, by our own kernels if it is small, and otherwise by ATen."""

import contextlib
import math

import torch

from .tasks import Call, Ref
from .terms import NoKernel, kernel_call, require

aten = torch.ops.aten

# Beyond this many multiply-adds, ATen's faster matmul makes up for the cost of calling it.
_LARGEST_ON_THE_CPU = 2**19


def aten_matmul_call(out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
    if addend and addend[0].value is out.value:
        return Call(aten.addmm_.default, [out, a, b])
    return Call(aten.addmm.out if addend else aten.mm.out, [*addend, a, b], {"out": out})


def matmul_call(out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
    with contextlib.suppress(NoKernel):
        if out.type.device.type == "cpu":
            require(a.shape[0] * math.prod(b.shape) <= _LARGEST_ON_THE_CPU)
            require(all(ref.strides[1] == 1 or out.shape[1] == 1 for ref in addend))
        return kernel_call("matmul", out, a, b, *addend, column_strides=None)
    return aten_matmul_call(out, a, b, *addend)
