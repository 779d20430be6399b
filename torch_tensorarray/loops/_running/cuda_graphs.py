"""Replays some steps at a time as one CUDA graph, where each step has launches of its own.

A program's loop over chunks becomes the call of an operator here, which runs that loop as a program
of its own: on the caller's tensors, or piece by piece on copies whose addresses never change.
"""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import member
from .._compiler.ir.instructions import (
    AtenCall,
    Body,
    Instruction,
    Kernel,
    Loop,
    Program,
    Region,
    own_views,
    walk,
)
from .._compiler.ir.sizes import constant_of, is_bounded, symbols_in
from .._compiler.ir.values import CPU, Buffer, Type, View
from .._compiler.lower.aten import is_pointwise
from .loading import Executable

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
STEPS_IN_A_GRAPH = 32


def gains_from_a_graph(loop: Loop) -> bool:
    """A graph cannot hold work of the CPU's, nor wait for a flag."""
    on_the_host = list(walk(loop.body, into_kernels=False))
    regions = [i for i in on_the_host if isinstance(i, Region) and not isinstance(i, Kernel)]
    devices = {view.device for view in loop.views() if view.is_in_memory}
    return (
        len(devices) == 1
        and devices.pop().type == "cuda"
        and any(isinstance(region, Loop) for region in regions)
        and not any(view.is_in_memory for region in regions for view in region.own_reads())
        and all(_is_capturable(i.op) for i in on_the_host if isinstance(i, AtenCall))
    )


def _is_capturable(op: Any) -> bool:
    return is_pointwise(op) or member(op, "_opname") in _CAPTURABLE


class Chunks:
    """A loop over chunks as a program. Its first symbol is the number of steps."""

    def __init__(self, loop: Loop, program: Program) -> None:
        (steps,) = symbols_in(loop.total)
        inside = set(walk([loop]))
        outside = {v.buffer for i in walk(program.body) if i not in inside for v in own_views(i)}
        outside.update(filter(None, program.arguments))
        used = dict.fromkeys(view.buffer for view in loop.views() if not view.buffer.is_constant)
        self.buffers = [buffer for buffer in used if buffer in outside]
        self.symbols, self.descends = [steps, *program.symbols[1:]], loop.descends
        self.executable = Executable(
            Program([*self.buffers], self.symbols, program.derived, [loop], program.faults, {})
        )
        written = {view.buffer for view in loop.writes()}
        self.is_written = [buffer in written for buffer in self.buffers]
        # For each buffer with a row for each step: how many more it has. None for the others.
        lengths = [(*buffer.type.shape, 0)[0] for buffer in self.buffers]
        self.extra_rows = [constant_of(n) if steps in symbols_in(n) else None for n in lengths]


class StagedRunner:
    """Runs a few steps at a time on tensors of its own.

    The caller's tensors are copied in and out, so calls leave nothing in it that a later call, or a
    backward pass, needs.
    """

    def __init__(self, chunks: Chunks, given: Sequence[Tensor]) -> None:
        self.chunks = chunks
        with torch.inference_mode(False):
            self.staged = [
                t.new_empty(t.shape if extra is None else (STEPS_IN_A_GRAPH + extra, *t.shape[1:]))
                for t, extra in zip(given, chunks.extra_rows)
            ]

    def _rows(self, tensors: Sequence[Tensor], first: int, count: int) -> list[Tensor]:
        pairs = zip(tensors, self.chunks.extra_rows)
        return [t if extra is None else t[first : first + count + extra] for t, extra in pairs]

    def run_staged(self, count: int, sizes: list[int]) -> None:
        self.chunks.executable.run(self._rows(self.staged, 0, count), [count, *sizes])

    def run(self, given: Sequence[Tensor], steps: int, sizes: list[int]) -> None:
        chunks, starts = self.chunks, range(0, steps, STEPS_IN_A_GRAPH)
        for number, first in enumerate(reversed(starts) if chunks.descends else starts):
            count = min(STEPS_IN_A_GRAPH, steps - first)
            tensors = self._rows(self.staged, 0, count), self._rows(given, first, count)
            parts = list(zip(*tensors, chunks.extra_rows, chunks.is_written))
            for staged, actual, extra, is_written in parts:
                if number == 0 if extra is None else extra or not is_written:
                    staged.copy_(actual)
            self.run_staged(count, sizes)
            for staged, actual, extra, is_written in parts:
                if is_written and (extra is not None or number == len(starts) - 1):
                    actual.copy_(staged)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class GraphRunner(StagedRunner):
    def __init__(self, chunks: Chunks, given: Sequence[Tensor]) -> None:
        super().__init__(chunks, given)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.finished = torch.cuda.Event()

    def run_staged(self, count: int, sizes: list[int]) -> None:
        is_full = count == STEPS_IN_A_GRAPH
        if is_full and self.graph is not None:
            self.graph.replay()
            return
        super().run_staged(count, sizes)
        if is_full:  # That run also made the libraries set themselves up, which a capture cannot.
            graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
            # The outer context restores the caller's stream even if ending the capture fails.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                super().run_staged(count, sizes)
            self.graph = graph

    def follow_last_call(self) -> None:
        """That call may have been on another stream."""
        self.finished.wait()
        for tensor in self.staged:
            tensor.record_stream(torch.cuda.current_stream())


