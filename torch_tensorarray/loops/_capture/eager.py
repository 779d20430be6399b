"""Uses Dynamo outside torch.compile, for its traces and their guards alone."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import (
    call_if_compiled,
    compile_as_frame_again,
    compile_lock,
    config,
    dynamo_bypassing_wrapper,
    dynamo_settings,
    forget_traces,
    guard_failures,
    member,
    stance_for_tracing,
)
from .markers import Loop
from .retracing import note_trace
from .step import Step

# Each takes a megabyte or so. A higher recompile_limit of Dynamo's raises it.
MOST_TRACES = 64

_SETTINGS = {
    "specialize_float": True,  # A plan is made after the guards, too late to pin a float.
    "allow_rnn": True,
    "record_runtime_overhead": False,  # For the profiler, at some cost in every call.
    # Shortcuts of torch 2.11, which miss that a new step has other values.
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "recompile_limit": 2**20,  # Old traces are dropped instead.
    "accumulated_recompile_limit": 2**20,
}


class NotTraced(RuntimeError):
    """What the traced function raises if it is called as it is."""


_found: list[tuple[Step, list[Any]]] = []  # What the graph that has just run was called with.


def _backend(graph: torch.fx.GraphModule, _: Any) -> Any:
    (node,) = graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper)
    step = Step.of(getattr(graph, node.args[1].target))

    def note_operands(*operands: Any) -> list[None]:
        _found.append((step, step.closure(operands)))
        return [None] * len(step.result_order)

    node.target, node.args = note_operands, node.args[2:]
    graph.recompile()
    return graph.forward


class _Traces:
    """The traces of one step at one set of shapes. They differ in what its closure holds."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Dynamo keeps its cache on a function's code, so a copy of the code is a cache of our own.
        self.function = types.FunctionType(function.__code__.replace(), function.__globals__)
        self.compiled: Any = self.function
        self.steps: weakref.WeakSet[Step] = weakref.WeakSet()

    def _trace(self, *arguments: Any) -> Any:
        with dynamo_settings(_SETTINGS), stance_for_tracing():
            if self.compiled is self.function:  # During an export, torch.compile leaves it so.
                self.compiled = torch.compile(
                    self.function, backend=_backend, fullgraph=True, dynamic=False
                )
            compile_as_frame_again(self.function)
            return self.compiled(*arguments)

    def find(self, *arguments: Any) -> tuple[Step, list[Any], Any]:
        try:
            results = call_if_compiled(self.function, *arguments)
        except NotTraced:
            results = None
        _, outputs = results or self._trace(*arguments)
        step, closure = _found.pop()
        self.steps.add(step)
        return step, closure, outputs


_traces: dict[tuple[Any, ...], _Traces] = {}  # In order of last use.


def _drop_old_traces() -> None:
    most = max(MOST_TRACES, member(config, "recompile_limit"))
    while sum(max(len(traces.steps), 1) for traces in _traces.values()) > most:
        forget_traces(_traces.pop(next(iter(_traces))).function)


def capture(
    function: Callable[..., Any], loop: Loop, carries: list[Tensor], xs: list[Tensor]
) -> tuple[Step, list[Any], Any]:
    """The step, the present values of its closure, and what `one_step` says of its outputs.

    Dynamo sees `function` on blank tensors of one step, so that it guards on nothing that varies
    between calls of one loop: the length, strides, aliasing, or which inputs need gradients.
    """
    carries = [torch.empty(c.shape, dtype=c.dtype, device=c.device) for c in carries]
    xs = [torch.empty((1, *x.shape[1:]), dtype=x.dtype, device=x.device) for x in xs]
    blocks = [[torch.empty(1, 0) for _ in range(3)] for _ in loop.descriptions]
    key = loop.origin, *[t.shape for t in (*carries, *xs)]
    # Some versions of torch share Dynamo's settings, and the state of FX, between threads.
    with compile_lock:
        traces = _traces.pop(key) if key in _traces else _Traces(function)
        _traces[key] = traces
        count = len(traces.steps)
        try:
            return traces.find(loop, torch.empty(1, 0, device="cpu"), carries, xs, blocks)
        finally:
            if len(traces.steps) > count:
                failed_guards = guard_failures.pop(traces.function.__code__, None) or [None]
                others = [
                    other[1:] for other in _traces if other[0] is loop.origin and other != key
                ]
                note_trace(loop, failed_guards[0], others[-1] if others else None, key[1:])
            if count == 0 or len(traces.steps) > count:
                _drop_old_traces()
