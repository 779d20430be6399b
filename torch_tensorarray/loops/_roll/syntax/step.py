"""Makes a function of a loop's body, for Dynamo to trace. The loop itself keeps the original."""

import ast
import copy
from typing import Any

from .facts import Facts
from .growth import growths, is_compared_with_none
from .jumps import blocks_of, endings, own_jumps
from .scopes import FUNCTIONS, Loop, in_scope
from .templates import constant, expression, replace, statements


class _ForTracing(ast.NodeTransformer):
    def __init__(self, facts: Facts, first_parameter: str | None) -> None:
        self.number, self.first_parameter = facts.number, first_parameter
        self.growing = {name for name, *_ in facts.site.growing}
        self.unwrapped: set[ast.Name] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.ClassDef) or (isinstance(node, FUNCTIONS) and not self.growing):
            return node
        return super().visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A `nonlocal` name takes no annotation."""
        if node.value is None:
            return statements("pass", node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node) == "super()" and self.first_parameter:
            return expression(f"super(__class__, {self.first_parameter})", node)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        for call, name, _ in growths(node):
            if name in self.growing:
                call.args, call.keywords = [call.func, call.args[0].elts[1]], []
                call.func = expression("GROWING.extended", call, GROWING=self._as_it_is(name, call))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_about_none = is_compared_with_none(node) and isinstance(node.left, ast.Name)
        return node if is_about_none else self.generic_visit(node)

    def _as_it_is(self, name: str, at: ast.AST) -> ast.Name:
        node = expression(name, at)
        self.unwrapped.add(node)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_read = isinstance(node.ctx, ast.Load) and node not in self.unwrapped
        return (
            expression(f"{node.id}.whole()", node) if is_read and node.id in self.growing else node
        )

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if getattr(node.value, "id", None) in self.growing:
            node.slice = self.visit(node.slice)
            return node
        self.generic_visit(node)
        loop, row, place = getattr(node, "row", (None, 0, 0))
        if loop != self.number:
            return node
        found = expression(f"_roll_rows{loop}[{row}]", node)
        if isinstance(node.slice, ast.Tuple):
            rest = [copy.deepcopy(part) for n, part in enumerate(node.slice.elts) if n != place]
            key = ast.copy_location(ast.Tuple(rest, ast.Load()), node)
            is_all = all(ast.unparse(part) in (":", "...") for part in rest)
            found = (
                found if is_all else ast.copy_location(ast.Subscript(found, key, ast.Load()), node)
            )
        return expression(f"ROW if {row} in _roll_rows{loop} else NODE", node, ROW=found, NODE=node)


def _copy_of(block: list[ast.stmt]) -> list[ast.stmt]:
    """Without `global` and `nonlocal`, which may not follow a use of their names."""
    module = ast.Module(copy.deepcopy(block), [])
    for parent in list(in_scope([module])):
        for node in ast.iter_child_nodes(parent) if not isinstance(parent, FUNCTIONS) else ():
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                replace(parent, node, statements("pass", node)[0])
    return module.body


def _replace_runs(block: list[ast.stmt], runs: dict[ast.stmt, tuple[int, list[ast.stmt]]]) -> None:
    """Each run goes by its first statement, and has its length and its replacement."""
    for place, node in reversed(list(enumerate(block))):
        if node in runs:
            block[place : place + runs[node][0]] = runs[node][1]
        else:
            for _, inner in blocks_of(node):
                _replace_runs(inner, runs)


def step_body(loop: Loop, facts: Facts, first_parameter: str | None) -> list[ast.stmt]:
    """Each way out of the loop becomes its number in the exit variable."""
    body = _copy_of(loop.body)
    jumps = [jump for jump in own_jumps(body) if isinstance(jump, ast.Continue)]
    runs: dict[ast.stmt, Any] = {jump: (1, statements("return", jump)) for jump in jumps}
    for number, run in enumerate(endings(body), 1):
        runs[run[0]] = len(run), statements(f"{facts.site.exit} = {number}\nreturn", run[-1])
    _replace_runs(body, runs)  # type: ignore[arg-type]
    if isinstance(loop, ast.For):
        body[:0] = statements("TARGET = _roll_item", loop, TARGET=copy.deepcopy(loop.target))
    return for_tracing(ast.Module(body, []), facts, first_parameter).body


def for_tracing(node: ast.AST, facts: Facts, first_parameter: str | None) -> Any:
    return _ForTracing(facts, first_parameter).visit(node)


def after_the_steps(loop: Loop, facts: Facts) -> list[ast.stmt]:
    """The loop's new `else`. Rolled steps leave the loop's last statements to it."""
    block, runs = loop.orelse, list(endings(loop.body))
    for number, run in reversed(list(enumerate(runs, 1))):
        rest = _copy_of(run[:-1] if isinstance(run[-1], ast.Break) else run)
        if rest or loop.orelse:
            test = expression(
                f"{facts.site.exit} == NUMBER", run[0], NUMBER=constant(number, run[0])
            )
            block = [
                ast.copy_location(ast.If(test, rest or statements("pass", loop), block), run[0])
            ]
    return block
