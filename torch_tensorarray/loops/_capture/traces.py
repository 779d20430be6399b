"""Keeps the traces of steps outside torch.compile. Finding one takes no lock."""

import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.control_flow import dynamo_bypassing_wrapper
from ..._torch.dynamo import (
    Unsupported,
    code_context,
    config,
    copy_size_marks,
    dynamo_settings,
    may_start_dynamo,
)
from ..._torch.functorch import outside_transforms, set_fwd_grad_enabled
from ..._torch.names import member
from ..._torch.patches import blanks_for_wrapped_tensors, shown_to_function_modes
from .._isolation import isolated
from .._plain import ScanStep
from .._retracing import note_fixed_sizes, note_trace
from .._trees import Positions
from .dynamo.guarded_call import GuardedCall
from .entry import traced_with_short_errors
from .errors.refusals import Account, account_of
from .replay.traced_loop import Given, TracedLoop
from .request import Request
from .tensors.generators import RANDOM_FACTORIES
from .tensors.layouts import has_contiguous_rows

# Each takes a megabyte or so. A higher recompile_limit of Dynamo's raises it.
MOST_TRACES = 64
_MOST_REQUESTS = 256

_SETTINGS = {
    "allow_rnn": True,
    "record_runtime_overhead": False,  # For the profiler, at some cost in every call.
    # Shortcuts of torch 2.11, which miss that a new step has other values.
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
}

_clock, _serials = itertools.count(), itertools.count()
_this_thread = threading.local()


def _backend(graph: torch.fx.GraphModule, _: object) -> Callable[..., object]:
    """The graph runs no step. It only tells its thread which tensors the step would get."""
    (node,) = graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper)
    loop = TracedLoop.of(getattr(graph, node.args[1].target))

    def note_operands(*operands: object) -> list[None]:
        _this_thread.found = loop, operands
        return [None] * len(loop.result_order)

    step_graph, node.target, node.args = node.args[1], note_operands, node.args[2:]
    graph.graph.erase_node(step_graph)
    graph.recompile()
    return graph.forward


class Captured(NamedTuple):
    """A step outside torch.compile, with its present closure."""

    loop: TracedLoop
    given: Given
    closure: list[Any]
    ys: Positions | None  # None if the step changes its carry's type, and the request allows that.
    arrays: Sequence[Any]  # The cores of its closure's. Their blocks follow those of the carry's.
    used: list[bool]  # For each block.
    note: Any
    generator: torch.Generator | None


class _NotTraced(Exception):
    def __init__(self, account: Account) -> None:
        self.account = account


class _Trace(GuardedCall):
    last_use = 0
    ys: Positions | None = None

    def use(self, arguments: Sequence[object]) -> Captured:
        self.last_use = next(_clock)
        _, found, arrays, note, draws = self.run(*arguments)
        (loop, given), (positions, used) = vars(_this_thread).pop("found"), found or (None, [])
        if found and self.ys is None:
            self.ys = Positions(positions)
        return Captured(
            loop, given, loop.closure_for(given), self.ys, arrays, used, note, draws and draws[0]
        )


