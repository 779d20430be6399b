"""Decides how a step gets its item, and the rows that it reads at its counter."""

from typing import Any, NamedTuple

from torch import Tensor

from ...._torch.sizes import statically_known_true
from ..._trees import Tree
from ..site import RowUse
from . import items
from .forms import Block
from .items import Lane, Lanes, is_a_plain_tensor
from .rows import Rows
from .stacking import block_of


class Source(NamedTuple):
    """For one part of the item, or one such row."""

    # None for a row of `xs`, and 0 for a counter that nothing reads. Others have a position.
    stride: int | None
    form: Tree  # Of a row of `xs`.
    size: int  # How many of the `xs` it takes.
    table: Block | None  # What the position is an index of, if anything.


def _holds(condition: bool) -> bool:
    return condition is True or (condition is not False and statically_known_true(condition))


def _tensors_in(elements: Any) -> list[Tensor]:
    """For elements that are alike."""
    if type(elements[0]) is tuple:
        return [tensor for column in zip(*elements) for tensor in _tensors_in(column)]
    return list(elements) if isinstance(elements[0], Tensor) else []


def _shape_of(lanes: Lanes, first: int) -> Any:
    if isinstance(lanes, Lane):
        return first
    shapes = []
    for part in lanes:
        shapes.append(_shape_of(part, first))
        first += len(items.flat(part))
    return tuple(shapes)


class Sources:
    """For the `count` items after the first `taken`. A loop that can stop has no `xs`.

    `changed` has the containers whose items the step assigns, which a copy would miss.
    """

    def __init__(
        self, taken: int, count: Any, can_stop: bool, changed: list[object], is_eager: bool
    ) -> None:
        self.is_eager = is_eager
        self.taken, self.count, self.can_stop, self.changed = taken, count, can_stop, changed
        self.sources: list[Source] = []
        self.positions: list[Any] = []
        self.xs: list[Tensor] = []
        self.copied: list[Tensor] = []  # What the `xs` and tables are copies of.
        self.tables: list[Tensor] = []  # Those that are copies.
        self.item: Any = None  # Its shape: the number of a source, or a tuple of shapes.
        self.rows: dict[int, int] = {}  # The source for each `RowUse` that has one.

    def _rows_for(self, tensor: Tensor, first: int, stride: int) -> Tensor:
        """A slice's backward costs all of the tensor, so none is taken without need."""
        count, distance = self.count, abs(stride)
        if not (distance == 1 and _holds(count == tensor.shape[0])):
            lowest = first if stride > 0 else first + stride * (count - 1)
            tensor = tensor[lowest : lowest + distance * (count - 1) + 1 : distance]
        return tensor if stride > 0 else tensor.flip(0)

    def _add(self, lane: Lane) -> bool:
        source, first, block = lane.source, lane.first + lane.stride * self.taken, None
        if source is not None:
            is_in_use = isinstance(source, Rows) and source.in_step is not None
            if is_in_use or any(source is container for container in self.changed):
                return False
            if (block := block_of(source.movedim(lane.dim, 0) if lane.dim else source)) is None:
                return False
            self.copied += _tensors_in(source) if type(source) in (list, tuple) else []
        # A graph cannot check that the step does not edit what has been flipped.
        is_picked = self.can_stop or (lane.stride < 0 and not self.is_eager)
        if block is None or is_picked:
            self.sources.append(Source(lane.stride, None, 0, block))
            self.tables += [] if block is None or isinstance(source, Tensor) else block.stacked
            self.positions.append(first)
        else:
            self.sources.append(Source(None, block.form, len(block.stacked), None))
            self.copied += [source] if lane.stride < 0 and isinstance(source, Tensor) else []
            self.xs += [self._rows_for(tensor, first, lane.stride) for tensor in block.stacked]
        return True

    def add_item(self, lanes: Lanes) -> bool:
        """Whether its parts are steps."""
        self.item = _shape_of(lanes, 0)
        return all([self._add(lane) for lane in items.flat(lanes)])  # noqa: C419

    def add_row(self, number: int, use: RowUse, source: Any, counter: Lane) -> None:
        """As `xs`, the compiler can work on such rows for many steps at once."""
        if is_a_plain_tensor(source) and -source.dim() <= use.dim < source.dim():
            size = source.shape[use.dim]
        elif type(source) in (list, tuple) and use.dim == 0 and not use.has_more:
            size = len(source)
        else:
            return
        lane = Lane(source, self.count, counter.first + use.offset, counter.stride, use.dim)
        first = lane.first + lane.stride * self.taken
        last = first + lane.stride * (self.count - 1)
        lowest, highest = (first, last) if lane.stride > 0 else (last, first)
        if _holds(lowest >= 0) and _holds(highest < size) and self._add(lane):
            self.rows[number] = len(self.sources) - 1

    def drop_counter(self) -> None:
        self.sources[0], self.positions = Source(0, None, 0, None), self.positions[1:]


def counter_among(lanes: Lanes) -> Lane | None:
    """The lane of a `range`, or that of `enumerate`."""
    lane: Any = lanes if isinstance(lanes, Lane) else lanes[0]
    is_one = (
        isinstance(lane, Lane) and lane.source is None and (lane is lanes or lane.length is None)
    )
    return lane if is_one and not isinstance(lane.first, Tensor) else None
