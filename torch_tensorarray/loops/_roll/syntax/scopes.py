"""Which names a piece of syntax reads and assigns."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
LOOPS = ast.For, ast.While
Loop = ast.For | ast.While
_CONSUMERS = "all any dict extend fsum join list max min prod set sorted sum tuple".split()


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Those nodes and all within them, except within a function or a class."""
    for node in nodes:
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from in_scope(ast.iter_child_nodes(node))


def everywhere(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def repeated_part(loop: Loop) -> list[ast.AST]:
    return [loop.target if isinstance(loop, ast.For) else loop.test, *loop.body]


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    """In the order of the source."""
    names, inner = [], set[ast.AST]()
    for node in in_scope(nodes):
        if isinstance(node, ast.comprehension):
            inner.update(ast.walk(node.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names += [] if node in inner else [node.id]
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.append(name)  # A definition, an exception or a pattern.
    return list(dict.fromkeys(names))


def loads(node: ast.AST) -> Iterator[ast.Name]:
    """The uses of the variables that are visible where the node stands."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        yield node
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target
    hidden: set[str] = set()
    if isinstance(node, COMPREHENSIONS):
        yield from loads(node.generators[0].iter)
        hidden = set(assigned(generator.target for generator in node.generators))
    for child in ast.iter_child_nodes(node):
        yield from (name for name in loads(child) if name.id not in hidden)


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def lazy_generators(function: ast.FunctionDef) -> set[ast.GeneratorExp]:
    """The generator expressions that are not used up where they stand."""
    nodes = list(in_scope(function.body))
    calls = [n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) in _CONSUMERS]
    used_up = {argument for call in calls for argument in call.args}
    used_up |= {
        n.value
        for n in nodes
        if isinstance(n, ast.Assign) and all(isinstance(t, ast.Tuple) for t in n.targets)
    }
    return {node for node in nodes if isinstance(node, ast.GeneratorExp)} - used_up


def captured(function: ast.FunctionDef) -> set[str]:
    """The names that code may read at any later time, since it has closed over them."""
    names, lazy = set(), lazy_generators(function)
    for node in in_scope(function.body):
        if node in lazy or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            own = ast.walk(node.args) if isinstance(node, FUNCTIONS) else ()
            parameters = {n.arg for n in own if isinstance(n, ast.arg)}
            names |= {name.id for name in loads(node)} - parameters
    return names | declared(everywhere(function.body), ast.Nonlocal)


def last_name(function: ast.expr) -> str:
    """Of a function that is called, as `stack` in `torch.stack`."""
    return getattr(function, "attr", None) or getattr(function, "id", "")


def root_name(node: ast.expr) -> str | None:
    """Of a chain of attributes and subscripts."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def constant_int(node: ast.AST) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return None if (value := constant_int(node.operand)) is None else -value
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def edited_in_place(node: ast.AST) -> str | None:
    """The variable whose tensor this statement or call may edit."""
    if isinstance(node, ast.AugAssign):
        return root_name(node.target)
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return root_name(node)
    is_a_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return root_name(node.func) if is_a_method and node.func.attr.endswith("_") else None  # type: ignore[attr-defined]
