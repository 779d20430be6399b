"""Rolls the methods of a class, or of one module and those within it."""

import dis
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .functions import is_a_library, reaches_a_loop, rolled
from .running.memory import report
from .site import Options

_ORIGINAL = "_unrolled_class"


def rolled_methods(namespace: Any, options: Options) -> dict[str, Any]:
    """Those that may come to a loop. A constructor's loops make layers, and take no steps."""
    found = {}
    for name, value in namespace.items():
        is_wrapped = isinstance(value, (staticmethod, classmethod))
        function = value.__func__ if is_wrapped else value
        is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
        if type(function) is FunctionType and not is_special and reaches_a_loop(function):
            twin = rolled(function, options)
            found[name] = type(value)(twin) if is_wrapped else twin
    return found


class _Rolled(nn.Module):
    """The first base of a rolled class, which is no new subclass to its original."""

    def __init_subclass__(cls, **options: object) -> None:
        if _ORIGINAL not in vars(cls):
            super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle has no name for a rolled class, so it stores the original's."""
        original, options = getattr(self, _ORIGINAL)
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        function, arguments, *rest = reduced
        call = [original if part is type(self) else part for part in (function, *arguments)]
        return rolled_instance, (*options, *call), *rest


def rolled_instance(
    strict: bool, checkpoint: int, make: Callable[..., Any], *arguments: object
) -> nn.Module:
    """Stored pickles call this by its name."""
    module = make(*arguments)
    module.__class__ = _rolled_class(type(module), Options(strict, checkpoint))
    return module


def _goes_by_its_own_class(function: Any) -> bool:
    """As `super(type(self), self)` does, which never ends in a subclass."""
    instructions = dis.get_instructions(function) if type(function) is FunctionType else ()
    names = [i.argval for i in instructions if "LOAD" in i.opname and "DEREF" not in i.opname]
    return any(
        name == "super" and {"type", "__class__"} & {*map(str, names[n + 1 : n + 3])}
        for n, name in enumerate(names)
    )


def _rolled_class(kind: Any, options: Options) -> type:
    kind = vars(kind).get(_ORIGINAL, (kind,))[0]
    owners = {name: base for base in kind.__mro__[::-1] for name in vars(base)}
    members = {n: vars(o)[n] for n, o in owners.items() if not is_a_library(o.__module__)}
    methods = {
        n: v for n, v in members.items() if isinstance(v, (FunctionType, staticmethod, classmethod))
    }
    return _subclass(kind, options, *methods.items())


@functools.cache
def _subclass(kind: type, options: Options, *methods: tuple[str, Any]) -> type:
    if not (own := rolled_methods(dict(methods), options)):
        return kind
    for _, method in methods:
        if _goes_by_its_own_class(method):
            cause = "its class calls super(type(self), self); roll the class, and not the module"
            report(
                method.__code__.co_filename, method.__code__.co_firstlineno, cause, options.strict
            )
            return kind
    own |= {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind)(kind.__name__, (_Rolled, kind), {**own, _ORIGINAL: (kind, options)})


def roll_module(module: nn.Module, options: Options) -> None:
    """Each gets a subclass of its class, so that its copies are rolled too."""
    changes = []
    for part in module.modules():
        is_parametrized = parametrize.is_parametrized(part)  # Then its class is its own.
        kind = type(part).__base__ if is_parametrized else type(part)
        if (own := _rolled_class(kind, options)) is not kind:
            changes.append((part, is_parametrized, own))
    for part, is_parametrized, own in changes:
        if is_parametrized:
            type(part).__bases__ = (own,)
        else:
            part.__class__ = own
