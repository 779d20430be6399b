"""Writes the functions and regions of generated kernels in C++, which CUDA shares."""

from collections.abc import Iterable

import torch

from ..ir.instructions import (
    Body,
    Branch,
    Instruction,
    Let,
    Linalg,
    Loop,
    Matmul,
    Nest,
    Tiles,
    While,
)
from ..ir.sizes import Size, Symbol, as_text, evaluate, symbols_in
from ..ir.values import POSITIONS, Buffer, View
from .statements import C_TYPES, Statements

Lines = list[str]


def indented(lines: Iterable[str]) -> Lines:
    return [f"  {line}" for line in lines]


def block(opening: str, lines: Iterable[str], closing: str = "}") -> Lines:
    return [f"{opening} {{".lstrip(), *indented(lines), closing]


def parameters_of(statements: Statements) -> Lines:
    return [f"int64_t {name}" for name in statements.sizes.values()] + [
        f"int64_t {name}" if view.buffer is POSITIONS else f"{C_TYPES[view.dtype]}* {name}"
        for name, view in statements.parameters.items()
    ]


class Functions:
    """The helper functions of one source file. Equal ones, as of equal layers, are one."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, ...], str] = {}

    def add(self, qualifiers: str, parameters: Lines, body: Lines) -> str:
        return self.names.setdefault(
            (qualifiers, ", ".join(parameters), *body), f"nest{len(self.names)}"
        )

    def lines(self) -> Lines:
        return [
            line
            for (qualifiers, parameters, *body), name in self.names.items()
            for line in block(f"{qualifiers} void {name}({parameters})", body)
        ]


class KernelWriter:
    """Writes one kernel's body, and notes the buffers and symbols that it needs.

    Names go by first use, so that the same step gives the same source in every process.
    """

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.buffers: dict[Buffer, str] = {}
        self.symbols: dict[Symbol, str] = {}
        self.own_symbols: set[Symbol] = set()  # Those that its regions define.
        self.loops: list[Loop] = []  # Those around the instruction at hand.

    def nest(self, nest: Nest) -> Lines:
        raise NotImplementedError

    def matmul(self, matmul: Matmul) -> Lines:
        raise NotImplementedError

    def for_each_matrix(self, count: Size, call: str) -> Lines:
        """Runs the statement with `matrix` from 0 to `count`."""
        raise NotImplementedError

    def tiles(self, tiles: Tiles) -> Lines:
        raise NotImplementedError

    def after_turn(self, region: Loop | While) -> Lines:
        return []

    def after_scalar_read(self) -> Lines:
        return []

    def given_symbols(self) -> list[Symbol]:
        return [symbol for symbol in self.symbols if symbol not in self.own_symbols]

    def symbol(self, symbol: Symbol) -> str:
        return self.symbols.setdefault(symbol, f"{symbol.name}_{len(self.symbols)}")

    def size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else f"({as_text(size, self.symbol)})"

    def arguments_of(self, statements: Statements) -> Lines:
        views = statements.parameters.values()
        return [*map(self.size, statements.sizes), *map(self.address, views)]

    def address(self, view: View) -> str:
        if view.buffer is POSITIONS:
            return self.size(view.offset)
        name = self.buffers.setdefault(view.buffer, f"b{len(self.buffers)}")
        return f"{name} + {self.size(view.offset)}" if view.offset else name

    def next_step(self, view: View) -> Size:
        """How many elements the view moves by in the next turn of the loop around it."""
        if not self.loops:
            return 0
        loop = self.loops[-1]
        later = {
            s: s.size + (loop.stride if s is loop.first else 0) for s in symbols_in(view.offset)
        }
        distance = evaluate(view.offset, later) - view.offset
        return -distance if loop.descends else distance

    def body(self, body: Body) -> Lines:
        return [line for instruction in body for line in self._instruction(instruction)]

    def _scalar(self, view: View) -> str:
        if view.buffer.number is not None:
            return str(int(view.buffer.number))
        if view.buffer is POSITIONS:
            return self.address(view)
        return f"load<{'bool' if view.dtype is torch.bool else 'int64_t'}>({self.address(view)})"

    def _define(self, symbol: Symbol, value: str) -> str:
        self.own_symbols.add(symbol)
        return f"const int64_t {self.symbol(symbol)} = {value};"

    def _loop(self, loop: Loop) -> Lines:
        total, stride = self.size(loop.total), self.size(loop.stride)
        done = f"done{len(self.loops)}"
        left = f"{total} - {done}"
        count = "1" if loop.stride == 1 else f"({left} < {stride} ? {left} : {stride})"
        lines = [self._define(loop.first, f"{left} - {count}" if loop.descends else done)]
        lines += [self._define(loop.count, count)] if loop.count else []
        self.loops.append(loop)
        lines += self.body(loop.body)
        self.loops.pop()
        opening = f"for (int64_t {done} = 0; {done} < {total}; {done} += {stride})"
        return block(opening, [*lines, *self.after_turn(loop)])

    def _branch(self, branch: Branch) -> Lines:
        lines = [f"const bool is_taken = {self._scalar(branch.condition)};"]
        lines += self.after_scalar_read() if branch.condition.is_in_memory else []
        lines += block("if (is_taken)", self.body(branch.body))
        return block(
            "", [*lines, *(block("else", self.body(branch.otherwise)) if branch.otherwise else [])]
        )

    def _linalg(self, linalg: Linalg) -> Lines:
        name, parameters = (
            linalg.algorithm.name.lower(),
            ", ".join(str(int(p)) for p in linalg.parameters),
        )
        arguments = [
            f"{self.address(v)} + matrix * {self.size(v.strides[0])}" for v in linalg.views()
        ]
        arguments += map(self.size, linalg.lengths)
        call = f"{name}<{parameters}>({', '.join(arguments)});"
        return self.for_each_matrix(linalg.results[0].shape[0], call)

    def _instruction(self, instruction: Instruction) -> Lines:
        match instruction:
            case Nest():
                return self.nest(instruction)
            case Matmul():
                return self.matmul(instruction)
            case Linalg():
                return self._linalg(instruction)
            case Loop():
                return self._loop(instruction)
            case Tiles():
                return self.tiles(instruction)
            case Branch():
                return self._branch(instruction)
            case While(body, goes_on):
                turn = [*self.body(body), *self.after_turn(instruction)]
                return block(f"while ({self._scalar(goes_on)})", turn)
            case Let(body, symbol, source):
                lines = [self._define(symbol, self._scalar(source)), *self.after_scalar_read()]
                return block("", [*lines, *self.body(body)])
        raise AssertionError(f"a kernel cannot hold {instruction}")
