"""The refusals that several stages share, and the user's lines in an error's traceback."""

import inspect
import re
from collections.abc import Iterable
from traceback import FrameSummary, format_list
from types import FunctionType, TracebackType
from typing import TypeVar

from .._torch.dispatch import get_proxy_mode
from .._tracing.tracer import LIBRARIES

Lines = tuple[FrameSummary, ...]  # The user's frames, from the outermost one.
_Error = TypeVar("_Error", bound=BaseException)

CANNOT_ROLL = "The loop cannot be rolled: "
DEPENDS_ON_DATA = "a number or a shape that depends on data"
# What torch's operators and Python's arithmetic raise at arguments that they do not take.
BAD_INPUT = ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError


def too_large(error: RuntimeError, steps: int) -> RuntimeError:
    """For a failure to allocate room for every step. Its type stays, as programs may catch that."""
    return type(error)(
        f"The loop is too large: the results of {steps} steps do not fit in memory ({error})"
    )


def only_first_derivatives(cause: str) -> str:
    return (
        f"{CANNOT_ROLL}a step that {cause} has only first derivatives by backward, and no "
        "create_graph, batched gradients, forward mode or torch.func; use compile=False"
    )


def users_lines(stack: Iterable[FrameSummary] | str | None) -> Lines:
    """FX keeps a node's stack as formatted text."""
    if isinstance(stack, str):
        found = re.findall(r'^ *File "(.*)", line (\d+), in (.*)$', stack, re.MULTILINE)
        stack = [
            FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in found
        ]
    return tuple(frame for frame in stack or () if not frame.filename.startswith(LIBRARIES))


def with_the_last_line(text: str, lines: Lines) -> str:
    return "\n".join([text, *"".join(format_list(lines[-1:])).splitlines()[:2]])


def note_lines(lines: Lines) -> None:
    """Gives them to the nodes that have been traced since the last call."""
    mode = get_proxy_mode()
    for node in reversed(mode.tracer.graph.nodes) if mode is not None else ():
        if "users_lines" in node.meta:
            break
        node.meta["users_lines"] = lines


def _own_frame() -> object:
    return inspect.currentframe()


def raised_at(lines: Lines, error: _Error) -> _Error:
    """Its traceback ends in those lines, as if the step had been running as Python."""
    traceback = None
    for line in reversed(lines):
        place = {"co_filename": line.filename, "co_name": line.name}
        frame = FunctionType(_own_frame.__code__.replace(**place), globals())()  # type: ignore[arg-type]
        traceback = TracebackType(traceback, frame, -1, line.lineno or 0)
    return error.with_traceback(traceback) if lines else error
