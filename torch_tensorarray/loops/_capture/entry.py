"""The function that Dynamo traces for a loop, in a graph and outside one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ..._torch.control_flow import dynamo_bypassing_wrapper
from ..._torch.dynamo import Frame
from ..._tracing import tracer
from ..._tracing.tracer import for_real
from .._plain import ScanStep
from .dynamo.within import call_within
from .errors.refusals import short_errors
from .replay.traced_loop import TracedLoop
from .request import GraphOptions, Request
from .tracing.markers import one_step
from .tracing.mode import note_callers_modes

Blocks = list[list[Tensor]]


def _as_operator(graph: GraphModule) -> Callable[..., tuple[Tensor, ...]]:
    """What runs in place of `one_step` in an outer graph."""
    return TracedLoop.of(graph).run_as_graph


def traced(*arguments: Any) -> Any:
    """Takes what `one_step` does. It also returns the step's real arrays, note and generator."""
    for_real(note_callers_modes)
    results, found = dynamo_bypassing_wrapper(_as_operator, one_step, *arguments)
    return (
        results,
        found,
        () if arguments[1].origin is None else tracer.recall("arrays_of_the_closure"),
        tracer.recall("note") if arguments[1].has_a_note else None,
        tracer.recall("generator"),
    )


def _short_errors(frame: Frame) -> AbstractContextManager[None]:
    return short_errors(frame)


def traced_with_short_errors(
    step: ScanStep,
    request: Request,
    control: Tensor,
    carries: list[Tensor],
    xs: list[Tensor],
    blocks: Blocks,
    options: GraphOptions,
) -> Any:
    return call_within(_short_errors, traced, step, request, control, carries, xs, blocks, options)
