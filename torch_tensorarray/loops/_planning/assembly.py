"""Gives each value its place in a buffer, and writes the programs of one pass over the steps."""

import enum
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._native import binding, nvrtc
from ..._torch_private import schema_of, tree_map_only
from .cuda_launch import find_launch
from .cuda_source import Home, write_kernel
from .fusion import fused_runs, has_independent_rows, scratch_slots, tile_rows
from .hoisting import Phase, schedule
from .joint import Type
from .lowering import copy_call
from .tasks import Call, Ref, Task, Value

# The most bytes and steps in a chunk, whose temporaries should stay in the cache. Where a GPU needs
# launches for each step, a chunk is one CUDA graph.
_CPU_CHUNK = 2**19, 1024
_GPU_CHUNK = 2**25, 1024
_GRAPH_CHUNK = 2**28, 32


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
        rows = steps + 1 if self.is_carry else steps
        return self.type.empty() if self.span is Span.ONE else self.type.empty(rows)


@dataclass(eq=False)
class Pass:
    setup: Any  # A Program to run once.
    body: Any  # A Program to run for each chunk of steps.
    buffers: list[Buffer]
    carries: list[Buffer]
    written: set[Buffer]
    chunks: Any  # Chunks, in csrc/loop/chunks.h.
    phases: list[Phase]
    has_calls_per_step: bool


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

    def stepped_input(self, value: Value) -> Buffer:
        self.stepped.add(value)
        return self.place(value, Buffer(value.type, Span.LOOP))

    def saved_input(self, value: Value, buffer: Buffer, shift: int) -> None:
        """Where another pass has left it."""
        (self.given if buffer.span is Span.ONE else self.stepped).add(value)
        self.place(value, buffer, shift)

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

    def values_in(self, buffer: Buffer) -> set[Value]:
        return {value for value, home in self.homes.items() if home[0] is buffer}

    def finish(self, goes_on: Ref | None = None) -> Pass:
        plan = schedule(self.tasks, self.given, self.stepped, self.sums, self.recurrent)
        phases_of: dict[Value, set[int]] = {}
        self.uses: Counter[Value] = Counter()  # Of the values that no caller sees.
        for number, phase in enumerate([Phase(False, plan.setup), *plan.phases]):
            for ref in (ref for call in phase.calls for ref in call.refs()):
                phases_of.setdefault(ref.value, set()).add(number)
                self.uses[ref.value] += ref.value not in self.homes
        self._share_scratch(plan.phases)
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

        body, has_calls_per_step = self._program(plan.phases, stops=goes_on is not None)
        body.descends = self.descends
        if goes_on is not None:
            body.goes_on = self._operand(goes_on)
        changed = [*self.sums, *(value for task in self.tasks for value in task.writes)]
        written = {self.homes[value][0] for value in changed if value in self.homes}
        setup, _ = self._program([Phase(False, plan.setup)])
        chunks = binding.Chunks(
            self._chunk_steps(plan.fixed, has_calls_per_step),
            [number for buffer, number in self.numbers.items() if buffer.span is Span.LOOP],
            [self.numbers[buffer] for buffer in self.carries],
        )
        return Pass(
            setup,
            body,
            list(self.numbers),
            self.carries,
            written,
            chunks,
            plan.phases,
            has_calls_per_step,
        )

    def _share_scratch(self, phases: list[Phase]) -> None:
        buffers: dict[Hashable, Buffer] = {}
        for run in (run for phase in phases if phase.per_step for run in fused_runs(phase.calls)):
            if run[0].is_kernel and run[0].device.type == "cpu":
                for value, slot in scratch_slots(run, self.uses).items():
                    self.place(value, buffers.setdefault(slot, Buffer(value.type, Span.ONE)))

    def _chunk_steps(self, fixed: set[Value], has_calls_per_step: bool) -> int:
        def size(buffers: Any) -> int:
            return sum(math.prod(b.type.shape) * b.type.dtype.itemsize for b in buffers)

        most_bytes, most_steps = _CPU_CHUNK
        if any(b.type.device.type != "cpu" for b in self.numbers):
            most_bytes, most_steps = _GRAPH_CHUNK if has_calls_per_step else _GPU_CHUNK
        kept = size(b for b in self.numbers if b.span is Span.CHUNK)
        # Python sees Ctrl-C between chunks, so the other work of a step counts for something too.
        touched = size({b for v, (b, _) in self.homes.items() if v not in fixed})
        return max(4, min(most_bytes // max(kept, touched // 64, 1), most_steps))

    def _step_stride(self, value: Value) -> int:
        return 0 if self.homes[value][0].span is Span.ONE else value.numel

    def _operand(self, ref: Ref) -> Any:
        buffer, shift = self.homes[ref.value]
        stride = self._step_stride(ref.value)
        return binding.Operand(
            self.numbers[buffer],
            ref.offset + shift * stride,
            stride,
            ref.shape,
            ref.strides,
            ref.stretched,
            ref.is_any_size,
        )

    def _program(self, phases: list[Phase], stops: bool = False) -> tuple[Any, bool]:
        """Also returns whether it makes calls for each step."""
        program, has_calls_per_step = binding.Program(), False
        for phase in phases:
            runs = fused_runs(phase.calls)
            per_step = phase.per_step and (stops or not self._takes_all_steps(runs))
            has_calls_per_step |= per_step and bool(runs)
            program.add_phase(per_step)
            for run in runs:
                if not run[0].is_kernel:
                    self._add_operator(program, run[0])
                elif run[0].device.type == "cpu":
                    kernels = [(call.target, [self._operand(r) for r in call.args]) for call in run]
                    program.add_kernels(kernels, tile_rows(run))
                else:
                    self._add_generated_kernel(program, run)
        return program, has_calls_per_step

    def _takes_all_steps(self, runs: list[list[Call]]) -> bool:
        """Whether one launch can, since no row waits for another row of the step before."""
        return (
            len(runs) == 1
            and runs[0][0].is_kernel
            and runs[0][0].device.type != "cpu"
            and has_independent_rows(runs[0], lambda value: self.homes[value][0])
        )

    def _add_generated_kernel(self, program: Any, run: list[Call]) -> None:
        def home_of(value: Value) -> Home:
            return Home(self.homes[value][0], self._step_stride(value), self.uses[value])

        launch = find_launch(run)
        assert launch is not None
        kernel = write_kernel(run, launch, home_of, self.descends)
        program.add_generated_kernel(
            nvrtc.compile_source(kernel.source, launch.gpu.architecture),
            nvrtc.KERNEL_NAME,
            run[0].device,
            launch.blocks,
            launch.threads,
            launch.shared_bytes,
            [self._operand(ref) for ref in kernel.arguments],
            kernel.has_independent_steps,
        )

    def _add_operator(self, program: Any, call: Any) -> None:
        inputs = []

        def stand_in(ref: Ref) -> Tensor:
            inputs.append((torch.empty(0, device="cpu"), self._operand(ref)))
            return inputs[-1][0]

        args, kwargs = tree_map_only(Ref, stand_in, (tuple(call.args), call.kwargs))
        results = [None if ref is None else self._operand(ref) for ref in call.results]
        schema = schema_of(call.target)
        program.add_operator(schema.name, schema.overload_name, args, kwargs, inputs, results)
