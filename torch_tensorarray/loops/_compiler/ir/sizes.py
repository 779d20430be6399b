"""Sizes, strides and offsets, which may depend on numbers that are known only at run time.

They have no order. Where speed is at stake, compare what is `typical`. Where a result is, compare
the `least` or the `most` that one can be.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

_UNBOUNDED = 2**48  # More than any memory holds.
LARGEST_SIZE = 2**31 - 1  # That may vary between the calls of one plan.

Formula = Callable[[Mapping["Symbol", int]], int]


@dataclass(eq=False)
class Symbol:
    """An integer that is never negative, such as a batch size, a loop's length or its counter."""

    name: str
    most: int = _UNBOUNDED
    typical: int | None = None  # By default, its most.
    least: int = 0
    formula: Formula | None = None  # If it follows from other symbols.
    # If each step gives it another value: the `View` that has it, and the most that it can be.
    is_of_a_step: bool = False
    source: Any = None
    bound: "Size | None" = None
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> "Polynomial":
        return Polynomial(0, (((self,), 1),))


Product = tuple[Symbol, ...]
Terms = tuple[tuple[Product, int], ...]


@dataclass(frozen=True)
class Polynomial:
    """A constant, plus multiples of products of symbols. Without any symbol, a size is an `int`."""

    constant: int
    terms: Terms

    def __add__(self, other: "Size") -> "Size":
        if isinstance(other, int):
            return Polynomial(self.constant + other, self.terms)
        if not isinstance(other, Polynomial):
            return NotImplemented
        return _sum_of([*_all_terms(self), *_all_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, Size):
            return NotImplemented
        pairs = itertools.product(_all_terms(self), _all_terms(other))
        return _sum_of((a + b, f * g) for (a, f), (b, g) in pairs)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        return as_text(self, lambda symbol: symbol.name)


Size = int | Polynomial


@dataclass(frozen=True)
class Quotient:
    """A `Formula` that can also be written out. It rounds down."""

    size: Size
    divisor: int = 1

    def __call__(self, values: Mapping[Symbol, Any]) -> Any:
        return evaluate(self.size, values) // self.divisor


def _rank(term: tuple[Product, int]) -> Any:
    return len(term[0]), [symbol.serial for symbol in term[0]]


def _all_terms(size: Size) -> Terms:
    """The highest comes last."""
    return (((), constant_of(size)), *terms_of(size))


def _sum_of(terms: Iterable[tuple[Product, int]]) -> Size:
    factors: dict[Product, int] = defaultdict(int)
    for product, factor in terms:
        factors[tuple(sorted(product, key=lambda symbol: symbol.serial))] += factor
    constant = factors.pop((), 0)
    kept = sorted((term for term in factors.items() if term[1]), key=_rank)
    return Polynomial(constant, tuple(kept)) if kept else constant


def constant_of(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


def terms_of(size: Size) -> Terms:
    return () if isinstance(size, int) else size.terms


def symbols_in(size: Size) -> set[Symbol]:
    return {symbol for product, _ in terms_of(size) for symbol in product}


def are_fixed(*sizes: object) -> bool:
    return not any(isinstance(size, Polynomial) for size in sizes)


def as_text(size: Size, name_of: Callable[[Symbol], str]) -> str:
    parts = [
        " * ".join([*[str(factor)] * (factor != 1), *map(name_of, product)])
        for product, factor in terms_of(size)
    ]
    return " + ".join([*parts, str(constant_of(size))] if constant_of(size) or not parts else parts)


def quotient(size: Size, divisor: Size) -> Any:
    """None unless it divides evenly, whatever the symbols are."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    result: Size = 0
    lower, by = _all_terms(divisor)[-1]
    while size != 0:
        highest, factor = _all_terms(size)[-1]
        if not by or factor % by or any(lower.count(s) > highest.count(s) for s in lower):
            return None
        rest = list(highest)
        for symbol in lower:
            rest.remove(symbol)
        part = _sum_of([(tuple(rest), factor // by)])
        result, size = result + part, size - part * divisor
    return result


def _derived(symbol: Symbol, values: Mapping[Symbol, Any]) -> Any:
    assert symbol.formula is not None, symbol
    return symbol.formula(values)


def evaluate(size: Size, values: Mapping[Symbol, Any]) -> Any:
    """The values may be torch's symbolic integers, or sizes."""
    if isinstance(size, int):
        return size
    value: Any = size.constant
    for product, term in size.terms:
        for symbol in product:
            term = (values[symbol] if symbol in values else _derived(symbol, values)) * term
        value = value + term
    return value


def is_bounded(size: Size) -> bool:
    return all(symbol.most < _UNBOUNDED for symbol in symbols_in(size))


def most(size: Size) -> int:
    total = constant_of(size)
    for product, term in terms_of(size):
        for symbol in product:
            term *= symbol.most if term > 0 else symbol.least
        total += term
    return total


def step_symbols_in(*sizes: object) -> set[Symbol]:
    polynomials = (size for size in sizes if isinstance(size, Polynomial))
    return {symbol for size in polynomials for symbol in symbols_in(size) if symbol.is_of_a_step}


def for_any_step(size: Size) -> Size:
    """Enough for every value that the symbols of a step may take."""
    if not step_symbols_in(size):
        return size
    growing = _sum_of(term for term in _all_terms(size) if term[1] > 0)
    return evaluate(growing, {s: s.bound or s.size for s in symbols_in(size)})


def most_in_a_typical_step(size: Size) -> int:
    values = {s: s.typical if s.is_of_a_step else s.size for s in symbols_in(size)}
    return most(evaluate(size, values))


def least(size: Size) -> int:
    return -most(-size)


def typical(size: Size) -> int:
    if isinstance(size, int):
        return size
    return max(1, abs(evaluate(size, {s: s.typical or s.most for s in symbols_in(size)})))
