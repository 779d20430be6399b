"""Finds a function's syntax tree, and compiles a changed one in the same surroundings."""

import __future__

import ast
import copy
import dis
import functools
import linecache
import operator
from collections.abc import Iterator
from types import CodeType
from typing import Any

_FUTURE_FLAGS = functools.reduce(
    operator.or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names)
)
# Whether these stand in a call depends on imports elsewhere in the file.
_INCIDENTAL = "EXTENDED_ARG", "NOP", "PUSH_NULL"


class NoSource(Exception):
    """Its message says why."""


@functools.lru_cache(16)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        raise NoSource("its file has changed since it was imported") from None


def _is_the_definition(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return min(part.lineno for part in (node, *node.decorator_list)) == code.co_firstlineno  # type: ignore[attr-defined]


def _definitions(node: ast.AST) -> Iterator[Any]:
    """The functions and classes that it defines itself."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _definitions(child)


def _surroundings(scope: ast.AST, code: CodeType) -> ast.stmt | None:
    """The definition within its classes and functions, which decide how its names are resolved."""
    for node in _definitions(scope):
        if _is_the_definition(node, code):
            return node
        if node.lineno < code.co_firstlineno <= node.end_lineno:
            if (inner := _surroundings(node, code)) is None:
                return None
            if isinstance(node, ast.ClassDef):  # The rest of a class changes no name's meaning.
                node = copy.copy(node)
                node.body = [inner]
            return node
    return None


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _meaning(code: CodeType) -> list[object]:
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _INCIDENTAL]

    def argument(instruction: dis.Instruction) -> object:
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            return sum(other.offset < instruction.argval for other in instructions)
        value = instruction.argval
        return _meaning(value) if isinstance(value, CodeType) else (type(value), repr(value))

    return [(i.opname.replace("METHOD", "ATTR"), argument(i)) for i in instructions]


def _agrees(compiled: CodeType, running: CodeType) -> bool:
    if any(
        name.startswith("@py") for code in (running, *_codes_in(running)) for name in code.co_names
    ):
        # Pytest has added code to each `assert`.
        return all(set(getattr(compiled, n)) <= set(getattr(running, n)) for n in _NAMES)
    return compiled == running or _meaning(compiled) == _meaning(running)


_NAMES = "co_names", "co_varnames", "co_freevars"


class Source:
    """`function` is a copy of that code's definition, which may be changed."""

    def __init__(self, code: CodeType, scope: dict[str, object]) -> None:
        if code.co_name == "<lambda>":
            raise NoSource("a lambda cannot be rewritten; roll the function that it calls")
        if not (lines := linecache.getlines(code.co_filename, scope)):
            raise NoSource("its source is not available, as at the prompt or after exec")
        found = _surroundings(_parsed("".join(lines)), code)
        if found is None:
            raise NoSource("its definition is not in its source file, which may have changed")
        self.code, self.module = code, ast.Module([copy.deepcopy(found)], [])
        self.function: Any = next(n for n in ast.walk(self.module) if _is_the_definition(n, code))
        if not _agrees(self.compiled(), code):
            raise NoSource("its code differs from its source file, which may have changed")

    def compiled(self) -> CodeType:
        own, flags = self.code, self.code.co_flags & _FUTURE_FLAGS
        module = compile(self.module, own.co_filename, "exec", flags, dont_inherit=True)
        place = own.co_name, own.co_firstlineno
        return next(
            code for code in _codes_in(module) if (code.co_name, code.co_firstlineno) == place
        )
