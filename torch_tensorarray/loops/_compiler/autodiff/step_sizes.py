"""Turns the sizes of an array's slices, which torch traces as unbacked symbols, into the IR's.

Torch notes what the step's operators take for granted of them. An equation lets a later slice go by
the size of an earlier one, and each step checks all such requirements.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.fx import Graph, Node

from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ...._torch.sizes import GuardOnDataDependentSymNode, Max, ShapeEnv, free_unbacked_symbols
from ...._tracing.arguments import MAX_SLOTS
from ..._errors import CANNOT_ROLL
from ..._step import array_markers as markers
from ..ir.sizes import Size, Symbol

_ASSERT = member(torch.ops.aten, "_assert_scalar").default
_TYPICAL = 128
_ANY = -(2**62)
# For `difference = left - right`: its sign, the least that it may be, and whether it must be zero.
_RELATIONS: dict[Any, tuple[int, int, bool | None]] = {
    sympy.Eq: (1, _ANY, True),
    sympy.Ne: (1, _ANY, False),
    sympy.Ge: (1, 0, None),
    sympy.Gt: (1, 1, None),
    sympy.Le: (-1, 0, None),
    sympy.Lt: (-1, 1, None),
}


class Slice(NamedTuple):
    symbol: Symbol
    requirements: list[tuple[Size, int, bool | None]]  # Each has a size in place of the sign.


def new_symbol(name: str) -> Symbol:
    return Symbol(name, MAX_SLOTS, _TYPICAL, is_of_a_step=True)


def refusal(what: object) -> RuntimeError:
    return RuntimeError(
        f"{CANNOT_ROLL}the step computes with the length of a slice in a way that it cannot follow "
        f"({what}); slice the array itself, as in ta[1:t], or use compile=False"
    )


def _refuse_squeezes(graph: Graph) -> None:
    """The trace has kept such a dimension, which the plain loop drops in some steps."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            shape = node.all_input_nodes[0].meta["val"].shape
            dims = tree_leaves(node.args[1:]) if node.args[1:] else range(len(shape))
            if shape and any(free_unbacked_symbols(shape[dim]) for dim in dims):
                raise refusal("squeeze drops it where it is 1")


@contextlib.contextmanager
def for_long_slices(env: ShapeEnv) -> Iterator[None]:
    """Around a backward pass. Its formulas ask for short cuts, which no length needs.

    So a question that has one answer for every length from 2 on gets that answer.
    """
    usual = env.evaluate_expr

    def evaluate(expression: sympy.Expr, *args: object, **kwargs: object) -> object:
        try:
            return usual(expression, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            known = env.replace(expression)
            long = {s: sympy.Dummy(integer=True, positive=True) + 1 for s in known.free_symbols}
            answer = known.replace(Max, sympy.Max).xreplace(long).expand()
            if answer not in (sympy.true, sympy.false):
                raise
            return answer

    with mock.patch.object(env, "evaluate_expr", evaluate):
        yield


class StepSizes:
    def __init__(self, graph: Graph, env: ShapeEnv) -> None:
        places = {
            markers.slice_marker: 0,
            markers.length_marker: 1,
        }  # Of the result with that size.
        nodes = [node for node in graph.nodes if node.target in places]
        sizes = [node.meta["val"][places[node.target]].shape[0] for node in nodes]
        # Without the replacements that torch has made, which may put a later one for an earlier.
        self.nodes = {member(size.node, "_expr"): node for size, node in zip(sizes, nodes)}
        self.symbols = {own: new_symbol("length") for own in self.nodes}
        noted = [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        for node in graph.find_nodes(op="call_function", target=_ASSERT) if nodes else []:
            condition = node.args[0].meta["val"] if isinstance(node.args[0], Node) else None
            if isinstance(condition, torch.SymBool) and condition.node.hint is None:
                noted.append(member(condition.node, "_expr"))
                graph.erase_node(node)
        _refuse_squeezes(graph)
        self.relations = [
            relation
            for check in dict.fromkeys(noted)
            for relation in sympy.And.make_args(check)
            if not relation.free_symbols.isdisjoint(self.nodes)
        ]
        self.equal_to: dict[sympy.Expr, sympy.Expr] = {}
        for relation in self.relations:
            if type(relation) not in _RELATIONS:
                raise refusal(relation)
            if isinstance(relation, sympy.Eq):
                self._solve(self.in_earliest_terms(relation.lhs - relation.rhs))

    def _last_in(self, expression: sympy.Expr) -> Any:
        return next((own for own in reversed(self.nodes) if own in expression.free_symbols), None)

    def _solve(self, zero: sympy.Expr) -> None:
        if (last := self._last_in(zero)) is not None:
            solutions = sympy.solve(zero, last, check=False) if zero.is_polynomial() else []
            terms = sympy.Add.make_args(sympy.expand(solutions[0])) if len(solutions) == 1 else ()
            if not terms or not all(sympy.denom(term) == 1 for term in terms):
                raise refusal(sympy.Eq(zero, 0))
            self.equal_to = {k: v.xreplace({last: solutions[0]}) for k, v in self.equal_to.items()}
            self.equal_to[last] = solutions[0]

    def in_earliest_terms(self, expression: sympy.Expr) -> sympy.Expr:
        return sympy.expand(expression.xreplace(self.equal_to)) if self.nodes else expression

    def note_slices(self, size_of: Callable[[sympy.Expr], Size]) -> None:
        """Tells each marker its symbol, and what to check once that is known."""
        slices = {own: Slice(symbol, []) for own, symbol in self.symbols.items()}
        for relation in self.relations:
            sign, least, is_zero = _RELATIONS[type(relation)]
            size = size_of(sign * (relation.lhs - relation.rhs))
            slices[self._last_in(relation)].requirements.append((size, least, is_zero))
        for own, node in self.nodes.items():
            node.meta["slice"] = slices[own]
