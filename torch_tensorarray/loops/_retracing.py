"""Says why a step is traced again, and warns of one that keeps being traced."""

import contextvars
import logging
import re
import threading
import warnings
import weakref
from typing import Any

TRACES_BEFORE_A_WARNING = 16

_log = logging.getLogger("torch_tensorarray")
_counts: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_this_thread = threading.local()
_CELLS = re.compile(r"(?:L\['step'\]|\bstep)((?:\.__closure__\[\d+\]\.cell_contents)*)")


def _in_the_users_words(failed_guard: str, step: Any) -> str:
    """Dynamo knows a variable of the closure only by its position."""

    def name_of(match: re.Match[str]) -> str:
        value, name = step, "step"
        for position in map(int, re.findall(r"\d+", match[1])):
            if position >= len(getattr(value, "__closure__", None) or ()):
                return match[0]
            value, name = (
                value.__closure__[position].cell_contents,
                value.__code__.co_freevars[position],
            )
        return name

    condition = re.sub(r"^\S+: ", "", failed_guard.partition("\n")[0].partition("  #")[0])
    condition = re.sub(r"tensor 'carries\[\d+\]'", "a tensor of its carry:", condition)
    return _CELLS.sub(name_of, condition).strip()


def _report(count: int, what: str, cause: str) -> None:
    _log.info("%s again, because %s", what, cause)
    if count == TRACES_BEFORE_A_WARNING:
        warnings.warn(
            f"torch_tensorarray: {what} {count} times, the last time because {cause}. Put what "
            "changes in a tensor of one shape, or use compile=False",
            stacklevel=1,
        )


def compilations() -> int:
    """How many traces and plans this thread has made."""
    return getattr(_this_thread, "compilations", 0)


def count_compilation() -> None:
    _this_thread.compilations = compilations() + 1


def note_trace(step: object, origin: Any, failed_guard: str | None) -> None:
    """Call it after each trace, with the guard of the one before that failed."""
    count = _counts[origin] = _counts.get(origin, 0) + 1
    if failed_guard is not None:
        name = getattr(origin, "co_name", None) or origin.__name__
        cause = f"this no longer holds: {_in_the_users_words(failed_guard, step)}"
        _report(count, f"The step {name} was traced", cause)


def note_plan(count: int, cause: str) -> None:
    _report(count, "A step was compiled", cause)


# Where a trace that wants to know keeps what may have fixed one of its sizes.
causes_of_fixed_sizes = contextvars.ContextVar[list[str] | None]("causes", default=None)


def note_what_may_fix_a_size(cause: str) -> None:
    if (causes := causes_of_fixed_sizes.get()) is not None:
        causes.append(cause)


def note_fixed_sizes(cause: str) -> None:
    note_what_may_fix_a_size(cause)
    _log.info("A step is compiled for fixed sizes and numbers, because symbols failed: %s", cause)
