"""Makes syntax from text. The user's own goes in as trees, for names in capitals."""

import ast
import textwrap
from typing import Any


class _Filling(ast.NodeTransformer):
    def __init__(self, parts: dict[str, object]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return self.parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        block = self.parts.get(getattr(node.value, "id", ""))
        return block if isinstance(block, list) else self.generic_visit(node)


def statements(text: str, at: Any, **parts: object) -> list[Any]:
    """A traceback shows them as the first line of `at`."""
    tree = ast.parse(textwrap.dedent(text))
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno)
            vars(node).update(col_offset=at.col_offset, end_col_offset=at.col_offset)
    return _Filling(parts).visit(tree).body


def expression(text: str, at: ast.AST, **parts: object) -> Any:
    return statements(text, at, **parts)[0].value


def constant(value: Any, at: ast.AST) -> ast.Constant:
    return ast.copy_location(ast.Constant(value), at)


def replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list):
            value[:] = [new if item is old else item for item in value]
