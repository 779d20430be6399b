"""The step that `scan` or `while_loop` gets: it puts the carry in its places, and runs the body."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._torch.dynamo import Frame
from ...._tracing import tracer
from ...._tracing.tracer import for_real
from ..._capture.branches.markers import perhaps, select
from ..._capture.dynamo.within import call_within
from ..._capture.gradients.questions import requires_grad
from ..._capture.python.numbers import is_number
from ..._carry import change_in
from ..._trees import Tree
from ..site import FINISHED, ListUse
from . import aliasing, traced
from .cost import cost_of_the_step
from .forms import are_same_forms, as_tensor, described, put_together, take_apart
from .in_step import ListInStep, Log
from .places import VARIABLE, Place, read, write
from .sources import Source


class Cursor:
    """Where the loop is in the lanes that are not its `xs`, and how many items are left."""

    holds_users_state = True

    def __init__(self) -> None:
        self.positions: tuple[Any, ...] = ()
        self.left: Any = None
        self.exit = 0  # For a loop that has no such variable, and whose length is a tensor.


class Note(NamedTuple):
    """What a step leaves as it is traced. It travels as a plain tuple."""

    declines: bool  # Whether the loop cannot run as it is.
    cause: str | None  # Why not, unless it only has to carry more.
    places: tuple[Place, ...]  # Those further places.
    added: Any  # For each list that it fills, the fields of `Added`.
    kept: tuple[bool, ...]  # Which carries it returns as they came.
    edits: bool  # Whether it edits any of its inputs in place.
    cost: tuple[int, ...]


class Added(NamedTuple):
    """An *entry* is one call that adds to a list. The `ys` have its tensors, and any mask."""

    form: Tree
    size: int  # How many tensors each entry has.
    are_masked: tuple[bool, ...]
    are_blocks: tuple[bool, ...]  # Those of an inner loop, which have several elements.
    carries: tuple[int | None, ...]  # Which carry each tensor of the last entry is.


class Carried(NamedTuple):
    place: Place
    form: Tree
    size: int  # How many tensors it has.
    constants: list[Any]


class Filling(NamedTuple):
    list: ListInStep
    use: ListUse
    is_eager: bool


def _following_python(frame: Frame) -> AbstractContextManager[object]:
    return traced.following_python(frame)


def _with_numbers(function: Callable[..., Any], *arguments: object) -> Any:
    tracer.remember("has_numbers", True)
    return function(*arguments)


def call_like_a_body(function: Callable[..., Any], *arguments: object) -> Any:
    """Under Dynamo: its branches on data are followed, and its loops are rolled."""
    return call_within(_following_python, _with_numbers, function, *arguments)


def _shaped(shape: Any, leaves: list[object]) -> Any:
    """`shape` has the number of a leaf, or a tuple of shapes."""
    return leaves[shape] if isinstance(shape, int) else tuple([_shaped(s, leaves) for s in shape])


class Step:
    """Dynamo guards on what it reads of this, so it holds nothing that varies without need."""

    holds_users_state = True

    def __init__(
        self,
        body: Callable[..., Any],
        names: Callable[..., Any],
        test: Callable[..., Any] | None,
        exit: Place | None,
    ) -> None:
        self.body, self.names, self.test, self.exit = body, names, test, exit
        self.cursor = Cursor()
        self.sources: list[Source] = []
        self.item: Any = None  # The shape of an item, among the sources.
        self.rows: dict[int, int] = {}  # The source for each `RowUse` that has one.
        self.carried: list[Carried] = []
        self.watched: list[
            str
        ] = []  # The variables that it assigns, but so far with their own value.
        self.stand_ins: dict[str, Any] = {}
        self.fillings: list[Filling] = []
        self.guesses: bool | None = None  # As in `Memory`. An inner loop goes by the outer one's.
        # If later code edits the loop's tensors: the variables whose first one has no other name.
        self.fresh: tuple[str, ...] | None = None
        self.hides_edits = False  # Whether it is in a graph, and has copies among its sources.
        self.tables: list[Tensor] = []  # The stacked elements of the lists that it indexes.
        self.loses_history = False  # Whether its items are copies that lack their history.
        self.device = torch.device("cpu")

    def __call__(
        self, carry: list[Tensor], x: list[Tensor] | None = None
    ) -> tuple[list[Tensor], Any]:
        return call_like_a_body(Step._take, self, carry, x)

    def _take(self, carry: list[Tensor], x: list[Tensor] | None) -> tuple[list[Tensor], Any]:
        if self.guesses is not None:
            tracer.remember("guesses", self.guesses)
        traced.mark_heap()
        given = self._put_in_places(carry)
        watched = [self.names(name) for name in self.watched]
        traced.mark_heap()
        self._run_body(x)
        values = [read(carried.place) for carried in self.carried]
        found: list[Any] = [
            (self.names, name, VARIABLE)
            for name, value in zip(self.watched, watched)
            if self.names(name) is not value
        ]
        for carried, value in zip(self.carried, given):
            write(carried.place, value)
        for name, value in zip(self.watched, watched):
            self.names(name, value)
        logs = [filling.list.log for filling in self.fillings]
        found += for_real(traced.changes_since_last_mark)
        traced.restore_first_mark()
        causes = [cause for cause in found if isinstance(cause, str)]
        places = tuple([place for place in found if not isinstance(place, str)])
        new_carry, ys, added = carry, None, None
        if not found:
            new_carry = self._new_carry(carry, given, values, causes)
        if self.fresh is not None and not (found or causes):
            self._check_names(carry, new_carry, self.fresh, causes)
        if self.loses_history and not (found or causes):
            if any([for_real(aliasing.may_be_an_item, new, self.tables) for new in new_carry]):  # noqa: C419
                causes.append("under no_grad it keeps an item, whose copy would have no history")
        if not (found or causes):
            ys, added = self._outputs(logs, new_carry, causes)
        edits = aliasing.edits_an_input()
        if edits and self.hides_edits:
            causes.append("it edits a tensor in place, which may be in a list that it goes through")
        if edits and for_real(aliasing.edits_any_of, self.tables):
            causes.append("it edits in place what it also goes through")
        cause = for_real(traced.as_text, causes[0]) if causes else None
        kept = tuple(
            [aliasing.sharing_of(new, [old]).place == 0 for old, new in zip(carry, new_carry)]
        )
        note = len(found) + len(causes) > 0, cause, places, added, kept, edits
        tracer.remember("note", (*note, cost_of_the_step()))
        return (carry, None) if found or causes else (new_carry, ys)

    def _put_in_places(self, carry: list[Tensor]) -> list[Any]:
        given: list[Any] = []
        start = 0
        for place, form, count, constants in self.carried:
            is_exit = self.exit is not None and not given  # No step is taken unless that is 0.
            given.append(
                0 if is_exit else put_together(form, carry[start : start + count], constants)
            )
            write(place, given[-1])
            start += count
        for name, value in self.stand_ins.items():
            self.names(name, value)
        for filling in self.fillings:
            filling.list.log = Log()
        return given

    def _run_body(self, x: list[Tensor] | None) -> None:
        positions: list[Any] = []
        cursor, leaves, rows = self.cursor, [], list(x or ())
        for stride, form, size, table in self.sources:
            if stride is None:
                leaves.append(put_together(form, rows[:size]))
                rows = rows[size:]
            elif stride == 0:
                leaves.append(None)
            else:
                position = cursor.positions[len(positions)]
                leaves.append(position if table is None else table.element(position))
                positions.append(position + stride)
        item = None if self.item is None else _shaped(self.item, leaves)
        self.body(item, {use: leaves[source] for use, source in self.rows.items()})
        if positions:
            cursor.positions = tuple(positions)
        if self.exit is not None:
            self._see_whether_it_ends(self.exit)

    def _see_whether_it_ends(self, exit: Place) -> None:
        if self.test is None:
            self.cursor.left = self.cursor.left - 1
        if read(exit) == 0:
            if self.cursor.left > 0 if self.test is None else self.test():
                return
            write(exit, FINISHED)

    def _new_carry(
        self, carry: list[Tensor], given: list[object], values: list[object], causes: list[str]
    ) -> list[Tensor]:
        tensors: list[Tensor] = []
        for (place, form, count, constants), old, new in zip(self.carried, given, values):
            new_form, leaves, new_constants = take_apart(new)
            own = [as_tensor(leaf, self.device) for leaf in leaves]
            is_same = are_same_forms(form, new_form)
            is_same = is_same and all(_are_equal(a, b) for a, b in zip(constants, new_constants))
            if not is_same or change_in(carry[len(tensors) : len(tensors) + count], own):
                causes.append(f"`{place[1]}` changes from {described(old)} to {described(new)}")
                return carry
            tensors += own
        return tensors

    def _check_names(
        self, carry: list[Tensor], new: list[Tensor], fresh: tuple[str, ...], causes: list[str]
    ) -> None:
        """A carry that is a copy, where the plain loop's is another name, would miss an edit."""
        places = [carried.place for carried in self.carried for _ in range(carried.size)]
        for n, (_, key, kind) in enumerate(places):
            own = [carry[n]] if kind == VARIABLE and key in fresh else []
            if not is_number(new[n]) and for_real(
                aliasing.hides_an_alias, new[n], own, [*new[:n], *new[n + 1 :]]
            ):
                causes.append(
                    f"`{key}` may be another name for a tensor that is later edited in place"
                )

    def _outputs(self, logs: list[Log], carry: list[Tensor], causes: list[str]) -> tuple[Any, Any]:
        """The step's `y`, and `Note.added`."""
        ys, added = [], []
        for filling, log in zip(self.fillings, logs):
            if (cause := _fault_of(filling, log, logs, carry)) is not None:
                causes.append(f"`{filling.list.name}` {cause}")
            entries = [] if filling.list.arrays is not None else log.entries
            for entry in entries:
                ys += _masked(entry.tensors, entry.mask, filling.use.is_used_in_part)
            form, last = (entries[-1].form, entries[-1].tensors) if entries else (None, [])
            kinds = (
                tuple([e.mask is not None for e in entries]),
                tuple([e.is_block for e in entries]),
            )
            carries = tuple([aliasing.sharing_of(tensor, carry).place for tensor in last])
            added.append((form, len(last), *kinds, carries))
        return ys, tuple(added)


