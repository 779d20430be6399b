"""Finds the calls whose results a step may drop, depending on the branches that it takes.

Such a call has no backward in the plain loop. Here it gets a gradient of zeros, which a value or a
slope that is not finite would turn into NaN.
"""

from typing import Any

from torch.fx import Graph, GraphModule, Node

from ...._torch.control_flow import dynamo_bypassing_wrapper
from ..._step.groups import tensors_in
from ..dynamo.graphs import (
    arguments_of,
    calls_in,
    example,
    name_of,
    named_arguments,
    step_of,
    storages_of,
)
from .markers import choose, narrowed, perhaps, select, under

Flag = Node | None  # A predicate. None always holds.

_AUGMENTED = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift".split()
_ASSIGNMENTS = {"setitem", *(f"i{name}" for name in _AUGMENTED)}


def edits_its_first_operand(node: Node) -> bool:
    name = name_of(node)
    if name.strip("_") in _ASSIGNMENTS or named_arguments(node, node.target).get("inplace"):
        return True
    return name.endswith("_") and name not in ("and_", "or_", "not_") and not name.startswith("__")


def predicates_in(graph: Graph) -> dict[Node, Flag]:
    found, present = {}, None
    for node in graph.nodes:
        found[node] = present = node.args[0] if node.target is under else present
    return found


def _parent(flag: Node) -> Any:
    return flag.args[0] if flag.target is narrowed else None


def _covers(flags: set[Flag], wanted: Flag) -> bool:
    """Whether one of those predicates holds whenever `wanted` does."""
    flags = set(flags)
    while True:
        sides = {tuple(arguments_of(flag)) for flag in flags if flag and flag.target is narrowed}
        parents = {side[0] for side in sides if (*side[:2], not side[2]) in sides}
        if parents <= flags:
            break
        flags |= parents
    while wanted not in flags and wanted is not None:
        wanted = _parent(wanted)
    return wanted in flags


def _has_a_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(example(node)))


def _has_branches(step: GraphModule) -> bool:
    return any(node.target in (narrowed, choose, perhaps) for node in calls_in(step))


class _Uses:
    """Follows a gradient from one of a step's results, as if the others had none."""

    def __init__(self, graph: GraphModule) -> None:
        self.nodes, self.predicates = graph.graph.nodes, predicates_in(graph.graph)
        self.storages = {node: storages_of(node) for node in self.nodes}
        self.edits = {
            n: storages_of(n.args[0]) for n in self.nodes if n.args and edits_its_first_operand(n)
        }
        self.passing = {*self.edits, *filter(_has_a_gradient, self.nodes)}
        # These may give an operand zeros, though they have a gradient themselves.
        self.dropping = {
            node
            for node in self.nodes
            if node.target in (perhaps, choose)
            or (node.target is dynamo_bypassing_wrapper and _has_branches(step_of(graph, node)))
        }

    def doubtful(self, result: Node, is_doubted: bool) -> set[Node]:
        """The calls that the gradient can reach, but not whenever their predicate holds."""
        found: set[Node] = set()
        flags: dict[Node, set[Flag]] = {result: set() if is_doubted else {None}}
        for node in reversed(self.nodes):
            if edited := self.edits.get(node):  # All later uses of that memory see it.
                if uses := [own for user, own in flags.items() if self.storages[user] & edited]:
                    flags[node] = set().union(*uses)
            if node not in flags or node not in self.passing:
                continue
            if not _covers(flags[node], self.predicates[node]):
                found.add(node)
            operands = [(operand, self.predicates[node]) for operand in node.all_input_nodes]
            if node.target is select:
                operands = list(zip(arguments_of(node)[2:], arguments_of(node)))
            for operand, flag in operands:
                is_known = node not in found and (flag is not None or node.target is not select)
                is_known = is_known and node not in self.dropping
                flags.setdefault(operand, set()).update([flag] if is_known else [])
        return found


def maybe_dropped(graph: GraphModule, enter: Any, leave: Any, may_drop_all: bool) -> set[Node]:
    """The caller may use any one result alone. A carry counts if the next step may drop it."""
    uses, (new_carries, ys, flows) = _Uses(graph), leave.args[:3]
    edited = set().union(*uses.edits.values())
    closure = [n for n in graph.graph.find_nodes(op="placeholder") if storages_of(n) & edited]
    results = *new_carries, *ys, *flows, *closure
    found = set().union(*(uses.doubtful(result, may_drop_all) for result in results))
    following = {
        user: new_carries[user.args[1]]
        for user in enter.users
        if name_of(user) == "getitem" and user.args[1] < min(len(enter.args[0]), len(new_carries))
    }
    while doubted := found & following.keys():
        found.update(*(uses.doubtful(following.pop(old), True) for old in doubted))
    return found
