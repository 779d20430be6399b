"""Traces with torch's symbolic integers for the sizes that vary, and turns them into the IR's.

The IR has sums and products of symbols, and takes two sizes for equal only if they look alike. A
symbol that needs more, as for `size // 2`, is fixed to its example. Another value then gets another
plan. In a frozen function, such a quotient is one more symbol instead.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, map_arg

from ...._torch.dispatch import OpOverload
from ...._torch.names import member
from ...._torch.pytree import tree_leaves, tree_map
from ...._torch.sizes import ConstantSource, DimDynamic, FloorDiv, Max, Min, ShapeEnv
from ..._step.graphs import is_number
from ..ir.interface import Signature
from ..ir.sizes import (
    LARGEST_SIZE,
    Formula,
    Quotient,
    Size,
    Symbol,
    least,
    most,
    step_symbols_in,
    typical,
)
from ..ir.values import Buffer, Type, View
from .step_sizes import StepSizes, refusal

Condition = Callable[[Sequence[Any]], bool]  # Takes a value for each of a signature's sizes.

# Small examples all get the same code, which also serves sizes that are many times as large.
_LEAST_TYPICAL, _LEAST_MOST, _ROOM_TO_GROW = 32, 1024, 8
# Generated linear algebra has its size built in, and is many times as fast as ATen's.
_LARGEST_FIXED_MATRIX = 16
_FACTORIZATIONS = re.compile("_?linalg_(cholesky|det|inv|lu|slogdet|solve)|cholesky_solve")


def traced(node: Node) -> Any:
    """Its result in the trace, with a `View` for each tensor."""
    return node.meta["traced"]


def _numbers_in(value: object) -> list[Any]:
    if isinstance(value, Tensor):
        return [*value.shape, *value.stride(), value.storage_offset()]
    return [value]


def _small_matrices(node: Node) -> list[Any]:
    """Their sizes, if it factorizes them or solves with them."""
    if not _FACTORIZATIONS.match(member(node.target, "_opname")):
        return []
    sizes = node.all_input_nodes[0].meta["val"].shape[-2:]
    return [
        n for n in sizes if isinstance(n, SymInt) and (n.node.hint or 0) <= _LARGEST_FIXED_MATRIX
    ]


class RunTimeSizes:
    def __init__(
        self, examples: dict[str, int], has_slices: bool = False, is_final: bool = False
    ) -> None:
        """A plan that `is_final` has to serve all sizes, since no other can be made later."""
        self.examples, self.is_final = examples, is_final
        self.given: dict[str, SymInt] = {}
        self.symbols: dict[sympy.Expr, Symbol] = {}
        self.env: Any = None
        self.of_steps: StepSizes | None = None
        if examples or has_slices:
            self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        for number, (name, example) in enumerate(examples.items()):
            self.given[name] = new_size(self.env, number, example)

    def for_tracing(self, type: Type) -> Type:
        return type._replace(shape=tuple(self.given.get(size, size) for size in type.shape))

    def forget_earlier_slices(self) -> None:
        """Those of a trial run, which the tracer would miss in its graph."""
        if self.env is not None:
            self.env.pending_fresh_unbacked_symbols.clear()

    def _fix(self, expression: sympy.Expr) -> None:
        if self._is_of_a_step(expression):
            raise refusal(expression)
        for size in self.given.values():
            if size.node.expr in expression.free_symbols:
                int(size)  # Asking for its value makes that a condition.

    def _expression(self, size: SymInt) -> sympy.Expr:
        """With the winner of the example in place of each maximum and minimum."""

        def choose(extremum: sympy.Expr) -> sympy.Expr:
            if self._is_of_a_step(extremum):
                # Torch keeps a stride above zero, which matters only where there is no element.
                if (
                    not isinstance(extremum, Max)
                    or extremum.args[0] != 1
                    or len(extremum.args) != 2
                ):
                    raise refusal(extremum)
                return extremum.args[1]
            best, *others = extremum.args
            for other in others:
                is_greater = self.env.evaluate_expr(sympy.Ge(best, other))
                best = best if bool(is_greater) == isinstance(extremum, Max) else other
            return best

        expression = sympy.sympify(size.node.expr)
        expression = expression.replace(lambda part: isinstance(part, (Max, Min)), choose)
        return self.of_steps.in_earliest_terms(expression) if self.of_steps else expression

    def _is_of_a_step(self, expression: sympy.Expr) -> bool:
        return bool(self.of_steps and not expression.free_symbols.isdisjoint(self.of_steps.symbols))

    def _is_a_quotient(self, expression: sympy.Expr) -> bool:
        """One that gets a symbol of its own. C rounds as Python does only from zero upwards."""
        if not (self.is_final and type(expression) is FloorDiv) or self._is_of_a_step(expression):
            return False
        size, divisor = expression.args
        return bool(divisor.is_Integer and divisor > 0 and self.env.evaluate_expr(size >= 0))

    def quotients(self) -> dict[Symbol, Formula]:
        return {symbol: symbol.formula for symbol in self.symbols.values() if symbol.formula}

    def _fix_what_the_ir_lacks(self, graph: Graph) -> None:
        values = tree_leaves([node.meta.get("val") for node in graph.nodes])
        tensors = [value for value in values if isinstance(value, Tensor)]
        for node in graph.nodes:
            if isinstance(node.target, OpOverload):
                for size in _small_matrices(node):
                    self._fix(size.node.expr)
                for value in (other.meta.get("val") for other in node.all_input_nodes):
                    if isinstance(value, (torch.SymFloat, torch.SymBool)):
                        self._fix(value.node.expr)
        # The compiler drops dimensions of size 1, and tensors without elements.
        for size in _distinct(size for tensor in tensors for size in tensor.shape):
            if not self._is_of_a_step(size.node.expr) and size < 2:
                self._fix(size.node.expr)
        for size in _distinct(n for value in values for n in _numbers_in(value)):
            for part in sympy.preorder_traversal(self._expression(size)):
                is_power = part.is_Pow and part.exp.is_Integer and part.exp > 0
                is_plain = part.is_Integer or part.is_Symbol or part.is_Add or part.is_Mul
                if not (is_plain or is_power or self._is_a_quotient(part)):
                    self._fix(part)
        for guard in list(self.env.guards):
            for equation in self.env.replace(guard.expr).atoms(sympy.Eq):
                if self.env.evaluate_expr(equation):
                    self._fix(equation)

    def _name_symbols(self) -> None:
        for size in self.given.values():
            if (symbol := size.node.expr).is_Symbol and symbol not in self.symbols:
                usual = max(_LEAST_TYPICAL, 1 << (size.node.hint - 1).bit_length())
                room = max(_LEAST_MOST, _ROOM_TO_GROW * usual)
                bool(size <= (LARGEST_SIZE if self.is_final else room))
                bounds = self.env.var_to_range[symbol]
                low, high = int(bounds.lower), int(bounds.upper)
                self.symbols[symbol] = Symbol(f"n{len(self.symbols)}", high, min(usual, high), low)

    def _size(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.symbols[expression].size
        parts: Any = list(map(self._size, expression.args))
        if type(expression) is FloorDiv:
            size, divisor = parts
            bounds = (max(of(size), 0) // divisor for of in (most, typical, least))
            own = Symbol("quotient", *bounds, formula=Quotient(size, divisor))  # type: ignore[misc, arg-type]
            return self.symbols.setdefault(expression, own).size
        if expression.is_Pow:
            return math.prod([parts[0]] * parts[1])
        return sum(parts) if expression.is_Add else math.prod(parts)

    def _as_required(self, expression: sympy.Expr) -> Size:
        """Each slice goes by its own symbol here, or else an equation would check nothing."""
        known = {s: self.env.replace(s) for s in expression.free_symbols - self.symbols.keys()}
        expression = sympy.expand(expression.xreplace(known))
        if not expression.is_polynomial() or not expression.free_symbols <= self.symbols.keys():
            raise refusal(expression)
        return self._size(expression)

    def settle(self, graph: Graph, signature: Signature) -> Signature:
        """Puts the IR's sizes in place of the graph's numbers, and of the signature's names."""
        if self.env is not None:
            self.of_steps = StepSizes(graph, self.env)
            self._fix_what_the_ir_lacks(graph)
            self._name_symbols()
            self.symbols |= self.of_steps.symbols
            self.of_steps.note_slices(self._as_required)
        known: dict[Any, Size] = {}

        def number(value: object) -> Any:
            if isinstance(value, (torch.SymFloat, torch.SymBool)):
                return value.node.hint  # If an operator takes it, it has been fixed.
            if not isinstance(value, SymInt):
                return value
            if (key := value.node.expr) not in known:
                known[key] = self._size(self._expression(value))
            return known[key]

        def convert(value: object) -> Any:
            if not isinstance(value, Tensor):
                return number(value)
            shape, strides = tuple(map(number, value.shape)), tuple(map(number, value.stride()))
            buffer = Buffer(Type(shape, value.dtype, value.device))
            return View(buffer, shape, strides, number(value.storage_offset()))

        def types(group: Sequence[Type]) -> tuple[Type, ...]:
            shapes = [tuple(map(number, self.for_tracing(type).shape)) for type in group]
            return tuple(type._replace(shape=shape) for type, shape in zip(group, shapes))

        def inlined(node: Node) -> Any:
            return number(node.meta["val"]) if is_number(node) else node

        for node in graph.nodes:
            if not is_number(node):
                node.meta["traced"] = tree_map(convert, node.meta.get("val"))
                if any(map(is_number, node.all_input_nodes)):
                    node.args, node.kwargs = map_arg((node.args, node.kwargs), inlined)  # type: ignore[misc]
                    given = tree_leaves((node.args, node.kwargs))
                    node.meta["has_step_symbols"] = bool(step_symbols_in(*given))
        for node in filter(is_number, reversed(graph.nodes)):
            graph.erase_node(node)
        return Signature._make([*map(types, signature[:4]), *signature[4:]])

    def condition(self) -> Condition:
        """All that tracing and lowering have taken for granted."""
        return condition_on(list(self.given.values()), self.env)


def condition_on(sizes: Sequence[Any], env: ShapeEnv | None = None) -> Condition:
    """All that the tracer of those sizes has taken for granted of them."""
    env = env or next((size.node.shape_env for size in sizes if isinstance(size, SymInt)), None)
    if env is None:
        return lambda values: list(values) == list(sizes)
    if not (text := env.produce_guards_expression(sizes)):
        return lambda values: True
    code = compile(text, "<the sizes of a plan>", "eval")
    return lambda values: bool(env.evaluate_guards_expression(code, values))


def new_size(env: ShapeEnv, number: int, example: int) -> SymInt:
    source = ConstantSource(f"size{number}")
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)


def _distinct(numbers: Iterable[object]) -> list[SymInt]:
    return list({n.node.expr: n for n in numbers if isinstance(n, SymInt)}.values())
