"""Joins maps into nests, so that what one hands to the next can stay in a register.

Each instruction goes as early as it can, and joins a nest of its shape there. That keeps reductions
beside the work that they reduce. Then each map that can joins the nest of its first user, which
keeps broadcasts beside the work that needs them.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from .. import targets
from ..ir.instructions import Body, Instruction, Map, Nest, Region
from ..ir.operators import Op
from ..ir.sizes import step_symbols_in
from ..ir.values import Shape
from .hazards import dependencies

_MOST_MAPS = 96  # The time to compile a function grows faster than its length.


@dataclass(eq=False)
class _Group:
    """A nest in the making, or one other instruction. Groups run in the order of `position`."""

    position: tuple[int, int]
    elements: dict[Instruction, Instruction] = field(
        default_factory=dict
    )  # As given, and reshaped.


def _reshaped(map: Map, shape: Shape) -> Map | None:
    if map.shape == shape:
        return map
    views = {view: view.reshape(shape) for view in map.views()}
    return None if None in views.values() else map.with_views(views.__getitem__)  # type: ignore[arg-type]


def _squeezed(map: Map) -> Map:
    dims = [dim for dim, size in enumerate(map.shape) if size != 1]
    return map if len(dims) == len(map.shape) else map.with_views(lambda view: view.permute(dims))


def _with_length_first(instruction: Instruction) -> Instruction:
    """A slice's length comes first in its block. In that order, the maps that use it can fuse."""
    if not isinstance(instruction, Map) or not step_symbols_in(*instruction.shape):
        return instruction
    if instruction.op is Op.SCATTER:  # Of two writes to one place, the last must win.
        return instruction
    shape = instruction.shape
    dims = sorted(range(len(shape)), key=lambda dim: not step_symbols_in(shape[dim]))
    return instruction.with_views(lambda view: view.permute(dims))


def _join(group: _Group, map: Map, is_related: bool) -> bool:
    """Adds the map if it fits. Only one that shares a value is worth giving the nest more sizes."""
    maps: dict[Instruction, Map] = group.elements  # type: ignore[assignment]
    first = next(iter(maps.values()), None)
    if not isinstance(first, Map) or len(maps) >= _MOST_MAPS:
        return False
    if (first.result.numel, first.result.device) != (map.result.numel, map.result.device):
        return False
    new = _reshaped(_squeezed(map), first.shape)
    if new is None and is_related:
        new = _squeezed(map)
        maps = {given: _reshaped(old, new.shape) for given, old in maps.items()}  # type: ignore[misc]
    if new is None or None in maps.values():
        return False
    if not targets.find(map.result.device).can_fuse(list(maps.values()), new):
        return False
    group.elements = {**maps, map: new}
    return True


def _as_early_as_possible(
    body: Body, earlier: dict[Instruction, dict[Instruction, bool]]
) -> dict[Instruction, _Group]:
    groups: dict[Instruction, _Group] = {}
    levels: dict[int, list[_Group]] = defaultdict(list)
    for instruction in body:
        waits = [(groups[other], may_fuse) for other, may_fuse in earlier[instruction].items()]
        level = max((group.position[0] + (not may_fuse) for group, may_fuse in waits), default=0)
        related = [group for group, _ in waits if group.position[0] == level]
        start = max((group.position[1] for group in related), default=0)
        # Looking at only a few keeps this linear where a level has many groups.
        candidates = levels[level][start:][:8] if isinstance(instruction, Map) else []
        group = next((g for g in candidates if _join(g, instruction, g in related)), None)  # type: ignore[arg-type]
        if group is None:
            member = _squeezed(instruction) if isinstance(instruction, Map) else instruction
            group = _Group((level, len(levels[level])), {instruction: member})
            levels[level].append(group)
        groups[instruction] = group
    return groups


def _sink(
    body: Body,
    earlier: dict[Instruction, dict[Instruction, bool]],
    groups: dict[Instruction, _Group],
) -> None:
    later: dict[Instruction, dict[Instruction, bool]] = defaultdict(dict)
    for instruction in body:
        for other, may_fuse in earlier[instruction].items():
            later[other][instruction] = may_fuse
    for map in reversed(body):
        if isinstance(map, Map) and later[map]:
            own, first = groups[map], min((groups[i] for i in later[map]), key=lambda g: g.position)
            may_fuse = all(flag for i, flag in later[map].items() if groups[i] is first)
            if first is not own and may_fuse and _join(first, map, is_related=True):
                del own.elements[map]
                groups[map] = first


def fuse(body: Body) -> Body:
    body = [i.with_bodies(fuse) if isinstance(i, Region) else _with_length_first(i) for i in body]
    earlier = dependencies(body)
    groups = _as_early_as_possible(body, earlier)
    _sink(body, earlier, groups)
    in_order: dict[_Group, list[Instruction]] = defaultdict(list)
    for instruction in body:
        in_order[groups[instruction]].append(groups[instruction].elements[instruction])
    return [
        Nest(elements) if isinstance(elements[0], Map) else elements[0]  # type: ignore[arg-type]
        for _, elements in sorted(in_order.items(), key=lambda item: item[0].position)
    ]
