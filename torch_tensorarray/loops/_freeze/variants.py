"""Compiles a trace, and works out beforehand all that depends on its weights alone."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._compiler.ir.instructions import Program
from .._compiler.ir.sizes import Size, evaluate
from .._runtime.loading import Executable
from .arguments import Point
from .ranges import Box
from .traces import Trace

Run = Callable[[Sequence[Tensor]], list[Tensor]]


class Variant:
    """The function for the sizes in `boxes`.

    The program takes the arguments' tensors and then `constants`. It has none if a size depends on
    data, which `obstacle` then says.
    """

    def __init__(self, trace: Trace, boxes: list[Box]) -> None:
        self.boxes, self.results, self.obstacle = boxes, trace.results, trace.obstacle
        self._types = trace.types
        self.program: Program | None = None
        if (plan := trace.plan) is None:
            self._replay = trace.replayed()
            return
        preparation, self.program = plan.as_a_function()
        weights = [weight.detach() for weight in trace.weights]
        self.constants = Executable(preparation).run(weights, [1])
        self._executable, self._plan = Executable(self.program), plan
        first = len(plan.loop.input_types) - len(trace.plans_sizes)
        # The program's symbols, in terms of the user's. The first counts its one step.
        self.sizes: list[Size] = [
            trace.plans_sizes[at - first] if at else 1 for at in plan.loop.symbols.values()
        ]

    def holds_at(self, point: Point) -> bool:
        return any(all(point[s] in values for s, values in box.items()) for box in self.boxes)

    def at(self, point: Point, ranks: list[int]) -> Run:
        shapes = [type.with_values(point).shape for type in self._types]
        run = self._on_tensors_of_the_trace(point)
        if [len(shape) for shape in shapes] == ranks:
            return run
        return lambda tensors: run([t.reshape(shape) for t, shape in zip(tensors, shapes)])

    def _on_tensors_of_the_trace(self, point: Point) -> Run:
        if self.program is None:
            return lambda tensors: self._replay(tensors, point)
        values: Any = [evaluate(size, point) for size in self.sizes]
        run, constants = self._executable.run, self.constants
        return lambda tensors: run([*tensors, *constants], values)
