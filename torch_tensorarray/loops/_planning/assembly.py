"""Gives each value its place in a buffer, and writes the programs of one pass over the steps."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..._native import binding
from .hoisting import Phase, schedule
from .joint import Type
from .lowering import copy_call
from .tasks import Call, Ref, Task, Value

# A chunk's temporaries should stay in a core's cache. On a GPU, a chunk is one CUDA graph.
_CHUNK_BYTES = {"cpu": 2**19, "cuda": 2**28}
_MOST_CHUNK_STEPS = {"cpu": 1024, "cuda": 32}
_TILE_BYTES = 2**15


class Span(enum.Enum):
    """How many steps a buffer has room for."""

    ONE = enum.auto()
    CHUNK = enum.auto()
    LOOP = enum.auto()


@dataclass(eq=False)
class Buffer:
    type: Type
    span: Span
    is_carry: bool = False  # It has one more row: step t goes between rows t and t + 1.
    constant: Tensor | None = None

    def empty(self, steps: int) -> Tensor:
        return (
            self.type.empty() if self.span is Span.ONE else self.type.empty(steps + self.is_carry)
        )


@dataclass(eq=False)
class Pass:
    setup: Any  # A Program to run once.
    body: Any  # A Program to run for each chunk of steps.
    buffers: list[Buffer]
    carries: list[Buffer]
    written: set[Buffer]
    chunk_steps: int
    phases: list[Phase]


class Assembler:
    """Declare the pass's inputs and outputs, then call `finish`."""

    def __init__(self, tasks: list[Task], descends: bool) -> None:
        self.tasks, self.descends = list(tasks), descends
        self.made = {value for task in tasks for value in task.writes}
        self.homes: dict[Value, tuple[Buffer, int]] = {}  # The buffer, and a shift in steps.
        self.carries: list[Buffer] = []
        self.given: set[Value] = set()
        self.stepped: set[Value] = set()
        self.sums: set[Value] = set()
        self.recurrent: set[Value] = set()

    def fixed_input(self, value: Value, changes: bool = False) -> Buffer:
        """One for all steps. If it `changes`, they update it in place."""
        (self.sums if changes else self.given).add(value)
        return self.place(value, Buffer(value.type, Span.ONE))

    def stepped_input(self, value: Value, buffer: Buffer | None = None, shift: int = 0) -> Buffer:
        self.stepped.add(value)
        return self.place(value, buffer or Buffer(value.type, Span.LOOP), shift)

    def place(self, value: Value, buffer: Buffer, shift: int = 0) -> Buffer:
        self.homes[value] = buffer, shift
        return buffer

    def own_value(self, ref: Ref, varying: set[Value]) -> Value:
        """A value with no home yet that holds exactly `ref` at each step: its own, or a copy."""
        value = ref.value
        if ref.is_whole() and value in self.made and value in varying and value not in self.homes:
            return value
        copy = Ref.new(ref.type)
        self.tasks.append(
            Task(
                [copy_call(copy, ref)], [copy.value], "pointwise" if value in varying else "effect"
            )
        )
        return copy.value

    def carry(self, old: Value, new: Value, span: Span) -> Buffer:
        buffer = Buffer(old.type, span, is_carry=True)
        self.carries.append(buffer)
        self.recurrent.add(new)
        self.place(old, buffer, int(self.descends))
        return self.place(new, buffer, int(not self.descends))

    def finish(self, goes_on: Ref | None = None) -> Pass:
        plan = schedule(self.tasks, self.given, self.stepped, self.sums, self.recurrent)
        phases_of: dict[Value, set[int]] = {}
        for number, phase in enumerate([Phase(False, plan.setup), *plan.phases]):
            for ref in (ref for call in phase.calls for ref in call.refs()):
                phases_of.setdefault(ref.value, set()).add(number)
        for value, numbers in phases_of.items():
            if value not in self.homes:
                stays_in_a_step = (
                    len(numbers) == 1
                    and min(numbers) > 0
                    and plan.phases[min(numbers) - 1].per_step
                )
                is_one = value in plan.fixed or value.constant is not None or stays_in_a_step
                self.place(
                    value,
                    Buffer(value.type, Span.ONE if is_one else Span.CHUNK, constant=value.constant),
                )
        self.numbers = {
            b: n for n, b in enumerate(dict.fromkeys(b for b, _ in self.homes.values()))
        }

        body = self._program(plan.phases)
        body.descends = self.descends
        if goes_on is not None:
            body.goes_on = self._operand(goes_on)
        changed = [*self.sums, *(value for task in self.tasks for value in task.writes)]
        written = {self.homes[value][0] for value in changed if value in self.homes}
        setup = self._program([Phase(False, plan.setup)])
        return Pass(
            setup,
            body,
            list(self.numbers),
            self.carries,
            written,
            self._chunk_steps(plan.fixed),
            plan.phases,
        )

    def _chunk_steps(self, fixed: set[Value]) -> int:
        def size(buffers: Any) -> int:
            return sum(math.prod(b.type.shape) * b.type.dtype.itemsize for b in buffers)

        device = "cuda" if any(b.type.device.type != "cpu" for b in self.numbers) else "cpu"
        kept = size(b for b in self.numbers if b.span is Span.CHUNK)
        # Python sees Ctrl-C between chunks, so the other work of a step counts for something too.
        touched = size({b for v, (b, _) in self.homes.items() if v not in fixed})
        steps = _CHUNK_BYTES[device] // max(kept, touched // 64, 1)
        return max(4, min(steps, _MOST_CHUNK_STEPS[device]))

    def _operand(self, ref: Ref) -> Any:
        buffer, shift = self.homes[ref.value]
        stride = 0 if buffer.span is Span.ONE else ref.value.numel
        return binding.Operand(
            self.numbers[buffer],
            ref.offset + shift * stride,
            stride,
            buffer.span is Span.LOOP,
            ref.shape,
            ref.strides,
            ref.stretched,
            ref.is_any_size,
        )

    def _program(self, phases: list[Phase]) -> Any:
        program = binding.Program()
        for phase in phases:
            program.add_phase(phase.per_step)
            for run in fused_runs(phase.calls):
                if isinstance(run[0].target, str):
                    kernels = [(call.target, [self._operand(r) for r in call.args]) for call in run]
                    program.add_kernels(kernels, _tile_rows(run))
                else:
                    self._add_operator(program, run[0])
        return program

    def _add_operator(self, program: Any, call: Any) -> None:
        inputs = []

        def stand_in(ref: Ref) -> Tensor:
            inputs.append((torch.empty(0, device="cpu"), self._operand(ref)))
            return inputs[-1][0]

        args, kwargs = pytree.tree_map_only(Ref, stand_in, (tuple(call.args), call.kwargs))
        results = [None if ref is None else self._operand(ref) for ref in call.results]
        schema = call.target._schema
        program.add_operator(schema.name, schema.overload_name, args, kwargs, inputs, results)


