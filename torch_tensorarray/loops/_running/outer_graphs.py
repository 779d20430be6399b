"""What a graph that is traced around a loop has to know of it."""

import sys
import weakref
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch_private import get_proxy_mode, member, memory_budget
from .._planning import Plan

# A traced graph keeps its fake tensors, and so their mode, for as long as it may be run.
_plans_of_graphs: "weakref.WeakKeyDictionary[Any, dict[str, Plan]]" = weakref.WeakKeyDictionary()


def keep_with_graph(plan: Plan, fake: Tensor) -> None:
    """The graph has only the plan's name, and a backward pass may outlive Dynamo's caches."""
    _plans_of_graphs.setdefault(member(fake, "fake_mode"), {})[plan.key] = plan


def forbid_recomputation(operator: Any) -> None:
    """Makes the graph that is being traced save the results of its last call of `operator`.

    To save memory, AOTAutograd runs operators again in backward, and it knows only some of them to
    be random. The loop would then draw other numbers.
    """
    mode = get_proxy_mode()
    if mode is None:
        return
    call = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
    for node in call.users:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if memory_budget() == 0:  # That budget alone would overrule the above.
        call.meta["memory_budget"] = sys.float_info.epsilon
