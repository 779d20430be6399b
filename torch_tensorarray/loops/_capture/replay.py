"""Runs Dynamo's graph of a step on a plan's fake tensors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch_private import (
    OpOverload,
    OpOverloadPacket,
    assert_async,
    cond_op,
    dynamo_bypassing_wrapper,
    free_unbacked_symbols,
    member,
    peek_interpreter_stack,
    tag_activation_checkpoint,
)
from .._checks import require
from .._compiler.autodiff.functional import OWN_NAMESPACES
from .._compiler.autodiff.joint import refusal_for
from .._compiler.autodiff.ties import tied
from .._compiler.ir.interface import Repeat
from .._errors import CANNOT_ROLL, note_lines, users_lines
from .call import Operands
from .floats import call_with_floats
from .functions import applied, check_arguments, function_marker
from .graphs import calls_in, example, is_the_users, name_of, type_like
from .indexing import assign, gradient
from .markers import enter, enter_array, leave
from .planning import Plans
from .recomputed import recomputed
from .refusals import Account
from .unwinding import Unwinding
from .views import data_with_a_version
from .windows import is_only_a_bound


def check_branches(graph: GraphModule) -> None:
    regions = [module.graph for module in graph.modules() if isinstance(module, GraphModule)]
    for region in regions:
        for node in region.find_nodes(op="call_function", target=cond_op):
            if any(not isinstance(e, Tensor) or free_unbacked_symbols(e) for e in example(node)):
                cause = "the branches of torch.cond must return tensors of the same shapes"
                raise RuntimeError(CANNOT_ROLL + cause)


_ONLY_FOR_BACKWARD = {
    "register_hook": "registers a hook",
    gradient.__name__: "calls torch.autograd.grad",
    "_get_data_attr": "uses .data",
    data_with_a_version.__name__: "uses .data",
}
_FUNCTION = "autograd_function_apply"


def has_a_function(graph: GraphModule) -> bool:
    """Dynamo traces an autograd.Function's backward under no_grad, for first derivatives alone."""
    return any(name_of(node) == _FUNCTION for node in calls_in(graph))


def turns_gradients_on(graph: GraphModule) -> bool:
    """With a block of the user's own. Those of torch.func and of arrays keep no history."""
    return any(
        name_of(node) == "_set_grad_enabled" and node.args[0] and is_the_users(node)
        for node in calls_in(graph)
    )


def obstacle_to_transforms(graph: GraphModule) -> str | None:
    """What the step does that only a plan's own backward can follow."""
    for node in calls_in(graph):
        if cause := _ONLY_FOR_BACKWARD.get(name_of(node)):
            return cause
        if name_of(node) == _FUNCTION and node.kwargs.get("dirty_idx"):
            return "uses an autograd.Function that edits its input"
        if name_of(node) == "_grad_increment_nesting" and has_a_function(graph):
            return "uses both torch.func and an autograd.Function"
        if isinstance(node.target, (OpOverload, OpOverloadPacket)):
            if str(node.target).partition(".")[0] not in OWN_NAMESPACES:
                return "calls a custom operator"
    return None


def _checked_gradients(gradients: Sequence[Any], node: Node) -> Sequence[Any]:
    """The step may have asked which of them are None, and been answered by Dynamo's examples."""
    if [g is None for g in gradients] != [g is None for g in example(node)]:
        raise RuntimeError(
            f"{CANNOT_ROLL}its trace cannot tell which gradients of torch.autograd.grad are None; "
            "pass materialize_grads=True, or use compile=False"
        )
    return gradients


def _is_an_assert_statement(node: Node) -> bool:
    """Dynamo has made a call of it, which raises another type."""
    return any(
        (line.line or "").startswith("assert") for line in users_lines(node.stack_trace)[-1:]
    )


def _only_reshapes(view: Node) -> bool:
    """Then it may copy. It may have to, since the strides are not those that Dynamo has seen."""
    result = example(view)
    return (
        not view.kwargs
        and member(result, "_version") == 0
        and not isinstance(view.args[-1], torch.dtype)
    )


def _register_hook(tensor: Tensor, hook: Any, *closure: Any) -> Tensor:
    if tensor.requires_grad:  # Dynamo has told the step that every carry does.
        tensor.register_hook(lambda given: tied(hook(given, *closure), [given]))
    return tensor


