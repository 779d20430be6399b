"""Python floats that vary between calls, such as a temperature.

A plan takes each as a 0-d tensor. Where the step needs its value instead, the plan is for that
value alone.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._torch.pytree import tree_leaves, tree_map_only
from ...._torch.sizes import has_static_value
from ..._step.checks import check_arithmetic
from ..._step.numbers import Float

_ARITHMETIC: dict[str, Any] = {
    **{
        name: getattr(operator, name)
        for name in ("abs", "add", "mul", "neg", "pow", "sub", "truediv")
    },
    **{name: getattr(torch, name) for name in ("cos", "sin", "sqrt", "tanh")},
    "float": lambda x: x,
}
# These give the same result for a number and for a 0-d tensor of the right dtype.
_BINARY = re.compile("[ri]?(add|sub|mul|truediv|div|pow|lt|le|gt|ge|eq|ne)")
_OTHERS = ("clamp", "clamp_max", "clamp_min", "clip", "lerp", "masked_fill", "where")


def _name(target: object) -> str:
    """Of a method, or of a function of torch's or Python's own."""
    if isinstance(target, str):
        return target.strip("_")
    module = getattr(target, "__module__", None)
    is_known = module in (None, "_operator", "math", "torch", Tensor.__rsub__.__module__)
    return getattr(target, "__name__", "").strip("_").removeprefix("sym_") if is_known else ""


def _dtype_for(name: str, args: Any, kwargs: Any, result: Tensor) -> torch.dtype | None:
    """What an operator makes of a Python float, if it takes a tensor in its place."""
    if name in _OTHERS:
        return result.dtype if result.is_floating_point() else None
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if not (_BINARY.fullmatch(name) and len(args) == 2 and len(tensors) == 1) or kwargs:
        return None
    dtype = torch.result_type(tensors[0], 1.0).to_real()
    if dtype.itemsize >= 4:
        return dtype
    # Half precision computes with all of a float32, which only a 0-d result would be promoted to.
    return torch.float32 if tensors[0].dim() > 0 else None


def call_with_floats(
    call: Callable[..., object], target: object, args: Any, kwargs: Any, example: object
) -> object:
    """`call(args, kwargs)` runs `target` on plain values, and `example` is its result in Dynamo."""
    name = _name(target)
    if isinstance(example, torch.SymFloat) and name in _ARITHMETIC:
        args = [
            _as_float(n) if isinstance(n, torch.SymInt) and not has_static_value(n) else n
            for n in args
        ]
    floats = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Float)]

    def with_floats_as(convert: Callable[[Float], object]) -> Any:
        return tree_map_only(Float, convert, (args, kwargs))

    if not floats:
        return call(args, kwargs)
    if target is check_arithmetic:
        return call(*with_floats_as(lambda number: number.tensor))
    if isinstance(example, torch.SymFloat) and name in _ARITHMETIC:
        operands = with_floats_as(lambda number: number.tensor)[0]
        check_arithmetic(name, *operands)
        tensor = _ARITHMETIC[name](*operands)
        on_fixing = [*dict.fromkeys(notify for number in floats for notify in number.on_fixing)]
        return Float(tensor, call(*with_floats_as(lambda number: number.value)), on_fixing)
    if isinstance(example, Tensor) and (dtype := _dtype_for(name, args, kwargs, example)):
        if name.startswith(("clamp", "clip")):  # Both bounds must be tensors, if one is.
            args, kwargs = tree_map_only((int, float, torch.SymInt), _as_float, (args, kwargs))
        return call(*with_floats_as(lambda number: number.tensor.to(example.device, dtype)))
    return call(*with_floats_as(Float.fixed))


def _as_float(number: Any) -> Float:
    return Float(torch.scalar_tensor(number, dtype=torch.float64, device="cpu"), number, [])
