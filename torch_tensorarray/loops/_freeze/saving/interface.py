"""The C functions of a saved model, and its header."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._compiler.ir.instructions import AtenCall, walk
from ..._compiler.ir.sizes import Quotient, Size, Symbol, as_text, evaluate
from ..._compiler.ir.values import Type
from ..._errors import with_the_last_line
from ..arguments import Arguments, shape_text
from ..variants import Variant
from .text import MARK, escaped, identifier

_C_TYPES = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "uint16_t",
    torch.bfloat16: "uint16_t",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "float",
    torch.complex128: "double",
}

_HEADER = """\
/* {mark} */

#ifndef FROZEN_{name}_H
#define FROZEN_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* In bytes. It is enough for these sizes and all smaller ones, or 0 if no memory could be. */
size_t {name}_workspace_size({sizes});

/* Returns 0, or a code for {name}_error. Each tensor is contiguous, and a result may be given the
 * memory of an input of the same shape. A call needs a workspace that no other call is using, with
 * any content and any alignment. It does not allocate, lock or call the system.
 *
{table}
 */
int {name}_run({parameters});

const char* {name}_error(int code);

#ifdef __cplusplus
}}
#endif

#endif
"""


class Parameter(NamedTuple):
    name: str
    type: Type
    is_input: bool

    @property
    def c_type(self) -> str:
        return f"{'const ' * self.is_input}{_C_TYPES[self.type.dtype]}*"


def _check_is_generated(variant: Variant) -> None:
    if variant.program is None:
        raise RuntimeError(f"save: {variant.obstacle}")
    instructions = list(walk(variant.program.body))
    for device in {view.device for i in variant.program.body for view in i.views()}:
        if device.type != "cpu":
            raise RuntimeError(f"save: it writes code for CPUs, and the model is on {device}")
    for call in (i for i in instructions if isinstance(i, AtenCall)):
        is_random = torch.Tag.nondeterministic_seeded in call.op.tags
        cause = (
            "draws random numbers; pass them in as an argument, or for dropout call eval()"
            if is_random
            else "cannot be generated for these arguments; write it in simpler operators"
        )
        operator = call.op.overloadpacket
        raise RuntimeError(with_the_last_line(f"save: {operator} {cause}", call.lines))


@functools.lru_cache(1024)
def _quotient(size: Size, divisor: int) -> Size:
    """Equal ones are one symbol."""
    if isinstance(size, int):
        return size // divisor
    return size if divisor == 1 else Symbol("quotient", formula=Quotient(size, divisor)).size


def _result_types(variant: Variant, given: dict[Symbol, Size]) -> list[Type]:
    """`given` has what each of the user's symbols is to stand for."""
    program = variant.program
    assert program is not None
    values = {own: evaluate(size, given) for own, size in zip(program.symbols, variant.sizes)}
    for symbol, own in program.quotients().items():
        values[symbol] = _quotient(evaluate(own.size, values), own.divisor)
    return [buffer.type.with_values(values) for buffer in program.results]


def _check_results(variant: Variant, usual: Variant) -> None:
    """The header has one shape for each result, by which the caller gives it memory."""
    for box in variant.boxes:
        given = {s: r.start if len(r) == 1 else s.size for s, r in box.items()}
        own, wanted = (
            [(t.dtype, [n for n in t.shape if n != 1]) for t in _result_types(which, given)]
            for which in (variant, usual)
        )
        if own != wanted:
            where = ", ".join(f"{s.name} is {r.start}" for s, r in box.items())
            raise RuntimeError(
                f"save: the results have other shapes or dtypes where {where}; narrow the range of "
                "its Dim"
            )


class Interface:
    """Refuses a function that C cannot have."""

    def __init__(self, name: str, arguments: Arguments, variants: Sequence[Variant]) -> None:
        self.name, self.variants = name, variants
        for variant in variants:
            _check_is_generated(variant)
            _check_results(variant, variants[0])
        results = _result_types(variants[0], {s: s.size for s in arguments.symbols})
        taken = {"workspace", *(f"out{n}" for n in range(len(results)))}

        def new_name(wanted: str) -> str:
            taken.add(word := identifier(wanted, taken))
            return word

        self.sizes = {symbol: new_name(symbol.name) for symbol in arguments.symbols}
        self.inputs = [Parameter(new_name(a.name), a.type, True) for a in arguments.tensors]
        self.results = [Parameter(f"out{n}", type, False) for n, type in enumerate(results)]
        self.originals = [argument.name for argument in arguments.tensors]
        for parameter in (*self.inputs, *self.results):
            if parameter.type.dtype not in _C_TYPES:
                raise RuntimeError(f"save: C has no {parameter.type.dtype} for {parameter.name}")

    def _name_of(self, symbol: Symbol) -> str:
        if symbol in self.sizes:
            return self.sizes[symbol]
        own = symbol.formula
        assert isinstance(own, Quotient)
        return f"(({as_text(own.size, self._name_of)}) / {own.divisor})"

    def _ranges(self, symbol: Symbol) -> str:
        ranges = [box[symbol] for variant in self.variants for box in variant.boxes]
        return f"from {min(r[0] for r in ranges)} to {max(r[-1] for r in ranges)}"

    def header(self) -> str:
        rows = [(name, self._ranges(symbol)) for symbol, name in self.sizes.items()]
        for (name, type, _), original in zip(
            (*self.inputs, *self.results), (*self.originals, *(r.name for r in self.results))
        ):
            text = (
                f"{str(type.dtype).removeprefix('torch.')} {shape_text(type.shape, self._name_of)}"
            )
            rows.append((name, text + f", for {escaped(original)}" * (original != name)))
        width = max((len(name) for name, _ in rows), default=0)
        sizes = [f"int64_t {name}" for name in self.sizes.values()]
        tensors = [f"{p.c_type} {p.name}" for p in (*self.inputs, *self.results)]
        return _HEADER.format(
            mark=MARK,
            name=self.name,
            sizes=", ".join(sizes) or "void",
            table="\n".join(f" *   {name:{width}}  {text}" for name, text in rows),
            parameters=", ".join(["void* workspace", *sizes, *tensors]),
        )
