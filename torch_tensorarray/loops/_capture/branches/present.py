"""What traced code may ask about the path that it is on."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.dynamo import Frame, VariableTracker, current_output
from ...._tracing.tracer import for_real
from .paths import Paths


def _flag(frame: Frame) -> VariableTracker | None:
    paths = Paths.of(frame.output)
    return paths and paths.predicate and paths.predicate.flag


def predicate() -> Tensor | None:
    """Whether the plain loop would have come here. None if that is certain."""
    return for_real(_flag) if is_dynamo_compiling() else None


@torch.compiler.assume_constant_result
def is_in_a_step() -> bool:
    """Under Dynamo: whether in one that follows branches."""
    return Paths.of(current_output()) is not None


@torch.compiler.assume_constant_result
def _is_on_the_first_path() -> bool:
    paths = Paths.of(current_output())
    return paths is None or paths.predicate is paths.entry


def own_predicate() -> Tensor | None:
    """The same, but None where only the branches around an inner loop could keep it away."""
    return None if _is_on_the_first_path() else predicate()
