"""The ways out of a loop's step."""

import ast
from collections.abc import Iterator

from .scopes import LOOPS


def own_jumps(block: list[ast.stmt], is_nested: bool = False) -> Iterator[ast.stmt]:
    """The statements that end the present step of the loop around that block."""
    for node in block:
        if isinstance(node, ast.Return) or (
            isinstance(node, (ast.Break, ast.Continue)) and not is_nested
        ):
            yield node
        for field, inner in blocks_of(node):
            yield from own_jumps(inner, is_nested or (isinstance(node, LOOPS) and field == "body"))


def blocks_of(node: ast.AST) -> Iterator[tuple[str, list[ast.stmt]]]:
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            yield from (
                (f, b) for f in ("body", "orelse", "finalbody") if (b := getattr(part, f, None))
            )


def endings(block: list[ast.stmt], is_whole_body: bool = True) -> Iterator[list[ast.stmt]]:
    """The runs of statements that end in `break` or `return`. They run after the rolled steps."""
    start = len(block)
    if isinstance(block[-1], (ast.Break, ast.Return)):
        start -= 1
        while start and not is_whole_body and not any(own_jumps(block[start - 1 : start])):
            start -= 1
        yield block[start:]
    for node in block[:start]:
        if isinstance(node, ast.If):
            for _, inner in blocks_of(node):
                yield from endings(inner, False)
        else:  # Nothing may move out of a block such as `with`, or out of an inner loop.
            yield from ([jump] for jump in own_jumps([node]) if not isinstance(jump, ast.Continue))
