"""Runs a pass over the steps, on the caller's tensors and on temporaries of its own."""

from collections.abc import Sequence

from torch import Tensor

from ..._native import binding
from .._planning.assembly import Buffer, Pass

Given = dict[Buffer, Tensor]


def to_fill(tensor: Tensor) -> Tensor:
    binding.prepare_to_fill(tensor)
    return tensor


def dense_copy(tensor: Tensor) -> Tensor:
    return to_fill(tensor.new_empty(tensor.shape)).copy_(tensor)


def dense(tensor: Tensor) -> Tensor:
    is_dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return tensor if is_dense else dense_copy(tensor)


def allocate(program: Pass, given: Given, steps: int) -> list[Tensor]:
    return [
        given[b] if b in given else b.constant if b.constant is not None else b.empty(steps)
        for b in program.buffers
    ]


def run(
    program: Pass, given: Given, carries: Sequence[Tensor], steps: int
) -> tuple[list[Tensor], int]:
    """Returns the last carries, and how many steps there were."""
    tensors = allocate(program, given, min(steps, program.chunks.steps))
    program.setup.run_once(tensors)
    return program.body.run_in_chunks(program.chunks, tensors, carries, steps)
