"""Lowers a large carry of which a step changes only some parts, and likewise its gradient.

The step's graph is functional, so each write makes a new tensor, and a write through a view makes
several. Here each becomes a new *version* of the whole carry: a copy of the last one, and an edit.
Scheduling then drops the copies, wherever it can give all versions the same memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from ..autodiff.symbolic import traced
from ..ir.sizes import typical
from ..ir.steps import Task, is_worth_updating_in_place
from ..ir.values import Buffer, View
from . import edits, inner_loops, views
from .terms import copy_instruction

if TYPE_CHECKING:
    from .graph import Lowering

aten = torch.ops.aten

# These cost what they read, however large their first argument is.
GATHERS = (
    aten.embedding.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
    aten.take.default,
)
_LEAST_PARTS = 4  # A view is small if that many of it fit in the carry.


def _source(node: Node) -> Node | None:
    """The tensor that it is a view, a copy or a partly changed form of."""
    if node.target in edits.AT_INDICES or node.target in views.OF_SCATTERS or views.is_view(node):
        return node.all_input_nodes[0]
    if operands := edits.summands(node):
        return next((a for a, b in (operands, operands[::-1]) if edits.is_sparse(b)), None)
    return inner_loops.updated_operand(node) or edits.copied_node(node)


def _path_to(node: Node, starts: set[Node]) -> set[Node]:
    """The nodes that make it from one of `starts`, with those that change a part to put it back."""
    path: list[Node] = []
    while node not in starts:
        path.append(node)
        if (source := _source(node)) is None:
            return set()
        node = source
    found = set(path)
    for scatter in (step for step in path if step.target in views.OF_SCATTERS):
        found |= _path_to(scatter.args[1], starts | found)  # type: ignore[arg-type]
    return found


def _writes_a_part(node: Node) -> bool:
    if operands := edits.summands(node):
        # A fixed slice is mostly of a state that is used whole, whose users are best left free.
        sparse = next(filter(edits.is_sparse, operands))
        return any(part.is_at_indices for part in edits.addends(sparse, traced(sparse)))
    return not (views.is_view(node) or edits.copied_node(node))


class Versions:
    """`carries` has the old and the new node of each carry, and of each carry's gradient."""

    def __init__(self, lowering: "Lowering", carries: Iterable[tuple[Node, Node]]) -> None:
        self.lowering = lowering
        self.path: set[Node] = set()  # From those carries that have versions to their new values.
        self.places: dict[Node, Any] = {}  # Where those nodes and their views lie in a version.
        # For a version and some of its elements: the earlier versions that differ only in those.
        self.same_elsewhere: dict[Any, set[Buffer]] = defaultdict(set)
        for old, new in carries:
            if is_worth_updating_in_place(traced(old).type):
                path = _path_to(new, {old})
                self.path |= {old, *path} if any(map(_writes_a_part, path)) else set()

    def place_of(self, node: Node) -> View:
        view = self.lowering.view_of(node)
        return self.places.get(self.lowering.twins.get(node, node), view)

    def lower(self, node: Node) -> Any:
        """None if it is an ordinary node."""
        if views.is_view(node):
            return self._view(node)
        if node not in self.path or (source := _source(node)) is None:
            return None
        if edits.copied_node(node):
            self.places[node] = self.place_of(source)
            return self.lowering.view_of(source)
        if inner_loops.updated_operand(node):
            return None
        place = self.place_of(source)
        if not (place.has_distinct_elements() and place.is_in_memory):
            return None
        if node.target in views.OF_SCATTERS:
            return self._with_part(node)
        new = replace(place, buffer=Buffer(place.buffer.type))
        if node.target in edits.AT_INDICES:
            edit = edits.write_at_indices(self.lowering, node, new)
        else:
            first, second = edits.summands(node)
            edit = edits.add_node(self.lowering, second if source is first else first, new)
        return self._made(node, place, new, edit)

    def _view(self, node: Node) -> Any:
        source = node.all_input_nodes[0]
        given = self.lowering.view_of(source)
        if source not in self.path and self.lowering.twins.get(source, source) not in self.places:
            return None
        place = self.places[node] = self.lowering.view(node, self.place_of(source))
        if isinstance(place, View) and isinstance(given, View):
            if typical(place.numel) >= typical(given.numel):  # The operand's copy serves it too.
                return self.lowering.view(node, given)
        return self._for_readers(place)

    def _for_readers(self, place: View) -> View:
        """A copy of a small part spares the whole version from being kept or saved for backward."""
        if not isinstance(place, View) or 0 in place.shape:
            return place
        is_small = _LEAST_PARTS * typical(place.numel) <= typical(place.buffer.numel)
        return self.lowering.copy(place) if is_small else place

    def _with_part(self, node: Node) -> View | None:
        old, target = self.lowering.scatter_target(node, self.place_of(node.all_input_nodes[0]))
        if node.target is aten.as_strided_scatter.default and old.numel != old.buffer.numel:
            return None  # It may write outside its operand.
        given: Any = node.args[1]
        part = self.place_of(given)
        is_there = part == replace(target, buffer=part.buffer)
        if is_there and old.buffer in {part.buffer, *self._differing_only_in(part)}:
            return self._made(node, old, replace(old, buffer=part.buffer), None)
        new = replace(old, buffer=Buffer(old.buffer.type))
        target = replace(target, buffer=new.buffer)
        write = copy_instruction(target, self.lowering.view_of(given))
        return self._made(node, old, new, Task([write], []))

    def _differing_only_in(self, part: View) -> set[Buffer]:
        return self.same_elsewhere[part.buffer, part.footprint]

    def _made(self, node: Node, old: View, new: View, edit: Task | None) -> View:
        if edit is not None:
            instructions = [copy_instruction(new.buffer.view, old.buffer.view), *edit.instructions]
            updates = {new.buffer: old.buffer}
            self.lowering.tasks.append(
                Task(instructions, [new.buffer, *edit.writes], updates=updates)
            )
        self._differing_only_in(new).update({old.buffer}, self._differing_only_in(old))
        self.places[node] = new
        return self._for_readers(new)
