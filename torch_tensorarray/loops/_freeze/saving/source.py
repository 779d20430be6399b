"""The C++ of a saved model: the prelude, the weights, the kernels, and what calls them."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from torch import Tensor, uint8

from ...._native import loader
from ..._compiler.ir.instructions import Fault, Kernel, Program
from ..._compiler.ir.sizes import Quotient, Size, as_text
from ..._compiler.ir.values import Buffer
from ..._compiler.targets.source import Lines, block
from ..._compiler.targets.standalone import WrittenKernels, write_kernels
from ..ranges import Box
from ..variants import Variant
from .interface import Interface
from .text import MARK, escaped

_ALIGNMENT = 64
_BYTES_IN_A_LINE = 1024
# As in csrc/prelude/standalone.h.
_FIRST_ERRORS = ["no error", "a size is out of range", "the workspace is null"]


def _with_its_includes(header: str) -> str:
    """The system's headers stay out, since this goes into a namespace."""
    text = (loader.sources() / header).read_text(encoding="ascii")
    text = re.sub(r"^#(pragma once|include <.*>)\n", "", text, flags=re.M)
    return re.sub(r'^#include "(.*)"$', lambda m: _with_its_includes(m[1]), text, flags=re.M)


class _Weights:
    """As string literals, which compile many times as fast as numbers. Equal ones are one."""

    def __init__(self) -> None:
        self.names: dict[bytes, str] = {}

    def name(self, tensor: Tensor) -> str:
        data = bytes(tensor.clone().contiguous().reshape(-1).view(uint8).untyped_storage())
        return self.names.setdefault(data, f"weights{len(self.names)}")

    def lines(self) -> Lines:
        lines = []
        for data, name in self.names.items():
            starts = range(0, len(data) or 1, _BYTES_IN_A_LINE)
            lines.append(f"alignas({_ALIGNMENT}) const char {name}[] =")
            lines += [f'"{escaped(data[at : at + _BYTES_IN_A_LINE])}"' for at in starts]
            lines[-1] += ";"
        return lines


class _Entry:
    """Writes the functions that place one variant's buffers and call its kernel."""

    def __init__(self, number: int, interface: Interface, variant: Variant) -> None:
        assert variant.program is not None
        self.number, self.interface, self.variant = number, interface, variant
        self.program: Program = variant.program
        self.names = {symbol: f"size{n}" for n, symbol in enumerate(interface.sizes)}
        self.parameters = [f"int64_t {name}" for name in self.names.values()]
        given = dict(zip(self.program.symbols, map(Quotient, variant.sizes)))
        self.definitions: Lines = []
        for symbol, own in (given | self.program.quotients()).items():
            value = self._text(own.size)
            value = value if own.divisor == 1 else f"({value}) / {own.divisor}"
            self.names[symbol] = f"size{len(self.names)}"
            self.definitions.append(f"const int64_t {self.names[symbol]} = {value};")
        inputs = [*filter(None, self.program.operands)][: len(interface.inputs)]
        self.inputs = {buffer: f"in{n}" for n, buffer in enumerate(inputs)}
        self.results = {buffer: f"out{n}" for n, buffer in enumerate(self.program.results)}
        self.constants = dict(zip(self.program.operands[len(inputs) :], variant.constants))

    def _text(self, size: Size, cast: str = "") -> str:
        return as_text(size, lambda symbol: f"{cast}({self.names[symbol]})")

    def _in_the_workspace(self, kernels: Sequence[Kernel]) -> list[Buffer]:
        """The temporaries, and room for a copy of each input, which a result may overwrite."""
        used = (self.program.shared.get(b, b) for kernel in kernels for b in kernel.buffers)
        given = {*self.inputs, *self.results, *self.constants}
        own = dict.fromkeys(b for b in used if b not in given and b.constant is None)
        return [*own, *self.inputs]

    def need(self, kernels: Sequence[Kernel]) -> Lines:
        """In floating point, which cannot overflow."""
        terms = [self._text(b.nbytes, "double") for b in self._in_the_workspace(kernels)]
        total = " + ".join([str(_ALIGNMENT * (len(terms) + 1)), *terms])
        opening = f"INLINE double need{self.number}({', '.join(self.parameters)})"
        return block(opening, [*self.definitions, f"return {total};"])

    def run(self, kernels: Sequence[Kernel], names: Sequence[str], weights: _Weights) -> Lines:
        lines = [*self.definitions, "Workspace room(workspace);", "Runtime runtime;"]
        places, restoring = self.inputs | self.results, []
        for n, buffer in enumerate(self._in_the_workspace(kernels)):
            size, places[buffer] = self._text(buffer.nbytes), f"buffer{n}"
            if (given := self.inputs.get(buffer)) is None:
                lines.append(f"void* const buffer{n} = room.take({size});")
                continue
            is_shared = " || ".join(f"{given} == {result}" for result in self.results.values())
            is_shared = is_shared or "false"
            lines.append(f"const void* const buffer{n} = room.keep({given}, {size}, {is_shared});")
            restoring.append(f"put_back({given}, buffer{n}, {size});")

        def address(buffer: Buffer) -> str:
            constant = self.constants.get(buffer, buffer.constant)
            own = self.program.shared.get(buffer, buffer)
            return f"word({places[own] if constant is None else weights.name(constant)})"

        for kernel, name in zip(kernels, names):
            words = [*map(address, kernel.buffers), *map(self.names.__getitem__, kernel.symbols)]
            call = [
                f"const int64_t words[] = {{{', '.join(words) or 0}}};",
                f"{name}(words, &runtime);",
            ]
            lines += block("if (!has_failed(&runtime))", call)
        lines += [*block("if (has_failed(&runtime))", restoring), "return runtime.error;"]
        pointers = [f"const void* {name}" for name in self.inputs.values()]
        pointers += [f"void* {name}" for name in self.results.values()]
        parameters = ", ".join(["void* workspace", *self.parameters, *pointers])
        return block(f"INLINE int run{self.number}({parameters})", lines)


