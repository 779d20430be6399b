"""Puts the pieces together. Each loop stays where it is, and can take any of its steps itself.

So `for t in range(n): h = f(h, x[t])` becomes:

    def _roll_step1(_roll_item, _roll_rows1): ...
    def _roll_names1(_roll_name, *_roll_value): ...
    for t in _roll.steps(SITE, _roll_step1, _roll_names1, range(n)):
        h = f(h, x[t])
"""

import ast
import builtins
import copy
from types import CodeType, ModuleType
from typing import Any

from ..site import Options
from .facts import Facts, note_facts
from .jumps import blocks_of
from .scopes import LOOPS, Loop, assigned, in_scope, last_name, root_name
from .source import NoSource, Source
from .step import after_the_steps, for_tracing, step_body
from .templates import constant, expression, statements

RUNTIME = f"{__name__.rsplit('.', 2)[0]}.calls"
_LAZY_HEADERS = "enumerate", "range", "reversed", "split", "unbind", "zip"


def _accessor(facts: Facts, loop: Loop) -> list[ast.stmt]:
    """A function that reads a variable by its name, after it has assigned any value it is given."""
    site, cases = facts.site, []
    writable = [*site.state, *filter(None, [site.exit])]
    for name in dict.fromkeys([*writable, *site.used, *site.indexed]):
        write = f"if _roll_value: {name} = _roll_value[0]" if name in writable else "pass"
        text = f"if _roll_name == NAME:\n {write}\n return {name}"
        cases += statements(text, loop, NAME=constant(name, loop))
    header = f"def _roll_names{facts.number}(_roll_name, *_roll_value):\n BODY"
    return statements(header, loop, BODY=[*_declarations(facts, loop), *cases])


def _with_a_cycle(functions: list[Any], loop: Loop, number: int) -> list[ast.stmt]:
    """Lets Dynamo call them while some variable of theirs has no value yet.

    It reads a closure's variables in alphabetical order, until one is no constant, and fails at an
    empty one. So each closure starts with a variable that holds the last of the functions.
    """
    name = f"@roll{number}"
    for function in functions:
        mention = ast.copy_location(ast.Name(name, ast.Load()), loop)
        function.body += statements("if False: NAME", loop, NAME=mention)
    (assignment,) = statements(f"name = {functions[-1].name}", loop)
    assignment.targets[0].id = name  # type: ignore[attr-defined]
    return [*functions, assignment]


def _declarations(facts: Facts, loop: Loop) -> list[ast.stmt]:
    shared = [*facts.site.state, *filter(None, [facts.site.exit])]
    kinds = {"nonlocal": shared, "global": facts.global_names}
    lines = [f"{kind} {', '.join(names)}" for kind, names in kinds.items() if names]
    return statements("\n".join(lines or ["pass"]), loop)


def _lazy(node: ast.expr) -> ast.expr:
    """So that `zip` and its kin do not take their tensors apart before anything has rolled."""
    if not (isinstance(node, ast.Call) and last_name(node.func) in _LAZY_HEADERS):
        return node
    arguments = list(map(_lazy, node.args))
    if isinstance(node.func, ast.Attribute):
        node.args = [node.func.value, constant(node.func.attr, node), *arguments]
    else:
        node.args = [constant(None, node), node.func, *arguments]
    node.func = expression("_roll.header", node)
    return node


