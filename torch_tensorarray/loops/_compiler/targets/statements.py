"""Writes the statements of a nest in C++, which CUDA shares. A target adds the loops."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..ir.instructions import Map, Nest
from ..ir.operators import REGISTER_DTYPES, Op, identity
from ..ir.sizes import Size, constant_of, terms_of
from ..ir.values import POSITIONS, Shape, View

C_TYPES = {
    torch.bool: "Bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
}


def merged(nest: Nest) -> Nest:
    """With neighbouring dimensions as one, wherever all its views allow that."""
    views = {view for map in nest.maps for view in map.views()}
    shape: list[Any] = []
    dims: list[int] = []  # The innermost of those that each new one stands for.
    for dim, size in enumerate(nest.shape):
        if dims and all(v.strides[dims[-1]] == v.strides[dim] * size for v in views):
            shape[-1], dims[-1] = shape[-1] * size, dim
        else:
            shape, dims = [*shape, size], [*dims, dim]
    if len(dims) == len(nest.shape):
        return nest
    new = {
        v: View(v.buffer, tuple(shape), tuple(v.strides[d] for d in dims), v.offset) for v in views
    }
    return nest.with_views(new.__getitem__)


class Traversal(NamedTuple):
    """How a target goes through a nest. The counter of dimension d is called `id`."""

    order: list[int]  # The dimensions, from the outermost loop inwards.
    vector_dim: int | None = None
    lanes: int = 1
    has_tail: bool = False  # Then `lanes_left` says how many of them count.


def literal(number: float, dtype: torch.dtype) -> str:
    """Floats go by their bits, which is exact and covers NaN."""
    if not dtype.is_floating_point:
        return f"{int(number)}" if number > -(2**63) else f"({number + 1} - 1)"
    as_integer = torch.int32 if dtype is torch.float32 else torch.int64
    bits = torch.tensor(number, dtype=dtype, device="cpu").view(as_integer).item()
    return f"bits_as<{C_TYPES[dtype]}>({C_TYPES[as_integer]}({literal(bits, as_integer)}))"


def is_reduced_in_a_register(map: Map, order: list[int]) -> bool:
    """Whether the loops that it reduces over are the innermost ones."""
    reduced = map.reduced_dims()
    return bool(reduced) and set(order[len(order) - len(reduced) :]) == set(reduced)


@dataclass
class Statements:
    """The lines by their depth in the loops: those before the next loop in, and those after it."""

    before: list[list[str]]
    after: list[list[str]]
    # The function's parameters. The caller passes the address or position where each view starts.
    parameters: dict[str, View] = field(default_factory=dict)
    sizes: dict[Size, str] = field(default_factory=dict)  # And these, which come first.

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self.sizes.setdefault(size, f"n{len(self.sizes)}")


class Dialect(NamedTuple):
    """Where targets differ."""

    check: Callable[[Map, list[str]], str]  # The statement for a CHECK, from its operands.
    next_step: Callable[[View], Size]  # How many elements on to prefetch, or 0.
    next_row: Callable[[Map], Size] = lambda map: 0  # Likewise for a gather or a scatter.
    total: str = "combine_lanes({total}, {function})"  # What makes a reduction's partial sums one.
    store_total: str = "{store}"
    multiply_add: str | None = None  # For a sum of products, if it has such an instruction.


class _Writer:
    def __init__(self, nest: Nest, traversal: Traversal, dialect: Dialect) -> None:
        self.nest, self.traversal, self.dialect = nest, traversal, dialect
        depths = range(len(traversal.order) + 1)
        self.lines = Statements([[] for _ in depths], [[] for _ in depths])
        self.values: dict[View, str] = {}
        self.count = 0
        self.starts: dict[Any, tuple[str, int]] = {}
        views = [view for map in nest.maps for view in map.views()]
        self.mask_type = f"int{8 * widest_register(views)}_t"
        for view in views:
            if view.buffer not in nest.in_registers and view.buffer.number is None:
                key, name = (view.buffer, terms_of(view.offset)), f"p{len(self.starts)}"
                if self.starts.setdefault(key, (name, constant_of(view.offset)))[0] == name:
                    self.lines.parameters[name] = view

    def _type(self, dtype: torch.dtype, lanes: int | None = None) -> str:
        dtype, lanes = REGISTER_DTYPES[dtype], lanes or self.traversal.lanes
        if dtype.is_complex:
            return f"Complex<{self._type(dtype.to_real(), lanes)}>"
        if dtype is torch.bool:
            return "bool" if lanes == 1 else f"Vector<{self.mask_type}, {lanes}>"
        return C_TYPES[dtype] if lanes == 1 else f"Vector<{C_TYPES[dtype]}, {lanes}>"

    def _number(self, number: float, dtype: torch.dtype) -> str:
        dtype = REGISTER_DTYPES[dtype]
        if dtype.is_complex:
            parts = (self._number(part, dtype.to_real()) for part in (number.real, number.imag))
            return Op.COMPLEX.code.format(*parts)
        number = -number if dtype is torch.bool else number  # A true lane is all ones.
        return f"splat<{self._type(dtype)}>({literal(number, dtype)})"

    def _depth(self, view: View) -> int:
        """How deep in the loops its element is first known."""
        order = self.traversal.order
        return max((depth + 1 for depth, dim in enumerate(order) if view.strides[dim]), default=0)

    def _address(self, view: View) -> str:
        name, start = self.starts[view.buffer, terms_of(view.offset)]
        parts = [f"i{dim} * {self.lines.size(n)}" for dim, n in enumerate(view.strides) if n]
        offset = constant_of(view.offset) - start
        return " + ".join([name, *parts, *[str(offset)] * bool(offset)])

    def _address_at(self, map: Map, view: View, index: str) -> str:
        return f"{self._address(view)} + {index} * {self.lines.size(map.scale)}"

    def _lane_stride(self, view: View) -> int:
        dim = self.traversal.vector_dim
        return 0 if dim is None else view.strides[dim]

    def _count(self, view: View) -> str:
        return ", lanes_left" if self.traversal.has_tail and self._lane_stride(view) else ""

    def _load(self, view: View, address: str) -> str:
        type, stride = self._type(view.dtype), self._lane_stride(view)
        return f"load<{type}, {stride}>({address}{self._count(view)})"

    def _store(self, view: View, address: str, value: str) -> str:
        return f"store<{self._lane_stride(view)}>({address}, {value}{self._count(view)});"

    def _define(self, dtype: torch.dtype, expression: str, depth: int = -1) -> str:
        self.count += 1
        self.lines.before[depth].append(f"const {self._type(dtype)} v{self.count} = {expression};")
        return f"v{self.count}"

    def _prefetch(self, view: View, depth: int) -> None:
        if distance := self.dialect.next_step(view):
            bytes = self.lines.size(distance * view.dtype.itemsize)
            self.lines.before[depth].append(f"prefetch({self._address(view)}, {bytes});")

    def _prefetch_next_row(self, map: Map, address: str) -> None:
        if distance := self.dialect.next_row(map):
            bytes = self.lines.size(distance * map.result.dtype.itemsize)
            self.lines.before[-1].append(f"prefetch({address}, {bytes});")

    def _value(self, view: View) -> str:
        if view not in self.values:
            depth, type = self._depth(view), self._type(view.dtype)
            if view.buffer is POSITIONS:
                expression = f"splat<{type}>({self._address(view)})"
                if stride := self._lane_stride(view):
                    expression += f" + lane_numbers<{type}>() * {stride}"
            elif not view.is_in_memory:
                expression = self._number(view.buffer.number, view.dtype)
            else:
                self._prefetch(view, depth)
                expression = self._load(view, self._address(view))
            self.values[view] = self._define(view.dtype, expression, depth)
        return self.values[view]

    def _index(self, view: View) -> str:
        """A scalar. In a vector, all lanes have the same."""
        return self._value(view) + ("[0]" if self.traversal.lanes > 1 else "")

    def _converted(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source.is_complex and target.is_complex:
            return f"with_precision_of<{self._type(target)}>({value})"
        if source.is_complex and target is torch.bool:
            return f"convert<{self._type(target)}>({value} != {self._number(0, source)})"
        if source.is_complex:
            return self._converted(Op.REAL.code.format(value), source.to_real(), target)
        if target.is_complex:
            real = self._converted(value, source, target.to_real())
            return Op.COMPLEX.code.format(real, self._number(0, target.to_real()))
        if source is torch.bool and target is not torch.bool:
            return f"where({value}, {self._number(1, target)}, {self._number(0, target)})"
        if target is torch.bool and source is not torch.bool:
            return f"convert<{self._type(target)}>({value} != 0)"
        if source.is_floating_point and target is torch.uint8:  # ATen's way, for negative numbers.
            value = f"convert<{self._type(torch.int64)}>({value})"
        return f"convert<{self._type(target)}>({value})"

    def _expression(self, map: Map) -> str:
        dtype = map.result.dtype
        if map.op is Op.GATHER:
            source, index = map.operands[0], self._index(map.operands[1])
            address = self._address_at(map, source, index)
            self._prefetch_next_row(map, address)
            return f"{index} < 0 ? {self._number(0, dtype)} : {self._load(source, address)}"
        operands = [self._value(view) for view in map.operands]
        if map.op is Op.CHECK:
            self.lines.before[-1].append(self.dialect.check(map, operands))
            return f"{operands[0]} ? {operands[1]} : -1"
        if map.op is not Op.COPY:
            expression = map.op.code.format(*operands)
            return (
                f"convert<{self._type(dtype)}>({expression})" if dtype is torch.bool else expression
            )
        source_dtype = map.operands[0].dtype
        if dtype in (source_dtype, REGISTER_DTYPES[source_dtype]):
            return operands[0]
        expression = self._converted(operands[0], source_dtype, dtype)
        is_narrow = REGISTER_DTYPES[dtype] is not dtype
        return f"rounded<{C_TYPES[dtype]}>({expression})" if is_narrow else expression

    def _combined_store(self, map: Map, address: str, value: str) -> str:
        if map.combine is not None:
            value = map.combine.code.format(self._load(map.result, address), value)
            if REGISTER_DTYPES[map.result.dtype] is not map.result.dtype:
                value = f"rounded<{C_TYPES[map.result.dtype]}>({value})"
        return self._store(map.result, address, value)

    def _scatter(self, map: Map) -> None:
        value, index = self._value(map.operands[0]), self._index(map.operands[1])
        address = self._address_at(map, map.result, index)
        self._prefetch_next_row(map, address)
        self.lines.before[-1].append(
            f"if ({index} >= 0) {self._combined_store(map, address, value)}"
        )

    def _reduce(self, map: Map, value: str) -> None:
        """Keeps a running total for as long as the result's element stays the same."""
        assert map.combine is not None
        result, depth, code = map.result, self._depth(map.result), map.combine.code
        dim, address = self.traversal.vector_dim, self._address(map.result)
        start = self._number(identity(map.combine, result.dtype), result.dtype)
        is_across_lanes = dim is None or not result.strides[dim]
        if is_masked := is_across_lanes and self.traversal.has_tail:
            value = f"first_lanes({value}, lanes_left, {start})"
        if depth < len(self.traversal.order):
            self.count += 1
            total = f"total{self.count}"
            self.lines.before[depth].append(f"{self._type(result.dtype)} {total} = {start};")
            new = code.format(total, value)
            if map.op is Op.MUL and map.combine is Op.ADD and self.dialect.multiply_add:
                new = self.dialect.multiply_add.format(
                    *(self._value(v) for v in map.operands), total
                )
                new = f"first_lanes({new}, lanes_left, {total})" if is_masked else new
            self.lines.before[-1].append(f"{total} = {new};")
            value = total
        adds = map.accumulates or not is_reduced_in_a_register(map, self.traversal.order)
        lines = self.lines.after[depth]
        if not is_across_lanes:
            lines.append(
                self._combined_store(map, address, value)
                if adds
                else self._store(result, address, value)
            )
            return
        function = f"[](auto a, auto b) {{ return {code.format('a', 'b')}; }}"
        whole = self.dialect.total.format(total=value, function=function)
        value = code.format(f"*({address})", "whole") if adds else "whole"
        store = self.dialect.store_total.format(store=f"*({address}) = {value};")
        lines.append(f"{{ const auto whole = {whole}; {store} }}")

    def write(self, map: Map) -> None:
        if map.op is Op.SCATTER:
            return self._scatter(map)
        result = map.result
        value = self._define(result.dtype, self._expression(map))
        if map.reduced_dims():
            return self._reduce(map, value)
        if map.combine is not None:
            value = self._define(result.dtype, map.combine.code.format(self._value(result), value))
        self.values[result] = value
        if result.buffer not in self.nest.in_registers:
            self._prefetch(result, -1)
            self.lines.before[-1].append(self._store(result, self._address(result), value))


def widest_register(views: list[View]) -> int:
    """In bytes. It sets how many lanes a vector has, and how wide those of a mask are."""
    return max(4, *(REGISTER_DTYPES[view.dtype].to_real().itemsize for view in views))


def write_statements(nest: Nest, traversal: Traversal, dialect: Dialect) -> Statements:
    writer = _Writer(nest, traversal, dialect)
    for map in nest.maps:
        writer.write(map)
    return writer.lines


def elements(shape: Shape, dims: list[int]) -> Size:
    return math.prod(shape[dim] for dim in dims)
