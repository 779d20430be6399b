"""All that rewritten code calls. It imports this module as `_roll`."""

import collections
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import pad_sequence

from ..._torch.dynamo import never_compile_as_frame
from . import functions
from .running.items import header
from .running.loops import For, While, steps
from .running.rows import Rows, rows_in

__all__ = [
    "Rows",
    "While",
    "added",
    "applied",
    "consumed",
    "copied",
    "header",
    "helper",
    "released",
    "steps",
    "truth",
]


def helper(function: object, options: Any) -> object:
    if not is_dynamo_compiling():
        return functions.helper(function, options)
    from ..._tracing.tracer import for_real
    from .running.traced import helper_in_a_graph

    return for_real(helper_in_a_graph, function, options)


def released(value: Any) -> Any:
    """With real lists, for code that we cannot see."""
    if isinstance(value, Rows):
        return value.released()
    if isinstance(value, collections.defaultdict) and value.default_factory is Rows:
        value.default_factory = list
    if rows_in(value):
        if isinstance(value, tuple):
            return tuple([released(item) for item in value])
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = released(value[key])
    return value


def copied(value: object) -> Any:
    return value.kind(value.elements()) if isinstance(value, Rows) else value


def added(left: Any, right: Any) -> Any:
    """`left + right`, where the result replaces the one that may be a `Rows`."""
    if isinstance(left, Rows):
        return left.plus(right, is_at_the_front=False)
    return right.plus(left, is_at_the_front=True) if isinstance(right, Rows) else left + right


def truth(value: object) -> Any:
    return value.length() if isinstance(value, Rows) else value


def applied(
    function: Callable[..., object], value: object, /, *args: object, **kwargs: object
) -> Any:
    # A function of the user's may have such a name, and keep the list.
    if isinstance(value, Rows) and (
        isinstance(function, BuiltinFunctionType) or function is pad_sequence
    ):
        return value.applied(function, *args, **kwargs)
    return function(value.released() if isinstance(value, Rows) else value, *args, **kwargs)


def consumed(
    function: Callable[..., object], value: object, /, *args: object, **kwargs: object
) -> Any:
    """The same, where that is the list's last use."""
    if isinstance(value, Rows) and value.in_step is None:
        if not value.earlier:
            return function(
                value.items if value.kind is list else tuple(value.items), *args, **kwargs
            )
        value.is_spent = True
    return applied(function, value, *args, **kwargs)


# If Dynamo gives up on a function, its loops must roll in eager mode, and not piece by piece.
for _function in (
    *map(globals().get, __all__),
    For.__next__,
    *vars(While).values(),
    *vars(Rows).values(),
):
    never_compile_as_frame(_function)
