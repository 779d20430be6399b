"""Symbolic sizes, and checks in a graph."""

from typing import Any

import torch

from .names import find, member, offer

__getattr__ = offer(
    "torch._dynamo.source:CallMethodItemSource",
    "torch._dynamo.source:ConstantSource",
    "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "torch.fx.experimental.symbolic_shapes:constrain_range",
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "torch.fx.experimental.symbolic_shapes:guard_scalar",
    "torch.fx.experimental.symbolic_shapes:has_static_value",
    "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "torch.utils._sympy.functions:FloorDiv",
    "torch.utils._sympy.functions:Max",
    "torch.utils._sympy.functions:Min",
    "torch.utils._sympy.functions:Mod",
    "torch.utils._sympy.functions:PythonMod",
    "torch.utils._sympy.interp:sympy_interp",
    "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "torch:_assert_async",
    "torch:_is_all_true",
)


def _sources_of(number: Any) -> list[Any]:
    known = number.node.shape_env.var_to_sources
    symbols = member(number.node, "_expr").free_symbols
    return [known[symbol][0] for symbol in symbols if known.get(symbol)]


def comes_from_item(number: Any) -> bool:
    """Dynamo knows such a symbol's value if the tensor is an input. Later tracers do not."""
    return any(isinstance(s, find("CallMethodItemSource")) for s in _sources_of(number))


def holds_a_python_float(example: object) -> bool:
    """Whether this fake tensor is how Dynamo passes a float that varies between calls."""
    number = getattr(example, "item_memo", None)
    is_known = isinstance(number, torch.SymFloat) and bool(_sources_of(number))
    return is_known and not comes_from_item(number)


def new_unbacked_size(fake: torch.Tensor) -> Any:
    """A size that only the data decides, even where the tracer was told to allow none."""
    size = member(fake, "fake_mode").shape_env.create_unbacked_symint()
    find("constrain_range")(size, min=0)
    return size
