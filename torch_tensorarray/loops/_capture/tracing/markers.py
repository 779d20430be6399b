"""What Dynamo traces: one step, between the markers `enter` and `leave`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._torch.functorch import outside_transforms
from ...._tracing import carried, tracer
from ...._tracing.carried import Description
from ...._tracing.tracer import for_real
from ....tensor_array import TensorArray
from ... import _carry, _plain
from ..._compiler.ir.interface import Block
from ..._compiler.ir.values import Type
from ..._errors import too_large
from ..._plain import ScanStep
from ..._trees import flatten
from ..gradients import questions
from ..python import numbers
from ..request import GraphOptions, Request
from ..tensors import layouts
from ..tensors.carried_array import CarriedArray
from ..tensors.generators import check_generator
from ..tensors.prefixes import has_a_steps_size
from .calling import call_step

# The bodies of the markers only ever run on fake tensors.


def _unknown(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    # Not new_empty: from a tensor whose value is known, that gives one whose garbage is known.
    with outside_transforms():  # They allow no new leaf.
        blank = torch.empty(shape, dtype=dtype or like.dtype, device=like.device)
        return blank.requires_grad_(blank.is_floating_point() or blank.is_complex()).clone()


def _following(results: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """So that a gradient or a tangent that is taken around the loop finds a way through it."""
    links = [s.real.sum().cpu() for s in sources if s.is_floating_point() or s.is_complex()]
    link: Any = sum(links)
    return [r + link.to(r.dtype) if links and r.requires_grad else r for r in results]


@torch.compiler.allow_in_graph
def enter(carries: list[Tensor], xs: list[Tensor]) -> list[Tensor]:
    """One step's carries and inputs."""
    entered = [*(_unknown(c, c.shape) for c in carries), *(_unknown(x, x.shape[1:]) for x in xs)]
    return _following(entered, [*carries, *xs])


@torch.compiler.allow_in_graph
def enter_array(number: int, counters: int, device: torch.device) -> list[Tensor]:
    """An array's flow, and its counters, which the loop adds to its carries."""
    flow = _unknown(torch.empty(0, dtype=torch.float32, device="cpu"), [0])
    return [flow, *(torch.empty((), dtype=torch.int64, device=device) for _ in range(counters))]


@torch.compiler.allow_in_graph
def leave(
    carries: list[Tensor],
    ys: list[Tensor],
    flows: list[Tensor],
    elements: list[Tensor],
    blocks: list[Tensor],
    control: Tensor,
    stops: bool | None,
    options: GraphOptions,
) -> list[Tensor]:
    """The whole loop's carries, outputs and blocks. `elements` has an example for each array.

    `stops` is None if the step changes its carry's type, and so is not to be run as a loop.
    """
    results = [_unknown(carry, carry.shape) for carry in carries]
    for y in ys:
        try:
            results.append(_unknown(y, (control.shape[0], *y.shape)))
        except RuntimeError as error:
            raise too_large(error, control.shape[0]) from None
    for element, block in zip(elements, Block.all_in(blocks)):
        types = Block.types(
            Type(element.shape, element.dtype, element.device), block.cells.shape[0]
        )
        results += [_unknown(element, type.shape, type.dtype) for type in types]
    return _following(results, [*carries, *ys, *flows, *blocks])


