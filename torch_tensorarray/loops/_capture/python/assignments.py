"""Lets a step assign to objects outside it, if it leaves each as it found it.

That covers `self.total += x`, which assigns the tensor that it has edited, and a context manager
that sets a variable and resets it. Dynamo would refuse the first assignment.
"""

import contextlib
from collections.abc import Iterator

from ...._torch.dynamo import Frame, as_variable
from ...._tracing.tracer import notes_of
from .heap import Heap


@contextlib.contextmanager
def undone_assignments(frame: Frame) -> Iterator[None]:
    """Raises Dynamo's refusal of the first assignment that the block has not undone.

    One to a cache of torch's is dropped and noted, so that a plain first step can make it.
    """
    heap = Heap(frame)
    before = heap.snapshot()
    with heap.recording():
        yield
    changes = heap.changes(before, heap.snapshot()) if heap.refusals else ()
    changed = heap.refusals.keys() & {(id(change.owner), change.attribute) for change in changes}
    for place, refusal in heap.refusals.items():
        if place in changed & heap.not_caches:
            raise refusal
    if heap.refusals:
        heap.restore(before, only={owner for owner, _ in heap.refusals})
    notes_of(frame.output)["has_filled_a_cache"] = as_variable(frame, bool(changed))
