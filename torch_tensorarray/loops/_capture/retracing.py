"""Says why a step is traced again, and warns of one that keeps being traced."""

import logging
import re
import warnings
import weakref
from typing import Any

from .markers import Loop

TRACES_BEFORE_A_WARNING = 16

_log = logging.getLogger("torch_tensorarray")
_counts: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_CELLS = re.compile(r"(?:L\['loop'\]|loop)\.step((?:\.__closure__\[\d+\]\.cell_contents)*)")


def _in_the_users_words(failed_guard: str, loop: Loop) -> str:
    """Dynamo knows a variable of the closure only by its position."""

    def name_of(match: re.Match[str]) -> str:
        value, name = loop.step, "step"
        for position in map(int, re.findall(r"\d+", match[1])):
            if position >= len(getattr(value, "__closure__", None) or ()):
                return match[0]
            value, name = (
                value.__closure__[position].cell_contents,
                value.__code__.co_freevars[position],
            )
        return name

    condition = re.sub(r"^\S*\d+/\d+: ", "", failed_guard.partition("\n")[0].partition("  #")[0])
    return _CELLS.sub(name_of, condition).strip()


def note_trace(loop: Loop, failed_guard: str | None, other_shapes: Any, shapes: Any) -> None:
    """Call it after each trace, with the guard that failed or else the last trace's shapes."""
    count = _counts[loop.origin] = _counts.get(loop.origin, 0) + 1
    if failed_guard is not None:
        cause = f"this no longer holds: {_in_the_users_words(failed_guard, loop)}"
    elif other_shapes is not None:
        before, after = ([list(shape) for shape in group] for group in (other_shapes, shapes))
        cause = f"the shapes of its carry and inputs changed from {before} to {after}"
    else:
        return
    name = getattr(loop.origin, "co_name", None) or loop.origin.__name__
    _log.info("The step %s was traced again, because %s", name, cause)
    if count == TRACES_BEFORE_A_WARNING:
        warnings.warn(
            f"torch_tensorarray: the step {name} has been traced {count} times, the last time "
            f"because {cause}. Put what changes in a tensor of one shape, or use compile=False",
            stacklevel=1,
        )
