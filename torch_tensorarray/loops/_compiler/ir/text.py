"""A program in words, for the log."""

from collections import Counter

from .instructions import (
    AtenCall,
    Body,
    Branch,
    Instruction,
    Kernel,
    Linalg,
    Loop,
    Map,
    Matmul,
    Nest,
    Program,
    Region,
    Tiles,
    While,
    Window,
    walk,
)
from .steps import BackwardStep, LoweredLoop, Span
from .values import Shape


def _shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _operator(map: Map) -> str:
    if map.combine is None:
        return map.op.name.lower()
    return f"{'reduce' if map.reduced_dims() else 'accumulate'} by {map.combine.name.lower()}"


def _heading(instruction: Instruction) -> str:
    match instruction:
        case Nest(maps):
            return f"fused {_shape(instruction.shape)}: {', '.join(map(_operator, maps))}"
        case Matmul(_, a, b):
            return f"matmul {_shape(a.shape)} by {_shape(b.shape)}"
        case Linalg(algorithm, parameters, lengths=lengths):
            return f"{algorithm.name.lower()} of size {(*lengths, *parameters)[0]}"
        case AtenCall(op):
            return f"call {op}"
        case Kernel():
            return f"generated kernel on {instruction.device}:"
        case Loop(stride=1):
            return f"for each of {instruction.total} steps:"
        case Loop():
            return f"for each chunk of {instruction.stride} steps:"
        case Tiles():
            return f"for each tile of {instruction.size} of {instruction.total} rows:"
        case While():
            return "while the condition holds:"
        case Branch():
            is_flag = instruction.condition.is_in_memory
            return "if the flag is true:" if is_flag else "if there are steps:"
    return f"{type(instruction).__name__.lower()}:"


def _lines(body: Body, indent: str) -> list[str]:
    lines = []
    for instruction in body:
        if not isinstance(instruction, Window):
            lines.append(indent + _heading(instruction))
        if isinstance(instruction, Region):
            for number, inner in enumerate(instruction.bodies()):
                lines += [f"{indent}otherwise:"] if number and inner else []
                lines += _lines(inner, indent + "  ")
    return lines


def describe(loop: LoweredLoop, step: BackwardStep | None, program: Program) -> str:
    """What stands outside a loop over steps has been hoisted."""
    saved = sum(value.nbytes for value, span, _ in loop.saved or [] if span is not Span.ONCE)
    calls = Counter(str(i.op) for i in walk(program.body) if isinstance(i, AtenCall))
    return "\n".join(
        [
            f"The {'backward' if step else 'forward'} pass of a rolled loop:",
            *_lines(program.body, "  "),
            f"Left to ATen: {', '.join(calls) or 'nothing'}",
            f"Saved for each step: {saved} bytes",
        ]
    )
