"""Takes out of a frozen function all that its weights alone decide, such as their layout."""

from collections import defaultdict
from collections.abc import Iterator

from ...._torch.pytree import tree_leaves
from ..ir.instructions import AtenCall, Body, Instruction, Linalg, Map, Region
from ..ir.operators import Op
from ..ir.sizes import are_fixed
from ..ir.values import Buffer

_MOST_BYTES_OF_NOTHING = 4096  # More zeros than these are better made than stored.


def _leaves(body: Body) -> Iterator[tuple[Instruction, Body]]:
    """In their order, each with the body that it stands in."""
    for instruction in body:
        if isinstance(instruction, Region):
            for inner in instruction.bodies():
                yield from _leaves(inner)
        else:
            yield instruction, body


def _can_run_early(instruction: Instruction) -> bool:
    sizes = [n for v in instruction.views() for n in (*v.shape, *v.strides, v.offset)]
    sizes += [view.buffer.numel for view in instruction.views()]
    match instruction:
        case Map(op, result, operands, scale=scale):
            is_worthwhile = any(view.is_in_memory for view in operands) or (
                are_fixed(*sizes) and result.type.nbytes <= _MOST_BYTES_OF_NOTHING
            )
            return op is not Op.CHECK and is_worthwhile and are_fixed(*sizes, scale)
        case AtenCall(_, args, kwargs, has_effect=has_effect):
            return not has_effect and are_fixed(*sizes, *tree_leaves((args, kwargs)))
        case Linalg(lengths=lengths):
            return are_fixed(*sizes, *lengths)
    return are_fixed(*sizes)


def _foldable(body: Body, weights: set[Buffer], varying: set[Buffer]) -> list[Instruction]:
    """All writers of a buffer go together. They stand in one body, before any reader that stays."""
    leaves = list(_leaves(body))
    writers = defaultdict(list)
    for position, (instruction, _) in enumerate(leaves):
        for view in instruction.writes():
            writers[view.buffer].append(position)
    fixed = {
        buffer
        for buffer, own in writers.items()
        if buffer not in varying and len({id(leaves[at][1]) for at in own}) == 1
    }
    early = {instruction for instruction, _ in leaves if _can_run_early(instruction)}

    def folds(instruction: Instruction) -> bool:
        buffers = (view.buffer for view in instruction.views() if 0 not in view.shape)
        return instruction in early and all(
            buffer in fixed or buffer in weights or buffer.is_constant for buffer in buffers
        )

    while spoiled := fixed & {
        view.buffer
        for position, (instruction, _) in enumerate(leaves)
        if not folds(instruction)
        for view in instruction.views()
        if position <= max(writers.get(view.buffer, [-1]))
    }:
        fixed -= spoiled
    return [instruction for instruction, _ in leaves if folds(instruction)]


def _without(body: Body, gone: set[Instruction]) -> Body:
    return [
        i.with_bodies(lambda part: _without(part, gone)) if isinstance(i, Region) else i
        for i in body
        if i not in gone
    ]


def split_off_constants(
    body: Body, weights: list[Buffer], varying: set[Buffer]
) -> tuple[Body, Body, list[Buffer]]:
    """Returns what can run now, the rest, and the buffers that the first fills for the second.

    Those include the weights that the rest reads as they are.
    """
    folded = _foldable(body, set(weights), varying)
    rest = _without(body, set(folded))
    made = {view.buffer for instruction in folded for view in instruction.writes()}
    read = dict.fromkeys(view.buffer for instruction in rest for view in instruction.reads())
    constants = [buffer for buffer in read if buffer in made or buffer in weights]
    return folded, rest, constants
