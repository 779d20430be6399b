"""Turns Dynamo's account of a failed trace into its cause, and the user's own line."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

from ..._tracing.tracer import LIBRARIES
from .._errors import CANNOT_ROLL

_LONGEST_CAUSE = 400


def _in_dynamos_words(summary: str) -> str:
    """Its headline and explanation, without its hints for developers and its fake tensors."""
    headline = summary.partition("\n")[0]
    error = re.search(
        r"(?:got|raised exception) (\w+)\((?:\[ConstantVariable\(str: )?(['\"])(.*)\2", summary
    )
    if error is not None:
        return f"the step raised {error[1]}: {error[3]}"
    explanation = re.search(r"Explanation: (.*)", summary)
    return f"the step could not be traced: {headline}. {explanation[1] if explanation else ''}"


def _cause(summary: str) -> str:
    first_part = re.split(r"\n *Hint: |\n *Developer debug context", summary)[0].lower()
    if CANNOT_ROLL in summary:
        return summary.partition(CANNOT_ROLL)[2].splitlines()[0]
    if "side effect" in summary.lower() or "mutat" in summary.lower():
        return (
            "the step has a side effect, which would happen once and not at every step; keep "
            "what changes in the carry, and use a TensorArray outside inner loops and branches"
        )
    if re.search(r"data.dependent (branching|jump)", first_part):
        return "the step has a branch that depends on data; use torch.where or torch.cond"
    if re.search(r"data.dependent", summary.lower()):
        return (
            "the step has a number or a shape that depends on data, or an operator that needs "
            "the length of a slice; keep it in a tensor of fixed shape, and use torch's functions "
            "on it in place of Python's"
        )
    return _in_dynamos_words(summary)[:_LONGEST_CAUSE]


def users_line(stack: str) -> list[str]:
    """Of a formatted stack: the innermost frame that is the user's, without the line of carets."""
    frames = re.split(r'\n(?= *File ")', stack)
    users = [f for f in frames if f.strip() and not any(folder in f for folder in LIBRARIES)]
    return users[-1].splitlines()[:2] if users else []


def refusal_text(cause: str, stack: str, way_out: str) -> str:
    return "\n".join([CANNOT_ROLL + cause, *users_line(stack), way_out])


def explain(error: Exception) -> str:
    text = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].strip()
    summary, _, stack = text.partition("from user code:")
    return "\n".join([_cause(summary), *users_line(stack)]).strip()


@contextlib.contextmanager
def short_errors(way_out: str, causes: dict[str, str]) -> Iterator[None]:
    """Rewrites Dynamo's errors in place, since it would wrap one of another type.

    `causes` has our own words for those that contain certain phrases.
    """
    try:
        yield
    except RuntimeError as raised:
        error: Any = raised
        if getattr(error, "real_stack", None):
            own = [cause for phrase, cause in causes.items() if phrase in str(error)]
            cause = own[0] if own else _cause(str(error))
            stack = "".join(traceback.format_list(error.real_stack))
            error.msg = refusal_text(cause, stack, way_out)
            error.args, error.real_stack = (error.msg,), []
        raise
