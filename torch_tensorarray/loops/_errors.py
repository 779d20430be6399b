"""The refusals that several stages share."""

import contextlib
from collections.abc import Iterator

CANNOT_ROLL = "The loop cannot be rolled: "


@contextlib.contextmanager
def reporting_too_large(steps: int) -> Iterator[None]:
    """For allocating room for every step."""
    try:
        yield
    except RuntimeError as error:  # The type stays, since programs catch OutOfMemoryError.
        raise type(error)(
            f"The loop is too large: the results of {steps} steps do not fit in memory ({error})"
        ) from None