def _are_equal(a: object, b: object) -> bool:
    return a is b or (isinstance(a, (str, torch.Size)) and type(a) is type(b) and a == b)


def _masked(tensors: list[Tensor], mask: Tensor | None, may_be_dropped: bool) -> list[Tensor]:
    tensors = [perhaps(tensor) for tensor in tensors] if may_be_dropped else tensors
    if mask is None:
        return tensors
    return [*[select(mask, None, tensor, torch.zeros_like(tensor)) for tensor in tensors], mask]


def _fault_of(filling: Filling, log: Log, logs: list[Log], carry: list[Tensor]) -> str | None:
    """How a stack of copies would differ from the plain loop's list."""
    if not filling.is_eager and any(entry.mask is not None for entry in log.entries):
        return "grows in a branch, and a graph cannot hold a length that depends on data"
    if any(aliasing.version_of(tensor) != version for tensor, version in log.versions):
        return "gets a tensor that the step then edits in place"
    if log.has_an_older_container:
        return "gets the same list, dict or object at every step; add a copy"
    for entry in log.entries:
        first = log.entries[0]
        if not are_same_forms(entry.form, first.form) or change_in(
            first.element(), entry.element()
        ):
            return "gets elements of different types or shapes"
        for tensor in entry.tensors:
            others = [t for own in logs for e in own.entries if e is not entry for t in e.tensors]
            sharing = aliasing.sharing_of(tensor, [*carry, *others])
            if sharing.is_edited or (sharing.is_shared and filling.use.sees_edits):
                return "gets a tensor that is later edited in place; add a clone"
            if filling.use.escapes and torch.is_grad_enabled() and requires_grad(tensor):
                return (
                    "is not only stacked or joined by cat, so its elements may be asked for their "
                    "gradients, which would have to flow through the later steps"
                )
    return None
