"""Hands a program to the interpreter in csrc/loop, and runs it there."""

import itertools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.dispatch import schema_of
from ..._torch.pytree import tree_map_only
from .._compiler.ir.instructions import (
    AtenCall,
    Body,
    Branch,
    HostCode,
    Instruction,
    Kernel,
    Let,
    Loop,
    Program,
    Redraw,
    While,
    Window,
    own_views,
    walk,
)
from .._compiler.ir.sizes import Polynomial, Size, Symbol, constant_of, terms_of
from .._compiler.ir.values import POSITIONS, Buffer, View
from .._errors import BAD_INPUT, Lines, raised_at, too_large


class _Loader:
    """Numbers the buffers, symbols and calls as it meets them."""

    def __init__(self, program: Program) -> None:
        self.shared = program.shared
        self.given = [*filter(None, program.operands), *program.results]
        self.buffers = {buffer: number for number, buffer in enumerate(self.given)}
        self.symbols = {s: number for number, s in enumerate([*program.symbols, *program.derived])}
        self.allocated_later: set[Buffer] = set()
        self.calls: list[Lines] = []
        self.uses = Counter(view.buffer for i in walk(program.body) for view in own_views(i))
        self.uses.update(self.given)

    def buffer(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(self.shared.get(buffer, buffer), len(self.buffers))

    def symbol(self, symbol: Symbol) -> int:
        return self.symbols.setdefault(symbol, len(self.symbols))

    def size(self, size: Size) -> binding.Size:
        terms = [(list(map(self.symbol, product)), factor) for product, factor in terms_of(size)]
        return binding.Size(constant_of(size), terms)

    def view(self, view: View) -> binding.BufferView:
        sizes, strides = list(map(self.size, view.shape)), list(map(self.size, view.strides))
        buffer, offset = self.buffer(view.buffer), self.size(view.offset)
        return binding.BufferView(buffer, offset, sizes, strides, view.buffer.has_any_strides)

    def body(self, body: Body) -> list[binding.Instruction]:
        return list(map(self._instruction, body))

    def _call(self, call: AtenCall) -> binding.Instruction:
        inputs = []

        def stand_in(given: View | Polynomial) -> Tensor | int:
            if isinstance(given, Polynomial):
                return 0
            inputs.append((torch.empty(0, device="cpu"), self.view(given)))
            return inputs[-1][0]

        args, kwargs = tree_map_only((View, Polynomial), stand_in, (tuple(call.args), call.kwargs))
        # An operator may leave out a result that it was not asked for, though its trace has one.
        results = [self.view(v) if v and self.uses[v.buffer] > 1 else None for v in call.results]
        number = len(self.calls)
        self.calls.append(call.lines)
        return binding.operator_call(
            schema_of(call.op), args, kwargs, inputs, self._numbers(call), results, number
        )

    def _numbers(self, call: AtenCall) -> list[tuple[binding.Size, int, int | None]]:
        """The run-time sizes among its arguments, each with its position and place in a list."""
        names = [parameter.name for parameter in schema_of(call.op).arguments]
        return [
            (self.size(size), names.index(name), item)
            for name, value in (dict(zip(names, call.args)) | call.kwargs).items()
            for item, size in (enumerate(value) if isinstance(value, list) else [(None, value)])
            if isinstance(size, Polynomial)
        ]

    def _instruction(self, instruction: Instruction) -> binding.Instruction:
        match instruction:
            case Kernel(_, _, buffers, symbols, code) if code is not None:
                numbers = list(map(self.buffer, buffers)), list(map(self.symbol, symbols))
                if isinstance(code, HostCode):
                    return binding.host_kernel(*code, *numbers)
                return binding.device_kernel(*code, *numbers)
            case AtenCall():
                return self._call(instruction)
            case Loop(body, first, total, descends, stride, count):
                own = self.symbol(first), self.symbol(count) if count else None
                return binding.loop(
                    *own, self.size(total), self.size(stride), descends, self.body(body)
                )
            case While(body, goes_on):
                return binding.while_loop(self.view(goes_on), self.body(body))
            case Branch(body, condition, otherwise):
                is_size = condition.buffer is POSITIONS
                value = self.size(condition.offset) if is_size else self.view(condition)
                return binding.branch(value, self.body(body), self.body(otherwise))
            case Let(body, symbol, source, allocations):
                self.allocated_later.update(allocations)
                later = list(map(self.buffer, allocations))
                return binding.let(self.symbol(symbol), self.view(source), later, self.body(body))
            case Redraw(body, device, state):
                return binding.redraw(device, self.view(state), self.body(body))
            case Window(window, source, first, count):
                self.allocated_later.add(window)
                return binding.window(
                    self.buffer(window), self.buffer(source), self.size(first), self.size(count)
                )
        raise AssertionError(f"the host cannot run {instruction}")

    def describe(self, buffer: Buffer) -> binding.Buffer:
        origins = binding.Origin
        if self.buffers[buffer] < len(self.given):
            origin = origins.GIVEN_WITH_ANY_STRIDES if buffer.has_any_strides else origins.GIVEN
        else:
            origin = origins.LATER if buffer in self.allocated_later else origins.TEMPORARY
        shape, dtype, device, _ = buffer.type
        if (constant := buffer.constant) is not None and constant.device != device:
            constant = binding.copied_to(constant, device)
        return binding.Buffer(origin, list(map(self.size, shape)), dtype, device, constant)


class Executable:
    """A loaded program. It has no state, so threads may share it."""

    def __init__(self, program: Program) -> None:
        loader = _Loader(program)
        body = loader.body(program.body)
        buffers = list(map(loader.describe, loader.buffers))
        self.native = binding.Program(buffers, len(loader.symbols), len(loader.calls), body)
        self.lines_of_calls = loader.calls
        self.is_used = [buffer is not None for buffer in program.operands]
        self.results = list(map(loader.buffer, program.results))
        self.faults, self.symbols, self.derived = program.faults, program.symbols, program.derived

    def _values(self, symbols: Sequence[int]) -> dict[Symbol, int]:
        values = dict(zip(self.symbols, symbols))
        for symbol, formula in self.derived.items():
            values[symbol] = formula(values)
        return values

    def run(self, operands: Sequence[Tensor | None], symbols: Sequence[int]) -> list[Tensor]:
        numbers = list(self._values(symbols).values()) if self.derived else symbols
        try:
            results = self.native.allocate(self.results, numbers)
        except RuntimeError as error:
            raise too_large(error, symbols[0]) from None
        try:
            failure = self.native.run(
                [*itertools.compress(operands, self.is_used), *results], numbers
            )
        except BAD_INPUT as error:
            # An operator in Python has a traceback of its own.
            if (call := binding.failed_call()) is None or error.__traceback__.tb_next:  # type: ignore[union-attr]
                raise
            raise raised_at(self.lines_of_calls[call], error) from None
        if failure is None:
            return results
        fault = self.faults[failure[0]]
        try:
            fault.raise_error(self._values(symbols), *failure[1])
            raise RuntimeError(fault.text)
        except BAD_INPUT as error:
            raise raised_at(fault.lines, error) from None
