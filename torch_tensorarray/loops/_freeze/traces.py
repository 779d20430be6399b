"""Traces and plans a whole function, at one value of each size that may vary."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.dynamo import maybe_mark_dynamic
from ..._torch.patches import watching_fixed_sizes
from .. import _carry
from .._capture import Request, capture_anew, origin_of, remember
from .._compiler import Plan
from .._compiler.autodiff.symbolic import condition_on
from .._compiler.ir.interface import Inputs, control_for
from .._compiler.ir.sizes import Size, are_fixed, evaluate
from .._compiler.ir.values import Type
from .._errors import CANNOT_ROLL, DEPENDS_ON_DATA, users_lines, with_the_last_line
from .._isolation import isolated
from .._primitive.call import Role
from .._primitive.plans import specialize
from .._retracing import causes_of_fixed_sizes
from .._roll.running.step import call_like_a_body
from .._step.numbers import name_of_size, present_value
from .arguments import Arguments, Point
from .spelling import spelled_out

_EDITS = (
    "the function edits in place an argument or a tensor of its closure, as batch norm does in "
    "training; state has to go in as arguments and come out as results"
)


def in_our_words(cause: str) -> str:
    """A refusal of the step is one of the function, for which there is no plain loop."""
    cause = re.sub(
        r"\nA plain loop .*|(, or|;) use compile=False|, or allow a graph break .*", "", cause
    )
    cause = cause.removeprefix(CANNOT_ROLL).replace("the step", "the function or a loop in it")
    return cause.replace("in the carry", "in arguments and results")


@contextlib.contextmanager
def _refusing_in_our_words() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(CANNOT_ROLL):
            raise
        raise RuntimeError(f"freeze: {in_our_words(str(error))}") from None


def _one_row(type: Type) -> Tensor:
    return type._replace(shape=()).empty().expand(1, *type.shape)


@contextlib.contextmanager
def _noting_causes(causes: list[str]) -> Iterator[None]:
    def note(stack: traceback.StackSummary) -> None:
        if lines := users_lines(stack):
            causes.append(with_the_last_line("This line needs the size itself:", lines))

    token = causes_of_fixed_sizes.set(causes)
    try:
        with watching_fixed_sizes(note):
            yield
    finally:
        causes_of_fixed_sizes.reset(token)


class Trace:
    """It holds for other sizes too, unless the function or the compiler has needed these."""

    @isolated
    @spelled_out()
    @_refusing_in_our_words()
    def __init__(self, function: Callable[..., object], arguments: Arguments, point: Point) -> None:
        self.causes: list[str] = []  # For which it may hold for no other sizes.
        with _noting_causes(self.causes):
            self._trace(function, arguments, point)

    def _trace(self, function: Callable[..., object], arguments: Arguments, point: Point) -> None:
        self.types = types = [leaf.type_in_a_trace() for leaf in arguments.tensors]
        rows = [_one_row(type.with_values(point)) for type in types]
        for row, type in zip(rows, types):
            for dim, size in enumerate(type.shape, 1):
                if not are_fixed(size) and row.shape[dim] > 1:
                    maybe_mark_dynamic(row, dim)

        put_together = arguments.assembler()

        def step(_: None, tensors: list[Tensor]) -> tuple[None, Any]:
            return None, call_like_a_body(function, *put_together(tensors))

        layouts = _carry.Layout(None), _carry.Layout(rows)
        request = Request(*layouts, [], origin_of(step), may_return_any_size=True)
        remember(request, [], rows, None)
        request.contiguous_rows = (True,) * len(rows)
        captured = capture_anew(step, request)
        if captured.arrays or captured.generator is not None:
            raise RuntimeError(
                "freeze: the function uses a TensorArray or a generator of its closure, whose "
                "state would change; make it inside the function"
            )
        assert captured.ys is not None
        self.loop, self.results, self.closure = captured.loop, captured.ys, captured.closure
        if self.loop.edited_among([], self.closure):
            raise RuntimeError(f"freeze: {_EDITS}")
        # Dynamo's example of each size of the arguments, with what it stands for.
        self.sizes: list[tuple[Any, Size]] = [
            pair for row, t in zip(self.loop.operands.xs, types) for pair in zip(row.shape, t.shape)
        ]
        self._dynamo_holds_for = condition_on([example for example, _ in self.sizes])
        self.plan: Plan | None = None
        self.obstacle = ""  # Why there is no plan.
        try:
            self._make_plan(Inputs(control_for(1), [], rows, self.closure, ()))
        except RuntimeError as error:
            if DEPENDS_ON_DATA not in str(error):
                raise
            cause = in_our_words(str(error)).partition("\n")[0]
            self.obstacle = with_the_last_line(cause, self.loop.where_data_decides_a_size())

    def size_named(self, name: object) -> Size:
        return next(size for example, size in self.sizes if name_of_size(example) == name)

    def _make_plan(self, given: Inputs) -> None:
        call, plan, function = specialize(self.loop.step, given)[0]
        if function.mutated or Role.MUTATED in call.roles:
            raise RuntimeError(f"freeze: {_EDITS}")
        self.plan, self.weights = plan, call.inputs(given, ()).closure
        self.plans_sizes = list(map(self.size_named, call.signature.sizes))
        if not call.signature.sizes:  # Planning with symbols may have failed.
            self._dynamo_holds_for = condition_on([present_value(n) for n, _ in self.sizes])

    def holds_at(self, point: dict[Any, Any]) -> bool:
        """The values may be torch's symbolic integers."""

        def values(sizes: Sequence[Size]) -> list[Any]:
            return [evaluate(size, point) for size in sizes]

        return self._dynamo_holds_for(values([size for _, size in self.sizes])) and (
            self.plan is None or self.plan.holds_for(values(self.plans_sizes))
        )

    def replayed(self) -> Callable[[Sequence[Tensor], Point], list[Tensor]]:
        """Without a plan: the graph, one operator after another, on copies of the closure."""
        examples, function = self.loop.operands.closure, self.loop.step.function
        sizes = {n: self.size_named(s) for n, s in enumerate(map(name_of_size, examples)) if s}
        kept = [v.detach().clone() if isinstance(v, Tensor) else v for v in self.closure]

        @torch.no_grad()
        def run(tensors: Sequence[Tensor], point: Point) -> list[Tensor]:
            closure = [evaluate(sizes[n], point) if n in sizes else v for n, v in enumerate(kept)]
            return [y.clone() for y in function([], [t.contiguous() for t in tensors], closure)[1]]

        return run
