"""Shows that a trace's conditions on sizes hold for whole ranges of them."""

import math
from collections.abc import Sequence
from typing import Any

import sympy

from ..._torch.sizes import FloorDiv, Mod, PythonMod, ShapeEnv
from .._compiler.autodiff.symbolic import Condition, new_size

Ranges = dict[sympy.Symbol, range]


def _bounds(size: sympy.Expr, ranges: Ranges) -> tuple[Any, Any]:
    """No value lies outside them. Torch's own are too wide to show that `n // 2 <= n`."""
    spans: dict[sympy.Symbol, int] = {}  # Each of these symbols goes from 0 to its span.

    def unknown(span: int) -> sympy.Symbol:
        spans[symbol := sympy.Dummy(integer=True)] = span
        return symbol

    def without_rounding(part: sympy.Expr) -> sympy.Expr:
        top, bottom = part.args
        if not isinstance(part, FloorDiv):
            (least, most), smallest = _bounds(top, ranges), _bounds(bottom, ranges)[0]
            if least >= 0 and (most < smallest or _bounds(bottom - top, ranges)[0] > 0):
                return top
        if not (bottom.is_Integer and bottom > 0):
            return part
        rest = unknown(int(bottom) - 1)
        return (top - rest) / bottom if isinstance(part, FloorDiv) else rest

    while roundings := size.atoms(FloorDiv, Mod, PythonMod):
        before, size = size, size.xreplace({part: without_rounding(part) for part in roundings})
        if size == before:
            break
    size = size.xreplace({s: r[0] + unknown(len(r) - 1) for s, r in ranges.items()}).expand()
    if not (size.is_polynomial() and size.free_symbols <= spans.keys()):
        return -math.inf, math.inf
    constant, rest = size.as_coeff_Add()
    ends = [term.xreplace(spans) for term in sympy.Add.make_args(rest)]
    return constant + sum(min(end, 0) for end in ends), constant + sum(max(end, 0) for end in ends)


def _is_certain(guard: Any, ranges: Ranges) -> bool:
    if isinstance(guard, (sympy.And, sympy.Or)):
        combine = all if isinstance(guard, sympy.And) else any
        return combine(_is_certain(part, ranges) for part in guard.args)
    if not isinstance(guard, sympy.Rel):
        return False
    least, most = _bounds(guard.lhs - guard.rhs, ranges)
    is_positive, is_negative = bool(least > 0), bool(most < 0)
    # The difference is an integer, so more than -1 is at least 0.
    is_whole = bool((guard.lhs - guard.rhs).is_integer)
    is_not_negative = bool(least > -1 if is_whole else least >= 0)
    is_not_positive = bool(most < 1 if is_whole else most <= 0)
    return {
        ">": is_positive,
        "<": is_negative,
        ">=": is_not_negative,
        "<=": is_not_positive,
        "!=": is_positive or is_negative,
        "==": is_not_negative and is_not_positive,
    }[guard.rel_op]


def holds_throughout(condition: Condition, ranges: Sequence[range]) -> bool:
    """It is asked for symbols in those ranges. What torch then has to assume must be certain."""
    if any(len(values) > 1 and values[0] < 2 for values in ranges):
        return False
    env, sizes, known = ShapeEnv(), [], Ranges()
    for number, values in enumerate(ranges):
        size: Any = values[0] if len(values) == 1 else new_size(env, number, values[0] + 1)
        known |= {size.node.expr: values} if len(values) > 1 else {}
        bool(values[0] <= size <= values[-1])
        sizes.append(size)
    return condition(sizes) and all(_is_certain(guard.expr, known) for guard in env.guards)
