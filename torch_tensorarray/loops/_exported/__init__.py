"""The loops as torch's own `scan` and `while_loop`, which export keeps and ONNX understands.

Dynamo traces `_one_step`, as it does for a rolled loop. When export comes to that graph, `step`
makes a function of it, and `operators` repeats that function.
"""

from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._torch_private import (
    TorchPatcher,
    dynamo_bypassing_wrapper,
    dynamo_settings,
    get_proxy_mode,
    maybe_compile_and_run_fn,
    member,
    statically_known_true,
)
from ..._tracing import carried
from ..._tracing.block import BlockStore
from ...tensor_array import TensorArray
from .. import _carry, _plain
from .._capture import numbers
from .._capture.calling import call_step
from .._capture.within import call_within
from .._rolled import with_first
from .._trees import flatten
from .refusals import short_export_errors
from .step import as_torchs_loop, enter, leave

# As in strict export.
_SETTINGS = {"allow_rnn": True, "automatic_dynamic_shapes": False, "specialize_float": True}


class _FlatCarry:
    """A carry as a list of tensors, with three for each array."""

    def __init__(self, init: Any, numbers: tuple[int, ...]) -> None:
        self.numbers = numbers  # The places of those that were Python numbers.
        self.layout = _carry.Layout(init, allows_numbers=True)
        self.arrays = self.layout.take_apart(init)[1]
        self.options = []
        for array, description in zip(self.arrays, _carry.described(self.arrays)):
            if description.grows or not description.contiguous:
                _carry.cannot_roll("to export it, give each array contiguous=True and a fixed size")
            if array.dtype is None or array.element_shape is None or -1 in array.element_shape:
                _carry.cannot_roll("to export it, give each array a dtype and a full element_shape")
            self.options.append((array.name, description.clears))

    def flatten(self, carry: Any) -> list[Tensor]:
        tensors, arrays = self.layout.take_apart(carry)
        for array in arrays:
            block = BlockStore(*carried.block_of(array._core))
            block = block.per_row() if block.values.dim() > 1 else block
            tensors += [block.values, block.cells, block.lengths]
        return tensors

    def is_changed(self, before: list[Tensor], carry: Any) -> bool:
        """Whether a step that was given those tensors has returned a carry of another type."""
        if self.layout.constants or not self.layout.fits(carry):
            return True
        return _carry.change_in(before, self.flatten(carry)) is not None

    def unflatten(self, tensors: Any, arrays: list[TensorArray] | None = None) -> Any:
        """Puts the blocks into `arrays`, or else into new ones."""
        count, filled = len(tensors) - 3 * len(self.options), []
        for position, (name, clears) in enumerate(self.options):
            block = tensors[count + 3 * position : count + 3 * position + 3]
            if arrays is None:
                size = block[0].shape[0]
                filled.append(
                    TensorArray(size=size, clear_after_read=clears, name=name, contiguous=True)
                )
            else:
                filled.append(arrays[position])
            filled[-1]._backend().assign(*block)
        return self.layout.put_together(tensors[:count], filled)


def _one_step(
    step: Any,
    flat: _FlatCarry,
    x_layout: _carry.Layout,
    starts: list[Tensor],
    xs: list[Tensor],
    first: int,
    may_change_carry: bool,
) -> Any:
    """Returns whether it stands for the whole loop, then the loop's results or else its own.

    `xs[0]` gives a scan its length, and it starts at step `first`. A while_loop has no `xs`.
    """
    entered = enter(starts, xs)
    carries, rows = entered[: len(starts)], entered[len(starts) + 1 :]
    carry, x = flat.unflatten(numbers.marked(carries, flat.numbers)), x_layout.put_together(rows)
    carry, y = _plain.step_result(call_step(step, carry, x, has_numbers=bool(flat.numbers)))
    leaves, y_structure = _plain.output_leaves(y)
    if may_change_carry and flat.is_changed(carries, carry):
        return False, carry, y
    new_carries = numbers.in_their_dtypes(carries, flat.flatten(carry), flat.numbers)
    rows = [_plain.as_row(leaf) for leaf in leaves if leaf is not None]
    results = leave(new_carries, rows, xs, first)
    ys = iter(results[len(starts) :])
    stacked = y_structure.unflatten([None if leaf is None else next(ys) for leaf in leaves])
    return True, results[: len(starts)], stacked


