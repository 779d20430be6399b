"""Schedules a lowered loop and has its targets compile it, as a pass or as a whole function."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from . import targets
from .ir.instructions import Body, Fault, Kernel, Loop, Program, walk
from .ir.sizes import Formula, Symbol, symbols_in
from .ir.steps import BackwardStep, LoweredLoop
from .ir.text import describe
from .ir.values import Buffer, View
from .lower.terms import copy_instruction
from .schedule import buffers, fusion, kernels, layout, passes, tiling, waiting
from .schedule.folding import split_off_constants

_log = logging.getLogger("torch_tensorarray")


class BuildError(RuntimeError):
    """The generated code of a pass did not compile or load."""


def _with_kernels(body: Body, given: set[Buffer], faults: list[Fault]) -> tuple[Body, set[Buffer]]:
    body = fusion.fuse(body)
    buffers.keep_in_registers(body, given)
    body = waiting.with_fewer_waits(kernels.into_kernels(tiling.with_tiles(body, given)))
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for kernel in walk(body):
        if isinstance(kernel, Kernel):
            by_device[kernel.device].append(kernel)
    private = buffers.private_to_kernels(body, given)
    for device, own in by_device.items():
        targets.find(device).compile(own, private, faults)
    return body, private


def _with_layouts(
    body: Body, given: set[Buffer], residuals: Sequence[View], forward: Program | None
) -> tuple[Body, list[Any]]:
    """The residuals are ours to lay out. A backward pass takes them as `forward` has left them."""
    own = [view.buffer for view in residuals]
    transposed = {b: rows for b, rows in zip(own, forward.layouts if forward else ()) if rows}
    fixed = given.difference(transposed if forward else own)
    body, changed = layout.choose_layouts(body, fixed, transposed)
    return body, list(map(changed.get, own))


def _program(
    body: Body,
    operands: list[Any],
    results: list[Buffer],
    symbols: list[Symbol],
    derived: dict[Symbol, Formula],
    residuals: Sequence[View] = (),
    forward: Program | None = None,
) -> Program:
    given = {*filter(None, operands), *results}
    body, layouts = _with_layouts(body, given, residuals, forward)
    strides = [i.stride for i in walk(body) if isinstance(i, Loop)]
    derived |= {s: s.formula for stride in strides for s in symbols_in(stride) if s.formula}
    faults: list[Fault] = []
    try:
        body, private = _with_kernels(body, given, faults)
    except RuntimeError as error:
        raise BuildError(
            f"a pass's native code could not be compiled and loaded: {error}"
        ) from None
    shared = buffers.share_memory(body, given)
    return Program(operands, results, symbols, derived, body, faults, shared, private, layouts)


def _logged(loop: LoweredLoop, step: BackwardStep | None, program: Program) -> Program:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s", describe(loop, step, program))
    return program


def compile_pass(
    loop: LoweredLoop, step: BackwardStep | None, saves: bool, forward: Program | None
) -> Program:
    operands, results = passes.new_arguments(loop, step, saves)
    derived = dict(loop.quotients)
    body = passes.with_inner_loops(passes.pass_on(loop, step, operands, results, {}), derived)
    rest = operands[len(loop.input_types) :] if step else results[len(loop.users_types) :]
    arguments = [view and view.buffer for view in operands], [view.buffer for view in results]
    residuals = rest[: len(loop.outputs.residuals)]
    program = _program(body, *arguments, list(loop.symbols), derived, residuals, forward)
    return _logged(loop, step, program)


def compile_function(loop: LoweredLoop) -> tuple[Program, Program]:
    """For a step without carries that is taken once, and whose closure never changes.

    The first program makes constants of that closure, which share no memory with it. The second
    takes one row of each of `xs` and then those constants, and gives the `ys`.
    """
    step, symbols, derived = loop.forward, list(loop.symbols), dict(loop.quotients)
    results = [Buffer(y.type) for y in step.ys]
    weights = step.closure[: len(step.closure) - len(loop.signature.sizes)]
    body, inputs = passes.one_step(step, results)
    xs, closure = [inputs[x] for x in step.xs], [inputs[weight] for weight in weights]
    body = passes.with_inner_loops(body, derived)
    preparation, body, constants = split_off_constants(body, closure, {*xs, *results})
    own = {weight: Buffer(weight.type) for weight in constants if weight in closure}
    preparation += [copy_instruction(copy.view, w.view) for w, copy in own.items() if w.numel]
    return (
        _program(preparation, closure, [own.get(c, c) for c in constants], symbols[:1], {}),
        _logged(loop, None, _program(body, [*xs, *constants], results, symbols, derived)),
    )
