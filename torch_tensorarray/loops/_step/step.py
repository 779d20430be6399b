"""The value that stands between capture and everything after it."""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._torch.sizes import statically_known_true
from .groups import Groups, Tensors
from .numbers import SizeNames
from .slopes import Slopes

_Part = TypeVar("_Part")
Function = Callable[[Tensors, Tensors, Sequence[Any]], tuple[Tensors, Tensors]]


class Repeat(enum.Enum):
    """What says how many steps there are."""

    COUNT = enum.auto()  # The first size of the loop's control tensor.
    WHILE = enum.auto()  # The first carry says whether to go on, and the second counts the steps.
    IF = enum.auto()  # The control is a bool, and there is one step if it is true.


class Steps(NamedTuple):
    """How many a loop has taken. A graph may know only that there are some."""

    exactly: int | None
    least: int = 0

    @staticmethod
    def of(repeat: Repeat, control: Tensor, taken: Tensor | None) -> "Steps":
        """`taken` is the count of a while_loop, if it is real."""
        if repeat is not Repeat.COUNT:
            return Steps(None if taken is None or repeat is Repeat.IF else int(taken))
        if isinstance(length := control.shape[0], int):
            return Steps(length)
        return Steps(None, sum(statically_known_true(length >= n) for n in (1, 2)))


class Effects(NamedTuple):
    """What a step does besides computing, as far as a rule has to know."""

    obstacle: str | None = None  # What only a plan's own backward can follow, such as a hook.
    orders: float = (
        math.inf
    )  # How often it can be differentiated. An autograd.Function allows once.
    has_own_derivatives: bool = False  # From a Function or a hook. Export keeps only the operators.
    has_slices: bool = False  # Of an array. Their lengths vary from step to step.
    has_inner_loops: bool = False
    turns_gradients_on: bool = False
    branching_ys: int | None = None  # How many `ys` it has, if it has Python's branches on data.
    # Planning finds these two, so only a pure step has them.
    generators: tuple[torch.device, ...] = ()  # Those from which it may draw random numbers.
    mutated: tuple[int, ...] = ()  # The places of the carries that it changes in place.


@dataclass(frozen=True, eq=False)
class Step:
    """`function(carries, xs, closure)` returns the new carries and the `ys`.

    A *captured* step is as the user wrote it: its closure may hold numbers, and tensors that it
    mutates. Its carries end with a flow for each array. Each of its plans has a *pure* step, which
    takes only tensors and leaves them alone. The rules make other pure steps of that one.
    """

    function: Function
    repeat: Repeat
    effects: Effects
    # Which sizes of a captured step may vary between calls, and which of its arrays' elements'.
    sizes: Groups[SizeNames] | None = None
    element_sizes: tuple[SizeNames, ...] = ()
    is_native: bool = True  # False once its generated code has failed to build.
    descends: bool = False  # Whether it takes the rows of `xs` from the last to the first.

    # The rest is for pure steps.
    sums: tuple[int, ...] = ()  # The carries that are only added to, whose history nothing needs.
    # A mutation cannot give its tensor a batch, so under vmap these carries start with one.
    mutated_tangents: tuple[int, ...] = ()
    slopes: Slopes | None = None  # None if no steps at its ends have to run apart.

    # Its plans, and the steps that rules have made of it. They live as long as it does.
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_pure(self) -> bool:
        return self.sizes is None

    def in_its_order(self, parts: Iterable[_Part]) -> list[_Part]:
        """From the order of rows to that of steps, or back."""
        return list(parts)[:: -1 if self.descends else 1]

    def without_sums(self, carries: Tensors) -> Tensors:
        return [carry for n, carry in enumerate(carries) if n not in self.sums]
