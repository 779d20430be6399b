"""Finds the tensors that a loop extends, as in `tokens = torch.cat([tokens, new], dim=1)`."""

import ast
from collections.abc import Iterator
from typing import Any

from .scopes import (
    Loop,
    constant_int,
    edited_in_place,
    everywhere,
    in_scope,
    last_name,
    loads,
    repeated_part,
)


def _dimension(call: Any, name: str) -> int | None:
    """If that call is such a `cat` of that variable."""
    is_a_cat = isinstance(call, ast.Call) and last_name(call.func) in (
        "cat",
        "concat",
        "concatenate",
    )
    parts = getattr(call.args[0], "elts", []) if is_a_cat and call.args else []
    if len(parts) != 2 or getattr(parts[0], "id", None) != name:
        return None
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    return 0 if not options else constant_int(options[0]) if len(options) == 1 else None


def growths(node: ast.AST) -> Iterator[tuple[Any, str, int]]:
    """The calls, with their variable and dimension, that this statement may assign."""
    if (
        isinstance(node, ast.Assign)
        and len(node.targets) == 1
        and isinstance(node.targets[0], ast.Name)
    ):
        name, value = node.targets[0].id, node.value
        for call in (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,):
            if (dim := _dimension(call, name)) is not None:
                yield call, name, dim


def is_compared_with_none(node: ast.AST) -> bool:
    is_by_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot))
    return is_by_identity and ast.unparse(node.comparators[0]) == "None"  # type: ignore[attr-defined]


def growing_tensors(loop: Loop) -> list[tuple[str, int, bool]]:
    """With whether the loop also reads each. Any other assignment to one stops it from rolling."""
    nodes = list(in_scope(repeated_part(loop)))
    found = [growth for node in nodes for growth in growths(node)]
    unread = {call.args[0].elts[0] for call, _, _ in found}
    unread |= {node.left for node in nodes if is_compared_with_none(node)}  # type: ignore[attr-defined]
    read = {name.id for part in repeated_part(loop) for name in loads(part) if name not in unread}
    edited, kinds = set(map(edited_in_place, everywhere(loop.body))), sorted({g[1:] for g in found})
    names = [name for name, _ in kinds]
    return [(n, dim, n in read) for n, dim in kinds if n not in edited and names.count(n) == 1]
