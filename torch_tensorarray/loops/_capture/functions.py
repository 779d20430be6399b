"""An autograd.Function in a step under torch.func, for which Dynamo's own form has no vmap."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..._torch_private import tree_flatten, tree_map_only, tree_unflatten


def applied(forward: GraphModule, backward: GraphModule, *arguments: Any, **options: Any) -> Any:
    """Takes the arguments of Dynamo's `autograd_function_apply`."""
    structure: Any = None
    saved: list[Any] = []  # Its tensors are extra results, since vmap has to see them.

    class Applied(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            nonlocal structure
            output, saved[:] = forward(*arguments)
            results, structure = tree_flatten(output)
            return *results, *(value.detach() for value in saved if isinstance(value, Tensor))

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
            extra = outputs[structure.num_leaves :]
            marked = (outputs[n] for n in options["non_differentiable_idx"])
            ctx.mark_non_differentiable(*marked, *extra)
            ctx.save_for_backward(*extra)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            supply = iter(ctx.saved_tensors)
            values = tree_map_only(Tensor, lambda _: next(supply), saved)
            return backward(*gradients[: structure.num_leaves], *values)

    outputs = Applied.apply(*arguments)
    return tree_unflatten(outputs[: structure.num_leaves], structure)
