"""Arithmetic on views that writes instructions instead of computing. Rules are written in it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Union

import torch
from torch import Tensor

from ...._torch.dispatch import OpOverload
from ...._torch.pytree import tree_map_only
from .. import targets
from ..ir.instructions import AtenCall, Body, Fault, Instruction, Map
from ..ir.operators import FOR_COMPLEX, REGISTER_DTYPES, Op, result_dtype
from ..ir.sizes import Polynomial, Size, Symbol, evaluate, least, most, quotient
from ..ir.values import CPU, POSITIONS, Buffer, Shape, Type, View, dense_strides


class NotCompiled(Exception):
    """Generated code cannot do this, so it is left to ATen."""


Scalar = complex | Polynomial
Operand = Union["Term", Scalar]


def require(condition: object) -> None:
    if not condition:
        raise NotCompiled


# A rule takes a `Builder` and the operator's arguments, with a `Term` for each tensor.
RULES: dict[object, Callable[..., Any]] = {}


def rule(*operators: OpOverload) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def fits(number: Scalar, dtype: torch.dtype) -> bool:
    """Whether every operator of ATen's agrees on what the number is in that dtype."""
    if isinstance(number, Polynomial):
        return fits(least(number), dtype) and fits(most(number), dtype)
    if dtype.is_complex and dtype in REGISTER_DTYPES and isinstance(number, (int, float, complex)):
        return fits(number.real, dtype.to_real()) and fits(number.imag, dtype.to_real())
    if not isinstance(number, (int, float)) or dtype not in REGISTER_DTYPES:
        return False
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


class Builder:
    """Collects the instructions for one operator.

    `call` is that operator as ATen would run it, and `traced` has its tensors as they were traced.
    """

    def __init__(
        self, device: torch.device, call: AtenCall | None = None, traced: Sequence[Any] = ()
    ) -> None:
        self.device, self.call, self.traced = device, call, traced
        self.target = targets.find(device)
        self.instructions: Body = []
        self.made: list[Buffer] = []

    @property
    def result(self) -> Type:
        """The type of the operator's first result."""
        assert self.call is not None
        return next(filter(None, self.call.results)).type

    def add(self, instruction: Instruction) -> None:
        for view in instruction.views():
            require(view.dtype in REGISTER_DTYPES and 0 not in view.shape)
            require(view.device == self.device or not view.is_in_memory)
            if view.dtype.is_complex and isinstance(instruction, Map):
                require({instruction.op, instruction.combine or Op.ADD} <= FOR_COMPLEX)
        require(self.target.takes(instruction))
        self.instructions.append(instruction)

    def new(self, shape: Iterable[Size], dtype: torch.dtype) -> "Term":
        view = View.new(Type(tuple(shape), dtype, self.device))
        self.made.append(view.buffer)
        return Term(view, self)

    def number(self, value: Scalar, dtype: torch.dtype) -> "Term":
        require(fits(value, dtype))
        if isinstance(value, Polynomial):
            return Term(View.of_size(value), self).to(dtype)
        return Term(View.filled(Type((), dtype, self.device), value), self)

    def positions(self, shape: Shape, dim: int | None = None) -> "Term":
        """Each element's index along `dim`, or in the flattened tensor."""
        if dim is None:
            return Term(View(POSITIONS, shape, dense_strides(shape)), self)
        strides = tuple(int(other == dim % len(shape)) for other in range(len(shape)))
        return Term(View(POSITIONS, shape, strides), self)

    def assign(self, place: View, value: "Term") -> None:
        self.add(Map(Op.COPY, place, (value.view.expand(place.shape),)))

    def check(self, is_fine: "Term", fault: Fault, value: "Term", *details: "Term") -> "Term":
        """Whatever relies on the check must use the value that this returns."""
        operands = [is_fine, *(term.to(torch.int64) for term in (value, *details))]
        result = self.new(broadcast(term.shape for term in operands), torch.int64)
        views = tuple(term.view.expand(result.shape) for term in operands)
        self.add(Map(Op.CHECK, result.view, views, fault=fault))
        return result

    def check_argument(self, is_fine: "Term", argument: "Term", text: str) -> "Term":
        """If an integer is not fine, ATen raises its own error on a tensor that holds it."""
        call = self.call
        assert call is not None

        def raise_error(symbols: Mapping[Symbol, int], value: int, position: int) -> None:
            if call.step_symbols():  # Their values are gone, so there can be no such tensor.
                raise (IndexError if "index" in text else RuntimeError)(f"{text}: {value}")

            def stand_in(given: View | Polynomial) -> Tensor:
                if isinstance(given, Polynomial):
                    return evaluate(given, symbols)
                tensor = given.type._replace(device=CPU).with_values(symbols).empty().zero_()
                if given == argument.origin:
                    tensor.view(-1)[position] = value
                return tensor

            args, kwargs = tree_map_only((View, Polynomial), stand_in, (call.args, call.kwargs))
            call.op(*args, **kwargs)

        fault = Fault(text, raise_error)
        return self.check(is_fine, fault, argument, self.positions(argument.shape))


