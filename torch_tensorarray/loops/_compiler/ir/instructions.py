"""What a program does. A body is a list of instructions, and a region holds bodies of its own."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...._torch.dispatch import OpOverload
from ...._torch.pytree import tree_leaves, tree_map_only
from ..._errors import Lines
from .operators import Op
from .sizes import Formula, Quotient, Size, Symbol, step_symbols_in
from .values import Buffer, Shape, View

Change = Callable[[View], View]


class Instruction:
    def reads(self) -> list[View]:
        raise NotImplementedError

    def writes(self) -> list[View]:
        raise NotImplementedError

    def with_views(self, change: Change) -> Any:
        """A copy in which every view is changed. A region has none."""
        raise NotImplementedError

    def views(self) -> list[View]:
        return [*self.writes(), *self.reads()]

    def step_symbols(self) -> set[Symbol]:
        return set().union(*(view.step_symbols for view in self.views()))


Body = list[Instruction]


class Fault(NamedTuple):
    """What a failed check means."""

    text: str  # For a GPU, which can only assert. It is ours, and never the user's.
    raise_error: Callable[..., Any]  # Takes the symbols' values, and what the check saw.
    lines: Lines = ()


@dataclass(eq=False)
class Map(Instruction):
    """`result = op(*operands)` for each element. All the views have one shape.

    With `combine`, elements of the result that share memory, by a stride of 0, are combined. That
    is a reduction. If it `accumulates`, so is what the result held before.

    GATHER takes (source, index), and reads `index * scale` elements further on in the source.
    SCATTER takes (value, index), and writes that much further on in the result. A negative index
    reads zero, and writes nothing. CHECK takes (is_fine, value, *details), and gives the value.
    """

    op: Op
    result: View
    operands: tuple[View, ...]
    combine: Op | None = None
    accumulates: bool = False
    scale: Size = 1
    fault: Fault | None = None

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def is_reduction(self) -> bool:
        return self.combine is not None and self.op is not Op.SCATTER

    @property
    def indirect(self) -> View | None:
        """The view that an index moves."""
        return {Op.GATHER: self.operands[0], Op.SCATTER: self.result}.get(self.op)

    def reduced_dims(self) -> list[int]:
        strides = self.result.strides if self.is_reduction else ()
        return [dim for dim, stride in enumerate(strides) if stride == 0 and self.shape[dim] != 1]

    def reads(self) -> list[View]:
        return list(self.operands)

    def writes(self) -> list[View]:
        return [self.result]

    def step_symbols(self) -> set[Symbol]:
        return super().step_symbols() | step_symbols_in(self.scale)

    def with_views(self, change: Change) -> "Map":
        return replace(self, result=change(self.result), operands=tuple(map(change, self.operands)))


@dataclass(eq=False)
class Nest(Instruction):
    """Maps of one shape in one nest of loops. Each element goes through them all in turn."""

    maps: list[Map]
    in_registers: frozenset[Buffer] = frozenset()  # These never reach memory.

    @property
    def shape(self) -> Shape:
        return self.maps[0].shape

    def reads(self) -> list[View]:
        return [v for map in self.maps for v in map.operands if v.buffer not in self.in_registers]

    def step_symbols(self) -> set[Symbol]:
        return set().union(*(map.step_symbols() for map in self.maps))

    def writes(self) -> list[View]:
        return [map.result for map in self.maps if map.result.buffer not in self.in_registers]

    def with_views(self, change: Change) -> "Nest":
        return Nest([map.with_views(change) for map in self.maps], self.in_registers)


@dataclass(eq=False)
class Matmul(Instruction):
    """`result = a @ b + addend`, for a batch of matrices. The addend may be the result."""

    result: View
    a: View
    b: View
    addend: View | None
    is_compiled: bool  # Otherwise it is left to ATen.

    def reads(self) -> list[View]:
        return [self.a, self.b] if self.addend is None else [self.a, self.b, self.addend]

    def writes(self) -> list[View]:
        return [self.result]

    def with_views(self, change: Change) -> "Matmul":
        addend = self.addend and change(self.addend)
        return Matmul(change(self.result), change(self.a), change(self.b), addend, self.is_compiled)


class Algorithm(enum.Enum):
    """The functions of linalg.h, sequences.h and selection.h in csrc/prelude."""

    LU_FACTOR = enum.auto()
    LU_SOLVE = enum.auto()
    CHOLESKY = enum.auto()
    SOLVE_TRIANGULAR = enum.auto()
    RUNNING_SUM = enum.auto()
    RUNNING_PRODUCT = enum.auto()
    SORT = enum.auto()
    SEARCH = enum.auto()
    SELECT = enum.auto()


@dataclass(eq=False)
class Linalg(Instruction):
    """An algorithm for each item of a batch. The views are contiguous after their first size."""

    algorithm: Algorithm
    parameters: tuple[int, ...]  # Those of its template. For a matrix, its size comes first.
    results: tuple[View, ...]
    operands: tuple[View, ...]
    lengths: tuple[Size, ...] = ()  # For an algorithm on rows, which takes them at run time.

    def reads(self) -> list[View]:
        return list(self.operands)

    def writes(self) -> list[View]:
        return list(self.results)

    def with_views(self, change: Change) -> "Linalg":
        results, operands = (tuple(map(change, views)) for views in (self.results, self.operands))
        return replace(self, results=results, operands=operands)


def views_in(tree: object) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]


@dataclass(eq=False)
class AtenCall(Instruction):
    """Any operator of torch's, with views for its tensors."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    edits: list[View] = field(default_factory=list)  # The arguments that it writes to.
    results: list[View | None] = field(default_factory=list)  # Where to copy what it returns.
    has_effect: bool = False  # Such calls stay in their order.
    lines: Lines = ()  # For its errors.

    def reads(self) -> list[View]:
        return [view for view in views_in((self.args, self.kwargs)) if view not in self.edits]

    def writes(self) -> list[View]:
        return [*self.edits, *filter(None, self.results)]

    def step_symbols(self) -> set[Symbol]:
        return super().step_symbols() | step_symbols_in(*tree_leaves((self.args, self.kwargs)))

    def with_views(self, change: Change) -> "AtenCall":
        parts: Any = tree_map_only(View, change, (self.args, self.kwargs, self.edits, self.results))
        return AtenCall(self.op, *parts, self.has_effect, self.lines)  # type: ignore[call-arg]


