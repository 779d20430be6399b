"""Reads off a function's source what each of its loops needs, before anything is rewritten."""

import ast
import itertools
import re
from collections.abc import Container
from typing import NamedTuple

from ..running.memory import NOT_STEPS, log
from ..site import Options, Site
from .counters import counter_of, only_indexes, rows_at, subscripts_at
from .growth import growing_tensors
from .jumps import endings, own_jumps
from .list_uses import bindings
from .lists import Lists
from .liveness import Liveness
from .scopes import (
    LOOPS,
    Loop,
    assigned,
    declared,
    everywhere,
    in_scope,
    last_name,
    loads,
    repeated_part,
    root_name,
)

_NEVER_STEPS = "buffers children items keys modules parameters values".split()
_FACTORY = re.compile("clone|empty|full|ones|rand|tensor$|zeros")
_serials = itertools.count(1)


class Facts(NamedTuple):
    """A loop's node has them as `facts`, and its copies keep them."""

    number: int
    site: Site
    global_names: list[str]  # Among those that it assigns.


def _may_be_over_steps(loop: Loop) -> bool:
    if isinstance(loop, ast.While):
        return True
    if isinstance(loop.iter, ast.Call):
        return last_name(loop.iter.func).removeprefix("named_") not in _NEVER_STEPS
    return not isinstance(loop.iter, (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Constant))


def _obstacle(loop: Loop) -> str | None:
    for node in in_scope(repeated_part(loop)):
        if isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await)):
            return "it yields"
        if isinstance(node, ast.With) or hasattr(node, "handlers"):
            for jump in own_jumps([node]):  # type: ignore[list-item]
                values = ast.walk(jump.value) if getattr(jump, "value", None) else ()  # type: ignore[attr-defined]
                is_plain = all(
                    isinstance(v, (ast.Name, ast.Constant, ast.Tuple, ast.Load)) for v in values
                )
                if not is_plain or getattr(node, "finalbody", None):
                    return "it leaves a `with` or `try` block by a jump that has work to do"
    return None


def _is_a_row_write(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)


def _is_a_path(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_a_path(node.value)
    )


def _is_fresh(name: str, function: ast.FunctionDef, loop: Loop) -> bool:
    """Whether each value that it has before the loop comes from an operator or a factory."""
    inside = set(ast.walk(loop))
    outside = [node for node in in_scope(function.body) if node not in inside]
    values = [
        value
        for node in outside
        if isinstance(node, ast.Assign) and len(node.targets) == 1
        for own, value in bindings(node.targets[0], node.value)
        if own == name
    ]
    uses = [
        n for n in outside if isinstance(n, ast.Name) and n.id == name and n.lineno < loop.lineno
    ]
    is_new = [
        isinstance(v, (ast.BinOp, ast.Constant))
        or (isinstance(v, ast.Call) and _FACTORY.search(last_name(v.func)))
        for v in values
        if getattr(v, "lineno", 0) < loop.lineno
    ]
    return bool(is_new) and all(is_new) and len(uses) == len(is_new)


def _asked_for_gradients(function: ast.FunctionDef, loop: Loop) -> set[str | None]:
    """The variables whose own gradients later code wants to see."""
    names: set[str | None] = set()
    for node in in_scope(function.body):
        if getattr(node, "lineno", 0) <= (loop.end_lineno or 0):
            continue
        if isinstance(node, ast.Call) and last_name(node.func) == "grad":
            wanted = [*node.args[1:2], *(k.value for k in node.keywords if k.arg == "inputs")]
            names |= {name.id for part in wanted for name in loads(part)}
        elif isinstance(node, ast.Attribute) and node.attr in ("retain_grad", "register_hook"):
            names.add(root_name(node))
    return names


class _Reader:
    def __init__(
        self, function: ast.FunctionDef, file: str, options: Options, scope: Container[str]
    ) -> None:
        self.function, self.file, self.options = function, file, options
        self.liveness, self.lists = Liveness(function), Lists(function, scope)
        nodes = list(in_scope(function.body))
        self.global_names, self.nonlocal_names = (
            declared(nodes, kind) for kind in (ast.Global, ast.Nonlocal)
        )
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self.by_helpers = declared(everywhere(function.body), ast.Nonlocal) - self.nonlocal_names
        self.by_helpers &= {*assigned(function.body), *parameters}

    def _obstacle(self, loop: Loop, state: list[str]) -> str | None:
        if self.lists.used_by(loop) is None:
            return "it reorders or hands out a list that it reads"
        for name in _asked_for_gradients(self.function, loop) & set(state):
            return f"the gradient of `{name}` is asked for, which has a part from within the loop"
        return _obstacle(loop)

    def facts(self, loop: Loop) -> Facts:
        number, part, ends = next(_serials), repeated_part(loop), list(endings(loop.body))
        changed = list(dict.fromkeys([*assigned(part), *sorted(self.by_helpers)]))
        live = self.liveness.between_steps[loop] | self.nonlocal_names | self.by_helpers
        live = live.union(*(self.liveness.before[end[0]] for end in ends))
        state = [name for name in changed if name in live - self.global_names]
        temporaries = set(changed) - set(state) - self.global_names
        used = [name.id for node in part for name in loads(node) if name.id not in temporaries]
        counter = None if (own := counter_of(loop)) in self.by_helpers else own
        indexed = [node.value for node in subscripts_at(loop, counter)]
        indexed = [path for path in indexed if _is_a_path(path) and root_name(path) not in changed]
        uses, can_stop = self.lists.used_by(loop) or [], bool(ends) or isinstance(loop, ast.While)
        rows = [] if can_stop else rows_at(loop, counter, number, {*changed, *self.lists.roots})
        sources = {name.id for name in loads(getattr(loop, "iter", loop.body[0]))} - temporaries
        edited = {name for _, names in self.lists.edits_after(loop) for name in names}
        edited &= {*used, *state, *sources}
        site = Site(
            key=f"{self.file}:{loop.lineno}:{number}",
            file=self.file,
            line=loop.lineno,
            options=(self.options.strict, self.options.checkpoint),
            obstacle=self._obstacle(loop, state),
            exit=f"_roll_exit{number}" if can_stop else None,
            can_break=bool(ends),
            reads_exit=bool(loop.orelse)
            or any(len(end) > 1 or isinstance(end[0], ast.Return) for end in ends),
            writes_rows=isinstance(loop, ast.While)
            and any(map(_is_a_row_write, in_scope(loop.body))),
            counter_only_indexes=bool(rows) and counter not in state and only_indexes(loop, number),
            state=tuple(state),
            used=tuple(
                dict.fromkeys([*used, *state, *(use.name for use in uses), *sorted(edited)])
            ),
            indexed=tuple(dict.fromkeys(map(ast.unparse, indexed))),
            edited_later=tuple(sorted(edited)),
            fresh=tuple(name for name in state if edited and _is_fresh(name, self.function, loop)),
            lists=tuple(map(tuple, uses)),
            rows=tuple(map(tuple, rows)),
            growing=tuple(growth for growth in growing_tensors(loop) if growth[0] in state),
        )
        return Facts(number, site, sorted(self.global_names & set(changed)))


def note_facts(
    function: ast.FunctionDef, file: str, options: Options, scope: Container[str]
) -> Lists:
    reader = _Reader(function, file, options, scope)
    for loop in [node for node in in_scope(function.body) if isinstance(node, LOOPS)]:
        if _may_be_over_steps(loop) and not reader.lists.collects_lists(loop):
            loop.facts = reader.facts(loop)  # type: ignore[union-attr]
        else:
            log(file, loop.lineno, NOT_STEPS)
    return reader.lists
