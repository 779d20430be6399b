"""Looks torch's private names up on their first use, since most load Dynamo, which is slow."""

import functools
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

PLACES: dict[str, str] = {}  # By our name for each object.


class UnsupportedTorch(RuntimeError):
    pass


def _unsupported(what: str) -> NoReturn:
    raise UnsupportedTorch(
        f"torch_tensorarray needs {what} for this, and torch {torch.__version__} does not have "
        "it; upgrade torch_tensorarray, or install a torch that it supports"
    )


# Dynamo then calls it for real. Tracing it, that of torch 2.11 would lose the message. This is
# torch.compiler.assume_constant_result, without its import of Dynamo.
vars(_unsupported)["_dynamo_marked_constant"] = True


class _Missing:
    def __init__(self, place: str, error: Exception) -> None:
        self._path = f"{place.replace(':', '.')} ({error})"

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        _unsupported(self._path)

    def __instancecheck__(self, instance: object) -> NoReturn:
        _unsupported(self._path)

    __subclasscheck__ = __instancecheck__

    def __enter__(self) -> NoReturn:
        _unsupported(self._path)

    __exit__ = __call__

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type]:
        """A class of ours may derive from it, and fails only when it is used."""
        return (type("Missing", (), {"__init__": self}),)

    def __or__(self, other: object) -> Any:
        return Any  # In an annotation.

    __ror__ = __or__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and torch probe any object for such names.
            raise AttributeError(name)
        _unsupported(self._path)


@functools.cache
def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(PLACES[name])
    except (ImportError, AttributeError, RuntimeError) as error:  # A retired name may raise.
        return _Missing(PLACES[name], error)


def offer(*places: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a module that has the objects at those places.

    A place is a module and a path in it. Our name for the object follows `as`, or else is the last
    part of the path.
    """
    own = {re.split("[:. ]", place)[-1].lstrip("_"): place.split()[0] for place in places}
    PLACES.update(own)

    def attribute(name: str) -> Any:
        if name not in own:
            raise AttributeError(f"{name!r} is not among this subject's names")
        return find(name)

    return attribute


def has(*names: str) -> bool:
    return not any(isinstance(find(name), _Missing) for name in names)


def member(owner: object, name: str) -> Any:
    """A private attribute of one of torch's objects."""
    if not hasattr(owner, name):
        _unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)
