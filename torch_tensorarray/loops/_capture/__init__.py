"""Traces the user's step once, and makes a `Step` of it, with its closure lifted and guarded.

Dynamo traces `one_step`, which calls the step between two markers. The markers say which tensor is
which, and give that one step the results of the whole loop, so an outer trace can go on from it.
`TracedLoop` then cuts the step out from between them. Nothing outside this package knows Dynamo's
graphs.
"""

from .in_a_graph import roll_in_graph
from .request import Request, origin_of
from .traces import Captured, capture, capture_anew, remember, store

__all__ = [
    "Captured",
    "Request",
    "capture",
    "capture_anew",
    "origin_of",
    "remember",
    "roll_in_graph",
    "store",
]
