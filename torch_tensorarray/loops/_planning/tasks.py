"""The form of a step between its graph and its program: calls on strided references."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import OpOverload, tree_leaves
from .joint import Type

# The kernels that combine each row into one number: how, and from what.
REDUCTIONS = {"sum": ("add", 0.0), "amax": ("maximum", -math.inf)}
COLUMN_REDUCTIONS = {name: f"{name}_columns" for name in REDUCTIONS}  # Only the CPU has these.


@dataclass(eq=False)
class Value:
    """Contiguous memory for one result of one step."""

    type: Type
    constant: Tensor | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.type.shape)

    @property
    def number(self) -> float | None:
        """Its one element, if that is known now."""
        is_known = self.constant is not None and self.constant.is_cpu and self.numel == 1
        return self.constant.item() if is_known else None  # type: ignore[union-attr]


@dataclass(frozen=True)
class Ref:
    """A view of a value. In a call for all steps at once, `stretched` is their dimension."""

    value: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    stretched: int = -1
    is_any_size: bool = False

    @staticmethod
    def new(type: Type, constant: Tensor | None = None) -> "Ref":
        strides = tuple(math.prod(type.shape[d + 1 :]) for d in range(len(type.shape)))
        return Ref(Value(type._replace(needs_grad=False), constant), type.shape, strides)

    @staticmethod
    def any_size(type: Type) -> "Ref":
        """A buffer just as a run gives it. An array's size is no part of a plan."""
        return Ref(Value(type._replace(shape=(0,), needs_grad=False)), (0,), (1,), is_any_size=True)

    @property
    def type(self) -> Type:
        return self.value.type._replace(shape=self.shape)

    def meta(self) -> Tensor:
        """A tensor with this layout and no memory."""
        base = torch.empty(self.value.numel, dtype=self.type.dtype, device="meta")
        return base.as_strided(self.shape, self.strides, self.offset)

    def like(self, meta: Tensor) -> "Ref":
        """The same value, with the layout of a view of `meta()`."""
        return replace(
            self, shape=tuple(meta.shape), strides=meta.stride(), offset=int(meta.storage_offset())
        )

    def expand(self, shape: Sequence[int]) -> "Ref":
        return self.like(self.meta().expand(shape))

    def is_contiguous(self) -> bool:
        return self.meta().is_contiguous()

    def is_whole(self) -> bool:
        """Whether it covers its value, in order."""
        return self.is_contiguous() and math.prod(self.shape) == self.value.numel

    def merged(self, *starts: int) -> "Ref | None":
        """With new dimensions that begin at 0 and at `starts`, if strides can express that."""
        shape = [math.prod(self.shape[a:b]) for a, b in pairwise([0, *starts, None])]
        try:
            view = self.like(self.meta().view(shape))
        except RuntimeError:
            return None
        return replace(view, strides=(*view.strides[:-1], 1)) if shape[-1] == 1 else view


@dataclass(eq=False)
class Call:
    """One of our kernels by name, with its result first, or an ATen operator."""

    target: str | OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Sequence[Ref | None] = ()  # Where to copy what an operator returns.

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.target, str)

    @property
    def kernel(self) -> str:
        """The kernel's name without its types. Empty for an operator."""
        return str(self.target).partition(":")[0] if self.is_kernel else ""

    @property
    def is_matmul(self) -> bool:
        return self.kernel == "matmul"

    @property
    def is_elementwise(self) -> bool:
        others = ("matmul", *REDUCTIONS, *COLUMN_REDUCTIONS.values())
        return self.is_kernel and self.kernel not in others

    @property
    def device(self) -> torch.device:
        """Where a kernel runs."""
        return self.args[0].type.device

    def refs(self) -> list[Ref]:
        leaves = tree_leaves((list(self.args), self.kwargs, list(self.results)))
        return [leaf for leaf in leaves if isinstance(leaf, Ref)]


@dataclass(eq=False)
class Task:
    """The calls for one node of the graph, which move together."""

    calls: list[Call]
    writes: list[Value]
    # "pointwise", "embedding", "matmul", "matmul_sum" and "sum" can take all steps in one call. An
    # "effect" must run at every step, in order.
    kind: str = "other"

    def reads(self) -> list[Value]:
        return [r.value for call in self.calls for r in call.refs() if r.value not in self.writes]


def with_inputs(tasks: list[Task], is_chosen: Callable[[Task], bool]) -> list[Task]:
    """The chosen ones of `tasks`, and those whose results they use."""
    found: list[Task] = []
    wanted: set[Value] = set()
    for task in reversed(tasks):
        if is_chosen(task) or not wanted.isdisjoint(task.writes):
            found.insert(0, task)
            wanted.update(task.reads())
    return found


def with_users(tasks: list[Task], is_chosen: Callable[[Task], bool]) -> list[Task]:
    """The chosen ones of `tasks`, and those that use their results."""
    found: list[Task] = []
    made: set[Value] = set()
    for task in tasks:
        if is_chosen(task) or not made.isdisjoint(task.reads()):
            found.append(task)
            made.update(task.writes)
    return found
