"""Finds the calls whose results a step may drop, depending on the branches that it takes.

Such a call has no backward in the plain loop. Here it gets a gradient of zeros, which a value or a
slope that is not finite would turn into NaN.
"""

import inspect
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ...._torch.pytree import tree_leaves
from ..dynamo.graphs import example, name_of
from .markers import narrowed, perhaps, select, under

_AUGMENTED = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift".split()
_ASSIGNMENTS = {"setitem", *(f"i{name}" for name in _AUGMENTED)}


def _is_told_to_edit(node: Node) -> bool:
    """A module such as `nn.ELU` passes `inplace` by position."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return bool((dict(zip(names, node.args)) | node.kwargs).get("inplace"))


def edits_its_first_operand(node: Node) -> bool:
    name = name_of(node)
    if name.strip("_") in _ASSIGNMENTS or _is_told_to_edit(node):
        return True
    return name.endswith("_") and name not in ("and_", "or_", "not_") and not name.startswith("__")


def predicates_in(graph: Graph) -> dict[Node, Any]:
    found, present = {}, None
    for node in graph.nodes:
        found[node] = present = node.args[0] if node.target is under else present
    return found


def _parent(flag: Node) -> Any:
    return flag.args[0] if flag.target is narrowed else None


def _covers(flags: set[Any], wanted: Any) -> bool:
    """Whether one of those predicates holds whenever `wanted` does."""
    flags = set(flags)
    while True:
        sides = {flag.args for flag in flags if flag is not None and flag.target is narrowed}
        parents = {side[0] for side in sides if (*side[:2], not side[2]) in sides}
        if parents <= flags:
            break
        flags |= parents
    while wanted not in flags and wanted is not None:
        wanted = _parent(wanted)
    return wanted in flags


def _has_a_gradient(node: Node) -> bool:
    values = tree_leaves(example(node))
    return any(isinstance(v, Tensor) and v.requires_grad for v in values)


def _uses(graph: Graph, results: list[Any], doubted: list[Any]) -> dict[Node, bool]:
    """For each call that a gradient can reach, whether one does whenever its predicate holds."""
    predicates, is_certain = predicates_in(graph), {}
    flags: dict[Node, set[Any]] = {node: set() for node in doubted} | {n: {None} for n in results}
    for node in reversed(graph.nodes):
        if edits_its_first_operand(node):
            flags[node] = {None}
        elif node not in flags or not _has_a_gradient(node):
            continue
        is_certain[node] = _covers(flags[node], predicates[node])
        operands = [(operand, predicates[node]) for operand in node.all_input_nodes]
        if node.target is select:
            operands = list(zip(node.args[2:], node.args[:2]))  # type: ignore[arg-type]
        for operand, flag in operands:
            is_known = is_certain[node] and (flag is not None or node.target is not select)
            is_known = is_known and node.target is not perhaps
            flags.setdefault(operand, set()).update([flag] if is_known else [])
    return is_certain


def maybe_dropped(graph: Graph, enter: Any, leave: Any) -> set[Node]:
    """A carry is among them if the next step may drop it."""
    new_carries, ys, flows = leave.args[:3]
    entered: dict[int, Any] = {
        user.args[1]: user for user in enter.users if name_of(user) == "getitem"
    }
    doubted: set[int] = set()
    while True:
        certain = [node for place, node in enumerate(new_carries) if place not in doubted]
        uses = _uses(graph, [*certain, *ys, *flows], [new_carries[place] for place in doubted])
        found = {
            n
            for n in range(min(len(enter.args[0]), len(new_carries)))
            if uses.get(entered.get(n, leave)) is False
        }  # type: ignore[arg-type]
        if found <= doubted:
            return {node for node, is_certain in uses.items() if not is_certain}
        doubted |= found
