"""Finds the lists that a function makes and its loops fill, and each use that it has for them."""

import ast
import enum
from collections.abc import Container, Iterator
from typing import Any

from .scopes import (
    LOOPS,
    assigned,
    constant_int,
    declared,
    edited_in_place,
    everywhere,
    in_scope,
    last_name,
    lazy_generators,
    loads,
    repeated_part,
)

_JOINING = """
    cat column_stack concat concatenate dstack hstack stack sum tensor vstack as_tensor pad_sequence
    """.split()
_ITERATING = "zip", "enumerate", "reversed"
_BUILT_IN = *_ITERATING, "list", "map", "tuple"  # These are taken at their word.


class Use(enum.Enum):
    APPEND = enum.auto()
    PREPEND = enum.auto()
    REVERSE = enum.auto()
    ELEMENT = enum.auto()
    ITERATION = enum.auto()
    JOIN = enum.auto()
    COPY = enum.auto()  # For a join, as in `stack([first] + ys)`.
    LENGTH = enum.auto()
    TRUTH = enum.auto()
    ALIAS = enum.auto()  # Another variable gets it, or a slice of it, or the lists in it.
    OTHER = enum.auto()


def _new_lists(value: ast.AST) -> list[ast.AST]:
    """The displays in an expression that makes a list, or a container of nothing but lists."""
    if isinstance(value, ast.Call) and last_name(value.func) == "defaultdict":
        return [a for a in value.args if len(value.args) == 1 and last_name(a) == "list"]
    parts: Any = getattr(value, "elts", None) or getattr(value, "values", None)
    if isinstance(value, (ast.ListComp, ast.DictComp)):
        parts = [value.elt if isinstance(value, ast.ListComp) else value.value]
    if isinstance(value, (ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp)) and parts:
        if all(isinstance(part, ast.List) for part in parts) and None not in getattr(
            value, "keys", ()
        ):
            return parts
    is_a_call = isinstance(value, ast.Call) and ast.unparse(value) == "list()"
    is_an_empty_tuple = isinstance(value, ast.Tuple) and not value.elts
    return [value] if is_a_call or is_an_empty_tuple or isinstance(value, ast.List) else []


