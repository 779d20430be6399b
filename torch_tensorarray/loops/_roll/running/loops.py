"""Stands in a loop's header, and decides before each step whether to roll all that are left.

The first steps run plain while the state's types are still changing, as from None to a tensor. A
rolled loop that fails has changed nothing, so the plain loop then takes the same steps itself.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._native import binding
from ...._torch.dispatch import has_hooks_for_saved_tensors
from ..._plain import MOST_PLAIN_STEPS
from ..site import Site
from . import items as headers
from .items import Lanes
from .memory import FEW_STEPS, NOT_STEPS, Memory, Obstacle

# If the last call stopped early, this one takes so many times the break-even before it rolls.
_PATIENCE = 8

_memories: dict[str, Memory] = {}


@functools.cache
def _attempts() -> ModuleType:
    """An import that Ctrl-C cut short could not be made again, since it registers operators."""
    return binding.call_holding_signals(importlib.import_module, f"{__package__}.attempts")


def _memory_of(site: Any) -> Memory:
    return _memories.get(site[0]) or _memories.setdefault(site[0], Memory(Site(*site)))


def _is_in_a_graph() -> bool:
    return is_dynamo_compiling() or binding.is_tracing() or binding.has_dispatch_mode()


class Loop:
    holds_users_state = True

    def __init__(
        self,
        site: Any,
        step: Callable[..., Any],
        names: Callable[..., Any],
        test: Callable[..., Any] | None,
        memory: Memory | None,
    ) -> None:
        self.literal, self.memory = site, memory
        self.step, self.names, self.test = step, names, test
        self.is_plain = False  # Whether that is decided.
        self.taken, self.tries, self.patience = 0, 0, 0.0
        self.unsettled: Any = None  # The state before the present plain step, and its obstacle.
        self.failure: str | None = None  # Of the rolled steps, which the plain loop may share.
        self.room = 0
        # A checkpoint calls it again, and has to meet the same steps, whatever came between.
        if memory is not None and memory.site.exit and not has_hooks_for_saved_tensors():
            self.room, fewest = memory.room, memory.fewest[torch.is_grad_enabled()]
            if memory.last_steps < fewest and not memory.is_strict:
                self.patience = _PATIENCE * fewest

    def rolls(self, lanes: Lanes | None, flag: Tensor | bool) -> bool:
        """Whether it has taken all the steps that were left."""
        if is_dynamo_compiling():
            from . import attempts
        else:
            attempts = _attempts()  # type: ignore[assignment]
        is_eager = self.memory is not None and not is_dynamo_compiling()
        attempt = attempts.eagerly if is_eager else attempts.in_a_graph
        obstacle: Obstacle | None = attempt(self, lanes, flag)
        self.tries += 1
        if obstacle is not None and not (obstacle.may_settle and self.tries <= MOST_PLAIN_STEPS):
            self.is_plain = True
            attempts.stay_plain(self, obstacle, is_eager)
        return obstacle is None

    def note_plain_step(self) -> None:
        self.taken += 1
        if self.patience:
            self.memory.last_steps = self.taken  # type: ignore[union-attr]

    def note_plain_end(self) -> None:
        if self.failure is not None:  # So it was no mistake of the user's.
            self.memory.cannot_roll(self.failure)  # type: ignore[union-attr]


class For(Loop):
    def __init__(
        self,
        site: Any,
        step: Callable[..., Any],
        names: Callable[..., Any],
        memory: Memory | None,
        items: object,
        lanes: Lanes,
    ) -> None:
        super().__init__(site, step, names, None, memory)
        self.items, self.lanes = items, lanes
        # The plain steps may change a list, and Python's own iterator has the rules for that.
        has_lists = any(isinstance(lane.source, list) for lane in headers.flat(lanes))
        is_needed = (has_lists and memory is not None) or self.patience
        self.iterator = iter(headers.plain(items)) if is_needed else None

    def __iter__(self) -> "For":
        return self

    def _has_items(self) -> bool:
        for lane in headers.flat(self.lanes):
            self.is_plain |= isinstance(lane.source, list) and len(lane.source) != lane.length
        return self.taken == 0 or self.taken < headers.length_of(self.lanes)

    def __next__(self) -> object:
        has_items = self.is_plain or self._has_items()
        if has_items and not self.is_plain and self.taken >= self.patience:
            if self.rolls(self.lanes, True):
                raise StopIteration
        if self.iterator is None and not has_items:
            raise StopIteration
        if self.iterator is None and self.is_plain:
            self.iterator = itertools.islice(headers.plain(self.items), self.taken, None)
        self.note_plain_step()
        if self.iterator is None:  # It would take all of a tensor apart.
            return headers.item_at(self.lanes, self.taken - 1)
        try:
            return next(self.iterator)
        except StopIteration:
            self.note_plain_end()
            raise


def steps(
    site: Any, step: Callable[..., None], names: Callable[..., object], items: object
) -> object:
    """What a `for` loop goes through in place of `items`: those of its steps that run plain."""
    if _is_in_a_graph():
        from . import attempts

        lanes = headers.lanes_of(items)
        if lanes is None or not attempts.is_worth_a_node(headers.length_of(lanes)):
            return headers.plain(items)
        return For(site, step, names, None, items, lanes)
    memory = _memories.get(site[0]) or _memory_of(site)
    fewest = memory.fewest[torch.is_grad_enabled()]
    if fewest == math.inf or (type(items) is range and not items[fewest - 1 :]):
        memory.log(memory.cause)
        return items if type(items) is range else headers.plain(items)
    lanes = headers.lanes_of(items)
    if lanes is None or headers.length_of(lanes) < fewest:
        memory.log(NOT_STEPS if lanes is None else FEW_STEPS)
        return headers.plain(items)
    return For(site, step, names, memory, items, lanes)


class While(Loop):
    def __init__(
        self,
        site: Any,
        step: Callable[..., Any],
        names: Callable[..., Any],
        test: Callable[..., Any],
    ) -> None:
        memory = None if _is_in_a_graph() else _memory_of(site)
        super().__init__(site, step, names, test, memory)
        if memory is not None and memory.fewest[torch.is_grad_enabled()] == math.inf:
            self.is_plain = True
            memory.log(memory.cause)

    def goes_on(self, flag: Any) -> Any:
        """Whether the loop itself is to take a step. `flag` is what its condition has given."""
        is_open = self.memory is None and isinstance(flag, Tensor)  # Only the graph will know.
        if not (is_open or flag):
            self.note_plain_end()
            return False
        if self.failure is None and self.taken >= self.patience:
            if self.rolls(None, flag if is_open else True):
                return False
            self.is_plain &= self.failure is None
        self.note_plain_step()
        return flag if is_open else True
