"""Makes `tensor[t]` act as a view, though at a tensor `t` the graph has to copy the row.

That matters only to a step that edits the row or the tensor in place. Its graph gets a call after
each use of either, which carries any edit over to the other one.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...._torch.dispatch import get_data_attr
from ...._torch.dynamo import OutputGraph, current_graph
from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ...._tracing import tracer
from ..._compiler.autodiff.functional import edits_a_list
from ..._errors import CANNOT_ROLL
from ..dynamo.graphs import name_of, storages_of
from .layouts import COPY_OR_VIEW

# For some dimensions, in their order: the dimension, a start and a length. It stands for `narrow`
# along each, or with no length for `select`.
Place = list[tuple[int, Tensor, int | None]]


def _key(place: Place) -> tuple[Tensor | slice, ...]:
    key: list[Any] = []
    for position, (dim, start, length) in enumerate(place, 1):
        if length is None:  # Autograd saves the index, and the step may go on to edit its counter.
            index = start.reshape(1).clone()
        else:
            index = start + torch.arange(length, device=start.device)
        key += [*[slice(None)] * (dim - len(key)), index.view(-1, *[1] * (len(place) - position))]
    return tuple(key)


def _scattered_dims(place: Place) -> list[int]:
    """Unless they are neighbours, since indexing then moves them to the front."""
    dims = [dim for dim, _, _ in place]
    return [] if dims[-1] - dims[0] == len(dims) - 1 else dims


@torch.compiler.allow_in_graph
def copy_rows(tensor: Tensor, place: Place) -> Tensor:
    """All dimensions are indexed at once, so that a cell of a table does not cost its row."""
    rows = tensor[_key(place)]
    if dims := _scattered_dims(place):
        rows = rows.movedim(list(range(len(dims))), dims).contiguous()
    for dim, _, length in reversed(place):
        rows = rows.squeeze(dim) if length is None else rows
    return rows


@torch.compiler.allow_in_graph
def pick(tensor: Tensor, place: Place) -> Tensor:
    """The same copy for the user, to whom it has to act as a view."""
    return copy_rows(tensor, place)


def put(tensor: Tensor, place: Place, rows: Tensor) -> None:
    """Writes back what `copy_rows` has copied."""
    for dim, _, length in place:
        rows = rows.unsqueeze(dim) if length is None else rows
    if dims := _scattered_dims(place):
        rows = rows.movedim(dims, list(range(len(dims))))
    tensor[_key(place)] = rows


def _version(tensor: Tensor) -> int:
    return member(tensor, "_version")


class _Link:
    """Ties a picked row to its place. The row holds it, and so is passed to each method."""

    def __init__(self, row: Tensor, base: Tensor, place: Place) -> None:
        self.base, self.place = base, [(dim, start.clone(), length) for dim, start, length in place]
        self.shapes = base.shape, row.shape
        self._note_versions(row)

    def _note_versions(self, row: Tensor) -> None:
        self.row_version, self.base_version = _version(row), _version(self.base)

    def _check_shapes(self, row: Tensor) -> None:
        if (self.base.shape, row.shape) != self.shapes:
            raise RuntimeError(
                f"{CANNOT_ROLL}the step reshapes in place a tensor that it has indexed with a "
                "tensor, or that view; use the method without the underscore"
            )

    def write_back(self, row: Tensor) -> None:
        if _version(row) != self.row_version:
            self._check_shapes(row)
            put(self.base, self.place, row)
            self._note_versions(row)

    def refresh(self, row: Tensor) -> None:
        if _version(self.base) != self.base_version:
            self._check_shapes(row)
            row.copy_(pick(self.base, self.place))
            self._note_versions(row)


def pick_linked(tensor: Tensor, place: Place, keeps_strides: bool) -> Tensor:
    row, view = pick(tensor, place), tensor
    for dim, _, length in reversed(place):
        view = view.select(dim, 0) if length is None else view.narrow(dim, 0, length)
    if keeps_strides and not view.is_contiguous() and 0 not in view.stride():
        # The strides decide whether `contiguous` and `reshape` give a copy.
        row = row.new_empty_strided(view.shape, view.stride()).copy_(row)
    row.tensorarray_link = _Link(row, tensor, place)  # type: ignore[attr-defined]
    return row


PICKS = pick, pick_linked


@torch.fx.node.has_side_effect
def pass_edits_on(*rows: Any) -> None:
    """A row may be picked from an earlier one, so edits go up first, and then down."""
    for row in reversed(rows):
        row.tensorarray_link.write_back(row)
    for row in rows:
        row.tensorarray_link.refresh(row)


def _examples(nodes: Iterable[Node]) -> list[Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    dense = [v for v in values if isinstance(v, Tensor) and v.layout == torch.strided]
    return [torch.func.debug_unwrap(tensor) for tensor in dense]


@torch.fx.node.has_side_effect
def count_edit(tensors: list[Tensor]) -> None:
    torch.autograd.graph.increment_version(tensors)


def data_with_a_version(tensor: Tensor) -> Tensor:
    """Stands for `.data`. It has a name of its own, since a transform has to refuse it too."""
    return tensor.detach()


def _call_after(node: Node, function: Callable[..., object], *arguments: Any) -> None:
    with node.graph.inserting_after(node):
        node.graph.call_function(function, arguments).meta["example_value"] = None


def _link_edited_rows(graph: torch.fx.Graph) -> None:
    if tracer.is_exporting():  # Export loses an edit through `.data`.
        for node in graph.find_nodes(op="call_function", target=get_data_attr):
            node.target = torch.detach
    picks = graph.find_nodes(op="call_function", target=pick)
    if not picks:
        return
    linked = _examples([*picks, *(node.args[0] for node in picks)])
    storages = {tensor.untyped_storage() for tensor in linked}

    def is_linked(nodes: list[Node]) -> bool:
        return any(storages_of(node) & storages for node in nodes)

    # The links go by version counters, which these two kinds of edit leave alone.
    is_edited = any(map(_version, linked))
    for node in [node for node in graph.nodes if is_linked(node.all_input_nodes)]:
        name = getattr(node.target, "__name__", "")
        if node.target is get_data_attr and any(map(_version, _examples([node]))):
            node.target, is_edited = data_with_a_version, True
        elif edits_a_list(name):
            _call_after(node, count_edit, node.args[0])
            is_edited = True
    if not is_edited:
        return
    rows: list[Node] = []
    is_reshaped = any(
        name_of(n) in COPY_OR_VIEW and is_linked(n.all_input_nodes) for n in graph.nodes
    )
    for node in list(graph.nodes):
        if node.target is pick:
            node.target, node.args = pick_linked, (*node.args, is_reshaped)
            rows.append(node)
        elif rows and node.op != "output" and is_linked(node.all_input_nodes):
            _call_after(node, pass_edits_on, *rows)


def _regions(output: OutputGraph, graph: torch.fx.Graph) -> Iterator[GraphModule]:
    """What the step runs as graphs of their own, such as checkpoints and custom functions."""
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(module := output.nn_modules.get(node.target), GraphModule):
            yield from (part for part in module.modules() if isinstance(part, GraphModule))


def link_edited_rows(output: OutputGraph) -> None:
    """After the step."""
    graph = current_graph(output)
    _link_edited_rows(graph)
    for region in _regions(output, graph):
        _link_edited_rows(region.graph)
        region.recompile()
