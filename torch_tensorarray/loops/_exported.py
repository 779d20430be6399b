"""The loops as torch's own `scan` and `while_loop`, which export keeps and ONNX understands."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_private import InstructionTranslator, member, statically_known_true
from .._torch_private import scan as torch_scan
from .._tracing import carried
from .._tracing.block import BlockStore
from ..tensor_array import TensorArray
from . import _carry, _plain
from ._capture.calling import call_step
from ._capture.refusals import explain
from ._errors import CANNOT_ROLL

# Earlier versions of torch's scan give wrong gradients when the first carry needs none.
_SCAN_HAS_GRADIENTS = torch.__version__ >= "2.13"


def _fresh(tensors: Any) -> list[Tensor]:
    """Torch's loops refuse results that alias anything, or whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _without_known_values(tensors: list[Tensor]) -> list[Tensor]:
    """A tracer remembers the value of `torch.tensor(0)`, and would use it at every step."""
    return [
        torch.where(torch.ones((), dtype=torch.bool, device=t.device), t, t)
        if statically_known_true(t.numel() == 1)
        else t
        for t in tensors
    ]


def _refusing_backward(tensors: list[Tensor]) -> list[Tensor]:
    """Adds a zero that ATen cannot differentiate, so that backward raises instead of being wrong.

    The gradients of torch's while_loop are wrong if its first carry needs none, or at no steps.
    """
    return [t + t.flatten()[:0].sum() // 1 if t.is_floating_point() else t for t in tensors]


@torch.compiler.assume_constant_result
def _count_transforms() -> int:
    """Under Dynamo: how often the graph so far has entered a transform of `torch.func`."""
    graph = member(InstructionTranslator.current_tx().output, "current_tracer").graph
    return sum("_increment_nesting" in str(node.target) for node in graph.nodes)


def _call_step(step: Any, *arguments: Any) -> Any:
    """Export loses track of the tensors that a transform wraps, and stores fake ones instead."""
    transforms = _count_transforms() if is_dynamo_compiling() else 0
    result = call_step(step, *arguments)
    if is_dynamo_compiling() and _count_transforms() != transforms:
        _carry.cannot_roll(
            "export cannot keep torch.func's transforms in a step; write the derivative out, or "
            "use compile=False"
        )
    return result


def _run(torchs_loop: Any, *arguments: Any) -> Any:
    """Frees our own refusals from what torch wraps them in."""
    try:
        return torchs_loop(*arguments)
    except RuntimeError as error:
        if CANNOT_ROLL not in str(error):
            raise
        raise RuntimeError(CANNOT_ROLL + explain(error)) from error


class _FlatCarry:
    """A carry as a list of tensors, with three for each array."""

    def __init__(self, init: Any) -> None:
        self.layout = _carry.Layout(init)
        self.arrays = self.layout.take_apart(init)[1]
        _carry.check_arrays(self.arrays)
        self.options = []
        for array in self.arrays:
            if array.dtype is None or array.element_shape is None or -1 in array.element_shape:
                _carry.cannot_roll("to export it, give each array a dtype and a full element_shape")
            self.options.append((array.name, carried.describe(array._core).clears))

    def flatten(self, carry: Any) -> list[Tensor]:
        tensors, arrays = self.layout.take_apart(carry)
        for array in arrays:
            block = BlockStore(*carried.block_of(array._core))
            block = block.per_row() if block.values.dim() > 1 else block
            tensors += [block.values, block.cells, block.lengths]
        return _fresh(tensors)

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


def _scan_by_while_loop(
    step: Any, carries: list[Tensor], xs: list[Tensor], first_ys: list[Tensor]
) -> Any:
    length, count = xs[0].shape[0], len(carries)

    def body(t: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        carry, ys = step(list(state[:count]), [x.index_select(0, t.to(x.device))[0] for x in xs])
        return (
            t + 1,
            *carry,
            *[b.index_copy(0, t.to(b.device), y[None]) for b, y in zip(state[count:], ys)],
        )

    start = torch.zeros(1, dtype=torch.int64, device="cpu")
    buffers = [y.new_zeros((length, *y.shape)) for y in first_ys]
    _, *state = _run(
        torch.while_loop, lambda t, *_: t[0] < length, body, (start, *carries, *buffers)
    )
    state = _refusing_backward(state)
    return state[:count], state[count:]


def scan(step: Any, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    if statically_known_true(length == 0):
        _carry.cannot_roll("to export a scan, give it an example with at least one step")
    flat, x_layout = _FlatCarry(init), _carry.Layout(xs)
    # Torch's scan needs at least one carry and one input.
    carries = [torch.zeros(()), *_without_known_values(flat.flatten(init))]
    inputs = [torch.zeros(length), *x_layout.take_apart(_carry.flipped(xs) if reverse else xs)[0]]

    def run_step(carry: Any, x: Any) -> tuple[list[Tensor], Any]:
        carry_tree, x_tree = flat.unflatten(carry[1:]), x_layout.put_together(x[1:])
        new_carry, y = _plain.step_result(_call_step(step, carry_tree, x_tree))
        return [carry[0].clone(), *flat.flatten(new_carry)], y

    def flat_step(carry: Any, x: Any) -> tuple[list[Tensor], list[Tensor]]:
        new_carry, y = run_step(carry, x)
        return new_carry, _fresh(y_layout.take_apart(y)[0])

    # One step by itself shows the structure of y, and which results have gradients.
    first_carry, first_y = run_step(carries, [x[0] for x in inputs])
    y_layout = _carry.Layout(first_y)
    firsts = [*first_carry[1:], *y_layout.take_apart(first_y)[0]]
    has_gradients = [tensor.requires_grad for tensor in firsts]
    if not any(has_gradients) or (_SCAN_HAS_GRADIENTS and all(has_gradients)):
        carry, ys = _run(torch_scan, flat_step, carries, inputs)
    else:  # Torch's scan fails if some of its results have gradients and others do not.
        carry, ys = _scan_by_while_loop(flat_step, carries, inputs, y_layout.take_apart(first_y)[0])
    ys = y_layout.put_together(ys)
    return flat.unflatten(carry[1:], flat.arrays), _carry.flipped(ys) if reverse else ys


def while_loop(cond: Any, body: Any, init: Any, max_steps: int | None) -> Any:
    flat = _FlatCarry(init)

    def goes_on(flag: Tensor, count: Tensor, *_: Tensor) -> Tensor:
        return flag.clone() if max_steps is None else flag & (count < max_steps)

    def flat_body(_: Tensor, count: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        carry = _call_step(body, flat.unflatten(tensors))
        flag = _carry.as_flag(_plain.condition(_call_step(cond, carry)))
        return flag.cpu().clone(), count + 1, *flat.flatten(carry)

    first = _carry.as_flag(_plain.condition(cond(init))).cpu().clone()
    count = torch.zeros((), dtype=torch.int64, device="cpu")
    carries = _without_known_values(flat.flatten(init))
    _, _, *tensors = _run(torch.while_loop, goes_on, flat_body, (first, count, *carries))
    return flat.unflatten(_refusing_backward(tensors), flat.arrays)
