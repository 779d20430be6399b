"""What traced code may ask about the path that it is on."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.dynamo import ComptimeContext, InstructionTranslator, comptime, dynamo_frame
from .paths import Paths


def _look(context: ComptimeContext) -> None:
    frame = dynamo_frame(context)
    if (paths := Paths.of(frame.output)) is not None and paths.predicate is not None:
        frame.symbolic_locals["flag"] = paths.predicate.flag


def predicate() -> Tensor | None:
    """Whether the plain loop would have come here. None if that is certain."""
    flag = None
    if is_dynamo_compiling():
        comptime(_look)
    return flag


@torch.compiler.assume_constant_result
def is_in_a_step() -> bool:
    """Under Dynamo: whether in one that follows branches."""
    return Paths.of(InstructionTranslator.current_tx().output) is not None


@torch.compiler.assume_constant_result
def _is_on_the_first_path() -> bool:
    paths = Paths.of(InstructionTranslator.current_tx().output)
    return paths is None or paths.predicate is paths.entry


def own_predicate() -> Tensor | None:
    """The same, but None where only the branches around an inner loop could keep it away."""
    return None if _is_on_the_first_path() else predicate()