def _is_elementwise_by_rows(call: Call) -> bool:
    return isinstance(call.target, str) and not call.target.startswith("matmul")


def _keeps_to_its_rows(ref: Ref) -> bool:
    """Whether row r of `ref` lies within the r-th of equal parts of its value."""
    (rows, columns), (row_stride, column_stride) = ref.shape, ref.strides
    return (
        rows * row_stride == ref.value.numel
        and ref.offset + (columns - 1) * column_stride < row_stride
    )


def fused_runs(calls: list[Call]) -> list[list[Call]]:
    """Groups neighbours that can run tile by tile, as `FusedKernels` in csrc/loop/program.h."""

    def extends(run: list[Call], call: Call) -> bool:
        if not (_is_elementwise_by_rows(run[0]) and _is_elementwise_by_rows(call)):
            return False
        shared = [
            (ref, other.args[0])
            for ref in call.args
            for other in run
            if other.args[0].value is ref.value
        ]
        rows = call.args[0].shape[0]
        return rows == run[0].args[0].shape[0] and (
            rows == 1 or all(_keeps_to_its_rows(r) for pair in shared for r in pair)
        )

    runs: list[list[Call]] = []
    for call in calls:
        if runs and extends(runs[-1], call):
            runs[-1].append(call)
        else:
            runs.append([call])
    return runs


def _tile_rows(run: list[Call]) -> int:
    if len(run) == 1:
        return 2**62
    # A result is mostly used by the next few calls, so a few rows of the widest must fit.
    return max(1, _TILE_BYTES // (16 * max(ref.shape[1] for call in run for ref in call.args)))
