"""`out = a @ b + addend`, by our own kernels where they are the faster, and otherwise by ATen."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ..._native import binding
from .tasks import Call, Ref
from .terms import NoKernel, kernel_call, require

aten = torch.ops.aten

# Beyond this many multiply-adds, ATen's faster matmul makes up for the cost of calling it.
_LARGEST_ON_THE_CPU = 2**19
# ATen lays its second factor out anew in each call, which we can do once for a loop. That gains
# nothing if it fits in the first cache or has many rows to repay it, and it costs a copy.
_WEIGHTS_FOR_PANELS = range(2**13 + 1, 2**22 + 1)
_MOST_ROWS_FOR_PANELS = 64


def aten_matmul_call(out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
    if addend and addend[0].value is out.value:
        return Call(aten.addmm_.default, [out, a, b])
    return Call(aten.addmm.out if addend else aten.mm.out, [*addend, a, b], {"out": out})


def _own_call(out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
    if out.type.device.type == "cpu":
        require(all(ref.strides[1] == 1 or out.shape[1] == 1 for ref in addend))
    return kernel_call("matmul", out, a, b, *addend, column_strides=None)


def matmul_call(out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
    with contextlib.suppress(NoKernel):
        if out.type.device.type == "cpu":
            require(a.shape[0] * math.prod(b.shape) <= _LARGEST_ON_THE_CPU)
        return _own_call(out, a, b, *addend)
    return aten_matmul_call(out, a, b, *addend)


def panel_call(out: Ref, a: Ref, b: Ref, *addend: Ref, panels_of: Callable[[Ref], Ref]) -> Call:
    """For a `b` that all steps share: a `PanelMatmul` of csrc/loop/program.h."""
    require(out.type.device.type == "cpu" and 0 < binding.panel_width <= b.shape[1])
    require(math.prod(b.shape) in _WEIGHTS_FOR_PANELS and a.shape[0] <= _MOST_ROWS_FOR_PANELS)
    call = _own_call(out, a, b, *addend)
    return replace(call, args=[*call.args[:2], panels_of(b), *call.args[3:]])


def new_panels(b: Ref) -> tuple[Ref, list[tuple[Ref, Ref]]]:
    """Also returns the target and the source of each copy that fills them."""
    (inner, columns), width = b.shape, binding.panel_width
    panels = Ref.new(b.type._replace(shape=(math.ceil(columns / width), inner, width)))
    whole, left = divmod(columns, width)
    target, source = panels.meta(), b.meta()
    copies = [(target[:whole], source.unfold(1, width, width).transpose(0, 1))]
    if left:
        copies.append((target[whole, :, :left], source[:, -left:]))
    return panels, [(panels.like(to), b.like(of)) for to, of in copies]
