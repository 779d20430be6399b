"""Finds traces that together hold for all the sizes that the user has allowed.

A trace with symbols takes for granted that no size is 1, and the function may treat other sizes
apart as well. Those get traces of their own.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._capture.errors.refusals import was_found_by_tracing
from .._compiler.ir.sizes import Symbol
from .._errors import BAD_INPUT
from .._step.numbers import name_of_size
from .arguments import Arguments, Point
from .proofs import holds_throughout
from .traces import Trace, in_our_words

Box = dict[Symbol, range]

_LEAST_EXAMPLE = 4  # Smaller sizes are seldom typical.
_MOST_FIXED_VALUES = 4  # A size that has more is not traced for each of them.
_MOST_BOXES_FOR_A_SIZE = 10
_LARGEST_TO_TRACE = 2**20  # Beyond this, a trace ends only where some product outgrows an int32.


class Covered(NamedTuple):
    box: Box
    trace: Trace


def _nearest(box: Box, example: Point) -> Point:
    return {s: min(max(example[s], _LEAST_EXAMPLE, r[0]), r[-1]) for s, r in box.items()}


def _holds_in(trace: Trace, box: Box) -> bool:
    return holds_throughout(lambda values: trace.holds_at(dict(zip(box, values))), [*box.values()])


def _furthest(holds: Callable[[int], bool], ends: range) -> int:
    """It holds for the first end. The last one and the second are the likeliest to decide."""
    if len(ends) == 1 or holds(ends[-1]):
        return ends[-1]
    if not holds(ends[1]):
        return ends[0]
    return ends[bisect.bisect(ends, False, 2, key=lambda end: not holds(end)) - 1]


def _around(trace: Trace, point: Point, limits: Box) -> Box:
    """A box in which it holds, as large as the limits allow."""
    box = {symbol: range(value, value + 1) for symbol, value in point.items()}

    def holds(symbol: Symbol, first: int, last: int) -> bool:
        return _holds_in(trace, box | {symbol: range(first, last + 1)})

    def widest(symbol: Symbol, value: int, limit: range) -> range:
        last = _furthest(lambda end: holds(symbol, value, end), range(value, limit.stop))
        first = _furthest(lambda end: holds(symbol, end, last), range(value, limit.start - 1, -1))
        return range(first, last + 1)

    for symbol, value in point.items():
        box[symbol] = widest(symbol, value, limits[symbol])
    return box


def _rest(whole: Box, part: Box) -> Iterator[Box]:
    """The larger values come first."""
    left = dict(whole)
    for symbol, taken in part.items():
        for side in range(taken.stop, whole[symbol].stop), range(whole[symbol].start, taken.start):
            if side:
                yield left | {symbol: side}
        left[symbol] = taken


def _cannot_vary(symbol: Symbol, trace: Trace) -> RuntimeError:
    cause = next(iter(trace.causes), "An operator needs the size itself, or some function of it.")
    return RuntimeError(
        f"freeze: {symbol.name} cannot vary so far, because each of its values would need code of "
        "its own. Narrow its Dim, give equal sizes one Dim, or leave it out.\n"
        + in_our_words(cause)
    )


def _settle_hints(trace: Trace, arguments: Arguments, point: Point) -> None:
    """A size without a `Dim` is whatever the function makes of it."""
    whole = {symbol: range(symbol.least, symbol.most + 1) for symbol in point}
    for example, size in trace.sizes:
        if symbol := next((own for own in arguments.hints if own.size == size), None):
            name = name_of_size(example)
            if name is not None and trace.size_named(name) != size:
                arguments.replace(symbol, trace.size_named(name))
                continue
            tied = {
                s for s in point for e, n in trace.sizes if n == s.size and str(e) == str(example)
            }
            later = {s: value + (s in tied) for s, value in point.items()}
            if len(whole[symbol]) > 1 and not trace.holds_at(later):
                if arguments.hints[symbol]:
                    raise _cannot_vary(symbol, trace)
                arguments.replace(symbol, arguments.example[symbol])


def cover(function: Callable[..., object], arguments: Arguments) -> list[Covered]:
    """The first trace is the example's. Sizes at which the function raises are left out."""
    if arguments.hints:
        _settle_hints(
            Trace(function, arguments, arguments.example), arguments, {**arguments.example}
        )
    pending = [{s: range(s.least, s.most + 1) for s in arguments.symbols}]
    found: list[Covered] = []
    while pending:
        point = _nearest(limits := pending.pop(0), arguments.example)
        trace = next((trace for _, trace in found if trace.holds_at(point)), None)
        try:
            trace = trace or Trace(function, arguments, point)
        except BAD_INPUT as error:
            if found and was_found_by_tracing(error):
                continue
            raise
        found.append(Covered(box := _around(trace, point, limits), trace))
        is_endless = len(found) > _MOST_BOXES_FOR_A_SIZE * 3 ** (len(box) - 1) + 1
        for symbol, own in box.items():
            is_fixed = len(own) == 1 and limits[symbol].stop - own.stop > _MOST_FIXED_VALUES
            before = [b[symbol] for b, _ in found if b[symbol] == range(own.start - 1, own.start)]
            if (is_fixed and before) or (is_endless and own != limits[symbol]):
                raise _cannot_vary(symbol, trace)
        pending += [
            rest
            for rest in _rest(limits, box)
            if all(r.start <= max(_LARGEST_TO_TRACE, point[s]) for s, r in rest.items())
        ]
    return found
