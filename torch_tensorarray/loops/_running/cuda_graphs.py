"""Replays a chunk of steps as one CUDA graph, which saves launching each of its kernels."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import member
from .._planning.assembly import Pass, Span
from . import chunks
from .chunks import Given, allocate

# Besides the pointwise operators: those known never to wait for the host, which ends a capture.
_CAPTURABLE = set(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data _thnn_fused_gru_cell
    _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl add_
    add_gradient addmm addmm_ all amax amin any argmax argmin baddbmm bmm cat copy_ cumsum embedding
    gather index_select mean mm native_dropout native_dropout_backward native_layer_norm
    native_layer_norm_backward select_backward slice_backward stack sum take_gradient transfer_cells
    """.split()
)
_MOST_RUNNERS = 16


def suits(program: Pass, steps: int) -> bool:
    return (
        _gains_from_a_graph(program)
        and steps >= 3 * program.chunks.steps
        and os.environ.get("TORCH_TENSORARRAY_CUDA_GRAPHS") != "0"
        and not torch.cuda.is_current_stream_capturing()
    )


@functools.lru_cache(_MOST_RUNNERS)  # An entry keeps its pass alive.
def _gains_from_a_graph(program: Pass) -> bool:
    """A loop that stops waits for its flag at each step, and a graph cannot hold CPU work."""
    calls = [call for phase in program.phases for call in phase.calls]
    devices = {
        ref.type.device for call in calls for ref in call.refs() if ref.value.constant is None
    }
    return (
        program.has_calls_per_step
        and program.body.goes_on is None
        and len(devices) == 1
        and devices.pop().type == "cuda"
        and all(call.is_kernel or _is_capturable(call.target) for call in calls)
    )


def _is_capturable(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or member(op, "_opname") in _CAPTURABLE


class StagedRunner:
    """Runs chunks on buffers of its own, whose addresses never change.

    The caller's tensors are copied in and out, so calls leave nothing in it that a later call, or a
    backward pass, needs.
    """

    def __init__(self, program: Pass, given: Given) -> None:
        self.program = program
        with torch.inference_mode(False):
            twins = {b: torch.empty_like(t) for b, t in given.items() if b.span is Span.ONE}
            self.tensors = allocate(program, twins, program.chunks.steps)
            self.carries = [buffer.type.empty() for buffer in program.carries]
        self.staged = dict(zip(program.buffers, self.tensors))

    def _set_carries(self, carries: Sequence[Tensor]) -> None:
        for own, carry in zip(self.carries, carries):
            own.copy_(carry)

    def run_staged(self, count: int) -> None:
        program = self.program
        carries, _ = program.body.run_in_chunks(program.chunks, self.tensors, self.carries, count)
        self._set_carries(carries)

    def _run_chunk(self, given: Given, start: int, count: int) -> None:
        stepped = [
            (b, self.staged[b][: count + b.is_carry], tensor[start : start + count + b.is_carry])
            for b, tensor in given.items()
            if b.span is Span.LOOP
        ]
        for buffer, staged, actual in stepped:
            if buffer not in self.program.written:
                staged.copy_(actual)
        self.run_staged(count)
        for buffer, staged, actual in stepped:
            if buffer in self.program.written:
                actual.copy_(staged)

    def run(self, given: Given, carries: Sequence[Tensor], steps: int) -> tuple[list[Tensor], int]:
        program = self.program
        given = {buffer: tensor for buffer, tensor in given.items() if buffer in self.staged}
        fixed = {buffer: tensor for buffer, tensor in given.items() if buffer.span is Span.ONE}
        for buffer, tensor in fixed.items():
            self.staged[buffer].copy_(tensor)
        self._set_carries(carries)
        program.setup.run_once(self.tensors)
        starts = range(0, steps, program.chunks.steps)
        for start in reversed(starts) if program.body.descends else starts:
            self._run_chunk(given, start, min(program.chunks.steps, steps - start))
        for buffer, tensor in fixed.items():
            if buffer in program.written:
                tensor.copy_(self.staged[buffer])
        return [carry.clone() for carry in self.carries], steps


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphRunner(StagedRunner):
    def __init__(self, program: Pass, given: Given) -> None:
        super().__init__(program, given)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.finished = torch.cuda.Event()

    def run_staged(self, count: int) -> None:
        is_full = count == self.program.chunks.steps
        if is_full and self.graph is not None:
            self.graph.replay()
            return
        super().run_staged(count)
        if is_full:  # That run also made the libraries set themselves up, which a capture cannot.
            graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
            # The outer context restores the caller's stream even if ending the capture fails.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                super().run_staged(count)
            self.graph = graph

    def follow_last_call(self) -> None:
        """That call may have been on another stream."""
        self.finished.wait()
        for tensor in (*self.tensors, *self.carries):
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream())


def _layout(given: Given) -> Any:
    """What a graph is valid for: the arrays' sizes, and the settings that choose kernels."""
    shapes = tuple(tensor.shape for buffer, tensor in given.items() if buffer.span is Span.ONE)
    return (
        shapes,
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
    )


_lock = threading.RLock()  # Calls share a runner's buffers, and only one capture may run at a time.
# In order of last use. None marks a pass and layout that has been seen once.
_runners: dict[tuple[Pass, Any], GraphRunner | None] = {}


def run(
    program: Pass, given: Given, carries: Sequence[Tensor], steps: int
) -> tuple[list[Tensor], int]:
    """Captures on the second call with one layout, since a varying one would never repay it."""
    device = next(b.type.device for b in program.buffers if b.type.device.type == "cuda")
    key = program, _layout(given)
    with _lock, torch.cuda.device(device):
        runner = (_runners.pop(key) or GraphRunner(program, given)) if key in _runners else None
        _runners[key] = runner
        if len(_runners) > _MOST_RUNNERS:
            del _runners[next(iter(_runners))]
        if runner is not None:
            runner.follow_last_call()
            try:
                return runner.run(given, carries, steps)
            finally:
                runner.finished.record()
    return chunks.run(program, given, carries, steps)