_lock = threading.RLock()  # Calls share a runner's buffers, and only one capture may run at a time.
# In order of last use. None marks a loop and settings that have been seen once.
_runners: dict[Any, GraphRunner | None] = {}


def run_chunks(chunks: Chunks, given: Sequence[Tensor], steps: int, sizes: list[int]) -> None:
    """Captures on the second call with the same sizes, since varying ones would never repay it."""
    is_wanted = (
        steps >= 3 * STEPS_IN_A_GRAPH and os.environ.get("TORCH_TENSORARRAY_CUDA_GRAPHS") != "0"
    )
    if is_wanted and not torch.cuda.is_current_stream_capturing():
        # These settings choose ATen's kernels.
        precision = torch.backends.cuda.matmul.fp32_precision
        key = chunks, *sizes, precision, torch.are_deterministic_algorithms_enabled()
        with _lock, torch.cuda.device(given[0].device):
            runner = (_runners.pop(key) or GraphRunner(chunks, given)) if key in _runners else None
            _runners[key] = runner
            if len(_runners) > _MOST_RUNNERS:
                del _runners[next(iter(_runners))]
            if runner is not None:
                runner.follow_last_call()
                try:
                    return runner.run(given, steps, sizes)
                finally:
                    runner.finished.record()
    chunks.executable.run(given, [steps, *sizes])


_all_chunks: "weakref.WeakValueDictionary[int, Chunks]" = weakref.WeakValueDictionary()
_owners: "weakref.WeakKeyDictionary[Program, list[Chunks]]" = weakref.WeakKeyDictionary()


def _call(key: int, given: Sequence[Tensor], symbols: Sequence[Tensor]) -> None:
    """Each symbol comes as the length of an empty tensor."""
    steps, *sizes = (len(tensor) for tensor in symbols)
    run_chunks(_all_chunks[key], given, steps, sizes)


_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")
_library.define("run_chunks(int key, Tensor(a!)[] given, Tensor[] symbols) -> ()")
_library.impl("run_chunks", _call, "CompositeExplicitAutograd")


def with_graphs(program: Program) -> Program:
    def call_of(loop: Loop) -> AtenCall:
        chunks = Chunks(loop, program)
        _all_chunks[id(chunks)] = chunks
        _owners.setdefault(program, []).append(chunks)
        nothing = Buffer(Type((0,), torch.bool, CPU))
        symbols = [View(nothing, (symbol.size, 0), (0, 0)) for symbol in chunks.symbols]
        arguments = [id(chunks), [buffer.view for buffer in chunks.buffers], symbols]
        return AtenCall(torch.ops._tensorarray_internal.run_chunks.default, arguments)

    def replaced(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Loop):
            is_suitable = not is_bounded(instruction.total) and gains_from_a_graph(instruction)
            return call_of(instruction) if is_suitable else instruction
        is_on_the_host = isinstance(instruction, Region) and not isinstance(instruction, Kernel)
        return instruction.with_bodies(in_body) if is_on_the_host else instruction  # type: ignore[attr-defined]

    def in_body(body: Body) -> Body:
        return list(map(replaced, body))

    return replace(program, body=in_body(program.body))
