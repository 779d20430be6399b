"""Sizes and offsets, which may depend on numbers that are known only at run time."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Symbol:
    """An integer that is never negative, such as a loop's length or its counter."""

    name: str
    most: int | None = None
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> "Linear":
        return Linear(0, ((self, 1),))


Terms = tuple[tuple[Symbol, int], ...]


@dataclass(frozen=True)
class Linear:
    """A constant, plus multiples of symbols. Without any symbol, a size is an `int`."""

    constant: int
    terms: Terms

    def __add__(self, other: "Size") -> "Size":
        factors = dict(self.terms)
        for symbol, factor in terms_of(other):
            factors[symbol] = factors.get(symbol, 0) + factor
        return _linear(self.constant + constant_of(other), factors)

    def __mul__(self, other: "Size") -> "Size":
        assert isinstance(other, int), "a product of symbols is not linear"
        return _linear(self.constant * other, {symbol: f * other for symbol, f in self.terms})

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        parts = [s.name if factor == 1 else f"{factor} * {s.name}" for s, factor in self.terms]
        return " + ".join([*parts, str(self.constant)] if self.constant else parts)


Size = int | Linear


def _linear(constant: int, factors: dict[Symbol, int]) -> Size:
    terms = sorted(((s, f) for s, f in factors.items() if f), key=lambda term: term[0].serial)
    return Linear(constant, tuple(terms)) if terms else constant


def constant_of(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


def terms_of(size: Size) -> Terms:
    return () if isinstance(size, int) else size.terms


def evaluate(size: Size, values: Mapping[Symbol, Any]) -> Any:
    """The values may be torch's symbolic integers."""
    if isinstance(size, int):
        return size
    value = size.constant
    for symbol, factor in size.terms:
        value = value + values[symbol] * factor
    return value


def is_bounded(size: Size) -> bool:
    return all(symbol.most is not None for symbol, _ in terms_of(size))


def most(size: Size) -> int:
    """Its greatest value. Where nothing bounds it, more than any memory holds."""
    unbounded = 2**48
    return evaluate(size, {s: unbounded if s.most is None else s.most for s, _ in terms_of(size)})
