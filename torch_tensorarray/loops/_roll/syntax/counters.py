"""Finds a loop's counter, and the rows that it reads at that counter."""

import ast
from typing import Any

from ..site import RowUse
from .scopes import (
    COMPREHENSIONS,
    Loop,
    assigned,
    constant_int,
    edited_in_place,
    everywhere,
    in_scope,
    last_name,
    loads,
)


def counter_of(loop: Loop) -> str | None:
    """The variable that gets the first of each item's numbers."""
    if isinstance(loop, ast.While):
        return None
    is_enumerated = isinstance(loop.iter, ast.Call) and last_name(loop.iter.func) == "enumerate"
    target = (
        loop.target.elts[0] if is_enumerated and isinstance(loop.target, ast.Tuple) else loop.target
    )
    return (
        target.id if isinstance(target, ast.Name) and target.id not in assigned(loop.body) else None
    )


def _offset(part: ast.AST, counter: str) -> int | None:
    if isinstance(part, ast.BinOp) and isinstance(part.op, (ast.Add, ast.Sub)):
        if (
            getattr(part.left, "id", None) == counter
            and (n := constant_int(part.right)) is not None
        ):
            return n if isinstance(part.op, ast.Add) else -n
    return 0 if getattr(part, "id", None) == counter else None


def _dimensions(parts: list[ast.expr]) -> int | None:
    """How many of a tensor's dimensions those parts of a key take, if the source shows that."""
    is_new = [isinstance(part, ast.Constant) and part.value is None for part in parts]
    is_one = [isinstance(part, ast.Slice) or constant_int(part) is not None for part in parts]
    return sum(is_one) if sum(is_one) + sum(is_new) == len(parts) else None


def _row_use(node: Any, counter: str) -> tuple[RowUse, int] | None:
    """Also returns the counter's place in the key."""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if any(isinstance(part, ast.Starred) for part in parts):
        return None
    for place, part in enumerate(parts):
        if (offset := _offset(part, counter)) is not None:
            before, after = _dimensions(parts[:place]), _dimensions(parts[place + 1 :])
            has_dots = any(getattr(other, "value", None) is ... for other in parts[:place])
            dim = (
                before
                if before is not None
                else -1 - after
                if has_dots and after is not None
                else None
            )
            return (
                None if dim is None else (RowUse(node.value.id, dim, offset, len(parts) > 1), place)
            )  # type: ignore[attr-defined]
    return None


def subscripts_at(loop: Loop, counter: str | None) -> list[ast.Subscript]:
    nodes = list(in_scope(loop.body))
    hidden = set(everywhere(node for node in nodes if isinstance(node, COMPREHENSIONS)))
    subscripts = [node for node in nodes if isinstance(node, ast.Subscript) and node not in hidden]
    return [node for node in subscripts if any(name.id == counter for name in loads(node.slice))]


def rows_at(loop: Loop, counter: str | None, number: int, changing: set[str]) -> list[RowUse]:
    """Each such subscript gets `rows`, which has its place in this list and its counter's."""
    uses: list[RowUse] = []
    changing = changing | set(filter(None, map(edited_in_place, everywhere(loop.body))))  # type: ignore[arg-type]
    for node in subscripts_at(loop, counter):
        if isinstance(node.value, ast.Name) and node.value.id not in changing:
            if not hasattr(node, "row") and (found := _row_use(node, counter)):  # type: ignore[arg-type]
                uses += [] if found[0] in uses else [found[0]]
                node.row = number, uses.index(found[0]), found[1]  # type: ignore[attr-defined]
    return uses


def only_indexes(loop: Loop, number: int) -> bool:
    rows = [node for node in everywhere(loop.body) if getattr(node, "row", [None])[0] == number]
    return [name.id for node in loop.body for name in loads(node)].count(
        counter_of(loop) or ""
    ) == len(rows)  # type: ignore[arg-type]
