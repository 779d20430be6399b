"""What a graph that is traced around a loop has to know of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch.dispatch import OpOverload, get_proxy_mode, memory_budget

LOOP_SCHEMA = "(str key, Tensor[] inputs, Tensor unique) -> Tensor[]"
_RECOMPUTED = CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE


def keep_with_graph(plan: object, fakes: list[Tensor]) -> list[Tensor]:
    """Ties the plan to the fake results of its operator, which a traced graph keeps as examples.

    The graph has only the plan's name, and its backward pass may outlive all of Dynamo's caches.
    """
    for fake in fakes:
        vars(fake.untyped_storage())["tensorarray_plan"] = plan
    return fakes


def _keep_random_numbers(operator: OpOverload, outputs: list[Tensor]) -> None:
    """Makes backward see the numbers that the last traced call of `operator` draws.

    To save memory, AOTAutograd runs operators again in backward. It restores the generator only for
    those that are marked for recomputation, and for an operator like ours only the CPU's.
    """
    mode = get_proxy_mode()
    if mode is None:
        return
    call = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
    wants_memory = call.meta.get("recompute") in _RECOMPUTED or memory_budget() < 1
    is_replayed = wants_memory and all(output.is_cpu for output in outputs)
    for node in (call, *call.users):
        node.meta["recompute"] = _RECOMPUTED[0] if is_replayed else CheckpointPolicy.MUST_SAVE
    if not is_replayed and memory_budget() < 1:
        call.meta["memory_budget"] = 1.0  # A smaller one would overrule that mark.


def call_for_a_loop(
    operator: OpOverload, key: str, inputs: Sequence[Tensor | None], after: Tensor | None = None
) -> list[Tensor]:
    """A compiler cannot move the call in front of whatever makes `after`."""
    # An empty tensor is never merged with another, so neither are two loops that draw numbers.
    unique = torch.empty(0, device="cpu") if after is None else after.reshape(-1)[:0]
    outputs = operator(key, inputs, unique)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        _keep_random_numbers(operator, outputs)
    return outputs
