"""A loop's step as a value, the operators that only a step has, and what is known of its graph.

Capture makes a `Step`, and the primitive takes one. This package imports neither.
"""

from .groups import Flags, Groups, Tensors, merged, split, spread
from .purpose import Purpose, for_purpose, purpose
from .step import Effects, Repeat, Step, Steps

__all__ = [
    "Effects",
    "Flags",
    "Groups",
    "Purpose",
    "Repeat",
    "Step",
    "Steps",
    "Tensors",
    "for_purpose",
    "merged",
    "purpose",
    "split",
    "spread",
]