@dataclass(eq=False)
class InnerLoop(Instruction):
    """A pass of another loop, on contiguous views. Scheduling puts its regions in its place."""

    loop: Any  # A `LoweredLoop`.
    backward: Any  # A `BackwardStep`, or None for the forward pass.
    operands: list[View | None]
    results: list[View]
    flags: dict[int, View] = field(default_factory=dict)  # First values, by each flag's place.

    def reads(self) -> list[View]:
        return views_in((self.operands, self.flags))

    def writes(self) -> list[View]:
        return self.results

    def with_views(self, change: Change) -> "InnerLoop":
        parts = tree_map_only(View, change, (self.operands, self.results, self.flags))
        return InnerLoop(self.loop, self.backward, *parts)


@dataclass(eq=False)
class Window(Instruction):
    """Makes `window` stand for some rows of `source`, which are copied unless contiguous."""

    window: Buffer
    source: Buffer
    first: Size
    count: Size

    def reads(self) -> list[View]:
        return [self.source.view]

    def writes(self) -> list[View]:
        return [self.window.view]


@dataclass(eq=False)
class Region(Instruction):
    body: Body

    def bodies(self) -> list[Body]:
        return [self.body]

    def step_symbols(self) -> set[Symbol]:
        return set().union(*(i.step_symbols() for body in self.bodies() for i in body))

    def own_reads(self) -> list[View]:
        """What decides how the bodies run."""
        return []

    def with_bodies(self, change: Callable[[Body], Body]) -> Any:
        return replace(self, body=change(self.body))

    def reads(self) -> list[View]:
        return [*self.own_reads(), *(v for b in self.bodies() for i in b for v in i.reads())]

    def writes(self) -> list[View]:
        return [view for body in self.bodies() for i in body for view in i.writes()]


