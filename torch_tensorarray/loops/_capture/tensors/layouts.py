"""Refuses a step whose result depends on strides that the plain loop's tensors do not have.

A rolled step gets its carry, its input and its closure as contiguous tensors of their own.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...._torch.dynamo import Frame, VariableTracker, fake_of, guarded_attribute
from ...._torch.names import member
from ...._tracing import tracer
from ...._tracing.tracer import for_real
from ..._errors import CANNOT_ROLL
from ..._step.graphs import descendants
from ..dynamo.graphs import calls_in, example, name_of, storage_of, storages_of

QUESTIONS = "stride", "is_contiguous", "storage_offset", "dim_order"
_STRIDED = "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"
# Whether these copy decides what an edit in place reaches.
COPY_OR_VIEW = "contiguous", "flatten", "ravel", "reshape", "reshape_as"
_MAY_EDIT = "cond", "dynamo_bypassing_wrapper", "autograd_function_apply", "pick_linked"


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def _looks_at(tensor: Tensor, name: str) -> None:
    """A marker. Dynamo answers such a question itself, and leaves nothing in its graph."""


def has_contiguous_rows(stacked: Tensor) -> bool:
    return stacked.is_contiguous() or stacked.shape[0] == 0 or stacked[0].is_contiguous()


def note_rows(
    frame: Frame, request: VariableTracker, rows: VariableTracker, xs: VariableTracker
) -> None:
    """Only the outermost loop's `xs` have their real strides."""
    is_outermost = member(frame.output, "current_tracer").parent.parent is None
    if is_outermost or not hasattr(frame.output, "tensorarray_rows"):
        nodes = [row.as_proxy().node for row in rows.items]
        frame.output.tensorarray_rows = request, nodes, list(map(fake_of, xs.items))


def _is_a_contiguous_row(frame: Frame, tensor: VariableTracker) -> bool | None:
    request, rows, xs = getattr(frame.output, "tensorarray_rows", (None, [], []))
    if (node := tensor.as_proxy().node) not in rows:
        return None
    truths, place = guarded_attribute(frame, request, "contiguous_rows"), rows.index(node)
    return has_contiguous_rows(xs[place]) if truths is None else truths[place]


def answer(function: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object) -> Any:
    """For the step's function mode, where `is_a_question`."""
    # Many a library asks that before it calls contiguous().
    if function.__name__ == "is_contiguous" and not args and not kwargs:
        if (truth := for_real(_is_a_contiguous_row, tensor)) is not None:
            return truth
    _looks_at(tensor, function.__name__)
    return function(tensor, *args, **kwargs)


def is_a_question(function: Callable[..., object]) -> bool:
    return getattr(function, "__name__", "") in QUESTIONS and not tracer.is_exporting()


def _has_an_offset(node: Node, name: str) -> bool:
    rest = node.args[4 if name == "as_strided_scatter" else 3 :]
    return any(given is not None for given in (*rest, node.kwargs.get("storage_offset")))


def _is_in_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether what is computed from such a tensor is contiguous."""
    used = [stride for size, stride in zip(shape, strides) if size != 1 and stride != 0]
    return all(outer >= inner for outer, inner in itertools.pairwise(used))


def _matters_for_an_edit(reshape: Node) -> bool:
    """Whether its operand or its result is edited afterwards, and the operand may still be seen."""
    source = reshape.all_input_nodes[0]
    if not any(
        isinstance(t, Tensor) and member(t, "_version") for t in map(example, (source, reshape))
    ):
        return False
    storages, derived = (
        storages_of(source) | storages_of(reshape),
        descendants(reshape.graph, [reshape]),
    )
    later = [node for node in reshape.graph.nodes if node > reshape and node.op != "output"]
    uses = [
        (node, given)
        for node in later
        for given in node.all_input_nodes
        if storages_of(given) & storages
    ]
    # An edit returns its tensor or nothing. An inner loop or a picked row may be edited unseen.
    is_edited = any(
        example(node) is None or example(node) is example(given) or name_of(node) in _MAY_EDIT
        for node, given in uses
    )
    is_given = any(
        storages_of(node) & storages
        for node in reshape.graph.nodes
        if node.op == "placeholder" or name_of(node) == "enter"
    )
    return is_edited and (is_given or any(given not in derived for _, given in uses))


class Layouts:
    """What a step needs of each of its operands: the carries, the inputs, and the closure."""

    def __init__(
        self, graph: GraphModule, operands: list[object], new_carries: list[Node], count: int
    ) -> None:
        """`operands` are examples, of which the closure's start at `count`."""
        self.count, self.carry_count = count, len(new_carries)
        # By the places of operands, the name of a call that needs one to be so.
        self.in_order: dict[int, str] = {}
        self.contiguous: dict[int, str] = {}
        self.at_the_start: dict[int, str] = {}
        self.storages = [storage_of(t) for t in operands]
        for node in calls_in(graph):
            name, is_outermost = name_of(node), node.graph is graph.graph
            if node.target is _looks_at and name_of(node.all_input_nodes[0]) == "contiguous":
                continue
            if node.target is _looks_at:
                name = str(node.args[1])
                self._note(node, is_outermost, name, name == "storage_offset")
            elif name in _STRIDED:
                self._note(node, is_outermost, name, _has_an_offset(node, name))
            elif name in COPY_OR_VIEW and node.all_input_nodes and _matters_for_an_edit(node):
                self._note(node, is_outermost, name, False)
        for _ in new_carries:  # A carry may be what another operand was a step earlier.
            for place, new in enumerate(new_carries):
                for needs in (self.contiguous, self.at_the_start):
                    needs |= dict.fromkeys(self._under(new), needs[place]) if place in needs else {}
        self.has_needs = bool(self.in_order or self.contiguous)
        self.check([example(new) for new in new_carries], [], [])

    def _under(self, node: object) -> list[int]:
        own = storages_of(node)
        return [place for place, storage in enumerate(self.storages) if storage in own]

    def _note(self, node: Node, is_outermost: bool, name: str, at_its_offset: bool) -> None:
        # Dynamo answers a question about the closure from its real strides.
        ends = self.count if name in QUESTIONS and not at_its_offset else len(self.storages)
        direct = [n for n in self._under(node.all_input_nodes[0]) if n < ends]
        self.in_order |= dict.fromkeys(range(ends), name)
        self.contiguous |= dict.fromkeys(direct if is_outermost else range(ends), name)
        self.at_the_start |= dict.fromkeys(direct if at_its_offset else (), name)

    def check(
        self, carries: Sequence[Tensor], xs: Sequence[Tensor], closure: Sequence[object]
    ) -> None:
        rows = [x[0] if x.shape[0] != 0 else None for x in xs]
        for place, tensor in enumerate([*carries[: self.carry_count], *rows, *closure]):
            if not isinstance(tensor, Tensor):
                continue
            is_a_row = self.carry_count <= place < self.count
            if place in self.at_the_start and (is_a_row or tensor.storage_offset() != 0):
                _refuse(self.at_the_start[place], "starts within a larger one", "clone it first")
            if (place in self.contiguous and not tensor.is_contiguous()) or (
                place in self.in_order and not _is_in_order(tensor.shape, tensor.stride())
            ):
                name = self.contiguous.get(place) or self.in_order[place]
                _refuse(name, "is not contiguous", "call contiguous() on it before the loop")


def _refuse(name: str, fault: str, remedy: str) -> None:
    raise RuntimeError(
        f"{CANNOT_ROLL}the step uses `{name}`, and a strided tensor of its carry, input or closure "
        f"{fault}; {remedy}, or use compile=False"
    )
