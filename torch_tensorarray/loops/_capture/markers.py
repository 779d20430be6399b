"""What Dynamo traces: one step, between the markers `enter` and `leave`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._tracing.carried import Description
from ...tensor_array import TensorArray
from .. import _carry, _plain
from .._compiler.ir.interface import Block
from .._compiler.ir.values import Type
from .._errors import too_large
from . import numbers
from .calling import call_step
from .carried_array import CarriedArray


class Loop:
    """The step, and what a trace of it needs to know of the loop besides its tensors."""

    def __init__(
        self,
        step: Any,
        carry_layout: _carry.Layout,
        x_layout: _carry.Layout,
        descriptions: list[Description],
        stops: bool,
        checks_carry: bool,
        users_step: Any = None,
        may_change_carry: bool = False,
        numbers: tuple[int, ...] = (),
    ) -> None:
        # What a new closure of the user's step has in common with the last one.
        users_step = step if users_step is None else users_step
        self.origin: Any = (
            None if is_dynamo_compiling() else getattr(users_step, "__code__", type(users_step))
        )
        self.step, self.carry_layout, self.x_layout = step, carry_layout, x_layout
        self.descriptions = descriptions
        self.stops = stops  # Whether the first carries are those of `Repeat.WHILE`.
        self.checks_carry = checks_carry
        self.may_change_carry = may_change_carry  # Then the caller takes the first step itself.
        self.numbers = numbers  # The places of the carries that were Python numbers.


# The bodies of the markers only ever run on fake tensors.


def _unknown(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    # Not new_empty: from a tensor whose value is known, that gives one whose garbage is known.
    blank = torch.empty(shape, dtype=dtype or like.dtype, device=like.device)
    return blank.requires_grad_(blank.is_floating_point() or blank.is_complex()).clone()


def _following(results: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """So that a torch.autograd.grad around the loop finds a way through it."""
    links = [source.real.sum().cpu() for source in sources if source.requires_grad]
    link: Any = sum(links)
    return [r + link.to(r.dtype) if links and r.requires_grad else r for r in results]


@torch.compiler.allow_in_graph
def enter(carries: list[Tensor], xs: list[Tensor], array_count: int) -> list[Tensor]:
    """One step's carries, inputs, and a flow for each array."""
    flows = [
        _unknown(torch.empty(0, dtype=torch.float32, device="cpu"), [0]) for _ in range(array_count)
    ]
    entered = [*(_unknown(c, c.shape) for c in carries), *(_unknown(x, x.shape[1:]) for x in xs)]
    return [*_following(entered, [*carries, *xs]), *flows]


@torch.compiler.allow_in_graph
def leave(
    carries: list[Tensor],
    ys: list[Tensor],
    flows: list[Tensor],
    elements: list[Tensor],
    blocks: list[Tensor],
    control: Tensor,
    stops: bool | None,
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


def one_step(
    loop: Loop, control: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: list[list[Tensor]]
) -> Any:
    """Returns the loop's tensors, where each `y` is among them, and which arrays were used.

    None stands for the last two if the step has changed the type of its carry.
    """
    entered = enter(carries, xs, len(blocks))
    carries, xs, flows = (
        entered[: len(carries)],
        entered[len(carries) :][: len(xs)],
        entered[len(carries) + len(xs) :],
    )
    arrays = []
    for number, (description, flow) in enumerate(zip(loop.descriptions, flows)):
        arrays.append(object.__new__(TensorArray))
        arrays[-1]._core = CarriedArray(number, description, flow, loop.checks_carry)

    carries = numbers.marked(carries, loop.numbers)
    carry, x = loop.carry_layout.put_together(carries, arrays), loop.x_layout.put_together(xs)
    new_carry, y = _plain.step_result(
        call_step(loop.step, carry, x, has_numbers=bool(loop.numbers))
    )
    if loop.checks_carry:
        change: str | None = _carry.CHANGES_STRUCTURE
        if loop.carry_layout.fits(new_carry) and not loop.carry_layout.constants:
            new_carries, new_arrays = loop.carry_layout.take_apart(new_carry)
            new_carries = numbers.in_their_dtypes(carries, new_carries, loop.numbers)
            change = _carry.change_in(carries, new_carries)
        if change is not None and loop.may_change_carry:
            return leave([], [], [], [], [], control, None), None
        if change is not None:
            _carry.cannot_roll(change)
        _carry.check_same_arrays(arrays, new_arrays)
        carries = new_carries

    leaves, y_structure = _plain.output_leaves(y)
    ys, positions = [], []  # type: ignore[var-annotated]
    for leaf in leaves:
        positions.append(None if leaf is None else len(carries) + len(ys))
        ys += [] if leaf is None else [leaf]
    _carry.check_no_subclass([*carries, *ys])
    cores = [array._core for array in arrays]
    results = leave(
        carries,
        ys,
        [core.flow for core in cores],
        [core.example_element() for core in cores],
        [tensor for block in blocks for tensor in block],
        control,
        loop.stops,
    )
    return results, (y_structure.unflatten(positions), [core.is_used for core in cores])