def bindings(target: ast.AST, value: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        parts = [*target.elts, *value.elts]
        if len(target.elts) == len(value.elts) and not any(
            isinstance(p, ast.Starred) for p in parts
        ):
            for pair in zip(target.elts, value.elts):
                yield from bindings(*pair)


class ListUses:
    """A variable's *depth* is 1 if it holds such a list, and 2 if it holds a container of them."""

    def __init__(self, function: ast.FunctionDef, global_names: Container[str]) -> None:
        self.function, self.lazy = function, lazy_generators(function)
        self.parents: dict[Any, Any] = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        self.edited = set(map(edited_in_place, ast.walk(function)))
        self.displays: dict[str, list[ast.AST]] = {}
        self.depths: dict[str, int] = {}
        own = {
            *assigned(function.body),
            *(n.arg for n in ast.walk(function) if isinstance(n, ast.arg)),
        }
        nodes = list(everywhere(function.body))
        self.shared = declared(nodes, ast.Global) | declared(nodes, ast.Nonlocal)
        if not any(name in own or name in global_names for name in _BUILT_IN):
            self._find_displays()
        self.roots = {name: {name} for name in self.depths}  # Whose lists each variable may hold.
        self.uses: dict[ast.Name, tuple[Any, Use]] = {}  # With the whole expression that it starts.
        names = [node for node in everywhere(function.body) if isinstance(node, ast.Name)]
        names = [
            n
            for n in names
            if not isinstance(n.ctx, ast.Store) or isinstance(self.parents[n], ast.AugAssign)
        ]
        known = None
        while known != (known := repr(self.roots)):
            self.uses = {n: self._use(n) for n in names if n.id in self.depths}
        grown = {
            root
            for name, (whole, use) in self.uses.items()
            if use in (Use.APPEND, Use.PREPEND) and self._is_in(whole, LOOPS)
            for root in self.roots[name.id]
        }
        grown -= {root for root in grown if self._is_worked_on(root)}
        grown -= {root for root in grown if self._is_a_tuple_with_methods(root)}
        self.uses = {name: use for name, use in self.uses.items() if self.roots[name.id] & grown}
        self.displays = {name: found for name, found in self.displays.items() if name in grown}

    def _is_worked_on(self, root: str) -> bool:
        """Whether a loop that it lasts through does more than add and read, as with a queue."""
        for loop in (node for node in in_scope(self.function.body) if isinstance(node, LOOPS)):
            inside = set(everywhere(repeated_part(loop)))
            kinds = {
                use for n, (_, use) in self.uses.items() if n in inside and root in self.roots[n.id]
            }
            is_mixed = {Use.APPEND, Use.PREPEND} <= kinds or kinds & {Use.REVERSE, Use.OTHER}
            if (
                is_mixed
                and kinds & {Use.APPEND, Use.PREPEND}
                and not inside.issuperset(self.displays[root])
            ):
                return True
        return False

    def _is_a_tuple_with_methods(self, root: str) -> bool:
        """One that starts as `()` may only be added to by operators."""
        users = [
            self.parents[whole] for n, (whole, _) in self.uses.items() if root in self.roots[n.id]
        ]
        is_a_tuple = any(isinstance(display, ast.Tuple) for display in self.displays[root])
        return is_a_tuple and any(isinstance(user, ast.Attribute) for user in users)

    def _find_displays(self) -> None:
        for node in in_scope(self.function.body):
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value and len(targets) == 1:
                for name, value in bindings(targets[0], node.value):  # type: ignore[arg-type]
                    depth = 1 if (found := _new_lists(value)) == [value] else 2
                    if (
                        found
                        and name not in self.shared
                        and self.depths.setdefault(name, depth) == depth
                    ):
                        self.displays.setdefault(name, []).extend(found)

    def _is_in(self, node: ast.AST, kinds: tuple[type, ...]) -> bool:
        while node := self.parents.get(node):  # type: ignore[assignment]
            if isinstance(node, kinds):
                return True
        return False

    def _alias(self, target: ast.AST | None, name: ast.Name) -> Use:
        if not isinstance(target, ast.Name) or target.id in self.shared:
            return Use.OTHER
        if self.depths.setdefault(target.id, 1) != 1:
            return Use.OTHER
        self.roots.setdefault(target.id, set()).update(self.roots[name.id])
        return Use.ALIAS

    def _target_for(self, node: Any) -> tuple[bool, ast.AST | None]:
        """Whether a loop's header goes through it, and the target that gets its items."""
        parent = self.parents[node]
        if isinstance(parent, (ast.For, ast.comprehension)) and parent.iter is node:
            return True, parent.target
        if not (isinstance(parent, ast.Call) and last_name(parent.func) in _ITERATING):
            return False, None
        is_iterated, target = self._target_for(parent) if node in parent.args else (False, None)
        if last_name(parent.func) == "reversed" or not is_iterated:
            return is_iterated, target
        place = 1 if last_name(parent.func) == "enumerate" else parent.args.index(node)
        return True, _part_of(target, place)

    def _use(self, name: ast.Name) -> tuple[ast.AST, Use]:
        node: Any = name
        parent = self.parents[node]
        if self.depths[name.id] == 2:
            if not is_subscripted(node, parent) or isinstance(parent.slice, ast.Slice):
                return node, self._use_of_a_container(name, parent)
            if not isinstance(parent.ctx, ast.Load) and not self._grows_by_operator(parent):
                return node, Use.OTHER
            node, parent = parent, self.parents[parent]
        whole = node
        while is_subscripted(node, parent) and isinstance(parent.slice, ast.Slice):
            if not isinstance(parent.ctx, ast.Load):
                return whole, Use.OTHER
            node, parent = parent, self.parents[parent]
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1 and node is not name:
            use = self._alias(parent.targets[0], name)
        else:
            use = self._use_of_a_list(node, parent)
        return whole if use is Use.OTHER else node, use

    def _grows_by_operator(self, node: ast.AST) -> bool:
        parent = self.parents[node]
        return (
            isinstance(parent, ast.AugAssign)
            and parent.target is node
            and isinstance(parent.op, ast.Add)
        )

    def is_replaced_by_a_sum(self, node: ast.AST) -> bool:
        """As in `ys = ys + [y]`, where nothing else can still have the old list."""
        total = self.parents[node]
        if not (
            isinstance(node, ast.Name)
            and isinstance(total, ast.BinOp)
            and isinstance(total.op, ast.Add)
        ):
            return False
        statement, more = self.parents[total], total.right if total.left is node else total.left
        is_assigned = [getattr(t, "id", None) for t in getattr(statement, "targets", ())] == [
            node.id
        ]
        headers = [
            n.iter
            for n in ast.walk(self.function)
            if isinstance(n, ast.For) and node in ast.walk(n)
        ]
        is_walked = any(name.id == node.id for header in headers for name in loads(header))
        is_a_display = isinstance(more, (ast.List, ast.Tuple))
        is_its_own = [name for name, roots in self.roots.items() if node.id in roots] == [node.id]
        is_its_own = is_its_own and self.roots[node.id] == {node.id}
        return is_assigned and is_a_display and is_its_own and not is_walked

    def _use_of_a_container(self, name: ast.Name, parent: ast.AST) -> Use:
        if isinstance(parent, ast.Call) and last_name(parent.func) == "len":
            return Use.ALIAS
        if not isinstance(parent, ast.Attribute):
            is_iterated, target = self._target_for(name)
            holds_keys = isinstance(
                self.parents[self.displays[name.id][0]], (ast.Dict, ast.DictComp, ast.Call)
            )
            return Use.ALIAS if is_iterated and holds_keys else self._alias(target, name)
        if parent.attr not in ("items", "values", "keys") or not self._is_called(parent):
            return Use.OTHER
        target = self._target_for(self.parents[parent])[1]
        target = _part_of(target, 1) if parent.attr == "items" else target
        return Use.ALIAS if parent.attr == "keys" else self._alias(target, name)

    def _is_called(self, node: ast.AST) -> bool:
        return getattr(self.parents[node], "func", None) is node

    def _use_of_a_list(self, node: ast.AST, parent: Any) -> Use:
        if self._grows_by_operator(node):
            return Use.APPEND
        if self.is_replaced_by_a_sum(node):
            return Use.APPEND if parent.left is node else Use.PREPEND
        if isinstance(parent, ast.Attribute) and self._is_called(parent):
            arguments = self.parents[parent].args
            if parent.attr == "insert" and arguments and constant_int(arguments[0]) == 0:
                return Use.PREPEND
            known = {"append": Use.APPEND, "extend": Use.APPEND, "reverse": Use.REVERSE}
            return known.get(parent.attr, Use.OTHER)
        if is_subscripted(node, parent):
            is_edited = any(edited_in_place(n) for n in self._chain(parent))
            targets = getattr(self.parents[parent], "targets", [])
            is_edited = is_edited or bool(self.edited & set(assigned(targets)))
            return Use.OTHER if is_edited else Use.ELEMENT
        if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            if last_name(parent.func) in (*_JOINING, "len"):
                return Use.LENGTH if last_name(parent.func) == "len" else Use.JOIN
        is_iterated, target = self._target_for(node)
        if is_iterated and any(node in ast.walk(lazy) for lazy in self.lazy):
            return Use.OTHER
        if is_iterated:
            return Use.OTHER if self.edited & set(assigned([target or node])) else Use.ITERATION
        if self._is_unzipped_for_joins(node):
            return Use.COPY
        if self._is_a_condition(node):
            return Use.TRUTH
        return Use.COPY if self._only_reaches_a_join(node) else Use.OTHER

    def _chain(self, node: ast.AST) -> Iterator[ast.AST]:
        """That expression, its subscripts and attributes, and the call or statement around them."""
        yield node
        parent = self.parents[node]
        if isinstance(parent, (ast.Subscript, ast.Attribute)) and parent.value is node:
            yield from self._chain(parent)
        elif self._is_called(node) or getattr(parent, "target", None) is node:
            yield parent

    def _is_a_condition(self, node: ast.AST) -> bool:
        parent = self.parents[node]
        if isinstance(parent, ast.BoolOp):
            return self._is_a_condition(parent)
        is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
        return is_negated or getattr(parent, "test", None) is node

    def _is_unzipped_for_joins(self, node: ast.AST) -> bool:
        """As in `a, b = zip(*pairs)`, where those two are only stacked."""
        call = self.parents.get(self.parents[node])
        is_unzipped = isinstance(call, ast.Call) and last_name(call.func) == "zip"
        if not (is_unzipped and isinstance(self.parents[node], ast.Starred)):
            return False
        user = self.parents[call]
        if isinstance(user, ast.Call) and last_name(user.func) == "map":
            return last_name(user.args[0]) in _JOINING
        if not isinstance(user, (ast.Assign, ast.comprehension)):
            return False
        targets = user.targets if isinstance(user, ast.Assign) else [user.target]
        if isinstance(user, ast.Assign) and not all(isinstance(t, ast.Tuple) for t in targets):
            return False
        names = [
            n
            for n in ast.walk(self.function)
            if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
        ]
        return all(self._only_reaches_a_join(n) for n in names if n.id in assigned(targets))

    def _only_reaches_a_join(self, node: ast.AST) -> bool:
        parent = self.parents[node]
        if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            if last_name(parent.func) in ("list", "tuple", "reversed"):
                return self._only_reaches_a_join(parent)
            return last_name(parent.func) in _JOINING
        is_passed_on = isinstance(parent, (ast.BinOp, ast.Starred, ast.List, ast.Tuple))
        return is_passed_on and self._only_reaches_a_join(parent)


def is_subscripted(node: ast.AST, parent: ast.AST) -> bool:
    return isinstance(parent, ast.Subscript) and parent.value is node


def _part_of(target: ast.AST | None, place: int) -> ast.AST | None:
    parts = getattr(target, "elts", [])
    is_simple = place < len(parts) and not any(isinstance(part, ast.Starred) for part in parts)
    return parts[place] if is_simple else None
