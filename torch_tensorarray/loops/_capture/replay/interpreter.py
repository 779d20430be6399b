"""Runs Dynamo's graph of a step on a plan's fake tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.traceback import set_current_meta

from ...._torch.control_flow import cond_op, dynamo_bypassing_wrapper, tag_activation_checkpoint
from ...._torch.functorch import peek_interpreter_stack
from ...._torch.names import member
from ...._torch.pytree import tree_map_only
from ...._torch.sizes import assert_async
from ..._compiler.autodiff.functional import edits_a_list
from ..._compiler.autodiff.joint import refusal_for
from ..._compiler.autodiff.ties import tied
from ..._compiler.ir.interface import Inputs
from ..._errors import CANNOT_ROLL, note_lines, users_lines
from ..._primitive import Options, bind
from ..._step import Effects, Groups, Purpose, Repeat, Step, Tensors, purpose
from ..._step.checks import require
from ..._step.numbers import SizeNames, names_in
from ..branches.markers import choose, select
from ..branches.predication import Predication
from ..dynamo.graphs import example, kept_with, name_of, storage_of, type_like
from ..errors.refusals import Account
from ..gradients.functions import FUNCTION, applied, check_arguments, function_marker
from ..gradients.recomputed import recomputed
from ..python.floats import call_with_floats
from ..tensors.indexing import assign
from ..tensors.windows import is_only_a_bound
from ..tracing.markers import enter, enter_array, leave
from ..tracing.mode import gradient
from .effects import effects_of
from .masked import with_masks
from .unwinding import Unwinding

# Where these calls of torch.func's have their level. Dynamo has written it as a number, but a rule
# may have put transforms around the step since.
_LEVEL_AT = {
    "_wrap_for_grad": 1,
    "_unwrap_for_grad": 1,
    "_add_batch_dim": 2,
    "_remove_batch_dim": 1,
}


def _checked_gradients(gradients: Sequence[Tensor | None], node: Node) -> Sequence[Tensor | None]:
    """The step may have asked which of them are None, and been answered by Dynamo's examples."""
    if [g is None for g in gradients] != [g is None for g in example(node)]:
        raise RuntimeError(
            f"{CANNOT_ROLL}its trace cannot tell which gradients of torch.autograd.grad are None; "
            "pass materialize_grads=True, or use compile=False"
        )
    return gradients


def _checked_dual(parts: Sequence[Tensor | None], node: Node) -> Sequence[Tensor | None]:
    """Dynamo has traced with forward mode off, and so told the step that there is no tangent."""
    if parts[1] is not None and example(node)[1] is None:
        raise RuntimeError(f"{CANNOT_ROLL}the step unpacks a dual tensor; use torch.func.jvp")
    return parts


def _in_turn_if_shared(call: Callable[[object, object], object], args: Any, kwargs: Any) -> Any:
    """A `_foreach_` operator edits one tensor after another, and its trace all at once."""
    lists = [given for given in (*args, *kwargs.values()) if isinstance(given, (list, tuple))]
    edited = list(map(storage_of, args[0]))
    if not any(
        storage_of(item) in edited[:n] + edited[n + 1 :]
        for own in lists
        for n, item in enumerate(own)
    ):
        return call(args, kwargs)
    for n in range(len(edited)):

        def part(given: Any, n: int = n) -> Any:
            return given[n : n + 1] if isinstance(given, (list, tuple)) else given

        call(tuple(map(part, args)), {name: part(given) for name, given in kwargs.items()})
    return args[0]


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


def _register_hook(tensor: Tensor, hook: Callable[..., Any], *closure: object) -> Tensor:
    if tensor.requires_grad:  # Dynamo has told the step that every carry does.
        tensor.register_hook(lambda given: tied(hook(given, *closure), [given]))
    return tensor


def _branch_as_step(branch: GraphModule, sizes: Groups[SizeNames]) -> Step:
    """What keeps a transform from it also keeps that from the step around it."""

    def function(
        carries: Tensors, xs: Tensors, closure: Sequence[object]
    ) -> tuple[Tensors, Tensors]:
        return list(Replay(branch).run(*closure)), []

    whole = effects_of(branch)
    effects = Effects(orders=whole.orders, has_inner_loops=whole.has_inner_loops)
    return Step(function, Repeat.IF, effects, sizes)


