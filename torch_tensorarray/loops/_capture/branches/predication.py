"""Makes the calls of a graph with branches, so that one whose predicate is false leaves no trace.

Its edits are masked, its indices are harmless, its checks pass, and its gradients are dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...._torch.control_flow import dynamo_bypassing_wrapper
from ...._torch.dispatch import OpOverload, OpOverloadPacket
from ...._torch.names import member
from ...._torch.pytree import tree_map_only
from ...._torch.sizes import assert_async
from ..._compiler.autodiff.functional import OWN_NAMESPACES, edits_a_list, quiet_edits
from ..._compiler.autodiff.inner_gradients import note_choice
from ..._errors import CANNOT_ROLL
from ..._step import Purpose, array_markers, purpose
from ..._step.checks import only_where
from ..._step.groups import tensors_in
from ..._step.slopes import is_inexact
from ..._trees import Tree
from ..dynamo.graphs import (
    STAND_FOR_VIEWS,
    calls_in,
    is_a_view,
    kept_with,
    name_of,
    named_arguments,
    stands_for,
    step_of,
    storages_of,
)
from ..gradients.functions import FUNCTION
from ..tensors.indexing import assign, at_counters
from ..tensors.prefixes import stretch
from ..tensors.views import PICKS, copy_rows, pass_edits_on
from ..tracing.markers import enter, leave
from ..tracing.mode import gradient
from .aliases import Aliases
from .dropped import with_hooks_on_its_nodes, without_nans_from_zeros
from .liveness import edits_its_first_operand, maybe_dropped, predicates_in
from .markers import choose, either, narrowed, perhaps, select, under, where

Call = Callable[[Any, Any], Any]  # Makes a node's call with these arguments and keywords.

_UNTOUCHED = narrowed, either, select, pass_edits_on, enter, leave, *array_markers.ALL
_GRADIENT_IN_A_TRANSFORM = "_autograd_grad"
_INDEXING = """
    choose copy_rows cross_entropy embedding gather getitem index_add index_copy index_fill
    index_put index_select nll_loss one_hot pick pick_linked scatter scatter_add scatter_reduce
    take take_along_dim
    """.split()
_DIVIDING = "div floor_divide floordiv fmod ifloordiv imod mod remainder".split()
_RESHAPING_IN_PLACE = """
    as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_
    """.split()
# Their backward multiplies by nothing, so it keeps zeros as they are.
_LINEAR = """
    add cat choose clone copy getitem iadd isub neg select setitem stack sub sum mean where
    """.split()
_MAY_BE_DROPPED = "tensorarray_may_be_dropped"


def _has_branches(graph: GraphModule) -> bool:
    """Its own, an inner loop's, or one of the step around it that may drop its results."""
    is_marked = any(node.target in (under, perhaps, select, choose) for node in calls_in(graph))
    return is_marked or _MAY_BE_DROPPED in graph.meta


def dropped_calls(graph: GraphModule) -> set[Node]:
    """Those that need a hook against NaN. An inner loop gets its hooks in its own step."""
    ends = [graph.graph.find_nodes(op="call_function", target=end) for end in (enter, leave)]
    if not (all(ends) and _has_branches(graph)):
        return set()
    found = maybe_dropped(graph, ends[0][0], ends[1][0], _MAY_BE_DROPPED in graph.meta)
    for loop in graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper):
        if not found.isdisjoint(loop.users):
            step_of(graph, loop).meta[_MAY_BE_DROPPED] = True
    return {
        node
        for node in found
        if node.op.startswith("call") and name_of(node).strip("_") not in _LINEAR
        if (_computes(node) or edits_its_first_operand(node)) and node.target not in _UNTOUCHED
    }


def _computes(node: Node) -> bool:
    """Whether it may be given other tensors with the values of its operands."""
    return not (
        is_a_view(node) or node.target in (*PICKS, copy_rows, stretch, dynamo_bypassing_wrapper)
    )


def _takes_a_gradient(node: Node) -> bool:
    """It knows its operands by their identity."""
    return (
        node.target in (gradient, torch.autograd.grad) or name_of(node) == _GRADIENT_IN_A_TRANSFORM
    )