def broadcast(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        padded = ((1,) * (rank - len(sizes)) + sizes for sizes in (result, shape))
        result = tuple(new if old == 1 else old for old, new in zip(*padded))
    return result


def _binary(op: Op, swapped: bool = False) -> Callable[["Term", object], "Term"]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


class Term:
    def __init__(self, view: View, builder: Builder, origin: View | None = None) -> None:
        self.view, self.builder, self.shape = view, builder, view.shape
        self.origin = origin or view  # The argument that it was converted from.

    @property
    def dtype(self) -> torch.dtype:
        """The type that arithmetic on it has."""
        require(self.view.dtype in REGISTER_DTYPES)
        return REGISTER_DTYPES[self.view.dtype]

    def viewed(self, view: View) -> "Term":
        return Term(view, self.builder)

    def copy(self, dtype: torch.dtype | None = None) -> "Term":
        result = self.builder.new(self.shape, dtype or self.view.dtype)
        self.builder.assign(result.view, self)
        return Term(result.view, self.builder, self.origin)

    def to(self, dtype: torch.dtype) -> "Term":
        """With the values of that dtype. Loading a narrow type widens it anyway."""
        return self if dtype in (self.view.dtype, self.dtype) else self.copy(dtype)

    def reshape(self, shape: Sequence[Size]) -> "Term":
        view = self.view.reshape(shape) or self.copy().view.reshape(shape)
        assert view is not None
        return self.viewed(view)

    def contiguous(self) -> "Term":
        return self if self.view.is_contiguous() and self.view.is_in_memory else self.copy()

    def reduce(self, combine: Op, dims: Iterable[int]) -> "Term":
        """The dimensions are kept."""
        dims = {dim % max(len(self.shape), 1) for dim in dims}
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        if shape == self.shape:
            return self
        require(self.dtype is not torch.bool)
        if combine is Op.ADD and self.dtype is torch.float32:
            if self.builder.target.sums_in_double(math.prod(self.shape[dim] for dim in dims)):
                return self.to(torch.float64).sum(dims).to(torch.float32)
        result = self.builder.new(shape, self.dtype)
        self.builder.add(Map(Op.COPY, result.view.expand(self.shape), (self.view,), combine))
        return result

    def sum(self, dims: Iterable[int]) -> "Term":
        return self.reduce(Op.ADD, dims)

    def mean(self, dims: Iterable[int]) -> "Term":
        total = self.sum(dims)
        return total / quotient(self.view.numel, total.view.numel)

    def equals(self, other: Operand) -> "Term":
        return apply(Op.EQ, self, other)

    def differs(self, other: Operand) -> "Term":
        return apply(Op.NE, self, other)

    def __neg__(self) -> "Term":
        return apply(Op.NEG, self)

    def __abs__(self) -> "Term":
        return apply(Op.ABS, self)

    def __invert__(self) -> "Term":
        return self ^ (True if self.dtype is torch.bool else -1)

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swapped=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, swapped=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, swapped=True)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, swapped=True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, swapped=True)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)


_FOR_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE, Op.WHERE)


def apply(op: Op, *operands: Any) -> Term:
    """An operator on terms of one register type, and numbers. They broadcast."""
    conditions, values = (operands[:1], operands[1:]) if op is Op.WHERE else ((), operands)
    first = next(value for value in values if isinstance(value, Term))
    builder, dtype = first.builder, first.dtype
    terms = [v if isinstance(v, Term) else builder.number(v, dtype) for v in values]
    require(all(term.dtype is dtype for term in terms))
    require(all(condition.dtype is torch.bool for condition in conditions))
    require(dtype is not torch.bool or op in _FOR_BOOLS)
    views = [term.view for term in (*conditions, *terms)]
    shape = broadcast(view.shape for view in views)
    result = builder.new(shape, result_dtype(op, dtype))
    builder.add(Map(op, result.view, tuple(view.expand(shape) for view in views)))
    return result


def function_of(op: Op) -> Callable[..., Term]:
    return lambda *operands: apply(op, *operands)


where, maximum, minimum = map(function_of, (Op.WHERE, Op.MAXIMUM, Op.MINIMUM))
exp, expm1, log, log1p, sqrt = map(function_of, (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT))


def copy_instruction(target: View, source: View) -> Instruction:
    """A Map if the device's target takes it, and otherwise ATen's `copy_`."""
    builder = Builder(target.device)
    try:
        builder.assign(target, Term(source, builder))
    except NotCompiled:
        return AtenCall(torch.ops.aten.copy_.default, [target, source], edits=[target])
    return builder.instructions[0]


def copies_onto_itself(instruction: Instruction) -> bool:
    match instruction:
        case Map(Op.COPY, target, (source,), None):
            return target == source
        case AtenCall(torch.ops.aten.copy_.default, [target, source]):
            return target == source
    return False
