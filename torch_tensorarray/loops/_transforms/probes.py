"""Finds out, on fake tensors, which of a step's results follow from which of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._torch_private import DisableAutocast, as_a_compilation
from .._compiler.autodiff.decompositions import SpelledOut
from .._compiler.autodiff.joint import fake_tracing, outside_any_trace
from .._compiler.autodiff.symbolic import RunTimeSizes
from .._compiler.ir.values import Type

Flags = tuple[bool, ...]
_Result = TypeVar("_Result")


def on_fakes(function: Callable[..., _Result], *groups: Sequence[Type]) -> _Result:
    with as_a_compilation(), outside_any_trace(), DisableAutocast():
        with fake_tracing(RunTimeSizes({})), SpelledOut():
            return function(*([type.empty() for type in group] for group in groups))


def is_inexact(tensor: Any) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _leaves_behind(tensor: Tensor) -> set[int]:
    """By their ids."""
    found, seen, pending = {id(tensor)}, {None}, [tensor.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            found.add(id(getattr(node, "variable", None)))
    return found


def sources(function: Any, flags: Flags, *groups: Sequence[Type]) -> list[set[int]]:
    """For each new carry and each `y`: the flat inputs with a flag that its gradient reaches.

    The others stay constants, since some operators refuse an argument that needs a gradient.
    """

    def follow(*given: list[Tensor]) -> list[set[int]]:
        flat = (tensor for group in given for tensor in group)
        inputs = [t.requires_grad_(flag and is_inexact(t)) for t, flag in zip(flat, flags)]
        with torch.enable_grad():
            carries, ys = function(*given)
        behind = [_leaves_behind(t) if t.requires_grad else set() for t in (*carries, *ys)]
        return [{n for n, t in enumerate(inputs) if id(t) in leaves} for leaves in behind]

    return on_fakes(follow, *groups)


def spread(carries: Flags, step: Callable[[Flags], Flags]) -> tuple[Flags, Flags]:
    """Flags each carry that ever gets a flag, and says which `ys` then have one.

    `step` gives the flags of the new carries and the `ys`, from those of the old carries.
    """
    results = step(carries)
    more = tuple(old or new for old, new in zip(carries, results))
    return (carries, results[len(carries) :]) if more == carries else spread(more, step)
