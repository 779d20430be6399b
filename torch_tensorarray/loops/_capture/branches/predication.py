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
from ...._torch.pytree import tree_leaves, tree_map_only
from ...._torch.sizes import assert_async
from ..._compiler.autodiff.functional import OWN_NAMESPACES
from ..._compiler.autodiff.inner_gradients import note_choice
from ..._errors import CANNOT_ROLL
from ..._step import Purpose, array_markers, purpose
from ..._step.checks import only_where
from ..._step.slopes import is_inexact
from ..dynamo.graphs import STAND_FOR_VIEWS, calls_in, is_a_view, kept_with, name_of, storages_of
from ..tensors.indexing import assign, at_counters
from ..tensors.prefixes import stretch
from ..tensors.views import PICKS, copy_rows, pass_edits_on
from ..tracing.markers import enter, leave
from ..tracing.mode import gradient
from .aliases import Aliases
from .dropped import gradient_without_nans_from_zeros, without_nans_from_zeros
from .liveness import edits_its_first_operand, maybe_dropped, predicates_in
from .markers import choose, either, narrowed, perhaps, select, under

Call = Callable[[Any, Any], Any]  # Makes a node's call with these arguments and keywords.

_UNTOUCHED = narrowed, either, select, pass_edits_on, enter, leave, *array_markers.ALL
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
_LINEAR = "add cat clone getitem neg select stack sub sum mean where".split()


def dropped_calls(graph: GraphModule) -> set[Node]:
    """Those that need a hook against NaN. It is empty unless the graph is a step with branches."""
    if not any(graph.graph.find_nodes(op="call_function", target=t) for t in (under, perhaps)):
        return set()
    ends = (graph.graph.find_nodes(op="call_function", target=end)[0] for end in (enter, leave))
    return {
        node
        for node in maybe_dropped(graph.graph, *ends)
        if node.op.startswith("call") and name_of(node).strip("_") not in _LINEAR
        if _computes(node) and node.target not in _UNTOUCHED and not edits_its_first_operand(node)
    }


def _computes(node: Node) -> bool:
    """Whether it may be given other tensors with the values of its operands."""
    return not (
        is_a_view(node) or node.target in (*PICKS, copy_rows, stretch, dynamo_bypassing_wrapper)
    )


def _takes_a_gradient(node: Node) -> bool:
    """It knows its operands by their identity."""
    return node.target in (gradient, torch.autograd.grad) or name_of(node) == "_autograd_grad"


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


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f"{CANNOT_ROLL}a branch on data {what}")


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
        self.gated: set[Tensor] = set()  # What has been computed under this predicate.

    @staticmethod
    def is_needed_for(graph: GraphModule) -> bool:
        targets = under, perhaps, choose, stretch
        return any(graph.graph.find_nodes(op="call_function", target=t) for t in targets)

    def run(self, node: Node, call: Call, args: Any, kwargs: Any) -> Any:
        if node.target is under:
            self.predicate, self.gated = args[0], set()
            return None
        if self.aliases is not None and node.target is not pass_edits_on:
            self.aliases.check((args, kwargs), node.target is leave)
        takes_a_gradient = _takes_a_gradient(node)
        if torch.is_grad_enabled() and purpose() is not Purpose.EXPORT:
            if takes_a_gradient and (node in self.dropped or self.predicate is not None):
                call = functools.partial(gradient_without_nans_from_zeros, call)
            elif node in self.dropped:
                call = functools.partial(without_nans_from_zeros, call)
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

    def _is_a_plain_loop(self, node: Any) -> bool:
        """One of `scan` or `while_loop` themselves, whose step knows nothing of the predicate."""
        if node.target is not dynamo_bypassing_wrapper:
            return False
        return all(
            n.target is not under for n in calls_in(getattr(self.graph, node.args[1].target))
        )

    def _check(self, node: Any, args: Any, kwargs: Any) -> None:
        name = name_of(node)
        if isinstance(node.target, (OpOverload, OpOverloadPacket)):
            if str(node.target).partition(".")[0] not in OWN_NAMESPACES:
                _refuse("calls a custom operator, which may have effects")
        if self._is_a_plain_loop(node):
            _refuse("calls scan or while_loop; write that loop with `for` or `while`")
        if name in _RESHAPING_IN_PLACE and node not in self.local_edits:
            _refuse(f"calls {name} on a tensor from outside it")
        if name in ("batch_norm", "instance_norm") and isinstance(args[1], Tensor):
            if any(flag is True for flag in (*args, *kwargs.values())):
                _refuse("updates the statistics of a norm")

    def _where(self, tensor: Tensor, otherwise: Any) -> Tensor:
        return select(self.predicate, None, tensor, otherwise)

    def _harmless(self, node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """With operands at which the call raises nothing where the predicate is false."""

        def replaced(tree: Any, value: int) -> Any:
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

    def _predicated(self, node: Node, args: Any, kwargs: Any, call: Call) -> Any:
        if edits_its_first_operand(node) and isinstance(args[0], Tensor):
            rest, kwargs = tree_map_only(Tensor, self._gate, (args[1:], kwargs))
            if node in self.local_edits:
                return call((args[0], *rest), kwargs)
            return self._masked_edit(node, args[0], rest, kwargs, call)
        if node.target is dynamo_bypassing_wrapper:  # Its own step has the predicate.
            return call(args, kwargs)
        computes = _computes(node) and node.target is not choose
        if computes:
            given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
            args, kwargs = tree_map_only(Tensor, self._gate, (args, kwargs))
            given += [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
            versions = [member(tensor, "_version") for tensor in given]
        results = call(args, kwargs)
        if computes and versions != [member(tensor, "_version") for tensor in given]:
            _refuse(f"edits a tensor in place by {name_of(node)}")
        if computes:
            self.gated.update(r for r in tree_leaves(results) if isinstance(r, Tensor))
        return results

    def _masked_edit(self, node: Node, tensor: Tensor, rest: Any, kwargs: Any, call: Call) -> Any:
        indices = [part for part in tree_leaves(rest[:1]) if isinstance(part, Tensor)]
        is_one_place = all(_is_integer(index) and index.numel() == 1 for index in indices)
        if name_of(node).strip("_") == "setitem" and is_one_place:  # It costs only those rows.
            key, value = rest
            place, within = at_counters(tensor, key)
            old = copy_rows(tensor, place)[within] if place else tensor[key]
            new = torch.empty_like(old)
            call((new, ..., value), {})
            return assign(tensor, key, self._where(new, old))
        edited = self._gate(tensor).clone()
        result = call((edited, *rest), kwargs)
        tensor.copy_(self._where(edited, tensor))
        return tensor if result is edited else result
