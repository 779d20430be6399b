"""Keeps the traces of steps outside torch.compile. Finding one takes no lock."""

import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import (
    blanks_for_wrapped_tensors,
    code_context,
    config,
    copy_size_marks,
    dynamo_bypassing_wrapper,
    dynamo_settings,
    may_start_dynamo,
    member,
    outside_transforms,
    set_fwd_grad_enabled,
    shown_to_function_modes,
)
from .._isolation import isolated
from .dynamo import GuardedCall
from .layouts import has_contiguous_rows
from .markers import Loop
from .refusals import Account, account_of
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
}

_clock, _serials = itertools.count(), itertools.count()
_this_thread = threading.local()


def _backend(graph: torch.fx.GraphModule, _: Any) -> Any:
    """The graph runs no step. It only tells its thread which tensors the step would get."""
    (node,) = graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper)
    step = Step.of(getattr(graph, node.args[1].target))

    def note_operands(*operands: Any) -> list[None]:
        _this_thread.found = step, operands
        return [None] * len(step.result_order)

    node.target, node.args = note_operands, node.args[2:]
    graph.recompile()
    return graph.forward


class NotTraced(Exception):
    def __init__(self, account: Account) -> None:
        self.account = account


class _Trace(GuardedCall):
    last_use = 0

    def fits(self, arguments: Sequence[Any]) -> bool:
        _being_checked.append(self)
        try:
            return super().fits(arguments)
        finally:
            _being_checked.remove(self)

    def use(self, arguments: Sequence[Any]) -> Any:
        self.last_use = next(_clock)
        _, *outputs = self.run(*arguments)
        return *vars(_this_thread).pop("found"), *outputs


_being_checked: list[_Trace] = []


def _give_up_locked_traces() -> None:
    """Guards hold a mutex as they check. In a forked child, no thread would ever release it."""
    for trace in _being_checked:
        trace.dead.append(None)


os.register_at_fork(after_in_child=_give_up_locked_traces)


class _Family:
    """The traces of one step, for one set of ranks.

    As in torch.compile, a size or a number that has changed is a symbol from then on, unless all
    have to be `fixed`.
    """

    def __init__(self, function: Callable[..., Any], fixed: bool) -> None:
        # Dynamo remembers what has changed under the name of a function's code.
        code = function.__code__.replace(co_name=f"rolled_step_{next(_serials)}")
        self.function, self.fixed = types.FunctionType(code, function.__globals__), fixed
        self.frame_state: dict[str, Any] = {}
        self.traces: list[_Trace] = []  # Other threads read it, so it is replaced and not edited.

    def find(self, arguments: Sequence[Any]) -> _Trace | None:
        traces = self.traces
        if len(traces) > 1:
            traces = sorted(traces, key=lambda trace: -trace.last_use)
        for trace in traces:
            if trace.fits(arguments):
                return trace
        return None

    def trace(self, arguments: Sequence[Any]) -> _Trace:
        fixing = {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
        settings = {**_SETTINGS, "specialize_float": self.fixed, **(fixing if self.fixed else {})}
        with (
            dynamo_settings(settings),
            blanks_for_wrapped_tensors(),
            shown_to_function_modes(torch.autograd.grad),
        ):
            earlier = sys.exc_info()[1]
            try:
                trace = _Trace(self.function, arguments, _backend, self.frame_state)
            except Exception as error:
                raise NotTraced(account_of(error, earlier)) from error
        trace.last_use = next(_clock)
        self.traces = [*self.traces, trace]
        return trace


def _families() -> dict[tuple[Any, ...], _Family]:
    """In a place of Dynamo's, which torch.compiler.reset() clears."""
    return code_context.get_context(_families.__code__)


def _drop_old_traces() -> None:
    families, most = _families(), max(MOST_TRACES, member(config, "recompile_limit"))
    alive = [trace for family in families.values() for trace in family.traces if not trace.dead]
    kept = sorted(alive, key=lambda trace: -trace.last_use)[:most]
    for key, family in list(families.items()):
        family.traces = [trace for trace in family.traces if trace in kept]
        if not family.traces:
            del families[key]


@isolated
def _new_trace(function: Callable[..., Any], key: Any, arguments: Sequence[Any]) -> _Trace:
    loop = arguments[0]
    # A step that is not run is traced for the very shapes of its outputs.
    family = _families().get(key) or _Family(function, fixed=not loop.checks_carry)
    if (trace := family.find(arguments)) is not None:  # Another thread has just made it.
        return trace
    if binding.is_tracing() or not may_start_dynamo():
        cause = "Dynamo is disabled here, as by export, a dispatch mode or set_stance"
        raise NotTraced(Account(cause, (), None))
    last = max(family.traces, key=lambda trace: trace.last_use, default=None)
    try:
        trace = family.trace(arguments)
    except NotTraced as failure:
        if family.fixed or last is None:
            raise
        # Dynamo cannot follow all code with symbols that it can with numbers.
        family = _Family(function, fixed=True)
        trace = family.trace(arguments)
        note_fixed_sizes(failure.account.cause)
    _families()[key] = family
    note_trace(loop, None if last is None else last.failed_guard(arguments))
    _drop_old_traces()
    return trace


def _blank(tensor: Tensor, shape: Any, first_dim: int) -> Tensor:
    blank = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    if vars(tensor):
        copy_size_marks(tensor, blank, first_dim)
    return blank


def capture(
    function: Callable[..., Any], loop: Loop, carries: list[Tensor], xs: list[Tensor]
) -> Any:
    """The step, the inputs of its graph, and all but the first of the results of `function`.

    Dynamo sees `function` on blank tensors of one step, so that it guards on nothing that varies
    between calls of one loop: the length, strides, aliasing, or which inputs need gradients.
    Hold signals around the call, since Dynamo's guards swallow every exception.
    """
    loop.needs_grad = tuple([tensor.requires_grad for tensor in (*carries, *xs)])
    loop.contiguous_rows = tuple(map(has_contiguous_rows, xs))
    key = loop.origin, loop.checks_carry, *[t.dim() for t in (*carries, *xs)]
    # Dynamo cannot start under a transform, and from torch 2.16 on refuses a dual tensor.
    with outside_transforms(), set_fwd_grad_enabled(False):
        carries = [_blank(carry, carry.shape, 0) for carry in carries]
        xs = [_blank(x, (1, *x.shape[1:]), 1) for x in xs]
        blocks = [[torch.empty(1, 0) for _ in range(3)] for _ in loop.descriptions]
        arguments = loop, torch.empty(1, 0, device="cpu"), carries, xs, blocks
        family = _families().get(key)
        trace = (family and family.find(arguments)) or _new_trace(function, key, arguments)
        return trace.use(arguments)
