"""Torch's own decompositions, for the operators that a frozen function cannot leave to ATen."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...._torch.dispatch import core_aten_decompositions, get_decompositions
from ..autodiff.decompositions import DECOMPOSITIONS
from . import copies, views
from .complex import COMPLEX_RULES
from .graph import MATMULS
from .terms import RULES

aten = torch.ops.aten

_BESIDES_THE_CORE = """
    _native_batch_norm_legit _native_batch_norm_legit_no_training _weight_norm_interface addmv
    native_batch_norm native_group_norm upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d
    """.split()


def _put_by_mask(x: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Tensor:
    """For `x[mask] = number`."""
    mask, *others = indices
    if others or accumulate or mask is None or mask.dtype != torch.bool or value.dim():
        return NotImplemented
    return x.copy_(torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], value, x))


def _roll_within(x: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """Its rule has to know that a size exceeds its shift, or else what the size is."""
    for shift, size in zip(shifts, [x.shape[dim] for dim in dims] or [x.numel()]):
        if not size > abs(shift):
            int(size)
    return NotImplemented


@functools.cache
def decompositions_without_aten() -> dict[Any, Any]:
    """A random operator keeps its name, by which it is refused."""
    more = get_decompositions([getattr(aten, name) for name in _BESIDES_THE_CORE])
    ours = {*RULES, *COMPLEX_RULES, *MATMULS, *copies.CONSTANTS, *views.VIEWS, *views.OF_SCATTERS}
    core = {
        op: function
        for op, function in core_aten_decompositions().items()
        if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        and (torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.name())
    }
    theirs = {op: function for op, function in (core | more).items() if op not in ours}
    own = {aten.index_put_.default: _put_by_mask, aten.roll.default: _roll_within}
    return theirs | own | DECOMPOSITIONS
