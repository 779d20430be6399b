"""Captures a loop as one node of the graph that torch.compile or torch.export is making."""

import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._torch.control_flow import dynamo_bypassing_wrapper, maybe_compile_and_run_fn
from ..._torch.dispatch import get_proxy_mode
from ..._torch.dynamo import (
    Frame,
    TorchPatcher,
    Unsupported,
    VariableTracker,
    dynamo_settings,
    fake_of,
)
from ..._torch.names import member
from ..._tracing.tracer import for_real, is_outermost, wants_one_graph
from .._carry import cannot_roll
from .._errors import CANNOT_ROLL
from .branches.aliases import note_aliases_of_a_loop
from .dynamo.graphs import example
from .entry import traced, traced_with_short_errors
from .errors.refusals import account_of
from .replay.traced_loop import TracedLoop

# As in strict export.
_EXPORT_SETTINGS = {"allow_rnn": True, "automatic_dynamic_shapes": False, "specialize_float": True}


def _plan_last_loop(frame: Frame, flat: VariableTracker) -> str | None:
    """Returns why that fails, if it does, while the graph can still be broken."""
    tracer = member(frame.output, "current_tracer")
    call = next(n for n in reversed(tracer.graph.nodes) if n.target is dynamo_bypassing_wrapper)
    if tracer.source_target is dynamo_bypassing_wrapper:  # It is planned with the step around it.
        note_aliases_of_a_loop(call, frame.output.nn_modules[call.args[1].target].graph)
        return None
    given: Any = torch.fx.map_arg(call.args[2:], example)
    try:
        constants = TracedLoop.of(frame.output.nn_modules[call.args[1].target]).prepare(given)
    except RuntimeError as error:
        return str(error).removeprefix(CANNOT_ROLL)
    for result in map(flat.items.__getitem__, constants):
        result.requires_grad = result.has_grad_fn = False
        fake_of(result).detach_()
    return None


def _under_dynamo(*arguments: Any) -> tuple[list[Tensor], Any, Any]:
    is_short = wants_one_graph() and is_outermost()
    flat, found, _, note, _ = (traced_with_short_errors if is_short else traced)(*arguments)
    if (obstacle := for_real(_plan_last_loop, flat)) is not None:
        cannot_roll(obstacle)
    return flat, found, note


def roll_in_graph(*arguments: object) -> tuple[list[Tensor], Any, Any]:
    """Takes and returns what `one_step` does, and the step's note.

    An export that is not strict has no Dynamo yet.
    """
    if is_dynamo_compiling():
        return _under_dynamo(*arguments)
    # Export has swapped their weights. A step that noticed it first would have a side effect.
    for module in member(get_proxy_mode().tracer, "scope_root").modules():
        if isinstance(module, torch.nn.RNNBase):
            member(module, "_update_flat_weights")()
    earlier = sys.exc_info()[1]
    # The patcher would turn off the checks of torch.distributions for good.
    with dynamo_settings(_EXPORT_SETTINGS), mock.patch.object(TorchPatcher, "patch", lambda: None):
        try:
            return maybe_compile_and_run_fn(_under_dynamo, *arguments)
        except Unsupported as error:
            raise account_of(error, earlier).as_error() from None
