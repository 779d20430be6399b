"""Which of a step's tensors would share memory in the plain loop, and which are edited."""

import torch
from torch import Tensor
from torch.fx import Node

from ...._torch.dynamo import Frame, VariableTracker, current_graph, current_output
from ...._torch.names import member
from ...._tracing.tracer import for_real
from ..._capture.dynamo.graphs import (
    Storage,
    edited_storages,
    example,
    name_of,
    origins_of,
    storage_of,
    storages_from_outside,
    storages_of,
)


def _edits_of(node: Node) -> dict[Storage, int]:
    """How often each of the storages that it may have has been edited."""
    origins, counts = origins_of(node), dict[Storage, int]()
    for other in node.graph.nodes:
        if (storage := storage_of(example(other))) in origins:
            counts[storage] = member(example(other), "_version")
    return counts


def _version_of(_: Frame, tensor: VariableTracker) -> int:
    return sum(_edits_of(tensor.as_proxy().node).values())


def version_of(tensor: Tensor) -> int:
    return for_real(_version_of, tensor)


class Sharing:
    def __init__(self, is_shared: bool, is_edited: bool, place: int | None) -> None:
        self.is_shared = is_shared  # Whether its memory is an input's, or one of the others'.
        self.is_edited = is_edited  # Whether it is an input's that the step edits.
        self.place = place  # Which of the others it is.


def _nodes(tensors: VariableTracker) -> list[Node]:
    return [variable.as_proxy().node for variable in tensors.items]


def _from_outside(frame: Frame, node: Node) -> set[Storage]:
    is_the_steps = node.graph is current_graph(frame.output)
    return (
        origins_of(node) & storages_from_outside(node.graph) if is_the_steps else origins_of(node)
    )


def _sharing_of(
    frame: Frame, tensor: VariableTracker, others: VariableTracker
) -> tuple[bool, bool, int | None]:
    node, nodes = tensor.as_proxy().node, _nodes(others)
    edits, outside = _edits_of(node), _from_outside(frame, node)
    is_shared = bool(outside) or any(edits.keys() & origins_of(other) for other in nodes)
    place = next((n for n, other in enumerate(nodes) if example(other) is example(node)), None)
    return is_shared, any(edits.get(storage) for storage in outside), place


def sharing_of(tensor: Tensor, others: list[Tensor]) -> Sharing:
    return Sharing(*for_real(_sharing_of, tensor, others))


def _rows(frame: Frame) -> set[Storage]:
    (enter,) = (call for call in current_graph(frame.output).nodes if name_of(call) == "enter")
    return set(map(storage_of, example(enter)[len(enter.args[0]) :]))


def may_be_an_item(frame: Frame, tensor: VariableTracker, tables: VariableTracker) -> bool:
    items = _rows(frame).union(*map(storages_of, _nodes(tables)))
    return bool(origins_of(tensor.as_proxy().node) & items)


def edits_any_of(frame: Frame, tensors: VariableTracker) -> bool:
    edited = edited_storages(current_graph(frame.output))
    return any(storages_of(node) & edited for node in _nodes(tensors))


def hides_an_alias(
    frame: Frame, tensor: VariableTracker, own: VariableTracker, others: VariableTracker
) -> bool:
    """Whether it is a copy that stands for one of the others, or for an input besides `own`."""
    node = tensor.as_proxy().node
    hidden = (origins_of(node) - storages_of(node)) | (origins_of(node) & _rows(frame))
    outside = _from_outside(frame, node).difference(*map(storages_of, _nodes(own)))
    return bool(hidden & outside.union(*map(origins_of, _nodes(others))))


@torch.compiler.assume_constant_result
def edits_an_input() -> bool:
    graph = current_graph(current_output())
    return bool(edited_storages(graph) & storages_from_outside(graph))