class Replay(Unwinding):
    """Given tensors stand for `enter` and each `enter_array`. It notes what reaches `leave`."""

    def __init__(self, graph: GraphModule, entered: Sequence[Tensors] = ()) -> None:
        super().__init__(graph)
        # As a whole, and not by a transform that the step itself applies.
        self.is_transformed = peek_interpreter_stack() is not None
        self.entered, self.detaches = entered, False
        self.left: Sequence[Tensors] = ()
        has_branches = Predication.is_needed_for(graph)
        self.predication = Predication(graph, self.is_transformed) if has_branches else None

    def _call_region(self, region: GraphModule, *operands: object) -> Any:
        replay = Replay(region)
        replay.is_transformed = self.is_transformed
        return replay.run(*operands)

    def _cond(self, node: Any, predicate: Any, *rest: Any) -> Tensors:
        """As two loops that each take one step or none.

        So a branch has a loop's gradients, and the one that is not taken is not run.
        """
        *branches, operands = rest
        if not isinstance(predicate, Tensor):
            return self._call_region(branches[0 if predicate else 1], *operands)
        examples = [example(other) for other in node.args[3]]
        types = [type_like(result, zip(examples, operands)) for result in example(node)]
        results: Tensors = [torch.zeros(t.shape, dtype=t.dtype, device=t.device) for t in types]
        flag = predicate.reshape(()).to(torch.bool)
        for branch, is_taken in zip(branches, (flag, ~flag)):
            sizes = Groups([*map(names_in, example(node))], [], [*map(names_in, examples)])
            step = kept_with(branch, functools.partial(_branch_as_step, branch, sizes))
            results = bind(step, Inputs(is_taken, results, [], operands, ()), Options())[0]
        return tuple(results)

    def evaluate(self, node: Node) -> Any:
        if node.op not in ("call_function", "call_method"):
            return super().evaluate(node)
        if self.left:  # The rest only picks from the whole loop's results.
            return None
        lines = users_lines(node.stack_trace)
        try:
            method = self._call_for_export if purpose() is Purpose.EXPORT else self._call
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            call = functools.partial(method, node)
            if self.predication is not None:
                call = functools.partial(self.predication.run, node, call)
            if edits_a_list(name_of(node)):
                call = functools.partial(_in_turn_if_shared, call)
            result = with_masks(node, call, args, kwargs)
        except RuntimeError as error:
            refusal = refusal_for(error) or str(error)
            if not refusal.startswith(CANNOT_ROLL) or "\n" in refusal:
                raise
            raise RuntimeError(Account(refusal, lines, None).located()) from None
        note_lines(lines)
        return result

    def _call_for_export(self, node: Node, args: Any, kwargs: Any) -> object:
        """It keeps no derivative but torch's own, and fails on some blocks without gradients."""
        if name_of(node) == "_set_grad_enabled":
            self.detaches = torch.is_grad_enabled() and not args[0]
            return None
        aliases: dict[Tensor, Tensor] = {}
        if self.detaches and node.target not in (select, choose):
            args, kwargs = tree_map_only(
                Tensor, lambda t: aliases.setdefault(t, t.detach()), (args, kwargs)
            )
        if node.target is tag_activation_checkpoint:
            return self._call_region(*args)
        if name_of(node) == FUNCTION:
            return self._call_region(args[0], *args[2:])[0]
        with set_current_meta(node):  # The new nodes get the user's lines.
            result = self._call(node, args, kwargs)
        # What an edit in place returns keeps its history.
        return next((own for own, alias in aliases.items() if alias is result), result)

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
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
        if (at := _LEVEL_AT.get(name_of(node))) is not None:
            args = *args[:at], peek_interpreter_stack().level(), *args[at + 1 :]
        if name_of(node) == "batch_norm_update_stats":  # Its schema hides its edits.
            raise RuntimeError(f"{CANNOT_ROLL}the step calls {name_of(node)}; use batch_norm")
        if name_of(node) == "_unpack_dual":
            return _checked_dual(node.target(*args, **kwargs), node)
        if node.target is enter:
            return self.entered[0]
        if node.target is enter_array:
            return self.entered[1 + args[0]]
        if node.target is leave:
            self.left = args[:3]
            return None
        if node.target is tag_activation_checkpoint:
            return recomputed(functools.partial(self._call_region, args[0]), args[1:])
        if node.target is cond_op:
            return self._cond(node, *args)
        if node.target is dynamo_bypassing_wrapper:  # An inner loop takes floats as they are.
            return self.call_function(node.target, args, kwargs)
        # From torch 2.14 on, Dynamo hides assignments from the mode.
        target = assign if node.target is operator.setitem else node.target
        if target == "view" and _only_reshapes(node):
            target = "reshape"
        if name_of(node) == FUNCTION and self.is_transformed:
            target = applied
        call = functools.partial(getattr(self, node.op), target)
        return call_with_floats(call, target, args, kwargs, example(node))
