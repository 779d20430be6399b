"""Reads from Dynamo's graph what a step does besides computing."""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...._torch.control_flow import cond_op, dynamo_bypassing_wrapper
from ...._torch.dispatch import OpOverload, OpOverloadPacket
from ...._torch.sizes import free_unbacked_symbols
from ..._compiler.autodiff.functional import OWN_NAMESPACES, edits_a_list
from ..._errors import CANNOT_ROLL, users_lines
from ..._step import Effects
from ..._step.array_markers import slice_marker
from ..branches.markers import choose, narrowed, select
from ..branches.predication import dropped_calls
from ..dynamo.graphs import calls_in, example, is_the_users, name_of
from ..errors.refusals import NO_DERIVATIVES_IN_EXPORT, Account
from ..gradients.functions import FUNCTION, function_marker
from ..tensors.prefixes import stretch
from ..tensors.views import count_edit, data_with_a_version
from ..tracing.mode import gradient


def check_branches(graph: GraphModule) -> None:
    regions = [module.graph for module in graph.modules() if isinstance(module, GraphModule)]
    for region in regions:
        for node in region.find_nodes(op="call_function", target=cond_op):
            if any(not isinstance(e, Tensor) or free_unbacked_symbols(e) for e in example(node)):
                cause = "the branches of torch.cond must return tensors of the same shapes"
                raise RuntimeError(CANNOT_ROLL + cause)


_ONLY_FOR_BACKWARD = {
    "register_hook": "registers a hook",
    "_jvp_increment_nesting": "uses forward mode itself",
    gradient.__name__: "calls torch.autograd.grad",
    stretch.__name__: "takes a slice whose length varies",
    "_get_data_attr": "uses .data",
    data_with_a_version.__name__: "uses .data",
    count_edit.__name__: "edits a row at a counter by a _foreach_ operator",
}


def _has_a_function(graph: GraphModule) -> bool:
    """Dynamo traces an autograd.Function's backward under no_grad, for first derivatives alone."""
    return any(name_of(node) == FUNCTION for node in calls_in(graph))


def _turns_gradients_on(graph: GraphModule) -> bool:
    """With a block of the user's own. Those of torch.func and of arrays keep no history."""
    return any(
        name_of(node) == "_set_grad_enabled" and node.args[0] and is_the_users(node)
        for node in calls_in(graph)
    )


def _obstacle(graph: GraphModule) -> str | None:
    """What the step does that only a plan's own backward can follow."""
    for node in calls_in(graph):
        if cause := _ONLY_FOR_BACKWARD.get(name_of(node)):
            return cause
        if name_of(node) == FUNCTION and node.kwargs.get("dirty_idx"):
            return "uses an autograd.Function that edits its input"
        if name_of(node) == "_grad_increment_nesting" and _has_a_function(graph):
            return "uses both torch.func and an autograd.Function"
        if isinstance(node.target, (OpOverload, OpOverloadPacket)):
            if str(node.target).partition(".")[0] not in OWN_NAMESPACES:
                return "calls a custom operator"
    return None


def effects_of(graph: GraphModule, ys: int = 0) -> Effects:
    calls = calls_in(graph)
    targets = {node.target for node in calls}
    has_hooks = "register_hook" in map(name_of, calls) or bool(dropped_calls(graph))
    return Effects(
        obstacle=_obstacle(graph),
        orders=1 if _has_a_function(graph) else math.inf,
        has_own_derivatives=function_marker in targets or has_hooks,
        has_slices=slice_marker in targets or stretch in targets,
        has_inner_loops=dynamo_bypassing_wrapper in targets,
        turns_gradients_on=_turns_gradients_on(graph),
        branching_ys=None if targets.isdisjoint([narrowed, select, choose]) else ys,
    )


def check_exportable(graph: GraphModule) -> None:
    """Refuses the calls that export would get wrong."""
    for node in calls_in(graph):
        # Export loses track of these gradients, and stores fake tensors in their place.
        if name_of(node).endswith("_increment_nesting") or node.target in (
            gradient,
            torch.autograd.grad,
        ):
            cause = NO_DERIVATIVES_IN_EXPORT
        elif name_of(node) == "_enter_autocast" and node.args[2]:
            cause = "export cannot keep autocast in a step; turn it on around the loop, or cast"
        elif edits_a_list(name_of(node)):
            cause = "export cannot keep one edit of a list of tensors; edit them one by one"
        else:
            continue
        stacks = [n.stack_trace for n in node.graph.nodes if n >= node and n.stack_trace]
        raise RuntimeError(Account(cause, users_lines(next(iter(stacks), None)), None).text())