def _wrapped_step(*arguments: Any) -> Any:
    return dynamo_bypassing_wrapper(as_torchs_loop, _one_step, *arguments)


def _traced(*arguments: Any) -> Any:
    return call_within(short_export_errors, _wrapped_step, *arguments)


def _with_dynamo(*arguments: Any) -> Any:
    """`_traced`, for an export that is not strict."""
    # Export has swapped their weights. A step that noticed it first would have a side effect.
    for module in member(get_proxy_mode().tracer, "scope_root").modules():
        if isinstance(module, torch.nn.RNNBase):
            member(module, "_update_flat_weights")()
    # The patcher would turn off the checks of torch.distributions for good.
    with dynamo_settings(_SETTINGS), mock.patch.object(TorchPatcher, "patch", lambda: None):
        return maybe_compile_and_run_fn(_traced, *arguments)


def _run(
    step: Any, init: Any, xs: Any, length: int | None, may_change_carry: bool, first: int = 0
) -> tuple[bool, Any, Any]:
    """Like `_one_step`, on pytrees."""
    places: tuple[int, ...] = ()
    if not may_change_carry or any(isinstance(leaf, TensorArray) for leaf in flatten(init)[0]):
        places = _carry.Layout(init, allows_numbers=True).number_places()
        init, may_change_carry = _carry.with_tensors_for_numbers(init), False
    flat, x_layout = _FlatCarry(init, places), _carry.Layout(xs)
    inputs = [] if length is None else [torch.zeros(length), *x_layout.take_apart(xs)[0]]
    arguments = (
        step,
        flat,
        x_layout,
        flat.flatten(init),
        inputs,
        first,
        may_change_carry,
    )
    is_whole, carry, y = _traced(*arguments) if is_dynamo_compiling() else _with_dynamo(*arguments)
    return is_whole, flat.unflatten(carry, flat.arrays) if is_whole else carry, y


def _into_the_blank_row(row: Tensor, rows: Tensor) -> Tensor:
    return rows.index_copy(0, row.new_zeros(1, dtype=torch.int64), row)


def scan(
    step: Any, init: Any, xs: Any, length: int, reverse: bool, checkpoint: int
) -> tuple[Any, Any]:
    """A checkpoint changes no result, and an exported loop is for inference."""
    if statically_known_true(length == 0):
        _carry.cannot_roll("to export a scan, give it an example with at least one step")
    xs = _carry.flipped(xs) if reverse else xs
    is_whole, carry, ys = _run(step, init, xs, length, may_change_carry=True)
    if not is_whole:
        _, carry, later = _run(step, carry, xs, length, may_change_carry=False, first=1)
        ys = with_first(ys, later, _into_the_blank_row)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(cond: Any, body: Any, init: Any, max_steps: int | None, checkpoint: int) -> Any:
    def flag(condition: Tensor | bool, taken: Tensor) -> Tensor:
        goes_on = _carry.as_flag(condition).cpu()
        return goes_on if max_steps is None else goes_on & (taken < max_steps)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        state, taken = body(carry[2]), carry[1] + 1
        return (flag(_plain.condition(cond(state)), taken), taken, state), None

    goes_on, taken = _plain.condition(cond(init)), torch.zeros((), dtype=torch.int64, device="cpu")
    # Only a first step that is sure to be taken can stand before the loop.
    is_sure = goes_on is True and (max_steps is None or statically_known_true(max_steps > 0))
    is_whole, carry, _ = _run(step, (flag(goes_on, taken), taken, init), None, None, is_sure)
    return (carry if is_whole else _run(step, carry, None, None, False)[1])[2]
