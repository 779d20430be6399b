"""Finds the true cause of a failed trace: the user's own mistake, or what a rolled loop cannot do.

It goes by the kinds of Dynamo's errors. Their texts quote the user's code, and so may say anything.
"""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from ...._torch.dispatch import DataDependentOutputException, DynamicOutputShapeException
from ...._torch.dynamo import Frame, ObservedException, Unsupported
from ...._torch.names import UnsupportedTorch
from ...._torch.sizes import GuardOnDataDependentSymNode
from ...._tracing.tracer import is_exporting
from ..._errors import CANNOT_ROLL, Lines, raised_at, users_lines, with_the_last_line
from .mistakes import failed_assertion, mistake_in_a_call, mistake_in_python, raised_by_python

_LONGEST_CAUSE = 400
_FOUND_BY_TRACING = "(Found while the step was traced. With compile=False it runs as plain Python.)"
NO_DERIVATIVES_IN_EXPORT = (
    "export cannot keep torch.autograd.grad or torch.func's transforms in a step; write the "
    "derivative out"
)
_SIDE_EFFECT = (
    "the step has a side effect, which would happen once and not at every step; keep what changes "
    "in the carry, and use a TensorArray outside inner loops and branches"
)
_BRANCH = "the step has a branch that depends on data; use torch.where or torch.cond"
_DATA = (
    "the step has a number or a shape that depends on data, or an operator that needs the length "
    "of a slice; keep it in a tensor of fixed shape, and use torch's functions on it in place of "
    "Python's"
)
_NEEDS_DATA = DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode
# By how Dynamo's name for a kind of graph break starts.
_CAUSES = {
    "HOP: Unsafe side effect": _SIDE_EFFECT,
    "HOP: Non-nullified side effect": _SIDE_EFFECT,
    "Encountered input mutation": _SIDE_EFFECT,
    "nn.Module mutation": _SIDE_EFFECT,
    "Data-dependent branching": _BRANCH,
    "Tensor.tolist()": _DATA,
    "Unsupported Tensor.item()": _DATA,
}
_MISTAKES = {
    "failed to find name in frame builtins": NameError,
    "Attempted to read undefined local variable": UnboundLocalError,
    "Length mismatch when unpacking": ValueError,
    "failed to bind arguments": TypeError,
    "Unhandled tensor method": AttributeError,
    "Missing attribute when running call_method node": AttributeError,
}


class Account(NamedTuple):
    cause: str
    lines: Lines
    mistake: Exception | None  # What the plain loop raises, if it does.

    def located(self) -> str:
        return with_the_last_line(self.cause, self.lines)

    def text(self) -> str:
        if is_exporting():
            return f"{CANNOT_ROLL}{self.located()}\nWith compile=False, export unrolls the loop."
        return f"{CANNOT_ROLL}{self.located()}\nA plain loop (compile=False) allows any Python."

    def as_error(self, text: str | None = None) -> Exception:
        if self.mistake is None:
            return RuntimeError(text or self.text())
        vars(self.mistake)["__notes__"] = [_FOUND_BY_TRACING]
        return raised_at(self.lines, self.mistake)


def was_found_by_tracing(error: Exception) -> bool:
    return _FOUND_BY_TRACING in getattr(error, "__notes__", ())


def refuse_at(frame: Frame, cause: str) -> NoReturn:
    """From outside the code that Dynamo is tracing in that frame."""
    error = Unsupported(CANNOT_ROLL + cause)
    error.real_stack = traceback.StackSummary.from_list([*error.real_stack, frame.frame_summary()])
    raise error


def _chain(error: BaseException | None, earlier: BaseException | None) -> Iterator[Any]:
    """Dynamo wraps an error once for each graph that it was tracing."""
    while isinstance(error, Exception) and error is not earlier:
        yield error
        is_dynamos = hasattr(error, "real_stack")  # Those hide what they wrap.
        is_hidden = error.__suppress_context__ and not is_dynamos
        error = error.__cause__ or (None if is_hidden else error.__context__)


def _explanation(error: Exception) -> str:
    """Without Dynamo's hints for its own developers."""
    headline, _, rest = str(error).partition("\n")
    return rest.partition("Explanation: ")[2].partition("\n")[0] or headline


def _diagnosis(errors: list[Exception], frame: Frame) -> str | Exception:
    for error in reversed(errors):
        if (text := str(error)).startswith(CANNOT_ROLL) or isinstance(error, UnsupportedTorch):
            return text.removeprefix(CANNOT_ROLL).partition("\n")[0]
    if any(isinstance(error, RecursionError) for error in errors):
        return "its step nests calls or loops too deeply for Python's limit of recursion"
    if any(isinstance(error, _NEEDS_DATA) for error in errors):
        return _DATA
    breaks = [e for e in errors if isinstance(e, Unsupported)]
    causes = _CAUSES | _MISTAKES
    if is_exporting():
        causes["using `torch.autograd.grad`"] = NO_DERIVATIVES_IN_EXPORT
    for error in reversed(breaks):
        for start, meaning in causes.items():
            if (error.gb_type or "").startswith(start):
                return meaning if isinstance(meaning, str) else meaning(_explanation(error))
    if any((error.gb_type or "").startswith("Data-dependent assertion") for error in breaks):
        return failed_assertion(errors)
    if (mistake := mistake_in_a_call(errors) or mistake_in_python(errors)) is not None:
        return mistake
    if frame is not None and isinstance(errors[0], ObservedException):
        return raised_by_python(frame, errors[-1])
    last = errors[-1] if not breaks or breaks[-1].__cause__ else breaks[-1]
    kind = getattr(last, "gb_type", type(last).__name__)
    return f"the step could not be traced: {kind and kind + '. '}{_explanation(last)}"


def account_of(error: Exception, earlier: BaseException | None, frame: Frame = None) -> Account:
    """`earlier` was being handled as the trace began, and so is no part of this failure.

    `frame` is Dynamo's, while it still traces.
    """
    errors = list(_chain(error, earlier))
    for known in errors:
        if hasattr(known, "tensorarray_account"):
            return known.tensorarray_account
    stacks = [e.real_stack for e in errors if getattr(e, "real_stack", None)]
    lines = users_lines(stacks[0] if stacks else ()) or users_lines(str(errors[-1]))
    found = _diagnosis(errors, frame)
    if isinstance(found, str):
        return Account(found[:_LONGEST_CAUSE], lines, None)
    if lines and lines[-1].name == "__init__" and inspect.isfunction(type(found).__init__):
        lines = lines[:-1]  # Dynamo has stopped within the exception's own constructor.
    return Account(
        f"the step raised {type(found).__name__}: {found}"[:_LONGEST_CAUSE], lines, found
    )


@contextlib.contextmanager
def short_errors(frame: Frame) -> Iterator[None]:
    """Rewrites Dynamo's errors in place, since it would wrap one of another type."""
    earlier = sys.exc_info()[1]
    try:
        yield
    except Exception as raised:
        error: Any = raised
        error.tensorarray_account = account = account_of(raised, earlier, frame)
        if isinstance(error, ObservedException):  # The loop's caller may catch that one.
            error.real_stack = traceback.StackSummary.from_list(account.lines[-1:])
        elif getattr(error, "real_stack", None):
            error.msg = account.text()
            error.args, error.real_stack = (error.msg,), []
        raise
