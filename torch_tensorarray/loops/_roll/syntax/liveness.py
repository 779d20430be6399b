"""Which variables may still be read, at each statement of a function. It errs towards more."""

import ast
from collections.abc import Callable, Container
from typing import NamedTuple

from .scopes import LOOPS, Loop, assigned, captured, declared, in_scope, last_name, loads

Names = frozenset[str]
# Any other context manager may swallow an exception, and so skip the rest of its block.
_HONEST_MANAGERS = "autocast", "enable_grad", "inference_mode", "no_grad", "set_grad_enabled"


class _Ways(NamedTuple):
    """What is live where each kind of jump leads."""

    breaking: Names = frozenset()
    continuing: Names = frozenset()
    raising: Names = frozenset()


class Liveness:
    """Only the reads that `counts` accepts are taken as such.

    The assignments in `keeping` pass a variable's old value on, and so do not end its life.
    """

    def __init__(
        self,
        function: ast.FunctionDef,
        counts: Callable[[ast.Name], bool] = lambda name: True,
        keeping: Container[ast.AST] = (),
    ) -> None:
        self.counts, self.keeping = counts, keeping
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.between_steps: dict[Loop, Names] = {}
        own = list(in_scope(function.body))
        always = captured(function) | declared(own, ast.Global)
        self._block(function.body, frozenset(), _Ways(raising=self._read(function) & always))

    def _read(self, *nodes: ast.AST | None) -> Names:
        found = {name.id for node in nodes if node for name in loads(node) if self.counts(name)}
        return frozenset(found)

    def _block(self, block: list[ast.stmt], live: Names, ways: _Ways) -> Names:
        for statement in reversed(block):
            self.after[statement] = live | ways.raising
            live = self._statement(statement, live | ways.raising, ways) | ways.raising
            self.before[statement] = live
        return live

    def _statement(self, node: ast.stmt, live: Names, ways: _Ways) -> Names:
        if isinstance(node, (ast.Break, ast.Continue)):
            return ways.breaking if isinstance(node, ast.Break) else ways.continuing
        if isinstance(node, (ast.Return, ast.Raise)):
            return self._read(node)
        if isinstance(node, ast.If):
            sides = (self._block(side, live, ways) for side in (node.body, node.orelse))
            return self._read(node.test).union(*sides)
        if isinstance(node, LOOPS):
            return self._loop(node, live, ways)
        if isinstance(node, ast.With):
            calls = [getattr(item.context_expr, "func", item.context_expr) for item in node.items]
            if not all(last_name(call) in _HONEST_MANAGERS for call in calls):
                ways = ways._replace(raising=ways.raising | live)
            return self._block(node.body, live, ways) | self._read(*node.items)
        if blocks := _blocks_in(node):  # Such as `try`, in which anything may be skipped.
            ways = ways._replace(raising=ways.raising | live | self._read(node))
            return ways.raising.union(*(self._block(block, live, ways) for block in blocks))
        if (
            isinstance(node, (ast.Assign, ast.AnnAssign))
            and node.value
            and node not in self.keeping
        ):
            live -= set(assigned(getattr(node, "targets", None) or [node.target]))  # type: ignore[union-attr]
        return live | self._read(node)

    def _loop(self, node: Loop, live: Names, ways: _Ways) -> Names:
        is_counted = isinstance(node, ast.For)
        head = self._block(node.orelse, live, ways) | self._read(getattr(node, "test", None))
        while True:
            step = self._block(node.body, head, ways._replace(breaking=live, continuing=head))
            if is_counted:
                step = step - set(assigned([node.target])) | self._read(node.target)  # type: ignore[union-attr]
            if step <= head:
                break
            head |= step
        self.between_steps[node] = head | live | ways.raising
        return head | self._read(getattr(node, "iter", None))


def _blocks_in(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return []
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [
        getattr(part, name, None) for part in parts for name in ("body", "orelse", "finalbody")
    ]
    return [block for block in blocks if block]
