"""Stands for a list that only its own function can reach, and holds steps as one tensor."""

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_CATS = torch.cat, torch.concat, torch.concatenate


class Rows:
    """Its elements are those of the `earlier` parts, each a list or a `Block`, and then `items`."""

    holds_users_state = True
    is_released = False  # Then other code has `items`, which has all elements.
    is_spent = False  # Whether a join may have its memory.

    def __init__(
        self, items: list[object] | tuple[()] | None = None, earlier: tuple[object, ...] = ()
    ) -> None:
        self.earlier, self.items = earlier, items if isinstance(items, list) else []
        self.kind: Any = tuple if isinstance(items, tuple) else list  # What it stands for.
        self.in_step: Any = None  # What acts for it while a loop that uses it is rolled.

    def parts(self) -> list[Any]:
        return [*self.earlier, self.items] if self.items else list(self.earlier)

    def elements(self, are_copies: bool = False) -> list[Any]:
        """A new list."""
        if self.in_step is not None:
            return self.in_step.whole().elements()
        found: list[Any] = []
        for part in self.parts():
            found += part if isinstance(part, list) else part.elements(are_copies)
        return found

    def released(self) -> Any:
        if self.in_step is not None:
            self.in_step.refuse("hands out a list that it fills")
        if self.earlier:
            self.earlier, self.items = (), self.elements(are_copies=True)
        if self.kind is tuple:
            return tuple(self.items)
        self.is_released = True
        return self.items

    def add_block(self, block: Any, growth: int) -> None:
        """Its elements are in the order in which they were added."""
        if self.in_step is not None:
            self.in_step.add_block(block)
        elif growth > 0:
            self.earlier, self.items = (*self.parts(), block), []
        else:
            self.earlier = (block.reversed(), *self.earlier)

    def append(self, value: Any) -> None:
        if self.in_step is None:
            self.items.append(value)
        else:
            self.in_step.add(value)

    def extend(self, values: Iterable[object]) -> None:
        if self.in_step is None:
            self.items.extend(values)
        else:
            for value in values:
                self.in_step.add(value)

    def plus(self, more: Any, is_at_the_front: bool) -> Any:
        """For a sum that replaces it. Only in a step is it known that nobody has the old one."""
        if type(more) is not self.kind:
            own = self.kind(self.elements())
            return more + own if is_at_the_front else own + more
        total = self if self.in_step is not None else self[:]
        for value in more[::-1] if is_at_the_front else ():
            total.insert(0, value)
        total.extend(() if is_at_the_front else more)
        return total

    def __iadd__(self, values: Iterable[object]) -> Any:
        if self.kind is tuple:
            return self.plus(values, is_at_the_front=False)
        self.extend(values)
        return self

    def __imul__(self, count: int) -> Any:
        return operator.imul(self.released(), count)

    def insert(self, index: int, value: object) -> None:
        """Rewritten code calls it only for the front."""
        if self.in_step is not None:
            self.in_step.add(value)
        elif not self.earlier:
            self.items.insert(index, value)
        elif isinstance(self.earlier[0], list):
            self.earlier[0].insert(index, value)
        else:
            self.earlier = ([value], *self.earlier)

    def reverse(self) -> None:
        if self.earlier:
            self.earlier, self.items = self[::-1].earlier, []
        else:
            self.items.reverse()

    def length(self) -> Any:
        """In a step, it may be a number in a tensor."""
        if self.in_step is not None:
            return self.in_step.length
        return sum([_length(part) for part in self.parts()]) if self.earlier else len(self.items)

    def __len__(self) -> int:
        return self.length()

    def _walked(self) -> list[Any]:
        """An iterator has to see what is appended on its way."""
        if self.in_step is not None:
            return self.elements()
        if self.earlier:
            self.earlier, self.items = (), self.elements()
        return self.items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._walked())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._walked())

    def __repr__(self) -> str:
        return repr(self.kind(self.elements()))

    def __getitem__(self, key: Any) -> Any:
        if self.in_step is not None:
            return self.in_step[key]
        if isinstance(key, slice):
            part = self._slice(key) if self.earlier else Rows(self.items[key])
            part.kind = self.kind
            return part
        if not self.earlier:
            return self.items[key]
        index = key if isinstance(key, int) else operator.index(key)
        for part in self.parts() if index >= 0 else self.parts()[::-1]:
            if -_length(part) <= index < _length(part):
                return part[index] if isinstance(part, list) else part.element(index)
            index += -_length(part) if index >= 0 else _length(part)
        raise IndexError("list index out of range")

    def _slice(self, key: slice) -> "Rows":
        parts = self.parts()
        if key.start is None and key.stop is None and key.step == -1:
            return Rows(
                [], tuple([p[::-1] if isinstance(p, list) else p.reversed() for p in parts[::-1]])
            )
        if key.step is not None:
            return Rows(self.elements()[key])
        # Not by `indices`, which would fix a length that is a symbol.
        start, stop, found = self._position(key.start, 0), self._position(key.stop, None), []
        for part in parts:
            if start < _length(part) and (stop is None or stop > max(start, 0)):
                own = slice(max(start, 0), stop)
                found.append(part[own] if isinstance(part, list) else part.part(own))
            start, stop = start - _length(part), None if stop is None else stop - _length(part)
        return Rows([], tuple(found))

    def _position(self, bound: Any, default: int | None) -> Any:
        if bound is None:
            return default
        bound = bound if isinstance(bound, (int, torch.SymInt)) else operator.index(bound)
        return bound + self.length() if bound < 0 else bound

    def applied(self, function: Callable[..., object], *args: object, **kwargs: object) -> Any:
        """`function(self, ...)`, for one that keeps none of the elements."""
        if function is builtins.len:
            return self.length()
        if self.in_step is not None:
            return self.in_step.whole().applied(function, *args, **kwargs)
        if self.earlier and (joined := self._joined(function, args, kwargs)) is not None:
            return joined
        is_as_it_is = not self.earlier and (function is torch.stack or function is torch.cat)
        return function(self.items if is_as_it_is else self.elements(), *args, **kwargs)

    def _joined(self, function: Callable[..., object], args: Any, kwargs: Any) -> Any:
        """None where the elements one by one give another result, or the right error."""
        parts, options = self.parts(), [*args, *kwargs.values()]
        blocks = [part.only_tensor() for part in parts if not isinstance(part, list)]
        if not blocks or any(block is None for block in blocks) or "out" in kwargs:
            return None
        if self.is_spent and function is torch.stack and len(parts) == 1 and options in ([], [0]):
            if parts[0].is_fresh:
                return blocks[0]
        if function is builtins.sum and blocks[0].is_floating_point():
            terms = [p if isinstance(p, list) else [p.only_tensor().sum(0)] for p in parts]
            return sum([term for own in terms for term in own], *args, **kwargs)
        is_stack, dim = function is torch.stack, options[0] if options else 0
        rank = blocks[0].dim() - (not is_stack)
        is_known = is_stack or any(function is cat for cat in _CATS)
        if not (is_known and len(options) < 2 and isinstance(dim, int) and -rank <= dim < rank):
            return None
        pieces: list[Any] = []
        dim %= rank
        for part in parts:
            if isinstance(part, list):
                pieces += [torch.stack(part, dim)] if is_stack else part
            else:
                moved = part.only_tensor().movedim(0, dim)
                pieces.append(moved if is_stack else moved.flatten(dim, dim + 1))
        if len(pieces) > 1:
            return torch.cat(pieces, dim).contiguous()
        if parts[0].is_a_prefix:
            return pieces[0]
        return pieces[0].clone(memory_format=torch.contiguous_format)


def _length(part: Any) -> int:
    return len(part) if isinstance(part, list) else part.length()


def rows_in(value: object) -> list[Rows]:
    """In a variable that holds one, or a container of them."""
    if isinstance(value, (dict, list, tuple)):
        inner = value.values() if isinstance(value, dict) else value
        return [rows for rows in inner if isinstance(rows, Rows)]
    return [value] if isinstance(value, Rows) else []
