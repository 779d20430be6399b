"""The loops as torch's own `scan` and `while_loop`, which export keeps and ONNX understands."""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils import _pytree as pytree

from .._tracing import carried
from .._tracing.block import BlockStore
from ..tensor_array import TensorArray
from . import _carry, _plain

# Earlier versions of torch's scan give wrong gradients when the first carry needs none.
_SCAN_HAS_GRADIENTS = torch.__version__ >= (2, 13)
# Its outputs cannot hold None, so an empty tensor of this dtype stands in.
_NO_OUTPUT = torch.int8


def _fresh(tensors: Any) -> list[Tensor]:
    """Torch's loops refuse results that alias anything, or whose strides change."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _refusing_backward(tensor: Tensor) -> Tensor:
    """Adds a zero that ATen cannot differentiate, so that backward raises instead of being wrong."""
    if not tensor.is_floating_point():
        return tensor
    return tensor + tensor.flatten()[:0].sum() // 1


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


def scan(step: Any, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    flat, x_layout = _FlatCarry(init), _carry.Layout(xs)
    inputs = x_layout.take_apart(_carry.flipped(xs) if reverse else xs)[0]

    def flat_step(carry: Any, x: Any) -> tuple[Any, Any]:
        new_carry, y = _plain.step_result(
            step(flat.unflatten(carry[1:]), x_layout.put_together(x[1:]))
        )
        leaves, structure = _plain.output_leaves(y)
        ys = [x[0].new_zeros(0, dtype=_NO_OUTPUT) if leaf is None else leaf for leaf in leaves]
        return [carry[0].clone(), *flat.flatten(new_carry)], structure.unflatten(_fresh(ys))

    # Torch's scan needs at least one carry and one input.
    carry, ys = torch_scan(
        flat_step, [torch.zeros(()), *flat.flatten(init)], [torch.zeros(length), *inputs]
    )
    guard = (lambda tensor: tensor) if _SCAN_HAS_GRADIENTS else _refusing_backward
    ys = pytree.tree_map(
        lambda y: None if y.dtype == _NO_OUTPUT and y.shape[1:] == (0,) else guard(y), ys
    )
    carry = flat.unflatten([guard(tensor) for tensor in carry[1:]], flat.arrays)
    return carry, _carry.flipped(ys) if reverse else ys


def while_loop(cond: Any, body: Any, init: Any, max_steps: int | None) -> Any:
    flat = _FlatCarry(init)

    def goes_on(flag: Tensor, count: Tensor, *_: Tensor) -> Tensor:
        return flag.clone() if max_steps is None else flag & (count < max_steps)

    def flat_body(_: Tensor, count: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        carry = body(flat.unflatten(tensors))
        flag = _carry.as_flag(_plain.condition(cond(carry)))
        return flag.cpu().clone(), count + 1, *flat.flatten(carry)

    first = _carry.as_flag(_plain.condition(cond(init))).cpu().clone()
    count = torch.zeros((), dtype=torch.int64, device="cpu")
    _, _, *tensors = torch.while_loop(goes_on, flat_body, (first, count, *flat.flatten(init)))
    # Its gradients are wrong when the first carry needs none, and when no step is taken.
    return flat.unflatten([_refusing_backward(tensor) for tensor in tensors], flat.arrays)
