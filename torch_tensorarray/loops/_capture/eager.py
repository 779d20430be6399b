"""Uses Dynamo outside torch.compile, for its traces and their guards alone."""

import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import (
    blanks_for_wrapped_tensors,
    call_if_compiled,
    compile_as_frame_again,
    compile_lock,
    config,
    copy_size_marks,
    dynamo_bypassing_wrapper,
    dynamo_settings,
    forget_traces,
    guard_failures,
    member,
    shown_to_function_modes,
    stance_for_tracing,
)
from .markers import Loop
from .retracing import note_fixed_sizes, note_trace
from .step import Step

# Each takes a megabyte or so. A higher recompile_limit of Dynamo's raises it.
MOST_TRACES = 64

_SETTINGS = {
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


_found: list[tuple[Step, Any]] = []  # What the graph that has just run was called with.


def _backend(graph: torch.fx.GraphModule, _: Any) -> Any:
    (node,) = graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper)
    step = Step.of(getattr(graph, node.args[1].target))

    def note_operands(*operands: Any) -> list[None]:
        _found.append((step, step.surroundings(operands)))
        return [None] * len(step.result_order)

    node.target, node.args = note_operands, node.args[2:]
    graph.recompile()
    return graph.forward


_serials = itertools.count()


class _Traces:
    """The traces of one step, for one set of ranks.

    As in torch.compile, a size or a number that has changed is a symbol from then on, unless all
    have to be `fixed`.
    """

    def __init__(self, function: Callable[..., Any], fixed: bool) -> None:
        # Dynamo keeps its cache on a function's code, and what has changed under that code's name.
        code = function.__code__.replace(co_name=f"rolled_step_{next(_serials)}")
        self.function, self.fixed = types.FunctionType(code, function.__globals__), fixed
        self.compiled: Any = self.function
        self.steps: weakref.WeakSet[Step] = weakref.WeakSet()

    def _trace(self, *arguments: Any) -> Any:
        with (
            dynamo_settings({**_SETTINGS, "specialize_float": self.fixed}),
            stance_for_tracing(),
            blanks_for_wrapped_tensors(),
            shown_to_function_modes(torch.autograd.grad),
        ):
            if self.compiled is self.function:  # During an export, torch.compile leaves it so.
                dynamic = False if self.fixed else None
                self.compiled = torch.compile(
                    self.function, backend=_backend, fullgraph=True, dynamic=dynamic
                )
            compile_as_frame_again(self.function)
            return self.compiled(*arguments)

    def find(self, loop: Loop, *arguments: Any) -> Any:
        try:
            results = call_if_compiled(self.function, loop, *arguments)
        except NotTraced:
            results = None
        _, *outputs = results or self._trace(loop, *arguments)
        step, surroundings = _found.pop()
        if step not in self.steps:
            self.steps.add(step)
            note_trace(loop, (guard_failures.pop(self.function.__code__, None) or [None])[0])
            _drop_old_traces()
        return step, surroundings, *outputs


_traces: dict[tuple[Any, ...], _Traces] = {}  # In order of last use.


def _drop_old_traces() -> None:
    most = max(MOST_TRACES, member(config, "recompile_limit"))
    while sum(max(len(traces.steps), 1) for traces in _traces.values()) > most:
        forget_traces(_traces.pop(next(iter(_traces))).function)


def _blank(tensor: Tensor, shape: Any, first_dim: int) -> Tensor:
    blank = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    if vars(tensor):
        copy_size_marks(tensor, blank, first_dim)
    return blank


def capture(
    function: Callable[..., Any], loop: Loop, carries: list[Tensor], xs: list[Tensor]
) -> Any:
    """The step, its present surroundings, and all but the first of the results of `function`.

    Dynamo sees `function` on blank tensors of one step, so that it guards on nothing that varies
    between calls of one loop: the length, strides, aliasing, or which inputs need gradients.
    """
    carries = [_blank(carry, carry.shape, 0) for carry in carries]
    xs = [_blank(x, (1, *x.shape[1:]), 1) for x in xs]
    blocks = [[torch.empty(1, 0) for _ in range(3)] for _ in loop.descriptions]
    arguments = loop, torch.empty(1, 0, device="cpu"), carries, xs, blocks
    key = loop.origin, loop.checks_carry, *[t.dim() for t in (*carries, *xs)]
    # Some versions of torch share Dynamo's settings, and the state of FX, between threads.
    with compile_lock:
        # A step that is not run is traced for the very shapes of its outputs.
        traces = _traces.pop(key, None) or _Traces(function, fixed=not loop.checks_carry)
        _traces[key] = traces
        try:
            return traces.find(*arguments)
        except RuntimeError as error:
            if not traces.steps:
                forget_traces(_traces.pop(key).function)
            if traces.fixed or not traces.steps:
                raise
            # Dynamo cannot follow all code with symbols that it can with numbers.
            fixed = _Traces(function, fixed=True)
            found, _traces[key] = fixed.find(*arguments), fixed
            forget_traces(traces.function)
            note_fixed_sizes(error)
            return found
