"""Makes the rolled twin of a function, and of the helpers that it calls."""

import dis
import functools
import logging
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ..._torch.dispatch import only_calls_forward
from .running.memory import report
from .site import Options
from .syntax.rewriting import rewritten
from .syntax.source import NoSource

_NEVER_ROLLED = "torch", "numpy", __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_WRAPPERS = 6
_OF_A_STEPS_HELPERS = Options(strict=False, checkpoint=False)

_log = logging.getLogger("torch_tensorarray")
# By the identity of a code object, which each entry keeps alive.
_rewritten: dict[tuple[int, Options], tuple[CodeType, CodeType | NoSource | None]] = {}
_reaching: dict[int, tuple[CodeType, bool | None]] = {}  # None is for the code of a library.


def is_a_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _NEVER_ROLLED
    file = getattr(sys.modules.get(package), "__file__", None)  # The user's may have such a name.
    return file is None or file.startswith(_STANDARD_LIBRARY)


@functools.lru_cache(4096)
def _has_a_loop(code: CodeType) -> bool:
    """With those of the functions that it defines."""
    if any(
        i.opcode in (*dis.hasjrel, *dis.hasjabs) and i.argval <= i.offset
        for i in dis.get_instructions(code)
    ):
        return True
    inner = [c for c in code.co_consts if isinstance(c, CodeType) and not c.co_name.startswith("<")]
    return any(map(_has_a_loop, inner))


def _is_rewritten(code: CodeType) -> bool:
    names = *code.co_varnames, *code.co_cellvars, *code.co_freevars
    return "_roll" in names or code.co_name.startswith("_roll_")


def _is_the_users(value: object) -> bool:
    return type(value) is FunctionType and not is_a_library(value.__globals__.get("__name__"))


def _in_closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _function_behind(value: object) -> object:
    if isinstance(value, nn.Module):
        return type(value).forward
    return value.__func__ if isinstance(value, (staticmethod, classmethod)) else value


def _named_by(function: FunctionType) -> list[Any]:
    """What it may call by a global's name, or as a method of the class that it is defined in."""
    names, scope = function.__code__.co_names, function.__globals__
    found = [scope[name] for name in names if name in scope]
    owners: list[Any] = [
        o for o in found if isinstance(o, ModuleType) and not is_a_library(o.__name__)
    ]
    kinds = [o for o in (*found, *_in_closure(function)) if isinstance(o, type)]
    owners += [base for kind in kinds for base in kind.__mro__ if not is_a_library(base.__module__)]
    return found + [vars(owner)[name] for owner in owners for name in names if name in vars(owner)]


def reaches_a_loop(value: object, wrappers: int = _MOST_WRAPPERS) -> bool:
    """Whether that function has one, or may call a function that does."""
    if type(function := _function_behind(value)) is not FunctionType:
        return False
    code = function.__code__
    if id(code) not in _reaching:
        _reaching[id(code)] = code, False if _is_the_users(function) else None
        if _is_the_users(function):
            reaches = _has_a_loop(code) or any(map(reaches_a_loop, _named_by(function)))
            _reaching[id(code)] = code, reaches
    if (known := _reaching[id(code)][1]) is not False or not (function.__closure__ and wrappers):
        return bool(known)
    # A decorator's wrapper has one code for all that it wraps.
    inner = [other for other in _in_closure(function) if callable(other) and other is not function]
    return any(reaches_a_loop(other, wrappers - 1) for other in inner)


def _rolled_code(function: FunctionType, options: Options) -> CodeType | NoSource | None:
    code = function.__code__
    if (id(code), options) not in _rewritten:
        try:
            found: Any = rewritten(code, function.__globals__, Options(*options))
        except NoSource as error:
            found = error.with_traceback(None)
            _log.info("The loops of %s run plain, because %s", function.__qualname__, error)
        _rewritten.setdefault((id(code), options), (code, found))
    return _rewritten[id(code), options][1]


def _with_code(function: FunctionType, code: CodeType) -> FunctionType:
    twin = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def rolled(function: FunctionType, options: Options) -> FunctionType:
    """For a function that the user has asked for. Without its source, they hear of that."""
    while _is_rewritten(function.__code__) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    found = None if _is_rewritten(code) else _rolled_code(function, options)
    if isinstance(found, NoSource) and (_has_a_loop(code) or code.co_name == "<lambda>"):
        report(code.co_filename, code.co_firstlineno, str(found), options.strict)
    twin = _with_code(function, found if isinstance(found, CodeType) else code)
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]


def helper(function: object, options: Options) -> Any:
    """What rewritten code calls in place of that function."""
    if (
        isinstance(function, nn.Module)
        and reaches_a_loop(function)
        and only_calls_forward(function)
    ):
        function = function.forward
    if type(function) is MethodType:
        twin = helper(function.__func__, options)
        return function if twin is function.__func__ else MethodType(twin, function.__self__)
    if (
        type(function) is not FunctionType
        or not reaches_a_loop(function)
        or _is_rewritten(function.__code__)
    ):
        return function
    code = _rolled_code(function, options)
    return _with_code(function, code) if isinstance(code, CodeType) else function


def with_rolled_loops(function: FunctionType) -> FunctionType:
    """For a function that a step calls."""
    has_one = _is_the_users(function) and _has_a_loop(function.__code__)
    return helper(function, _OF_A_STEPS_HELPERS) if has_one else function