def _local_edits(graph: GraphModule) -> set[Node]:
    """The calls whose first operand was made under their own predicate, and so needs no mask."""
    predicates, makers = predicates_in(graph.graph), dict[Any, Node]()
    for node in graph.graph.nodes:
        for storage in storages_of(node):
            makers.setdefault(storage, node)
    return {
        node
        for node in graph.graph.nodes
        for maker in map(makers.get, storages_of(node.args[0]) if node.args else ())
        if maker and maker.op != "placeholder" and predicates[maker] is predicates[node]
        if maker.target not in (*PICKS, enter, select, choose)
    }


def _versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(member(tensor, "_version"), quiet_edits(tensor)) for tensor in tensors]


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f"{CANNOT_ROLL}a branch on data {what}")


def _check_is_never_none(node: Node) -> None:
    options = named_arguments(node, torch.autograd.grad)
    if options.get("allow_unused") and not options.get("materialize_grads"):
        if name_of(node) != _GRADIENT_IN_A_TRANSFORM:
            _refuse(
                "may decide whether torch.autograd.grad gives None; pass materialize_grads=True"
            )


def _is_integer(tensor: Tensor) -> bool:
    return not is_inexact(tensor) and tensor.dtype != torch.bool


class Predication:
    """For one replay."""

    def __init__(self, graph: GraphModule, is_transformed: bool) -> None:
        self.graph, self.is_transformed = graph, is_transformed
        self.dropped, self.local_edits = kept_with(
            graph, lambda: (dropped_calls(graph), _local_edits(graph)), Predication
        )
        # The tensors of a transform have no storage, and the plan's own trace has checked the step.
        self.aliases = None if is_transformed else Aliases()
        self.predicate: Any = None
        self.has_branched = False
        self.gated: set[Tensor] = set()  # What has been computed under this predicate.

    @staticmethod
    def is_needed_for(graph: GraphModule) -> bool:
        has_copies = any(n.target not in PICKS and stands_for(n) for n in graph.graph.nodes)
        return has_copies or _has_branches(graph)

    def run(self, node: Node, call: Call, args: Any, kwargs: Any) -> Any:
        if node.target is under:
            self.predicate, self.gated = args[0], set()
            return None
        if self.aliases is not None and node.target is not pass_edits_on:
            self.aliases.check((args, kwargs), node.target is leave)
        self.has_branched |= node.target in (narrowed, choose)
        if (takes_a_gradient := _takes_a_gradient(node)) and self.has_branched:
            _check_is_never_none(node)
        if torch.is_grad_enabled() and purpose() is not Purpose.EXPORT:
            if takes_a_gradient and (node in self.dropped or self.predicate is not None):
                call = functools.partial(with_hooks_on_its_nodes, call)
            elif node in self.dropped and edits_its_first_operand(node):
                call = functools.partial(with_hooks_on_its_nodes, call)
            elif node in self.dropped:
                call = functools.partial(without_nans_from_zeros, name_of(node) == FUNCTION, call)
        if self.predicate is None or node.target in _UNTOUCHED or takes_a_gradient:
            result = call(args, kwargs)
        else:
            self._check(node, args, kwargs)
            with only_where(self.predicate):
                result = self._predicated(node, *self._harmless(node, args, kwargs), call)
        if node.target in (select, choose):
            note_choice(result, args[STAND_FOR_VIEWS[name_of(node)]])
        if self.aliases is not None:
            self.aliases.note(node, args, result)
        return result

    def _is_a_plain_loop(self, node: Node) -> bool:
        """One of `scan` or `while_loop` themselves, whose step knows nothing of the predicate."""
        if node.target is not dynamo_bypassing_wrapper:
            return False
        return all(call.target is not under for call in calls_in(step_of(self.graph, node)))

    def _check(self, node: Node, args: Any, kwargs: Any) -> None:
        name = name_of(node)
        if isinstance(node.target, (OpOverload, OpOverloadPacket)):
            if str(node.target).partition(".")[0] not in OWN_NAMESPACES:
                _refuse("calls a custom operator, which may have effects")
        if self._is_a_plain_loop(node):
            _refuse("calls scan or while_loop; write that loop with `for` or `while`")
        if name in _RESHAPING_IN_PLACE and node not in self.local_edits:
            _refuse(f"calls {name} on a tensor from outside it")
        if name.startswith("as_strided") and _computes(node):
            _refuse(f"calls {name}, which would see a copy of its tensor's memory")
        if (
            edits_its_first_operand(node)
            and isinstance(args[0], (list, tuple))
            and not edits_a_list(name)
        ):
            _refuse(f"edits tensors in place by {name}")
        if name in ("batch_norm", "instance_norm") and isinstance(args[1], Tensor):
            if any(flag is True for flag in (*args, *kwargs.values())):
                _refuse("updates the statistics of a norm")

    def _where(self, tensor: Tensor, otherwise: Tensor | int) -> Tensor:
        return where(self.predicate, tensor, otherwise)

    def _harmless(self, node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """With operands at which the call raises nothing where the predicate is false."""

        def replaced(tree: Tree, value: int) -> Any:
            return tree_map_only(
                Tensor, lambda t: self._where(t, value) if _is_integer(t) else t, tree
            )

        name = name_of(node).strip("_")
        if node.target is assert_async:
            return (self._where(args[0].bool(), True), *args[1:]), kwargs
        if name in _DIVIDING:
            return (args[0], *replaced(args[1:], 1)), kwargs
        if name == "setitem":
            return (args[0], replaced(args[1], 0), args[2]), kwargs
        if name in _INDEXING and not isinstance(args[0], (list, tuple)):
            if node.target is choose:
                return (replaced(args[0], 0), *args[1:]), kwargs
            kept = int(name not in ("embedding", "one_hot"))
            return (*args[:kept], *replaced(args[kept:], 0)), replaced(kwargs, 0)
        return args, kwargs

    def _gate(self, operand: Tensor) -> Tensor:
        """The same values, with a gradient only where the predicate holds."""
        may_need_one = operand.requires_grad or self.is_transformed
        if not (is_inexact(operand) and may_need_one and torch.is_grad_enabled()):
            return operand
        return operand if operand in self.gated else self._where(operand, operand.detach())

    def _predicated(self, node: Node, args: Any, kwargs: Any, call: Call) -> object:
        if kwargs.get("out") is not None:
            return self._masked(kwargs["out"], lambda out: call(args, {**kwargs, "out": out}))
        if edits_its_first_operand(node) and tensors_in(args[:1]):
            rest, kwargs = tree_map_only(Tensor, self._gate, (args[1:], kwargs))
            if node in self.local_edits:
                return call((args[0], *rest), kwargs)
            return self._masked_edit(node, args[0], rest, kwargs, call)
        if node.target is dynamo_bypassing_wrapper:  # Its own step has the predicate.
            return call(args, kwargs)
        given = tensors_in((args, kwargs))
        if computes := _computes(node) and node.target is not choose:
            args, kwargs = tree_map_only(Tensor, self._gate, (args, kwargs))
        given += tensors_in((args, kwargs))
        versions = _versions(given)
        results = call(args, kwargs)
        if versions != _versions(given):
            _refuse(f"edits a tensor in place by {name_of(node)}")
        if computes:
            self.gated.update(tensors_in(results))
        return results

    def _masked_edit(self, node: Node, edited: Tensor, rest: Any, kwargs: Any, call: Call) -> Any:
        is_one_place = all(_is_integer(i) and i.numel() == 1 for i in tensors_in(rest[:1]))
        if name_of(node).strip("_") == "setitem" and is_one_place:  # It costs only those rows.
            key, value = rest
            place, within = at_counters(edited, key)
            old = copy_rows(edited, place)[within] if place else edited[key]
            new = torch.empty_like(old)
            call((new, ..., value), {})
            return assign(edited, key, self._where(new, old))
        return self._masked(edited, lambda twins: call((twins, *rest), kwargs))

    def _masked(self, edited: Tree, edit: Callable[[object], object]) -> Tree:
        """`edit` gets copies of those tensors, which then replace them if the predicate holds."""
        twins = {tensor: self._gate(tensor).clone() for tensor in tensors_in(edited)}
        results = edit(tree_map_only(Tensor, twins.__getitem__, edited))
        originals = {twin: t.copy_(self._where(twin, t)) for t, twin in twins.items()}
        return tree_map_only(Tensor, lambda result: originals.get(result, result), results)
