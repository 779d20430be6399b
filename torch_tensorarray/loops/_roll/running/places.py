"""Where a loop keeps its state: in variables, attributes, and the items of containers."""

import collections
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.dynamo import Frame, ObservedException, Unsupported, VariableTracker, call_traced
from ...._tracing import tracer
from ...._tracing.tracer import for_real

VARIABLE, ATTRIBUTE, ITEM = "variable", "attribute", "item"
# An owner, a key, and one of those kinds. A variable's owner is its accessor.
Place = tuple[Any, Any, str]
UNBOUND: Any = ...
Path = tuple[tuple[Any, str], ...]  # Keys and kinds, from the loop's variables on.

_MOST_OBJECTS = 20_000


def _read_if_bound(frame: Frame, names: VariableTracker, key: VariableTracker) -> VariableTracker:
    try:
        value = call_traced(frame, names, key)
    except ObservedException:
        frame.exn_vt_stack.clear_current_exception()
        return UNBOUND
    except Unsupported:  # That is how Dynamo reports an empty cell.
        return UNBOUND
    return UNBOUND if type(value).__name__ == "DeletedVariable" else value


def read(place: Place) -> Any:
    owner, key, kind = place
    if kind != VARIABLE:
        return owner[key] if kind == ITEM else getattr(owner, key, UNBOUND)
    if is_dynamo_compiling():
        return for_real(_read_if_bound, owner, key)
    try:
        return owner(key)
    except (NameError, AttributeError):
        return UNBOUND


def write(place: Place, value: object) -> None:
    """Below any `__setattr__`, whose own assignments are places too."""
    owner, key, kind = place
    if kind == VARIABLE:
        owner(key, value)
    elif kind == ITEM:
        owner[key] = value
    elif is_dynamo_compiling():
        tracer.assign(owner, key, value)
    else:
        object.__setattr__(owner, key, value)


def _parts(value: object) -> Iterator[tuple[Any, str]]:
    if isinstance(value, (dict, list, tuple, collections.deque)):
        keys = value if isinstance(value, dict) else range(len(value))
        yield from ((key, ITEM) for key in keys if isinstance(key, (int, str)))
    elif isinstance(value, FunctionType):
        yield from [("__closure__", ATTRIBUTE)]
    elif isinstance(value, (MethodType, CellType)):
        yield ("__self__" if isinstance(value, MethodType) else "cell_contents"), ATTRIBUTE
    elif not isinstance(value, (Tensor, ModuleType, type)):
        yield from ((name, ATTRIBUTE) for name in getattr(value, "__dict__", ()))


def follow(names: Callable[..., Any], path: Path) -> Place | None:
    """The place at its end, in this call."""
    owner = names
    try:
        for step in path[:-1]:
            owner = read((owner, *step))
        return None if read((owner, *path[-1])) is UNBOUND else (owner, *path[-1])
    except (LookupError, TypeError, ValueError):
        return None


def path_to(names: Callable[..., Any], variables: tuple[str, ...], place: Place) -> Path | None:
    """So that a later call finds its own such place, with no trace."""
    if place[2] == VARIABLE:
        return (place[1:],)
    todo = collections.deque[tuple[Any, Path]]((names, ((name, VARIABLE),)) for name in variables)
    seen: dict[int, object] = {}
    while todo and len(seen) < _MOST_OBJECTS:
        owner, path = todo.popleft()
        try:
            value = read((owner, *path[-1]))
        except ValueError:  # An empty cell.
            continue
        if value is place[0]:
            return (*path, place[1:])
        if id(value) not in seen:
            seen[id(value)] = value
            todo.extend((value, (*path, step)) for step in _parts(value))
    return None
