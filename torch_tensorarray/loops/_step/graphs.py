"""Reachability in an FX graph."""

import re
from collections.abc import Container, Iterable

import torch
from torch.fx import Graph, Node


def is_number(node: Node) -> bool:
    """Whether it gives a size, or computes with sizes. It then reads no element of any tensor."""
    return isinstance(
        node.meta.get("val"), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    )


def takes_only_a_shape(node: Node) -> bool:
    return bool(re.match(r"(new_\w+|\w+_like)(\.|$)", getattr(node.target, "__name__", "")))


def ancestors(nodes: Iterable[Node | None], stop: Container[Node] = ()) -> set[Node]:
    """`nodes` and all that they use, without going behind `stop`."""
    found: set[Node] = set()
    pending = [node for node in nodes if node is not None]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in stop else node.all_input_nodes
    return found


def descendants(
    graph: Graph, nodes: Iterable[Node | None], stop: Container[Node] = ()
) -> set[Node]:
    """`nodes` and all that use them, without going on to `stop`."""
    found = {node for node in nodes if node is not None}
    for node in graph.nodes:
        if node not in stop and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
