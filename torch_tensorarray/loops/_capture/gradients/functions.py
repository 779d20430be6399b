"""Makes up for what Dynamo leaves out of an autograd.Function in a step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...._native import binding
from ...._torch.dynamo import (
    AutogradFunctionVariable,
    Frame,
    TensorVariable,
    VariableTracker,
    fake_of,
)
from ...._torch.functorch import is_batchedtensor, peek_interpreter_stack, wrapped_in
from ...._torch.names import member
from ...._torch.pytree import tree_flatten, tree_map_only, tree_unflatten
from ..._errors import CANNOT_ROLL
from ..._step.groups import Tensors
from .questions import in_a_function

FUNCTION = "autograd_function_apply"  # The name of its call in Dynamo's graph.


@torch.fx.node.has_side_effect
def function_marker(constants: Sequence[Tensor], with_own_vmap: Sequence[Tensor]) -> None:
    """Stands before a Function. A replay calls `check_arguments` in its place."""


def marking_functions() -> AbstractContextManager[object]:
    """A context for Dynamo's trace of a step, under the compile lock.

    Dynamo drops a Function's derivative for each argument that it takes for a constant, and
    inlines the forward if all are. But it sees no tangent, and no gradient under vmap's wrappers.
    """
    usual = member(AutogradFunctionVariable, "call_apply")

    def call_apply(variable: VariableTracker, frame: Frame, args: Any, kwargs: Any) -> Any:
        given = (argument.realize() for argument in (*args, *kwargs.values()))
        tensors = [argument for argument in given if isinstance(argument, TensorVariable)]
        if peek_interpreter_stack() is None:  # Dynamo misses that an edit of a view gave a history.
            for tensor in tensors:
                tensor.requires_grad = fake_of(tensor).requires_grad
        constants = [t for t in tensors if not (t.requires_grad and torch.is_grad_enabled())]
        has_own_vmap = variable.fn_cls.vmap is not torch.autograd.Function.vmap
        groups = tuple([t.as_proxy() for t in g] for g in (constants, tensors * has_own_vmap))
        frame.output.create_proxy("call_function", function_marker, groups, {})
        with in_a_function(frame.output):
            return usual(variable, frame, args, kwargs)

    return mock.patch.object(AutogradFunctionVariable, "call_apply", call_apply)


def check_arguments(
    constants: Sequence[Tensor], with_own_vmap: Sequence[Tensor], is_transformed: bool
) -> None:
    for layer in (layer for tensor in constants for layer in wrapped_in(tensor)):
        if binding.has_tangent(layer) or (layer.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError(
                f"{CANNOT_ROLL}an argument of an autograd.Function has a gradient or a tangent "
                "that Dynamo did not see, as under torch.func or after a later edit in place, so "
                "the Function's own derivative would be lost; use compile=False"
            )
    if is_transformed and any(is_batchedtensor(t) for a in with_own_vmap for t in wrapped_in(a)):
        raise RuntimeError(
            f"{CANNOT_ROLL}the step uses an autograd.Function with a vmap of its own; set "
            "generate_vmap_rule, or use compile=False"
        )


def applied(forward: GraphModule, backward: GraphModule, *arguments: object, **options: Any) -> Any:
    """As Dynamo's `autograd_function_apply`, which has no vmap."""
    structure: Any = None
    saved: list[Any] = []  # Its tensors are extra results, since vmap has to see them.

    class Applied(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Tensor) -> Any:
            nonlocal structure
            output, saved[:] = forward(*arguments)
            results, structure = tree_flatten(output)
            return *results, *(value.detach() for value in saved if isinstance(value, Tensor))

        @staticmethod
        def setup_context(ctx: Any, inputs: Tensors, outputs: Tensors) -> None:
            extra = outputs[structure.num_leaves :]
            marked = (outputs[n] for n in options["non_differentiable_idx"])
            ctx.mark_non_differentiable(*marked, *extra)
            ctx.save_for_backward(*extra)

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            supply = iter(ctx.saved_tensors)
            values = tree_map_only(Tensor, lambda _: next(supply), saved)
            return backward(*gradients[: structure.num_leaves], *values)

    outputs = Applied.apply(*arguments)
    return tree_unflatten(outputs[: structure.num_leaves], structure)
