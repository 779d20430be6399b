"""Writes the regions that take the steps of one pass, and gives each value its place in memory."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import targets
from ..ir.instructions import Body, Let, Loop, Map, While, Window
from ..ir.sizes import Size, Symbol, are_fixed, evaluate, least, most, typical
from ..ir.steps import Carry, Task
from ..ir.values import Buffer, View
from ..lower.prepared import with_draws_for_many_steps
from ..lower.terms import copy_instruction
from .batching import for_all_steps
from .hoisting import Phase, hoist, split_off_setup
from .in_place import made_in_place, update_in_place

_FEWEST_STEPS_IN_A_CHUNK, _MOST_STEPS_IN_A_CHUNK = 4, 1024


class Location(NamedTuple):
    """Where a value lives. A value that has a row for each step moves on by its own size."""

    buffer: Buffer
    offset: Size = 0
    has_rows: bool = False

    @staticmethod
    def at(view: View, has_rows: bool = False) -> "Location":
        return Location(view.buffer, view.offset, has_rows)


@dataclass
class Steps:
    """One pass, as its caller sees it."""

    tasks: list[Task]
    carries: list[tuple[Carry, View]]  # Each with the memory that holds it between steps.
    locations: dict[Buffer, Location]  # Of the inputs, and of the values that the caller keeps.
    edited: set[Buffer]  # The sums and arrays among those.
    outputs: list[tuple[View, View]] = field(default_factory=list)  # Each with its rows.
    descends: bool = False


def placed(tasks: Iterable[Task], locations: dict[Buffer, Location]) -> Body:
    """For tasks that run once. Their results get locations too."""
    return _placed([i for task in tasks for i in task.instructions], locations, 0)


def located(view: View, locations: dict[Buffer, Location], step: Size = 0) -> View:
    """A value that has no location yet gets memory of its own, for this pass alone."""
    value = view.buffer
    if value.is_constant:
        return view
    if value not in locations:
        locations[value] = Location(Buffer(value.type))
    buffer, offset, has_rows = locations[value]
    offset = offset + step * value.numel if has_rows else offset
    return View(buffer, view.shape, view.strides, view.offset + offset)


def _placed(body: Body, locations: dict[Buffer, Location], step: Size) -> Body:
    """Each symbol of a step is read just before its first use, and holds for the rest."""
    result: Body = []
    rest, defined = result, set[Symbol]()
    for instruction in body:
        for symbol in sorted(instruction.step_symbols() - defined, key=lambda s: s.serial):
            let = Let([], symbol, located(symbol.source, locations, step), [])
            rest.append(let)
            rest = let.body
            defined.add(symbol)
        rest.append(instruction.with_views(lambda view: located(view, locations, step)))
    return result


def _copy_task(source: View) -> tuple[Task, View]:
    copy = View.new(source.type)
    return Task([copy_instruction(copy, source)], [copy.buffer]), copy


def _with_outputs(steps: Steps) -> Steps:
    """Each output is made in its rows if it is a whole value of each step, or else copied there.

    A new carry that is some old one is copied too, since the carries are replaced one by one.
    """
    tasks, locations = list(steps.tasks), dict(steps.locations)
    made = {value for task in tasks for value in task.writes}
    news = {carry.new: carry.new for carry, _ in steps.carries}
    for view, rows in steps.outputs:
        if not (view.is_whole() and view.buffer in made and view.buffer not in locations):
            task, copy = _copy_task(news.get(view, view))
            tasks.append(task)
            # Later phases read a saved carry's rows as the old carry, so its loop must fill them.
            news[view], view = copy, copy
        locations[view.buffer] = Location.at(rows, has_rows=True)
    olds, carries = {carry.old for carry, _ in steps.carries}, []
    for carry, state in steps.carries:
        old, new = carry.old, news[carry.new]
        if new.buffer in olds and new != old.view:
            task, new = _copy_task(new)
            tasks.append(task)
        carries.append((Carry(old, new), state))
    return replace(steps, tasks=tasks, carries=carries, locations=locations, outputs=[])


def _updates(carries: Iterable[Carry]) -> Body:
    return [copy_instruction(c.old.view, c.new) for c in carries if not c.is_idle]


def _states(steps: Steps) -> dict[Buffer, Location]:
    return {carry.old: Location.at(state) for carry, state in steps.carries}


def _values_of(phase: Phase) -> dict[Buffer, None]:
    values = [value for task in phase.tasks for value in (*task.writes, *task.reads)]
    return dict.fromkeys([*values, *(v for old, new in phase.carries for v in (old, new.buffer))])


def _chunk_values(phases: list[Phase], steps: Steps, fixed: set[Buffer]) -> dict[Buffer, bool]:
    """The temporaries that have a row for each step of a chunk, and whether they surely need it."""
    uses = Counter(value for phase in phases for value in _values_of(phase))
    found = {value: True for value, count in uses.items() if count > 1}
    for task in (task for phase in phases if phase.is_batched for task in phase.tasks):
        may_fuse = all(isinstance(i, Map) for i in task.instructions)
        for value in (*task.writes, *task.reads):
            found[value] = found.get(value, False) or not may_fuse
    return {
        value: takes_memory
        for value, takes_memory in found.items()
        if value not in steps.locations and value not in fixed and not value.is_constant
    }


def _chunk_length(steps: Steps, temporaries: dict[Buffer, bool]) -> Size:
    """Few enough that the temporaries stay in the cache."""
    # The others will mostly stay in registers, but that is only known after fusion.
    likely = sum(value.nbytes for value, is_sure in temporaries.items() if not is_sure)
    sure = sum(value.nbytes for value, is_sure in temporaries.items() if is_sure)
    sure += sum(
        value.nbytes
        for value, location in steps.locations.items()
        if location.buffer.has_any_strides
    )
    devices = {value.type.device for task in steps.tasks for value in task.writes}
    most_bytes = max((targets.find(device).chunk_bytes for device in devices), default=2**19)
    # Ctrl-C gets in between chunks, so a step's other work counts for something too.
    touched = sum(value.nbytes for task in steps.tasks for value in task.writes)

    def length(value_of: Callable[[Size], int]) -> int:
        step_bytes = max(value_of(sure) + value_of(likely) // 8, value_of(touched) // 512, 1)
        return max(_FEWEST_STEPS_IN_A_CHUNK, min(most_bytes // step_bytes, _MOST_STEPS_IN_A_CHUNK))

    if are_fixed(sure, likely, touched) or targets.stands_alone():
        return length(typical)
    return Symbol(
        "chunk",
        most=_MOST_STEPS_IN_A_CHUNK,
        typical=length(typical),
        least=_FEWEST_STEPS_IN_A_CHUNK,
        formula=lambda values: length(lambda size: evaluate(size, values)),
    ).size


def _for_each_step(
    body: Body, locations: dict[Buffer, Location], count: Size, descends: bool
) -> Body:
    if count == 1 or not body:
        return _placed(body, locations, 0)
    step = Symbol("step")
    return [Loop(_placed(body, locations, step.size), step, count, descends)]


def _chunk(
    steps: Steps,
    phases: list[Phase],
    temporaries: dict[Buffer, bool],
    first: Size,
    count: Size,
    length: Size,
) -> Body:
    """The instructions for `count` steps from `first`."""
    body: Body = []
    locations = dict(steps.locations)
    for value, (buffer, offset, has_rows) in steps.locations.items():
        if buffer.has_any_strides:
            locations[value] = Location(Buffer(value.type.stacked(length)), 0, True)
            body.append(Window(locations[value].buffer, buffer, first, count))
        elif has_rows:
            locations[value] = Location(buffer, offset + first * value.numel, True)
    locations.update(
        {value: Location(Buffer(value.type.stacked(length)), 0, True) for value in temporaries}
    )

    def varies(value: Buffer) -> bool:
        return value in locations and locations[value].has_rows

    for phase in phases:
        instructions = [i for task in phase.tasks for i in task.instructions]
        if phase.is_batched:
            for task in phase.tasks:
                batched = for_all_steps(task, count, varies)
                assert batched is not None, "a value has rows just if it varies"
                body += _placed(batched, locations, 0)
        else:
            # Within its recurrence, an old carry is its state. Later phases get rows of it.
            states = {old: _states(steps)[old] for old, _ in phase.carries}
            rows = {Buffer(old.type): old for old in states if old in temporaries}
            copies = [copy_instruction(row.view, old.view) for row, old in rows.items()]
            inner = locations | {row: locations[old] for row, old in rows.items()} | states
            direct = [
                c
                for c in made_in_place(phase.tasks, phase.carries)
                if c.new.buffer not in locations
            ]
            inner |= {new.buffer: states[old] for old, new in direct}
            updates = _updates(carry for carry in phase.carries if carry not in direct)
            body += _for_each_step([*copies, *instructions, *updates], inner, count, steps.descends)
    return body


def _without_idle_carries(steps: Steps) -> Steps:
    """A large carry that no step changes is as good as captured, so no phase needs rows of it."""
    idle = {
        carry.old: Location.at(state)
        for carry, state in steps.carries
        if carry.is_idle and carry.is_mostly_kept(steps.tasks) and carry.old not in steps.locations
    }
    carries = [(carry, state) for carry, state in steps.carries if carry.old not in idle]
    return replace(steps, carries=carries, locations=steps.locations | idle)


def _after_setup(steps: Steps) -> tuple[Body, Steps, set[Buffer]]:
    """What runs once, the rest, and the values that are the same at every step."""
    steps = _without_idle_carries(steps)
    with_rows = {value for value, location in steps.locations.items() if location.has_rows}
    given = (
        set(steps.locations) - with_rows - steps.edited - {v for t in steps.tasks for v in t.writes}
    )
    setup, rest = split_off_setup(steps.tasks, given, with_rows | steps.edited)
    body = placed(setup, steps.locations)
    fixed = given.union(*(task.writes for task in setup))
    steps = _with_outputs(replace(steps, tasks=rest))
    tasks, carries = update_in_place(steps.tasks, [c for c, _ in steps.carries], steps.locations)
    states = [state for _, state in steps.carries]
    return body, replace(steps, tasks=tasks, carries=list(zip(carries, states))), fixed


def counted(steps: Steps, total: Size) -> tuple[Body, dict[Buffer, Location]]:
    """Takes `total` steps, which are at least one. Also returns the locations that outlast them."""
    steps = replace(steps, tasks=with_draws_for_many_steps(steps.tasks, steps.descends))
    body, steps, fixed = _after_setup(steps)
    made = {value for task in steps.tasks for value in task.writes}
    known = set(steps.locations) - made - steps.edited - set(_states(steps))
    unchanging = fixed | steps.edited

    def varies(value: Buffer) -> bool:
        return value not in unchanging and not value.is_constant

    phases = hoist(steps.tasks, [carry for carry, _ in steps.carries], known, steps.edited, varies)
    temporaries = _chunk_values(phases, steps, fixed)
    length = _chunk_length(steps, temporaries)
    if isinstance(total, int) and total <= least(length):
        return [*body, *_chunk(steps, phases, temporaries, 0, total, total)], steps.locations
    first, count = Symbol("first"), Symbol("count", most(length), typical(length))
    chunk = _chunk(steps, phases, temporaries, first.size, count.size, length)
    return [*body, Loop(chunk, first, total, steps.descends, length, count)], steps.locations


def until_stopped(steps: Steps) -> Body:
    """Takes steps while the first carry is true."""
    body, steps, _ = _after_setup(steps)
    step = [instruction for task in steps.tasks for instruction in task.instructions]
    step += _updates(carry for carry, _ in steps.carries)
    return [*body, While(_placed(step, steps.locations | _states(steps), 0), steps.carries[0][1])]
