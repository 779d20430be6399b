"""Masks the part of a backward step that a gradient reaches only at some steps.

At the others a carry's gradient is zeros, where the plain loop has none. Times an infinite slope,
those would be NaN. So such a carry gets a flag, which says whether it has a gradient at this step.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..ir.instructions import InnerLoop, Map
from ..ir.operators import Op
from ..ir.steps import Carry, Flag, Task
from ..ir.values import Buffer, Type, View
from .aten import aten_call
from .terms import Builder, NotCompiled, Term, copy_instruction, where

Sources = frozenset[Buffer]  # The incoming gradients that a value follows from.


class Incoming(NamedTuple):
    """The gradients that a backward step is given."""

    buffers: list[Buffer | None]  # For each carry and each `y`.
    present: set[Buffer]  # At the last step, with those of the arrays.
    uncertain: set[Buffer]  # Those of them that an outer loop may give as mere zeros.
    zeros: set[Buffer]  # With all values that follow only from absent ones.


def _is_inexact(value: Buffer) -> bool:
    dtype = value.type.dtype
    return (dtype.is_floating_point or dtype.is_complex) and value.numel != 0


def _renamed(task: Task, names: dict[Buffer, Buffer]) -> Task:
    def rename(view: View) -> View:
        return replace(view, buffer=names.get(view.buffer, view.buffer))

    instructions = [instruction.with_views(rename) for instruction in task.instructions]
    writes = [names.get(value, value) for value in task.writes]
    return Task(instructions, writes, task.has_effect, task.follows)


class _Masking:
    def __init__(self, flags: dict[Buffer, Buffer]) -> None:
        self.flags = flags
        self.tasks: list[Task] = []
        self.any_of = functools.cache(self._any_of)

    def _select(self, result: View, flag: View, chosen: View, other: View) -> None:
        builder = Builder(result.device)
        with contextlib.suppress(NotCompiled):
            builder.assign(result, where(*(Term(view, builder) for view in (flag, chosen, other))))
            return self.tasks.append(Task(builder.instructions, [*builder.made, result.buffer]))
        call = aten_call(torch.ops.aten.where.self, [flag, chosen, other], {}, result)
        self.tasks.append(Task([call], [result.buffer]))

    def _any_of(self, sources: Sources, device: torch.device) -> View:
        type = Type((), torch.bool, device)
        found = View.filled(type, False)
        for number, flag in enumerate(f.view for old, f in self.flags.items() if old in sources):
            if flag.device != device:
                flag, elsewhere = View.new(type), flag
                self.tasks.append(Task([copy_instruction(flag, elsewhere)], [flag.buffer]))
            earlier, found = found, View.new(type) if number else flag
            if number:
                self._select(found, flag, flag, earlier)
        return found

    def _mask(self, result: Buffer, value: Buffer, sources: Sources) -> None:
        zero = View.filled(value.type._replace(shape=()), 0)
        self._select(result.view, self.any_of(sources, value.type.device), value.view, zero)

    def with_flags_for_its_loop(self, task: Task, uncertain: dict[int, Sources]) -> Task:
        if not uncertain:
            return task
        inner: Any = task.instructions[0]
        step = inner.loop.backward(inner.backward.present, uncertain)
        devices = {flag.place: flag.carry.old.type.device for flag in step.flags}
        flags = {n: self.any_of(own, devices[n]) for n, own in uncertain.items() if n in devices}
        return (
            replace(task, instructions=[replace(inner, backward=step, flags=flags)])
            if flags
            else task
        )

    def add_masked_inputs(self, task: Task, inputs: Iterable[Buffer], sources: Sources) -> None:
        masked = {value: Buffer(value.type) for value in inputs}
        for value, copy in masked.items():
            self._mask(copy, value, sources)
        self.tasks.append(_renamed(task, masked))

    def add_masked_results(self, task: Task, results: Iterable[Buffer], sources: Sources) -> None:
        unmasked = {value: Buffer(value.type) for value in results}
        self.tasks.append(_renamed(task, unmasked))
        for value, raw in unmasked.items():
            self._mask(value, raw, sources)


def with_masks(
    tasks: list[Task],
    carries: list[Carry],
    incoming: Incoming,
    sums: Collection[Buffer],
    results: Iterable[View | None],
) -> tuple[list[Task], list[Flag]]:
    present = incoming.present
    sources = {value: frozenset([value]) for value in (*present, *(old for old, _ in carries))}
    sources_of: dict[Task, Sources] = {}
    for task in tasks:
        sources_of[task] = frozenset().union(*(sources.get(value, ()) for value in task.reads))
        sources |= {value: sources_of[task] for value in task.writes if sources_of[task]}
    following = {
        value: frozenset([value]) for value in incoming.buffers if value in incoming.uncertain
    }
    following |= {old: sources.get(new.buffer, frozenset()) for old, new in carries}
    lasting = present - incoming.uncertain
    while ceasing := {old for old in following if old in lasting and not lasting & following[old]}:
        lasting -= ceasing

    def factors(task: Task) -> list[Buffer]:
        """The values of the forward step by which it multiplies a gradient that may be absent."""
        if not sources_of[task] or sources_of[task] & lasting:
            return []
        divides = any(isinstance(i, Map) and i.op is Op.DIV for i in task.instructions)
        values = (value for value in task.reads if value not in sources and not value.is_constant)
        return [value for value in values if divides or _is_inexact(value)]

    def uncertain_gradients(task: Task) -> dict[int, Sources]:
        """For an inner loop's backward pass, by their places among its results."""
        inner = task.instructions[0] if task.instructions else None
        if not isinstance(inner, InnerLoop) or inner.backward is None:
            return {}
        given = inner.operands[len(inner.loop.input_types) + len(inner.loop.outputs.residuals) :]
        values = {
            n: view.buffer for n, view in enumerate(given[: len(inner.backward.present)]) if view
        }
        found = {
            n: sources.get(v, frozenset())
            for n, v in values.items()
            if v in sources or v in incoming.zeros
        }
        return {n: own for n, own in found.items() if not own & lasting}

    olds = (old for old in following if old not in lasting)
    masking = _Masking({old: Buffer(Type((), torch.bool, old.type.device)) for old in olds})
    used = {v.buffer for v in results if v}.union(*(task.reads for task in tasks))
    for task in tasks:
        own, others = sources_of[task], factors(task)
        task = masking.with_flags_for_its_loop(task, uncertain_gradients(task))
        if not others:
            masking.tasks.append(task)
        elif any(value in sums for value in task.writes):
            masking.add_masked_inputs(task, others, own)
        else:
            masking.add_masked_results(
                task, [v for v in task.writes if v in used and _is_inexact(v)], own
            )
    if masking.tasks == tasks:
        return tasks, []
    flags = []
    for old, flag in masking.flags.items():
        is_certain, device = following[old] & lasting, flag.type.device
        new = View.filled(flag.type, True) if is_certain else masking.any_of(following[old], device)
        flags.append(Flag(Carry(flag, new), old in present, incoming.buffers.index(old)))
    return masking.tasks, flags