class Replay(Unwinding):
    """With given tensors in place of `enter` and each `enter_array`. It notes what reaches `leave`.

    `branch_plans` has to last until the step is lowered, since its graph has only their names.
    """

    def __init__(
        self, graph: GraphModule, entered: list[list[Tensor]], branch_plans: dict[Any, Plans]
    ) -> None:
        super().__init__(graph)
        # As a whole, and not by a transform that the step itself applies.
        self.is_transformed = peek_interpreter_stack() is not None
        self.entered, self.branch_plans = entered, branch_plans
        self.left: Any = None

    def _call_region(self, region: GraphModule, *operands: Any) -> Any:
        replay = Replay(region, [], self.branch_plans)
        replay.is_transformed = self.is_transformed
        return replay.run(*operands)

    def _cond(self, node: Any, predicate: Any, *rest: Any) -> Sequence[Tensor]:
        """As two loops that each take one step or none.

        So a branch has a loop's gradients, and the one that is not taken is not run.
        """
        *branches, operands = rest
        if not isinstance(predicate, Tensor):
            return self._call_region(branches[0 if predicate else 1], *operands)
        examples = [example(other) for other in node.args[3]]
        types = [type_like(result, zip(examples, operands)) for result in example(node)]
        results: Sequence[Tensor] = [type.empty().zero_() for type in types]
        flag = predicate.reshape(()).to(torch.bool)
        for branch, is_taken in zip(branches, (flag, ~flag)):
            if branch not in self.branch_plans:
                groups = [example(node), [], examples, []]
                self.branch_plans[branch] = Plans(
                    Repeat.IF, groups, has_a_function=has_a_function(branch)
                )
            step = functools.partial(self._branch_as_step, branch)
            given = Operands(is_taken, results, [], operands)
            results = self.branch_plans[branch].run(step, given)[0]
        return tuple(results)

    def _branch_as_step(self, branch: GraphModule, *groups: Any) -> Any:
        return list(Replay(branch, [], self.branch_plans).run(*groups[-1])), [], []

    def evaluate(self, node: Any) -> Any:
        if node.op not in ("call_function", "call_method"):
            return super().evaluate(node)
        lines = users_lines(node.stack_trace)
        try:
            result = self._call(node)
        except RuntimeError as error:
            refusal = refusal_for(error) or str(error)
            if not refusal.startswith(CANNOT_ROLL) or "\n" in refusal:
                raise
            raise RuntimeError(Account(refusal, lines, None).text("", "").strip()) from None
        note_lines(lines)
        return result

    def _call(self, node: Any) -> Any:
        args: Any
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        # Dynamo passes a float that varies as a tensor, which `Step` has made a number again.
        if node.target == "item" and (not isinstance(args[0], Tensor) or is_only_a_bound(node)):
            return args[0]
        if name_of(node) == "register_hook":
            return _register_hook(*args)
        if node.target is assert_async and _is_an_assert_statement(node):
            return require(args[0].bool(), "AssertionError", args[1])
        if node.target is function_marker:
            return check_arguments(args[0], args[1], self.is_transformed)
        if node.target is gradient:
            return _checked_gradients(gradient(*args, **kwargs), node)
        if node.target is enter:
            return self.entered[0]
        if node.target is enter_array:
            return self.entered[1 + args[0]]
        if node.target is leave:
            self.left = args[:3]
        if node.target is leave or (
            node.target is operator.getitem and node.args[0].target is leave
        ):
            return None
        if node.target is tag_activation_checkpoint:
            return recomputed(functools.partial(self._call_region, args[0]), args[1:])
        if node.target is cond_op:
            return self._cond(node, *args)
        if node.target is dynamo_bypassing_wrapper:  # An inner loop takes floats as they are.
            return super().evaluate(node)
        # From torch 2.14 on, Dynamo hides assignments from the mode.
        target = assign if node.target is operator.setitem else node.target
        if target == "view" and _only_reshapes(node):
            target = "reshape"
        if name_of(node) == _FUNCTION and self.is_transformed:
            target = applied
        call = functools.partial(getattr(self, node.op), target)
        return call_with_floats(call, target, args, kwargs, example(node))
