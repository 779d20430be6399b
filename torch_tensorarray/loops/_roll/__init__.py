"""`roll`. `syntax` rewrites a function's loops, and `running` takes their steps."""

import functools
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .. import checked_checkpoint
from . import calls  # noqa: F401
from .functions import rolled
from .modules import roll_module, rolled_methods
from .site import Options


def roll(target: Any = None, *, strict: bool = False, checkpoint: bool | int = False) -> Any:
    """Makes each `for` and `while` over steps in `target` one rolled loop, with the same results.

    Args:
        target: A function or a method, for which it returns a new one. Or else a class or an
            `nn.Module`, which it changes and returns.
        strict: Whether a loop that cannot roll is a `RuntimeError`. By default it runs plain, with
            one warning.
        checkpoint: As in `scan`, for each outermost loop.

    Example:
        @roll
        def rnn(x, h, w):
            ys = []
            for t in range(len(x)):
                h = torch.tanh(x[t] + h @ w)
                ys.append(h)
            return torch.stack(ys)
    """
    if not isinstance(strict, bool):
        raise TypeError(f"roll: invalid argument: strict must be True or False, got {strict!r}")
    options = Options(strict, checked_checkpoint("roll", checkpoint))
    if target is None:
        return functools.partial(roll, strict=strict, checkpoint=checkpoint)
    if isinstance(target, nn.Module):
        roll_module(target, options)
    elif isinstance(target, type):
        for name, method in rolled_methods(vars(target), options).items():
            setattr(target, name, method)
    elif isinstance(target, (staticmethod, classmethod)):
        return type(target)(roll(target.__func__, strict=strict, checkpoint=checkpoint))
    elif isinstance(target, MethodType) and isinstance(target.__func__, FunctionType):
        return MethodType(rolled(target.__func__, options), target.__self__)
    elif isinstance(target, FunctionType):
        return rolled(target, options)
    else:
        raise TypeError(
            "roll: invalid argument: it takes a Python function, a method, a class or an "
            f"nn.Module, got a {type(target).__name__}"
        )
    return target
