"""How the `checkpoint` option cuts a loop into segments, plain or rolled."""

import itertools
import math
from collections.abc import Iterator


def segment_length(checkpoint: int, steps: int) -> int:
    return math.isqrt(max(steps - 1, 0)) + 1 if checkpoint is True else checkpoint


def segment_lengths(checkpoint: int) -> Iterator[int]:
    """For an unknown length. If each is two steps longer, n of them have about n**2 steps."""
    return itertools.count(16, 2) if checkpoint is True else itertools.repeat(checkpoint)
