"""A journal for an array whose own history is unknown, because it comes from outside the graph."""

from typing import Any

from . import faults, tracer
from .block import BlockStore
from .rules import TracedArray


def calls_that_rebuild(
    call: str, name: str, array: TracedArray
) -> list[tuple[str, tuple[Any, ...]]]:
    spec, flags, store = array.spec, array.flags, array.store
    size = array.fixed(call, array.slot_count)
    options = (
        spec.dtype,
        size,
        flags.grows,
        flags.clears,
        spec.shape,
        spec.identical,
        name,
        spec.device,
        flags.overwrite,
        flags.contiguous,
    )
    calls: list[tuple[str, tuple[Any, ...]]] = [("init", options)]
    if isinstance(store, BlockStore):
        if not flags.contiguous or spec.dtype is None or spec.device is None:
            _refuse(call)
        return [*calls, ("assign", (store.values, store.cells, store.lengths))]

    length = array.length(call)
    for index in range(size):
        state, value = store.at(index)
        if state == "edited":
            raise RuntimeError(f"{call}index {index} {faults.EDITED}")
        if state == "cleared" and not spec.knows_shape():
            _refuse(call)
        if state == "cleared" and index == length - 1:  # It still counts for len(ta).
            value = spec.zeros(spec.shape)
        if value is not None:
            calls.append(("write", (index, value)))
        if state in ("read", "cleared"):
            calls.append(("get" if state == "read" else "read", (index,)))
    return calls


def _refuse(call: str) -> None:
    tracer.refuse(
        f"{call}a graph cannot copy this array from outside it; make the copy outside, or allow a "
        "graph break (fullgraph=False)"
    )
