"""Says what each loop needs of its function's lists, and rewrites their uses.

Each becomes a `Rows`, which holds a rolled loop's results as one tensor. Wherever such a list could
reach other code, it is made a real one first.
"""

import ast
from collections.abc import Container
from typing import Any

from ..site import ListUse
from .list_uses import ListUses, Use, is_subscripted
from .liveness import Liveness
from .scopes import (
    COMPREHENSIONS,
    LOOPS,
    Loop,
    assigned,
    captured,
    constant_int,
    edited_in_place,
    everywhere,
    loads,
    repeated_part,
    root_name,
)
from .templates import expression, replace

ABOUT_GRADIENTS = "grad", "retain_grad", "register_hook", "grad_fn"


class Lists(ListUses):
    def __init__(self, function: ast.FunctionDef, global_names: Container[str]) -> None:
        super().__init__(function, global_names)
        self.asks_for_gradients = any(
            isinstance(n, ast.Attribute) and n.attr in ABOUT_GRADIENTS for n in ast.walk(function)
        )
        aliases = [self.parents[whole] for whole, use in self.uses.values() if use is Use.ALIAS]
        self.escaping = Liveness(function, self._escapes, aliases)
        self.living = Liveness(function, self.uses.__contains__, aliases)

    def _escapes(self, name: ast.Name) -> bool:
        """Whether an element that this use reads may be asked for its gradient."""
        whole, use = self.uses.get(name, (None, None))
        if use not in (Use.ELEMENT, Use.ITERATION):
            return use is Use.OTHER
        if self.asks_for_gradients:
            return True
        if use is Use.ITERATION:
            loop = whole
            while not isinstance(loop, (ast.For, *COMPREHENSIONS)):
                loop = self.parents[loop]
            return isinstance(getattr(loop, "elt", None), ast.Name)
        element = self.parents[whole]
        if constant_int(element.slice) == -1 or self._is_in(element, (*LOOPS, *COMPREHENSIONS)):
            return False
        user = self.parents[element]
        is_for_torch = isinstance(user, ast.Call) and root_name(user.func) in ("torch", "F")
        operators = ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute
        return not (is_for_torch or isinstance(user, operators))

    def _holders(self, root: str) -> set[str]:
        return {name for name, roots in self.roots.items() if root in roots}

    def edits_after(self, loop: Loop) -> list[tuple[ast.stmt, set[Any]]]:
        """The statements that may run later, with the variables that they may edit in place."""
        inside, is_repeated = set(ast.walk(loop)), self._is_in(loop, LOOPS)
        return [
            (statement, set(map(edited_in_place, ast.walk(statement))) - {None})
            for statement in self.living.before
            if (statement.lineno > loop.lineno or is_repeated) and statement not in inside
            if not hasattr(statement, "body")
        ]

    def _sees_edits(self, root: str, loop: Loop) -> bool:
        """Whether an edit of one of the loop's tensors or of an element would show elsewhere."""
        parts = [*repeated_part(loop), getattr(loop, "iter", loop)]
        own = {node.id for node in everywhere(parts) if isinstance(node, ast.Name)}
        holders, inside = self._holders(root), set(ast.walk(loop))
        for name, (whole, use) in self.uses.items():
            if name.id in holders and name not in inside and self._edits_an_element(whole, use):
                return True
        return any(
            edited & (own - set(self.roots)) and self.living.before[statement] & holders
            for statement, edited in self.edits_after(loop)
        )

    def _edits_an_element(self, whole: ast.AST, use: Use) -> bool:
        if use is not Use.OTHER:
            return False
        while is_subscripted(whole, self.parents[whole]) and not self._is_an_item(
            self.parents[whole]
        ):
            whole = self.parents[whole]
        is_iterated = self._target_for(whole)[0]
        return is_iterated or is_subscripted(whole, self.parents[whole])

    @staticmethod
    def _is_an_item(node: ast.Subscript) -> bool:
        return not isinstance(node.slice, ast.Slice)

    def _is_used_in_part(self, root: str, loop: Loop) -> bool:
        inside = set(ast.walk(loop))
        return any(
            use in (Use.ELEMENT, Use.ITERATION)
            or isinstance(getattr(whole, "slice", None), ast.Slice)
            for name, (whole, use) in self.uses.items()
            if root in self.roots[name.id] and name not in inside
        )

    def used_by(self, loop: Loop) -> list[ListUse] | None:
        """None if the loop does something with one of them that no rolled loop can."""
        inside, found = set(everywhere(repeated_part(loop))), []
        made_here = {
            root for root, displays in self.displays.items() if inside.issuperset(displays)
        }
        for root in [name for name in self.displays if name not in made_here]:
            own = [use for n, use in self.uses.items() if n in inside and root in self.roots[n.id]]
            kinds = {use for _, use in own}
            if kinds & {Use.REVERSE, Use.OTHER}:
                return None
            growth = (Use.APPEND in kinds) - (Use.PREPEND in kinds)
            ages = [self._age(whole, growth) for whole, use in own if use is Use.ELEMENT]
            is_sliced = any(
                isinstance(getattr(whole, "slice", None), ast.Slice) for whole, _ in own
            )
            reads_any = (
                is_sliced or None in ages or bool(kinds & {Use.JOIN, Use.ITERATION, Use.COPY})
            )
            aliases = self._holders(root) - {root}
            escapes = root in self.escaping.between_steps[loop]
            escapes |= any(name.id in aliases and self._escapes(name) for name in self.uses)
            reads = (
                max(filter(None, ages), default=0),
                reads_any,
                bool(kinds & {Use.LENGTH, Use.TRUTH}),
            )
            later = escapes, self._sees_edits(root, loop), self._is_used_in_part(root, loop)
            if own:
                found.append(ListUse(root, growth, *reads, *later))
        return found

    def _age(self, whole: ast.AST, growth: int) -> int | None:
        """1 for the newest element, 2 for the one before, and None for any other kind of index."""
        index = constant_int(self.parents[whole].slice)
        if index is None or growth == 0 or (index < 0) != (growth > 0):
            return None
        return -index if growth > 0 else index + 1

    def collects_lists(self, loop: Loop) -> bool:
        """Whether each round makes a list by an inner loop, and hands it out."""
        inside = set(everywhere(loop.body))
        return any(
            use is Use.OTHER and name in inside and inside.issuperset(self.displays[root])
            for name, (_, use) in self.uses.items()
            for root in self.roots[name.id] & self.displays.keys()
        )

    def _is_the_only_join(self, whole: ast.AST) -> bool:
        """Whether nothing reads the list after that call, whose result can then have its memory."""
        if not isinstance(whole, ast.Name) or self._holders(whole.id) != {whole.id}:
            return False
        kinds = [use for name, (_, use) in self.uses.items() if name.id == whole.id]
        if not set(kinds) <= {Use.APPEND, Use.JOIN, Use.LENGTH, Use.TRUTH}:  # Others make views.
            return False
        statement = whole
        while not isinstance(statement, ast.stmt):
            statement = self.parents[statement]
            if isinstance(statement, (*COMPREHENSIONS, ast.Lambda)):
                return False
        is_alone = [name.id for name in loads(statement)].count(whole.id) == 1
        is_simple = statement in self.living.after and not hasattr(statement, "body")
        is_replaced = whole.id in assigned([statement]) and isinstance(statement, ast.Assign)
        is_dead = is_simple and (is_replaced or whole.id not in self.living.after[statement])
        return is_alone and is_dead and whole.id not in captured(self.function)

    def rewrite(self) -> None:
        changes = [
            (d, "_roll.Rows" if isinstance(d, ast.Name) else "_roll.Rows(NODE)")
            for ds in self.displays.values()
            for d in ds
        ]
        wrappers = {Use.OTHER: "released", Use.COPY: "copied", Use.TRUTH: "truth"}
        for whole, use in self.uses.values():
            if use in wrappers and isinstance(whole.ctx, ast.Load):
                changes.append((whole, f"_roll.{wrappers[use]}(NODE)"))
            elif use in (Use.APPEND, Use.PREPEND) and self.is_replaced_by_a_sum(whole):
                total = self.parents[whole]
                new = expression(
                    "_roll.added(LEFT, RIGHT)", total, LEFT=total.left, RIGHT=total.right
                )
                self.parents[total].value = new
            elif use in (Use.JOIN, Use.LENGTH):
                call = self.parents[whole]
                name = (
                    "_roll.consumed"
                    if use is Use.JOIN and self._is_the_only_join(whole)
                    else "_roll.applied"
                )
                call.args, call.func = [call.func, *call.args], expression(name, call)
        for node, template in changes:
            replace(self.parents[node], node, expression(template, node, NODE=node))
