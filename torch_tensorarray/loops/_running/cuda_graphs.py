"""Replays a chunk of steps as one CUDA graph, which saves launching each of its kernels."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._planning.assembly import Buffer, Pass, Span
from .chunks import Given, Runner, allocate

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


def suits(program: Pass, steps: int) -> bool:
    """A loop that stops waits for its flag at each step, and a graph cannot hold work on the CPU."""
    if program.body.goes_on is not None or steps < 3 * program.chunk_steps:
        return False
    calls = [call for phase in program.phases for call in phase.calls]
    devices = {
        ref.type.device for call in calls for ref in call.refs() if ref.value.constant is None
    }
    return (
        len(devices) == 1
        and devices.pop().type == "cuda"
        and all(_is_capturable(call.target) for call in calls)
        and not torch.cuda.is_current_stream_capturing()
    )


def _is_capturable(op: Any) -> bool:
    return not isinstance(op, str) and (torch.Tag.pointwise in op.tags or op._opname in _CAPTURABLE)


class StagedRunner(Runner):
    """Runs chunks on buffers of its own, whose addresses never change.

    The caller's tensors are copied in and out, so calls leave nothing in it that a later call, or a
    backward pass, needs.
    """

    def __init__(self, program: Pass, given: Given) -> None:
        self.program = program
        self.layout = _layout(given)
        with torch.inference_mode(False):
            twins = {b: torch.empty_like(t) for b, t in given.items() if b.span is Span.ONE}
            self.tensors = allocate(program, twins, program.chunk_steps)
        self.staged = dict(zip(program.buffers, self.tensors))
        self.given: Given = {}

    def carry_row(self, buffer: Buffer, start: int, row: int) -> Tensor:
        return self.staged[buffer][row]

    def run_staged(self, count: int) -> None:
        self.program.body.run(self.tensors, 0, count)

    def run_chunk(self, start: int, count: int) -> int:
        stepped = [
            (b, self.staged[b][: count + b.is_carry], tensor[start : start + count + b.is_carry])
            for b, tensor in self.given.items()
            if b.span is Span.LOOP
        ]
        for buffer, staged, actual in stepped:
            if buffer not in self.program.written:
                staged.copy_(actual)
        self.run_staged(count)
        for buffer, staged, actual in stepped:
            if buffer in self.program.written:
                actual.copy_(staged)
        return count

    def run_on(
        self, given: Given, carries: Sequence[Tensor], steps: int
    ) -> tuple[list[Tensor], int]:
        self.given = {buffer: tensor for buffer, tensor in given.items() if buffer in self.staged}
        fixed = {b: tensor for b, tensor in self.given.items() if b.span is Span.ONE}
        try:
            for buffer, tensor in fixed.items():
                self.staged[buffer].copy_(tensor)
            result = self.run(carries, steps)
            for buffer, tensor in fixed.items():
                if buffer in self.program.written:
                    tensor.copy_(self.staged[buffer])
            return result
        finally:
            self.given = {}


class GraphRunner(StagedRunner):
    def __init__(self, program: Pass, given: Given) -> None:
        super().__init__(program, given)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.finished = torch.cuda.Event()

    def run_staged(self, count: int) -> None:
        is_full = count == self.program.chunk_steps
        if is_full and self.graph is not None:
            self.graph.replay()
            return
        super().run_staged(count)
        if is_full:  # That run also made the libraries set themselves up, which a capture cannot.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                super().run_staged(count)
            self.graph = graph


def _layout(given: Given) -> Any:
    """What a graph is valid for: the arrays' sizes, and the settings that choose kernels."""
    shapes = [tensor.shape for buffer, tensor in given.items() if buffer.span is Span.ONE]
    return (
        shapes,
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
    )


_lock = threading.RLock()  # Calls share a pass's buffers, and only one capture may run at a time.


def run(
    program: Pass, given: Given, carries: Sequence[Tensor], steps: int
) -> tuple[list[Tensor], int]:
    device = next(b.type.device for b in program.buffers if b.type.device.type == "cuda")
    with _lock, torch.cuda.device(device):
        runner = program.runner_state.get("graph")
        if runner is not None:
            runner.finished.wait()  # The last call may have been on another stream.
            for tensor in runner.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream())
        if runner is None or runner.layout != _layout(given):
            runner = program.runner_state["graph"] = GraphRunner(program, given)
        try:
            return runner.run_on(given, carries, steps)
        finally:
            runner.finished.record()
