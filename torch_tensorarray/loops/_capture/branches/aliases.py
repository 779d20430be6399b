"""A `select` is a copy, where the plain loop has one of its operands. An edit could show that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ..._errors import CANNOT_ROLL
from ..dynamo.graphs import STAND_FOR_VIEWS, name_of, origins_of, storage_of, storages_from_outside
from ..tensors.prefixes import stretch
from .markers import choose, select

_EDITED = (
    f"{CANNOT_ROLL}it edits in place a tensor that a branch, an index or a slice may have "
    "given another name; use the operator that makes a new tensor"
)


class _Copy(NamedTuple):
    result: Tensor
    sources: list[tuple[Tensor, int]]  # With their versions.
    is_of_an_input: bool


def _version(tensor: Tensor) -> int:
    return member(tensor, "_version")


class Aliases:
    """Watches one replay."""

    def __init__(self) -> None:
        self.copies: list[_Copy] = []

    def note(self, node: Node, args: Sequence[Any], result: Any) -> None:
        if node.target in (select, choose, stretch):
            is_of_an_input = bool(origins_of(node) & storages_from_outside(node.graph))
            sources = [
                (source, _version(source)) for source in args[STAND_FOR_VIEWS[name_of(node)]]
            ]
            self.copies.append(_Copy(result, sources, is_of_an_input))

    def check(self, operands: Any, are_results: bool) -> None:
        """Before a call. What the step returns also meets the edits of later steps."""
        used = set(map(storage_of, tree_leaves(operands)))
        for result, sources, is_of_an_input in self.copies:
            if _version(result):
                if is_of_an_input or any(storage_of(source) in used for source, _ in sources):
                    raise RuntimeError(_EDITED)
            elif storage_of(result) in used:
                is_strict = are_results and is_of_an_input
                if any(_version(t) != (0 if is_strict else then) for t, then in sources):
                    raise RuntimeError(_EDITED)
