"""Finds out, on fake tensors, which of a step's results follow from which of its inputs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._torch.dispatch import DisableAutocast
from .._compiler.autodiff.decompositions import SpelledOut
from .._compiler.autodiff.joint import fake_tracing, outside_any_trace
from .._compiler.autodiff.symbolic import RunTimeSizes
from .._compiler.ir.values import Type
from .._isolation import isolated
from .._step import Flags
from .._step.lineage import OWN_LEAF, of_gradients
from .._step.slopes import is_inexact
from .._step.step import Function

_Result = TypeVar("_Result")


@isolated
def on_fakes(function: Callable[..., _Result], *groups: Sequence[Type]) -> _Result:
    with outside_any_trace(), DisableAutocast():
        with fake_tracing(RunTimeSizes({})), SpelledOut():
            return function(*([type.empty() for type in group] for group in groups))


def sources(function: Function, flags: Flags, *groups: Sequence[Type]) -> list[set[int]]:
    """For each new carry and each `y`: the flat inputs with a flag that its gradient reaches.

    The others stay constants, since some operators refuse an argument that needs a gradient.
    """

    def follow(*given: list[Tensor]) -> list[set[int]]:
        flat = (tensor for group in given for tensor in group)
        inputs = [t.requires_grad_(flag and is_inexact(t)) for t, flag in zip(flat, flags)]
        with torch.enable_grad():
            carries, ys = function(*given)
        return [set(own - {OWN_LEAF}) for own in of_gradients(0, inputs, [*carries, *ys]).sources]

    return on_fakes(follow, *groups)


def spread(carries: Flags, step: Callable[[Flags], Flags]) -> tuple[Flags, Flags]:
    """Flags each carry that ever gets a flag, and says which `ys` then have one.

    `step` gives the flags of the new carries and the `ys`, from those of the old carries.
    """
    results = step(carries)
    more = tuple(old or new for old, new in zip(carries, results))
    return (carries, results[len(carries) :]) if more == carries else spread(more, step)