class _Arrays:
    """The backends of a step's arrays: those of the carry, and then those that it meets."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request, self.device = request, device
        self.backends: list[CarriedArray] = []
        self.closure: list[Any] = []  # The real cores behind the last backends.

    def add(self, description: Description) -> CarriedArray:
        number, counters = len(self.backends), 3 if self.request.takes_part_of(description) else 1
        device = self.device if description.device is None else description.device
        entered = enter_array(number, counters, device)
        self.backends.append(CarriedArray(number, description, entered, self.request.checks_carry))
        return self.backends[-1]

    def of_the_closure(self, core: Any) -> CarriedArray:
        for known, backend in zip(self.closure, self.backends[len(self.request.descriptions) :]):
            if known is core:
                return backend
        description = carried.describe_real(core)
        if self.request.checks_carry:
            _carry.check_array(description)
        self.closure.append(core)
        return self.add(description)


def one_step(
    step: ScanStep,
    request: Request,
    control: Tensor,
    carries: list[Tensor],
    xs: list[Tensor],
    blocks: list[list[Tensor]],
    options: GraphOptions,
) -> Any:
    """Returns the loop's tensors, where each `y` is among them, and which arrays were used.

    None stands for the last two if the step has changed the type of its carry, or its note says so.
    """
    entered = enter(carries, xs)
    for_real(questions.note_entered, request, [*carries, *xs], entered)
    for_real(layouts.note_rows, request, entered[len(carries) :], xs)
    carries, xs = entered[: len(carries)], entered[len(carries) :]
    users = entered[3:] if request.stops else entered
    step_arrays, arrays = _Arrays(request, [*users, control][0].device), []
    for description in request.descriptions:
        arrays.append(object.__new__(TensorArray))
        arrays[-1]._core = step_arrays.add(description)
    if request.origin is not None:  # An outer graph would need their blocks before the step.
        tracer.remember("arrays_of_the_step", step_arrays)

    carries = numbers.marked(carries, request.numbers)
    carry, x = (
        request.carry_layout.put_together(carries, arrays),
        request.x_layout.put_together(xs, ()),
    )
    new_carry, y = _plain.step_result(call_step(step, carry, x, has_numbers=bool(request.numbers)))
    if request.origin is not None:
        tracer.remember("arrays_of_the_closure", tuple(step_arrays.closure))
    if tracer.is_in_the_outermost_step():
        check_generator(request.origin is None)
    if tracer.recall("has_filled_a_cache") and request.may_change_carry:
        return leave([], [], [], [], [], control, None, ()), None
    if tracer.recall("has_filled_a_cache") and (
        arrays or (request.stops and request.origin is None)
    ):
        _carry.cannot_roll("the step has a side effect: a module keeps a weight that it computes")
    if request.has_a_note and tracer.recall("note")[0]:
        return leave([], [], [], [], [], control, None, ()), None
    stacked = None if request.may_return_any_size else y
    if any(has_a_steps_size(leaf) for leaf in flatten((new_carry, stacked))[0]):
        _carry.cannot_roll(
            "the step returns a tensor whose size varies from step to step, as that of ta[:t] "
            "does, or depends on data; reduce over that size, or write to a TensorArray"
        )
    if request.checks_carry:
        change: str | None = _carry.CHANGES_STRUCTURE
        if request.carry_layout.fits(new_carry) and not request.carry_layout.constants:
            new_carries, new_arrays = request.carry_layout.take_apart(new_carry)
            new_carries = numbers.in_their_dtypes(carries, new_carries, request.numbers)
            change = _carry.change_in(carries, new_carries)
            if change is None and not for_real(questions.answers_last, request, new_carries):
                change = questions.CHANGES_THE_ANSWER
        if change is not None and request.may_change_carry:
            return leave([], [], [], [], [], control, None, ()), None
        if change is not None:
            _carry.cannot_roll(change)
        _carry.check_same_arrays(arrays, new_arrays)
        carries = new_carries

    cores = step_arrays.backends
    for core in cores if request.stops else []:
        if (has_room := core.has_room()) is not None:  # Its caller makes room, and goes on.
            carries = [carries[0] & has_room.to(carries[0].device), *carries[1:]]
    carries = [*carries, *[counter for core in cores for counter in core.new_counters()]]
    leaves, y_structure = _plain.output_leaves(y)
    ys, positions = [], []  # type: ignore[var-annotated]
    for leaf in leaves:
        positions.append(None if leaf is None else len(carries) + len(ys))
        ys += [] if leaf is None else [_plain.as_row(leaf)]
    _carry.check_no_subclass([*carries, *ys])
    results = leave(
        carries,
        ys,
        [core.flow for core in cores],
        [core.example_element() for core in cores],
        [tensor for block in blocks for tensor in block],
        control,
        request.stops,
        options,
    )
    return results, (y_structure.unflatten(positions), [core.is_used for core in cores])
