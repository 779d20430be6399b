"""Which of a step's tensors would share memory in the plain loop, and which are edited."""

from typing import Any

import torch
from torch import Tensor

from ...._torch.dynamo import (
    ComptimeContext,
    InstructionTranslator,
    VariableTracker,
    comptime,
    dynamo_frame,
    dynamo_variable,
)
from ...._torch.names import member
from ..._capture.dynamo.graphs import (
    edited_storages,
    example,
    name_of,
    origins_of,
    storage_of,
    storages_from_outside,
    storages_of,
)


def _node(context: ComptimeContext) -> Any:
    return dynamo_variable(context, "tensor").as_proxy().node


def _answer(context: ComptimeContext, value: object) -> None:
    frame = dynamo_frame(context)
    frame.symbolic_locals["answer"] = VariableTracker.build(frame, value)


def _edits_of(node: Any) -> dict[Any, int]:
    """How often each of the storages that it may have has been edited."""
    origins, counts = origins_of(node), dict[Any, int]()
    for other in node.graph.nodes:
        if isinstance(fake := example(other), Tensor) and fake.layout == torch.strided:
            if (storage := torch.func.debug_unwrap(fake).untyped_storage()) in origins:
                counts[storage] = member(fake, "_version")
    return counts


def _look_at_version(context: ComptimeContext) -> None:
    _answer(context, sum(_edits_of(_node(context)).values()))


def version_of(tensor: Tensor) -> int:
    answer = 0
    comptime(_look_at_version)
    del tensor  # Dynamo forgets a variable that no later line names.
    return answer


class Sharing:
    def __init__(self, is_shared: bool, is_edited: bool, place: int | None) -> None:
        self.is_shared = is_shared  # Whether its memory is an input's, or one of the others'.
        self.is_edited = is_edited  # Whether it is an input's that the step edits.
        self.place = place  # Which of the others it is.


def _nodes(context: ComptimeContext, name: str) -> list[Any]:
    return [variable.as_proxy().node for variable in dynamo_variable(context, name).items]


def _from_outside(context: ComptimeContext, node: Any) -> set[Any]:
    graph = member(dynamo_frame(context).output, "current_tracer").graph
    return (
        origins_of(node) & storages_from_outside(graph) if node.graph is graph else origins_of(node)
    )


def _look_at_sharing(context: ComptimeContext) -> None:
    node, others = _node(context), _nodes(context, "others")
    edits, outside = _edits_of(node), _from_outside(context, node)
    is_shared = bool(outside) or any(edits.keys() & origins_of(other) for other in others)
    place = next((n for n, other in enumerate(others) if example(other) is example(node)), None)
    _answer(context, (is_shared, any(edits.get(storage) for storage in outside), place))


def sharing_of(tensor: Tensor, others: list[Tensor]) -> Sharing:
    answer: Any = None
    comptime(_look_at_sharing)
    del tensor, others
    return Sharing(*answer)


def _look_for_an_alias(context: ComptimeContext) -> None:
    node = _node(context)
    (enter,) = (
        n
        for n in member(dynamo_frame(context).output, "current_tracer").graph.nodes
        if name_of(n) == "enter"
    )
    rows = set(map(storage_of, example(enter)[len(enter.args[0]) :]))
    hidden = (origins_of(node) - storages_of(node)) | (origins_of(node) & rows)
    own = set().union(*map(storages_of, _nodes(context, "own")))
    shared = (_from_outside(context, node) - own).union(*map(origins_of, _nodes(context, "others")))
    _answer(context, bool(hidden & shared))


def hides_an_alias(tensor: Tensor, own: list[Tensor], others: list[Tensor]) -> bool:
    """Whether it is a copy that stands for one of the others, or for an input besides `own`."""
    answer = False
    comptime(_look_for_an_alias)
    del tensor, own, others
    return answer


@torch.compiler.assume_constant_result
def edits_an_input() -> bool:
    graph = member(InstructionTranslator.current_tx().output, "current_tracer").graph
    return bool(edited_storages(graph) & storages_from_outside(graph))