class _Family:
    """The traces of one step, for one set of ranks.

    As in torch.compile, a size or a number that has changed is a symbol from then on, unless all
    have to be `fixed`.
    """

    def __init__(self, fixed: bool) -> None:
        function = traced_with_short_errors
        # Dynamo remembers what has changed under the name of a function's code.
        code = function.__code__.replace(co_name=f"rolled_step_{next(_serials)}")
        self.function, self.fixed = types.FunctionType(code, function.__globals__), fixed
        self.frame_state: dict[str, Any] = {}
        self.traces: list[_Trace] = []  # Other threads read it, so it is replaced and not edited.

    def find(self, arguments: Sequence[object]) -> _Trace | None:
        traces = self.traces
        if len(traces) > 1:
            traces = sorted(traces, key=lambda trace: -trace.last_use)
        for trace in traces:
            if trace.fits(arguments):
                return trace
        return None

    def trace(self, arguments: Sequence[object]) -> _Trace:
        fixing = {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
        settings = {**_SETTINGS, "specialize_float": self.fixed, **(fixing if self.fixed else {})}
        with (
            dynamo_settings(settings),
            blanks_for_wrapped_tensors(),
            shown_to_function_modes(torch.autograd.grad, *RANDOM_FACTORIES),
        ):
            earlier = sys.exc_info()[1]
            try:
                trace = _Trace(self.function, arguments, _backend, self.frame_state)
            except Exception as error:
                raise _NotTraced(account_of(error, earlier)) from error
        trace.last_use = next(_clock)
        self.traces = [*self.traces, trace]
        return trace


class _Store:
    def __init__(self) -> None:
        self.families: dict[Hashable, _Family] = {}
        self.requests: dict[Hashable, Request] = {}


_last_store: Callable[[], _Store | None] = weakref.ref(_Store())


def store() -> _Store:
    """It lives in a place of Dynamo's, which torch.compiler.reset() clears."""
    global _last_store
    if (found := _last_store()) is None:
        found = code_context.get_context(store.__code__).setdefault("store", _Store())
        _last_store = weakref.ref(found)
    return found


def _drop_old_traces() -> None:
    families, most = store().families, max(MOST_TRACES, member(config, "recompile_limit"))
    alive = [trace for family in families.values() for trace in family.traces if not trace.dead]
    kept = sorted(alive, key=lambda trace: -trace.last_use)[:most]
    for key, family in list(families.items()):
        family.traces = [trace for trace in family.traces if trace in kept]
        if not family.traces:
            del families[key]
            store().requests.clear()  # Their keys would keep the step's class alive.


def _check_dynamo_can_start() -> None:
    if binding.is_tracing() or not may_start_dynamo():
        cause = "Dynamo is disabled here, as by export, a dispatch mode or set_stance"
        raise _NotTraced(Account(cause, (), None))


@isolated
def _new_trace(arguments: Sequence[Any]) -> _Trace:
    step, request = arguments[:2]
    # A step that is not run is traced for the very shapes of its outputs.
    family = store().families.get(request.family) or _Family(fixed=not request.checks_carry)
    if (trace := family.find(arguments)) is not None:  # Another thread has just made it.
        return trace
    _check_dynamo_can_start()
    last = max(family.traces, key=lambda trace: trace.last_use, default=None)
    try:
        trace = family.trace(arguments)
    except _NotTraced as failure:
        if family.fixed or last is None:
            raise
        # Dynamo cannot follow all code with symbols that it can with numbers.
        family = _Family(fixed=True)
        trace = family.trace(arguments)
        note_fixed_sizes(failure.account.cause)
    store().families[request.family] = family
    note_trace(step, request.origin, None if last is None else last.failed_guard(arguments))
    _drop_old_traces()
    return trace


def _blank(tensor: Tensor, shape: Sequence[int], first_dim: int) -> Tensor:
    """It has one element, since requests are kept."""
    blank = torch.empty_strided(shape, [0] * len(shape), dtype=tensor.dtype, device=tensor.device)
    if vars(tensor):
        copy_size_marks(tensor, blank, first_dim)
    return blank


def remember(request: Request, carries: list[Tensor], xs: list[Tensor], key: Hashable) -> None:
    """Readies a request for `capture`. With a key, later calls find it in the store.

    Dynamo sees blank tensors of one step, so that it guards on nothing that varies between calls of
    one loop: the length, strides, aliasing, or which inputs need gradients.
    """
    request.needs_grad = tuple([tensor.requires_grad for tensor in (*carries, *xs)])
    request.contiguous_rows = tuple(map(has_contiguous_rows, xs))
    request.family = request.origin, request.checks_carry, *[t.dim() for t in (*carries, *xs)]
    with outside_transforms():
        request.blanks = (
            torch.empty(1, 0, dtype=torch.float32, device="cpu"),
            [_blank(carry, carry.shape, 0) for carry in carries],
            [_blank(x, (1, *x.shape[1:]), 1) for x in xs],
            [[torch.empty(1, 0) for _ in range(3)] for _ in request.descriptions],
        )
    if key is not None and not (request.numbers or request.carry_layout.constants):
        if len(recent := store().requests) >= _MOST_REQUESTS:
            recent.clear()
        recent[key] = request


def _capture(step: ScanStep, request: Request) -> Captured:
    arguments, family = (
        (step, request, *(request.blanks or ()), ()),
        store().families.get(request.family),
    )
    if family and not binding.is_transformed(()) and (trace := family.find(arguments)):
        return trace.use(arguments)
    # Dynamo cannot start under a transform, and from torch 2.16 on refuses a dual tensor.
    with outside_transforms(), set_fwd_grad_enabled(False):
        return ((family and family.find(arguments)) or _new_trace(arguments)).use(arguments)


@isolated
def _capture_anew(step: ScanStep, request: Request) -> Captured:
    arguments = step, request, *(request.blanks or ()), ()
    _check_dynamo_can_start()
    return _Family(fixed=True).trace(arguments).use(arguments)


def capture_anew(step: ScanStep, request: Request) -> Captured:
    """A trace that is not kept. Only the sizes that have been marked are symbols in it."""
    return capture(step, request, _capture_anew)


def capture(
    step: ScanStep, request: Request, find: Callable[[ScanStep, Request], Captured] = _capture
) -> Captured:
    """Signals are held meanwhile, since Dynamo's guards swallow every exception."""
    try:
        return binding.call_holding_signals(find, step, request)
    except _NotTraced as failure:
        account, cause = failure.account, failure.__cause__
    text = None
    if not request.checks_carry:
        text = (
            "scan: at length 0 the step is traced to learn the shapes of ys, but "
            f"{account.located()}\nHandle empty inputs before the loop."
        )
    # The traceback of a graph break has only Dynamo's frames.
    is_explained = account.mistake is not None or isinstance(cause, Unsupported)
    raise account.as_error(text) from (None if is_explained else cause)
