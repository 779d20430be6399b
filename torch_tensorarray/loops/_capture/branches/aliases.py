"""A `select` is a copy, where the plain loop has one of its operands. An edit could show that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ..._errors import CANNOT_ROLL
from ..._trees import Tree
from ..dynamo.graphs import (
    ALIASES,
    Storage,
    arguments_of,
    example,
    origins_of,
    stands_for,
    storage_of,
    storages_from_outside,
    storages_of,
)
from ..tensors.views import PICKS
from ..tracing.markers import enter, leave

_EDITED = (
    f"{CANNOT_ROLL}it edits in place a tensor that a branch, a loop, an index or a slice may "
    "have given another name; use the operator that makes a new tensor"
)


class _Source(NamedTuple):
    tensor: Tensor
    version: int  # When it was copied.
    is_an_input: bool


class _Copy(NamedTuple):
    result: Tensor
    sources: list[_Source]  # Also those of its sources.

    def storages(self) -> set[Storage]:
        return {storage_of(source.tensor) for source in self.sources}


def _version(tensor: Tensor) -> int:
    return member(tensor, "_version")


def note_aliases_of_a_loop(call: Node, step: Graph) -> None:
    """For an inner one. Its last carries may be its first ones, or else what its step passes on."""
    start, end = (step.find_nodes(op="call_function", target=t)[0] for t in (enter, leave))
    (carries, xs), (new_carries, *_, stops, _) = arguments_of(start), arguments_of(end)
    entered = list(map(storage_of, example(start)))
    firsts = dict(zip(entered, map(storages_of, (*carries, *xs))))
    following = dict(zip(entered[: len(carries)], map(origins_of, new_carries)))
    outside = storages_from_outside(step)
    call.meta[ALIASES] = {}
    for result, picked in zip(example(call), arguments_of(step.output_node())[0]):
        if (place := picked.args[1]) < len(following):
            found = following[entered[place]] | ({entered[place]} if stops else set())
            for _ in following:
                found = found.union(*(following.get(storage, ()) for storage in found))
            if sources := set().union(*(firsts.get(s, {s}) for s in found & outside)):
                call.meta[ALIASES][storage_of(result)] = sources


class Aliases:
    """Watches one replay."""

    def __init__(self) -> None:
        self.copies: list[_Copy] = []

    def note(self, node: Node, args: Sequence[Any], result: Tree) -> None:
        if node.target in PICKS or not (copies := stands_for(node)):
            return
        operands = [(own, given) for own, given in zip(node.args, args) if isinstance(own, Node)]
        outside = storages_from_outside(node.graph)
        for fake, copy in zip(tree_leaves(example(node)), tree_leaves(result)):
            pairs = [p for p in operands if storages_of(p[0]) & copies.get(storage_of(fake), set())]
            if pairs and all(storage_of(source) is not storage_of(copy) for _, source in pairs):
                sources = [_Source(t, _version(t), bool(origins_of(n) & outside)) for n, t in pairs]
                direct = {storage_of(source.tensor) for source in sources}
                earlier = (own for own in self.copies if storage_of(own.result) in direct)
                sources += {s.tensor: s for own in earlier for s in own.sources}.values()
                self.copies.append(_Copy(copy, sources))

    def _other_names(self, copy: _Copy) -> set[Storage]:
        """Its sources, and their other copies. Those that were made of it look after themselves."""
        names = copy.storages()
        others = (own for own in self.copies if storage_of(copy.result) not in own.storages())
        twins = {
            storage_of(own.result) for own in others if own is not copy and own.storages() & names
        }
        return names | twins

    def check(self, operands: Tree, are_results: bool) -> None:
        """Before a call. What the step returns also meets the edits of later steps."""
        used = set(map(storage_of, tree_leaves(operands)))
        for copy in self.copies:
            if _version(copy.result):
                if any(s.is_an_input for s in copy.sources) or used & self._other_names(copy):
                    raise RuntimeError(_EDITED)
            elif storage_of(copy.result) in used:
                for tensor, version, is_an_input in copy.sources:
                    if _version(tensor) != (0 if are_results and is_an_input else version):
                        raise RuntimeError(_EDITED)