def _sees_the_frame(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return False
    return node.func.id in ("eval", "exec") or (
        node.func.id in ("dir", "locals", "vars") and not node.args
    )


class _Function:
    def __init__(
        self, node: ast.FunctionDef, file: str, options: Options, scope: dict[str, object]
    ) -> None:
        self.node, self.file, self.options, self.scope = node, file, options, scope
        self.first_parameter = next(
            (a.arg for a in (*node.args.posonlyargs, *node.args.args)), None
        )
        self.has_changed = False

    def rewrite(self) -> bool:
        own = list(in_scope(self.node.body))
        for inner in (node for node in own if isinstance(node, ast.FunctionDef)):
            self.has_changed |= _Function(inner, self.file, self.options, self.scope).rewrite()
        if not any(isinstance(node, LOOPS) for node in own):
            return self.has_changed
        if any(map(_sees_the_frame, own)):
            raise NoSource("it looks at its own variables, as by locals() or eval()")
        lists = note_facts(self.node, self.file, self.options, self.scope)
        if any(hasattr(node, "facts") for node in own):
            lists.rewrite()
            self._block(self.node.body)
            self.has_changed = True
        return self.has_changed

    def _block(self, block: list[ast.stmt]) -> None:
        for place, node in reversed(list(enumerate(block))):
            if hasattr(node, "facts"):
                block[place:place] = self._loop(node, vars(node).pop("facts"))  # type: ignore[arg-type]
            for _, inner in blocks_of(node):
                self._block(inner)

    def _loop(self, loop: Loop, facts: Facts) -> list[ast.stmt]:
        """Changes its header, and returns the statements to go before it."""
        n, site = facts.number, facts.site
        body = [] if site.obstacle else step_body(loop, facts, self.first_parameter)
        self._block(body)
        header = f"def _roll_step{n}(_roll_item, _roll_rows{n}):\n BODY"
        before = statements(header, loop, BODY=[*_declarations(facts, loop), *body])
        before = _with_a_cycle([*before, *_accessor(facts, loop)], loop, n)
        before += statements(f"{site.exit} = 0", loop) if site.exit else []
        given, literal = f"SITE, _roll_step{n}, _roll_names{n}", constant(tuple(site), loop)
        loop.orelse = loop.orelse if site.obstacle else after_the_steps(loop, facts)
        if isinstance(loop, ast.For):
            call = f"_roll.steps({given}, ITEMS)"
            loop.iter = expression(call, loop.iter, SITE=literal, ITEMS=_lazy(loop.iter))
            return before
        test = constant(True, loop) if site.obstacle else copy.deepcopy(loop.test)
        test = for_tracing(test, facts, self.first_parameter)
        tests = [*_declarations(facts, loop), *statements("return TEST", loop, TEST=test)]
        before += statements(f"def _roll_test{n}():\n BODY", loop, BODY=tests)
        before += statements(
            f"_roll_loop{n} = _roll.While({given}, _roll_test{n})", loop, SITE=literal
        )
        call = f"_roll_loop{n}.goes_on(TEST)"
        if isinstance(loop.test, (ast.BoolOp, ast.UnaryOp)):  # Its sides may give different types.
            call = call.replace("TEST", "True if TEST else False")
        parts = {"OWN": loop.test, "TEST": copy.deepcopy(loop.test)}
        loop.test = expression(f"OWN if _roll_loop{n}.is_plain else {call}", loop.test, **parts)
        return before


def _may_be_a_helper(function: ast.expr, scope: dict[str, object], local_names: set[str]) -> bool:
    """Methods of other objects than `self` are left alone: nearly all are those of tensors."""
    if isinstance(function, ast.Name):
        return (
            function.id in local_names or function.id in scope or not hasattr(builtins, function.id)
        )
    if not isinstance(function, ast.Attribute) or root_name(function) == "_roll":
        return False
    if ast.unparse(function.value) in ("self", "cls", "super()"):
        return True
    owner = None if root_name(function) in local_names else scope.get(root_name(function) or "")
    return (
        isinstance(owner, (ModuleType, type))
        and not owner.__name__.startswith(("torch.", "math"))
        and owner.__name__ != "torch"
    )


def _follow_calls(function: ast.FunctionDef, scope: dict[str, object], options: Options) -> bool:
    """So that the loops of helpers roll too. Within a step, Dynamo sees to that."""
    nodes = list(in_scope(function.body))
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    inner = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    local_names = {*parameters, *assigned(function.body)}
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node.func) not in {own.name for own in inner}
        if _may_be_a_helper(node.func, scope, local_names)
    ]
    for call in calls:
        parts = {"FUNCTION": call.func, "OPTIONS": constant(tuple(options), call)}
        call.func = expression("_roll.helper(FUNCTION, OPTIONS)", call.func, **parts)
    return bool(calls)


def rewritten(code: CodeType, scope: dict[str, object], options: Options) -> CodeType | None:
    """None if there is nothing to change. `scope` has the function's globals."""
    source = Source(code, scope)
    function = source.function
    has_loops = _Function(function, code.co_filename, options, scope).rewrite()
    if not (_follow_calls(function, scope, options) or has_loops):
        return None
    start = int(ast.get_docstring(function) is not None)
    function.body[start:start] = statements(f"import {RUNTIME} as _roll", function)
    return source.compiled()
