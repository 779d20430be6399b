"""Runs a pass over the steps, a chunk at a time. Within a chunk there is no Python."""

from collections.abc import Sequence

from torch import Tensor

from ..._native import binding
from .._planning.assembly import Buffer, Pass, Span

Given = dict[Buffer, Tensor]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def to_fill(tensor: Tensor) -> Tensor:
    binding.prepare_to_fill(tensor)
    return tensor


def dense_copy(tensor: Tensor) -> Tensor:
    return to_fill(tensor.new_empty(tensor.shape)).copy_(tensor)


def dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else dense_copy(tensor)


def allocate(program: Pass, given: Given, steps: int) -> list[Tensor]:
    return [
        given[b] if b in given else b.constant if b.constant is not None else b.empty(steps)
        for b in program.buffers
    ]


class Runner:
    """Runs chunks directly on the caller's tensors, and on temporaries of its own."""

    def __init__(self, program: Pass, given: Given, steps: int) -> None:
        self.program = program
        self.tensors = allocate(program, given, min(steps, program.chunk_steps))
        self.is_dense = all(map(_is_dense, self.tensors))

    def carry_row(self, buffer: Buffer, start: int, row: int) -> Tensor:
        tensor = self.tensors[self.program.buffers.index(buffer)]
        return tensor[start + row if buffer.span is Span.LOOP else row]

    def run_chunk(self, start: int, count: int) -> int:
        if self.is_dense:
            return self.program.body.run(self.tensors, start, count)
        # A transposed input or an expanded gradient is laid out a chunk at a time.
        tensors = [
            dense(tensor[start : start + count + buffer.is_carry])
            if buffer.span is Span.LOOP
            else tensor
            for buffer, tensor in zip(self.program.buffers, self.tensors)
        ]
        return self.program.body.run(tensors, 0, count)

    def run(self, carries: Sequence[Tensor], steps: int) -> tuple[list[Tensor], int]:
        """Returns the last carries, and how many steps there were. `steps` is at least 1."""
        program, descends = self.program, self.program.body.descends
        program.setup.run(self.tensors, 0, 1)
        starts, taken = range(0, steps, program.chunk_steps), 0
        for start in reversed(starts) if descends else starts:
            count = min(program.chunk_steps, steps - start)
            for buffer, carry in zip(program.carries, carries):
                self.carry_row(buffer, start, count if descends else 0).copy_(carry)
            count = self.run_chunk(start, count)
            taken += count
            carries = [self.carry_row(b, start, 0 if descends else count) for b in program.carries]
            if program.body.goes_on is not None and not carries[0]:
                break
        return [carry.clone() for carry in carries], taken
