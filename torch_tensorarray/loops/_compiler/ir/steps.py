"""A loop between lowering and scheduling: one step forward and one backward, as lists of tasks."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import torch

from .instructions import Body
from .interface import Block, Inputs, Outputs, Signature
from .sizes import Formula, Symbol, most
from .values import Buffer, Type, View

# Up to here, a copy costs less than what the tasks lose by being tied to their order.
_MOST_BYTES_TO_COPY = 512


def is_worth_updating_in_place(carry: Type) -> bool:
    return most(carry.nbytes) > _MOST_BYTES_TO_COPY


@dataclass(eq=False)
class Task:
    """The instructions for one operator of the step, which move together."""

    instructions: Body
    writes: list[Buffer]  # The values that it makes, or the sum that it adds to.
    has_effect: bool = False  # Then it runs at every step, in order, even if nothing uses it.
    follows: Sequence[Buffer] = ()  # It counts as reading these too.
    # The values that it makes by copying another one and editing that, each with the other one.
    updates: dict[Buffer, Buffer] = field(default_factory=dict)
    is_drawn_anew: bool = False  # Then its results differ at each step, though it reads nothing.

    @cached_property
    def reads(self) -> list[Buffer]:
        """Also the arrays that it edits."""
        used = dict.fromkeys(view.buffer for i in self.instructions for view in i.views())
        sources = [symbol.source.buffer for symbol in self.step_symbols]
        own = set(self.writes)
        return [buffer for buffer in (*used, *sources, *self.follows) if buffer not in own]

    @cached_property
    def step_symbols(self) -> list[Symbol]:
        found = set().union(*(instruction.step_symbols() for instruction in self.instructions))
        return sorted(found, key=lambda symbol: symbol.serial)

    @property
    def stays_in_the_step(self) -> bool:
        return self.has_effect or bool(self.step_symbols)


def with_inputs(tasks: Sequence[Task], is_chosen: Callable[[Task], bool]) -> list[Task]:
    """The chosen ones of `tasks`, and those whose results they use."""
    found: list[Task] = []
    wanted: set[Buffer] = set()
    for task in reversed(tasks):
        if is_chosen(task) or not wanted.isdisjoint(task.writes):
            found.append(task)
            wanted.update(task.reads)
    return found[::-1]


def with_users(tasks: Sequence[Task], is_chosen: Callable[[Task], bool]) -> list[Task]:
    """The chosen ones of `tasks`, and those that use their results."""
    found: list[Task] = []
    made: set[Buffer] = set()
    for task in tasks:
        if is_chosen(task) or not made.isdisjoint(task.reads):
            found.append(task)
            made.update(task.writes)
    return found


class Carry(NamedTuple):
    old: Buffer
    new: View

    def is_mostly_kept(self, tasks: Sequence[Task]) -> bool:
        """Whether it is large, and a step of these tasks changes at most some parts of it."""
        is_edited = any(self.old in task.updates.values() for task in tasks)
        return is_worth_updating_in_place(self.old.type) and (is_edited or self.is_idle)

    @property
    def is_idle(self) -> bool:
        return self.new == self.old.view


class Flag(NamedTuple):
    """One more carry of a backward step: whether an incoming gradient is there, or only zeros."""

    carry: Carry
    at_first: bool
    place: int  # Among the loop's carries and `ys`.


@dataclass
class ForwardStep:
    tasks: list[Task]
    carries: list[Carry]
    xs: list[Buffer]
    closure: list[Buffer]
    blocks: list[Block]
    ys: list[View]


class Span(enum.Enum):
    """How often a value is saved."""

    ONCE = enum.auto()
    EACH_STEP = enum.auto()
    CARRY = enum.auto()  # Before each step, and after the last one.


class Saved(NamedTuple):
    value: Buffer
    span: Span
    following: Buffer | None = None  # For a carry: the value that is its next row, if one is.

    def type(self, steps: int | Symbol) -> Type:
        rows = steps if isinstance(steps, int) else steps.size
        if self.span is Span.ONCE:
            return self.value.type
        return self.value.type.stacked(rows + 1 if self.span is Span.CARRY else rows)


@dataclass(eq=False)
class BackwardStep:
    """For one choice of the outputs that have gradients. None marks what is not needed."""

    present: tuple[bool, ...]  # Whether each carry and each `y` has a gradient.
    tasks: list[Task]
    carries: list[Carry | None]  # From the gradient of the new carry to that of the old one.
    y_gradients: list[Buffer | None]
    x_gradients: list[View | None]
    gradient_blocks: list[Buffer | None]
    zeros: list[Buffer]  # The values that no gradient reaches.
    sums: list[Buffer]
    finish: list[Task]  # After the last step, from the sums to `closure_gradients`.
    closure_gradients: list[View | None]
    # For each of the loop's flat inputs.
    has_gradient: list[bool]
    reads: list[bool]
    is_reached: list[bool]  # For each carry: whether its gradient may be other than zero.
    flags: list[Flag]


@dataclass(eq=False)
class LoweredLoop:
    signature: Signature
    forward: ForwardStep
    saved: list[Saved] | None  # None if nothing has a gradient.
    # Takes whether each carry and each `y` has a gradient, and optionally the places of those whose
    # gradients may be mere zeros. An outer loop then says at each of its steps whether they are.
    backward: Callable[..., BackwardStep] | None
    random_states: dict[torch.device, Type]  # Of the generators that it may draw from.
    takes_a_generator: bool  # Whether it draws, and only from one that it can be given, on the CPU.
    saved_by_autograd: list[bool]  # For each flat input: whether the plain loop would save it.
    independences: set[tuple[int, int]]  # For the gradients that the step takes itself.
    # The types of the whole loop's tensors. The control's is that of a scan: no other loop's is a
    # tensor that a whole program is given.
    inputs: Inputs
    outputs: Outputs
    # The length, each array's size, and the run-time sizes. Each is the first size of a flat input.
    symbols: dict[Symbol, int]
    quotients: dict[Symbol, Formula]  # Of those, in the order in which they build on each other.

    @cached_property
    def input_types(self) -> list[Type]:
        return self.inputs.flat()

    @cached_property
    def output_types(self) -> list[Type]:
        return self.outputs.flat()

    @cached_property
    def users_types(self) -> list[Type]:
        """Of the outputs that are not just kept for backward."""
        return self.outputs._replace(residuals=[]).flat()

    def result_types(self, step: BackwardStep | None) -> list[Type]:
        """Of the backward pass of that step, or without one of the forward pass."""
        return (
            self.output_types
            if step is None
            else list(compress(self.input_types, step.has_gradient))
        )
