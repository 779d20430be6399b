"""Python's and torch's functions, for arguments that are numbers kept in 0-d tensors.

Dynamo traces these in place of the calls that `interception.py` finds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._torch.pytree import tree_leaves, tree_map
from ...._tracing import tracer
from ..._carry import cannot_roll
from ..._step.checks import require
from ..._trees import Tree
from .numbers import as_number, is_number, like_a_number, tensor_for

_MATH = {
    name: getattr(torch, name)
    for name in """
        acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 hypot log log10 log1p
        log2 pow sin sinh sqrt tan tanh
        """.split()
} | {"fabs": torch.abs}
_QUESTIONS = {"isnan": torch.isnan, "isinf": torch.isinf, "isfinite": torch.isfinite}
_ROUNDINGS = {"floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc, "round": torch.round}


def _plain(number: Tensor) -> Tensor:
    """A tensor again, on which Python's operators are torch's."""
    return number.detach().reshape(())


def item(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        cannot_roll("it makes a complex Python number of a tensor")
    if tensor.dtype == torch.bool:
        return as_number(_plain(tensor).clone())
    return as_number(
        _plain(tensor).to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)
    )


def from_numpy(scalar: Any) -> Tensor:
    tracer.remember("has_numbers", True)
    return item(torch.as_tensor(scalar))


def _to_float(value: Tensor) -> Tensor:
    return as_number(_plain(value).to(torch.float64, copy=True))


def _to_bool(value: Tensor) -> Tensor:
    return as_number(_plain(value) != 0)


def negation(value: Tensor) -> Tensor:
    return as_number(_plain(value) == 0)


def _rounded(name: str, value: Tensor) -> Tensor:
    value = _plain(value)
    if value.is_floating_point():
        require(value.abs() < 2.0**63, "OverflowError", "cannot convert the float to an integer")
        value = _ROUNDINGS[name](value)
    return as_number(value.to(torch.int64, copy=True))


def _math(name: str, *numbers: Tensor | float) -> Tensor:
    device = next(number.device for number in numbers if isinstance(number, Tensor))
    given = [_plain(tensor_for(number, device)).double() for number in numbers]
    if name == "log" and len(given) == 2:
        return _math("log", given[0]) / _math("log", given[1])
    if name in _QUESTIONS:
        return as_number(_QUESTIONS[name](*given))
    result = _MATH[name](*given)
    # Python raises where it would give NaN or infinity for a finite argument, and at some others.
    require(result.isfinite() | torch.stack(given).isnan().any(), "ValueError", "math domain error")
    return as_number(result)


def _extreme(is_better: Callable[[object, object], object], *values: Any) -> Any:
    """It has no loop, so that one path may return an int and another a float."""
    best, *others = values if len(values) > 1 else values[0]
    if not others:
        return best
    best = others[0] if is_better(others[0], best) else best
    return _extreme(is_better, [best, *others[1:]])


def _as_examples(tree: Tree) -> Tree:
    return tree_map(lambda leaf: like_a_number(leaf) if is_number(leaf) else leaf, tree)


def by_type(function: Callable[..., object], *args: object) -> Any:
    """For a question that any number of that type answers alike."""
    return function(*_as_examples(args))


def filled(function: Callable[..., Any], place: int, *args: object, **kwargs: object) -> Tensor:
    """For a function that makes a tensor of the numbers in its argument at that place."""
    blank = function(*_as_examples(args), **kwargs)
    leaves = [_plain(tensor_for(leaf, blank.device)).to(blank) for leaf in tree_leaves(args[place])]
    return blank.copy_(leaves[0] if len(leaves) == 1 else torch.stack(leaves).view(blank.shape))


def weakly(
    function: Callable[..., object], owner: object, name: str, *args: object, **kwargs: object
) -> Any:
    """For a function that takes a tensor for a number, though that counts more for the dtype."""
    given = [
        v for v in (owner, *args, *kwargs.values()) if isinstance(v, Tensor) and not is_number(v)
    ]
    like = next((tensor for tensor in given if tensor.dtype != torch.bool), given[0])

    def converted(value: Any) -> Any:
        is_a_bound = name in ("clamp", "clip") and isinstance(value, (int, float))
        if not (is_number(value) or is_a_bound):  # Both bounds must be tensors, if one is.
            return value
        dtype = (like.new_empty(1) * (like_a_number(value) if is_number(value) else value)).dtype
        return _plain(tensor_for(value, like.device)).to(like.device, dtype)

    return function(*map(converted, args), **{key: converted(v) for key, v in kwargs.items()})


def scaled(function: Callable[..., object], option: str, *args: Any, **kwargs: object) -> Any:
    """For `alpha` in `add`, and `value` in `addcmul`, which multiply one operand."""
    place = len(args) - (1 if option == "alpha" else 2)
    others = {name: value for name, value in kwargs.items() if name != option}
    return function(*args[:place], args[place] * kwargs[option], *args[place + 1 :], **others)


def all_close(*args: Any, **kwargs: Any) -> Tensor:
    return item(torch.isclose(*args, **kwargs).all())


def equal(a: Tensor, b: Tensor) -> Tensor | bool:
    return item((a == b).all()) if a.shape == b.shape else False


def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


def contains(number: Tensor, container: Any, is_negated: bool) -> Tensor:
    if not (
        isinstance(container, (list, tuple, set, frozenset, dict, range)) and is_number(number)
    ):
        cannot_roll("it looks for a number that varies from step to step in a container")
    found = torch.zeros_like(number, dtype=torch.bool)
    for other in container:
        if isinstance(other, (int, float, Tensor)):
            found = found | _plain(number == other)
    return as_number(~found if is_negated else found)


def is_the_bool(number: Tensor, truth: bool, is_negated: bool) -> Tensor | bool:
    return number == (truth != is_negated) if number.dtype == torch.bool else is_negated


# By the function that they replace: the function for one argument, and what comes before that.
CONVERSIONS: dict[object, tuple[Any, ...]] = {
    float: (_to_float,),
    bool: (_to_bool,),
    int: (_rounded, "trunc"),
    round: (_rounded, "round"),
    **{getattr(math, name): (_rounded, name) for name in ("floor", "ceil", "trunc")},
}
OF_NUMBERS: dict[object, tuple[Any, ...]] = {
    **{getattr(math, name): (_math, name) for name in (*_MATH, *_QUESTIONS)},
    divmod: (_divmod,),
    min: (_extreme, operator.lt),
    max: (_extreme, operator.gt),
}