@dataclass(eq=False)
class Loop(Region):
    """Goes through `total` steps, `stride` at a time. A turn has `count` of them from `first`."""

    first: Symbol
    total: Size
    descends: bool = False
    stride: Size = 1
    count: Symbol | None = None


@dataclass(eq=False)
class Tiles(Region):
    """Runs the body for `total` independent rows, `size` at a time, in any order or on threads."""

    first: Symbol
    total: Size
    size: int
    count: Symbol | None  # How many rows this tile has, if the last one has fewer.
    locals: list[Buffer]  # Each tile has its own.


@dataclass(eq=False)
class While(Region):
    goes_on: View

    def own_reads(self) -> list[View]:
        return [self.goes_on]


@dataclass(eq=False)
class Branch(Region):
    """Runs the body unless the condition, a bool or a size, is zero."""

    condition: View
    otherwise: Body

    def bodies(self) -> list[Body]:
        return [self.body, self.otherwise]

    def own_reads(self) -> list[View]:
        return [self.condition]

    def with_bodies(self, change: Callable[[Body], Body]) -> "Branch":
        return Branch(change(self.body), self.condition, change(self.otherwise))


@dataclass(eq=False)
class Let(Region):
    """Gives the symbol an element's value, and memory to the buffers whose sizes depend on it."""

    symbol: Symbol
    source: View
    allocations: list[Buffer]

    def own_reads(self) -> list[View]:
        return [self.source]


@dataclass(eq=False)
class Redraw(Region):
    """Runs the body with a device's generator in an earlier state, and then puts it back."""

    device: torch.device
    state: View

    def own_reads(self) -> list[View]:
        return [self.state]


class HostCode(NamedTuple):
    library: Any  # A `binding.KernelLibrary`.
    name: str


class DeviceCode(NamedTuple):
    kernel: Any  # A `binding.LoadedKernel`.


@dataclass(eq=False)
class Kernel(Region):
    """A body that is one generated function. The target fills in the rest when it compiles it."""

    device: torch.device
    buffers: list[Buffer] = field(default_factory=list)  # Its arguments.
    symbols: list[Symbol] = field(default_factory=list)
    code: HostCode | DeviceCode | None = None


def walk(body: Iterable[Instruction], into_kernels: bool = True) -> Iterator[Instruction]:
    """Each instruction, and after a region those within it."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, Region) and (into_kernels or type(instruction) is not Kernel):
            for inner in instruction.bodies():
                yield from walk(inner, into_kernels)


def own_views(instruction: Instruction) -> list[View]:
    """Without those of the instructions within it."""
    return instruction.own_reads() if isinstance(instruction, Region) else instruction.views()


@dataclass(eq=False)
class Program:
    """One pass over the steps. A run gives it the operands, and the values of the symbols."""

    operands: list[Buffer | None]  # Its operator's tensors. None is unused.
    results: list[Buffer]
    symbols: list[Symbol]
    derived: dict[Symbol, Formula]  # Each follows from those, and from the earlier ones here.
    body: Body
    faults: list[Fault]  # By the numbers that its kernels report.
    shared: dict[Buffer, Buffer]  # The temporaries that take over another one's memory.
    private: set[Buffer]  # Those that only one kernel uses.
    layouts: list[Any]  # For each residual: its `Rows`, if it has them innermost.
    executable: Any = None  # The runtime keeps here what it has loaded.

    def quotients(self) -> dict[Symbol, Quotient]:
        """In a frozen function, these are all of `derived`."""
        return {s: own for s, own in self.derived.items() if isinstance(own, Quotient)}
