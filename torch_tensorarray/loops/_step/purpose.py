"""Why a step's function is being called. The loops and branches within it have to know."""

import contextlib
import contextvars
import enum
from collections.abc import Iterator


class Purpose(enum.Enum):
    NONE = enum.auto()  # No step is being called, so a loop is the outermost one.
    CAPTURE = enum.auto()  # For Dynamo to trace it. An inner loop only gives its results' types.
    PLAN = enum.auto()  # To compile it. An inner loop becomes part of the outer loop's code.
    TRANSFORM = enum.auto()  # The same, but on a rule's tensors, which are unlike the plain loop's.
    EXPORT = enum.auto()  # To put it into an exported program.


_purpose = contextvars.ContextVar("purpose", default=Purpose.NONE)
purpose = _purpose.get


@contextlib.contextmanager
def for_purpose(wanted: Purpose) -> Iterator[None]:
    """What is planned within a transform is for that transform too."""
    token = _purpose.set(purpose() if purpose() is Purpose.TRANSFORM else wanted)
    try:
        yield
    finally:
        _purpose.reset(token)