def _message(fault: Fault) -> str:
    """Without the folders of the machine that it was saved on."""
    places = (f" ({PurePath(line.filename).name}:{line.lineno})" for line in fault.lines[-1:])
    return fault.text + "".join(places)


def _public_functions(interface: Interface, boxes: list[tuple[int, Box]], errors: Lines) -> Lines:
    name, sizes = interface.name, {symbol: f"size{n}" for n, symbol in enumerate(interface.sizes)}
    tensors = {
        f"tensor{n}": p.c_type for n, p in enumerate((*interface.inputs, *interface.results))
    }

    def all_of(template: str, box: Box) -> list[str]:
        return [template.format(n=sizes[s], least=r[0], most=r[-1]) for s, r in box.items()]

    sizing, running = ["double bytes = 0;"], []
    for number, box in boxes:
        clipped = ", ".join(all_of("{n} < {most} ? {n} : {most}", box))
        need = f"bytes = frozen::maximum(bytes, frozen::need{number}({clipped}));"
        sizing += block(f"if ({' && '.join(all_of('{n} >= {least}', box)) or 'true'})", [need])
        fits = f"frozen::need{number}({', '.join(sizes.values())}) <= frozen::kMostBytes"
        condition = " && ".join([*all_of("{n} >= {least} && {n} <= {most}", box), fits])
        call = f"frozen::run{number}({', '.join(['workspace', *sizes.values(), *tensors])})"
        running += block(
            f"if ({condition})", [f"return workspace ? {call} : frozen::kNoWorkspace;"]
        )
    sizing.append("return bytes <= frozen::kMostBytes ? size_t(bytes) : 0;")
    numbers = [f"int64_t {size}" for size in sizes.values()]
    parameters = ["void* workspace", *numbers, *(f"{type} {own}" for own, type in tensors.items())]
    cases = [f'case {code}: return "{escaped(text)}";' for code, text in enumerate(errors)]
    return [
        *block(f"size_t {name}_workspace_size({', '.join(numbers)})", sizing),
        *block(f"int {name}_run({', '.join(parameters)})", [*running, "return frozen::kBadSize;"]),
        *block(
            f"const char* {name}_error(int code)",
            [*block("switch (code)", cases), 'return "no such error";'],
        ),
    ]


def source_of(interface: Interface, variants: Sequence[Variant]) -> str:
    entries = [_Entry(n, interface, variant) for n, variant in enumerate(variants)]
    written: WrittenKernels = write_kernels([entry.program for entry in entries])
    weights, functions = _Weights(), []
    for entry, (kernels, names) in zip(entries, written.by_program):
        functions += [*entry.need(kernels), *entry.run(kernels, names, weights)]
    boxes = [(n, box) for n, variant in enumerate(variants) for box in variant.boxes]
    lines = [
        f"// {MARK}",
        f'#include "{interface.name}.h"',
        *["#include <algorithm>"] * ("selection.h" in written.headers),
        "// Nothing in here is seen outside this file, so that a program can have many models.",
        "namespace {",
        *(_with_its_includes(f"prelude/{header}") for header in written.headers),
        "namespace tensorarray::prelude {",
        *written.lines,
        *weights.lines(),
        *functions,
        "}  // namespace tensorarray::prelude",
        "namespace frozen = tensorarray::prelude;",
        "}  // namespace",
        *_public_functions(interface, boxes, [*_FIRST_ERRORS, *map(_message, written.faults)]),
    ]
    return "\n".join(lines) + "\n"
