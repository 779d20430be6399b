"""Questions and requests to whichever tracer is running. All private torch APIs for it are here."""

from typing import NoReturn

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.compiler import is_dynamo_compiling


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    # On torch 2.11, torch.compiler.is_exporting() is true in every Dynamo trace.
    return bool(torch.compiler._is_exporting_flag)


@torch.compiler.assume_constant_result
def wants_one_graph() -> bool:
    """Under Dynamo: whether a graph break would be an error."""
    frame = InstructionTranslator.current_tx()
    return bool(frame.one_graph or frame.output.current_tx.error_on_graph_break)


@torch.compiler.assume_constant_result
def may_specialize() -> bool:
    """Under Dynamo: whether to compile for this call's index, though the next may differ.

    A graph break is cheaper from the second compilation on. Without that choice, go on until just
    before the recompile limit, whose own error would not name the cause.
    """
    compile_id = CompileContext.current_compile_id()
    assert compile_id is not None and compile_id.frame_compile_id is not None
    allowed = torch._dynamo.config.recompile_limit - 1 if wants_one_graph() else 1
    return compile_id.frame_compile_id < allowed


def refuse(message: str) -> NoReturn:
    """Gives up on tracing this call. torch.compile runs it eagerly, unless it wants one graph."""
    if is_dynamo_compiling():
        torch._dynamo.graph_break(msg=message)
    raise RuntimeError(message)


def _raise_unless(condition: Tensor, message: str) -> Tensor:
    if not bool(condition):
        raise RuntimeError(message)
    return condition  # A traced call needs a result.


_scripted_raise_unless = torch.jit.script_if_tracing(_raise_unless)


def require(condition: Tensor, message: str) -> None:
    """Makes the graph fail with `message` unless all of `condition` holds."""
    if not is_dynamo_compiling() and torch.jit.is_tracing():
        # jit.trace drops an operator that has no result, but keeps a scripted branch.
        _scripted_raise_unless(condition.all(), message)
    else:
        torch._assert_async(condition.all(), _printable(message))


@torch.compiler.assume_constant_result
def _printable(message: str) -> str:
    """Inductor pastes the message into source code."""
    return "".join(
        c if c.isascii() and (c.isalnum() or c in "'.,:;=_()[]-") else " " for c in message
    )
