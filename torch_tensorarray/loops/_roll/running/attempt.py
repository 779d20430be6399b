"""One try at rolling all the steps that a loop has left."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ... import _rolled
from ..._capture.branches.present import is_in_a_step, predicate
from ..._capture.python.numbers import tensor_for
from ..site import ListUse, Options, RowUse, Site
from . import items, lists
from .forms import TENSOR, as_tensor, kind_of, put_together, take_apart
from .in_step import Growing, ListInStep
from .items import Lanes
from .memory import NOT_STEPS, Obstacle
from .places import ATTRIBUTE, UNBOUND, VARIABLE, Place, read, write
from .rows import Rows, rows_in
from .sources import Sources, counter_among
from .step import Added, Carried, Filling, Note, Step

# A variable that holds anything else is carried only once the step is seen to replace that.
_REPLACED = Tensor, tuple, int, float, type(None), torch.SymInt
_NOT_STEPS = Obstacle(NOT_STEPS, may_settle=False, is_silent=True)


class Attempt:
    """`extra` has the places that the step is known to assign, besides its function's variables."""

    def __init__(self, loop: Any, site: Site, extra: list[Place], is_eager: bool) -> None:
        self.site, self.names, self.extra, self.is_eager = site, loop.names, extra, is_eager
        exit = None if site.exit is None else (loop.names, site.exit, VARIABLE)
        self.step = Step(loop.step, loop.names, loop.test, exit)
        self.room = loop.room
        self.step.guesses = loop.memory.guesses if is_eager else None
        self.uses = [ListUse(*use) for use in site.lists]  # type: ignore[arg-type]
        self.taken, self.may_wait = loop.taken, loop.tries == 0
        self.xs: list[Tensor] = []
        self.copied: list[Tensor] = []
        self.count: Any = None  # Of the items that are left.
        self.lists: list[tuple[Rows, ListInStep, Any]] = []  # With what acted for each before.

    def variable(self, name: str) -> Any:
        return read((self.names, name, VARIABLE))

    def prepare(self, lanes: Lanes | None) -> Obstacle | None:
        for name in self.site.indexed:
            if _holds_parts_of_a_model(self.variable(name)):
                return _NOT_STEPS
        if lanes is not None and not self._add_items(lanes):
            return _NOT_STEPS
        if self.site.obstacle is not None:
            return Obstacle(self.site.obstacle, may_settle=False)
        for name in self.site.state if self.may_wait else ():
            if self.variable(name) is UNBOUND:
                return Obstacle(f"`{name}` has no value yet")
        if any(
            not isinstance(self.variable(name), (int, float)) for name in self.site.edited_later
        ):
            self.step.fresh = self.site.fresh
        return self._add_lists()

    def _add_items(self, lanes: Lanes) -> bool:
        site, step = self.site, self.step
        self.count = items.length_of(lanes) - self.taken
        if isinstance(self.count, Tensor) and step.exit is None:
            step.exit = step.cursor, "exit", ATTRIBUTE
        changed = [place[0] for place in self.extra]
        changed += [
            rows for use in self.uses if use.growth for rows in rows_in(self.variable(use.name))
        ]
        found = Sources(self.taken, self.count, step.exit is not None, changed, self.is_eager)
        if not found.add_item(lanes):
            return False
        if step.exit is None and (counter := counter_among(lanes)) is not None:
            for number, fields in enumerate(site.rows):
                use = RowUse(*fields)  # type: ignore[arg-type]
                found.add_row(number, use, self.variable(use.name), counter)
            if site.counter_only_indexes and len(found.rows) == len(site.rows):
                found.drop_counter()
        step.sources, step.item, step.rows, self.xs = (
            found.sources,
            found.item,
            found.rows,
            found.xs,
        )
        self.copied, step.hides_edits = found.copied, len(found.copied) > 0 and not self.is_eager
        step.tables = found.tables
        if self.is_eager and not torch.is_grad_enabled():
            step.loses_history = any(tensor.requires_grad for tensor in self.copied)
        step.cursor.positions = tuple(found.positions)
        step.cursor.left = None if step.exit is None else self.count
        return True

    def _add_lists(self) -> Obstacle | None:
        found = [(rows, use) for use in self.uses for rows in rows_in(self.variable(use.name))]
        for name, dim, is_read in self.site.growing:
            tensor = self.variable(name)
            if not items.is_a_plain_tensor(tensor) or not -tensor.dim() <= dim < tensor.dim():
                return Obstacle(f"`{name}` is no tensor that can grow")
            self.step.stand_ins[name] = growing = Growing(name, tensor, dim)
            found.append((growing.rows, ListUse(name, 1, 0, is_read, False, False, False, False)))
        for rows, use in found:
            if rows.in_step is not None and not use.growth:
                continue
            own = lists.stand_in(rows, use, self.step.exit is not None, self.is_eager, self.room)
            if isinstance(own, Obstacle):
                return own
            self.step.tables += [] if own.table is None else own.table.stacked
            self.lists.append((rows, own, rows.in_step))
            self.step.fillings += [Filling(own, use, self.is_eager)] if use.growth else []
        return None

    def _places(self) -> tuple[list[Place], list[Place]]:
        """Those of the user's that the loop carries, and its own."""
        step, users = self.step, list(self.extra)
        for name in self.site.state:
            is_known = any(place[2] == VARIABLE and place[1] == name for place in self.extra)
            if (
                not is_known
                and name not in step.stand_ins
                and (value := self.variable(name)) is not UNBOUND
            ):
                if isinstance(value, _REPLACED):
                    users.append((self.names, name, VARIABLE))
                else:
                    step.watched.append(name)
        own: list[tuple[Any, str]] = [(step.cursor, "positions")] if step.cursor.positions else []
        own += [] if step.cursor.left is None else [(step.cursor, "left")]
        for _, in_step, _ in self.lists:
            own += [(in_step, "newest")] if in_step.newest else []
            own += [(in_step, "length")] if in_step.counts else []
        exits = [] if step.exit is None else [step.exit]
        return [*exits, *users], [(owner, key, ATTRIBUTE) for owner, key in own]

    def _first_carry(self, places: list[Place]) -> list[Tensor] | Obstacle:
        leaves = []
        for place in places:
            if (value := read(place)) is UNBOUND:
                return Obstacle(f"`{place[1]}` has no value yet")
            form, own, constants = take_apart(value)
            self.step.carried.append(Carried(place, form, len(own), constants))
            leaves += own
        tensors = [leaf for leaf in leaves if kind_of(leaf) == TENSOR]
        if len(tensors) == len(leaves):
            return leaves
        self.step.device = device = [*tensors, *self.xs, self.step][0].device
        return [as_tensor(leaf, device) for leaf in leaves]

    def run(self, flag: Tensor | bool, listener: Any) -> Obstacle | tuple[Place, ...] | None:
        """Returns further places, if the step has assigned any."""
        users, own = self._places()
        if isinstance(carry := self._first_carry([*users, *own]), Obstacle):
            return carry
        before = [
            0 if in_step.arrays is None else len(in_step.arrays[0]) for _, in_step, _ in self.lists
        ]
        for rows, in_step, _ in self.lists:
            rows.in_step = in_step
        listener.copied, listener.obstacle = self.copied, None
        try:
            results = self._loop(carry, flag, listener)
        finally:
            for rows, _, outer in self.lists:
                rows.in_step = outer
        note = Note(*listener.note)
        if note.cause is not None:
            return Obstacle(note.cause)
        if note.declines:
            return note.places
        if listener.obstacle is not None:
            return listener.obstacle
        listener.has_run = True
        last = [old if is_kept else new for old, new, is_kept in zip(carry, results[0], note.kept)]
        self._store(last, list(results[1] or ()), note.added, len(users), before)
        return None

    def _loop(self, carry: list[Tensor], flag: Tensor | bool, listener: Any) -> Any:
        step, is_inner = self.step, is_dynamo_compiling() and is_in_a_step()
        checkpoint = 0 if is_inner else Options(*self.site.options).checkpoint
        if step.exit is None:
            return _rolled.take_steps(step, carry, self.xs, self.count, checkpoint, listener)
        flag = flag if self.count is None else self.count > 0
        flag = tensor_for(flag, step.device).reshape(()).bool()
        if (is_reached := predicate()) is not None:
            flag = flag & is_reached
        found = _rolled.take_while(
            _goes_on, _Body(step), carry, flag, None, checkpoint, False, listener
        )
        listener.steps = None if found is None else found[1]
        return None if found is None else (found[-1], None)

    def _store(
        self, carry: list[Tensor], ys: list[Tensor], added: Any, count: int, before: list[int]
    ) -> None:
        start = 0
        for place, form, size, constants in self.step.carried[:count]:
            is_unread = (
                place[2] == VARIABLE and place[1] == self.site.exit and not self.site.reads_exit
            )
            if not is_unread:
                write(place, put_together(form, carry[start : start + size], constants))
            start += size
        filled = [(rows, own, n) for (rows, own, _), n in zip(self.lists, before) if own.growth]
        for number, (rows, own, skipped) in enumerate(filled):
            if own.arrays is None:
                block = lists.from_ys(ys, Added(*added[number]), carry)
            else:
                block = lists.from_arrays(own, skipped)
            if block is not None:
                rows.add_block(block, own.growth)
        for name, growing in self.step.stand_ins.items():
            self.names(name, growing.whole())


class _Body:
    holds_users_state = True

    def __init__(self, step: Step) -> None:
        self.step = step

    def __call__(self, carry: list[Tensor]) -> list[Tensor]:
        return self.step(carry)[0]


def _goes_on(carry: list[Tensor]) -> Tensor:
    return carry[0] == 0


def _holds_parts_of_a_model(value: object) -> bool:
    """Such as layers, or a state for each."""
    if isinstance(value, (nn.Module, str)):
        return True
    if isinstance(value, (list, tuple)) and value:
        first, last = value[0], value[-1]
        if isinstance(first, nn.Parameter) or not isinstance(first, (*_REPLACED, list)):
            return True
        return isinstance(first, Tensor) and isinstance(last, Tensor) and first.shape != last.shape
    return False
