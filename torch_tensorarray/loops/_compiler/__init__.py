"""Compiles a step into the programs that run a whole loop, forward and backward.

The stages, in order:

1. `autodiff` traces the step and its derivative into one graph of ATen operators.
2. `lower` turns each operator into instructions of the `ir`, and `autodiff` says what to save.
3. `schedule` writes the loop around them, hoists and fuses them, and gives them memory.
4. `targets` generates and compiles native code for them.

A plan goes through the last two for each pass when that first runs.
"""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._isolation import compiling_lock
from .._step import Repeat, Step
from .._step.step import Function
from . import targets
from .autodiff import joint
from .autodiff.symbolic import Condition, RunTimeSizes
from .ir.instructions import Body, Fault, Kernel, Loop, Program, walk
from .ir.interface import Signature
from .ir.sizes import Formula, Symbol, symbols_in
from .ir.steps import BackwardStep, LoweredLoop
from .ir.text import describe
from .ir.values import Buffer, View
from .lower import lower_loop
from .reach import Reach
from .registry import find_plan, register
from .schedule import buffers, fusion, kernels, layout, passes, tiling, waiting

__all__ = ["BuildError", "Plan", "find_plan", "make_plan"]

_log = logging.getLogger("torch_tensorarray")


class BuildError(RuntimeError):
    """The generated code of a pass did not compile or load."""


@contextlib.contextmanager
def _compiling(is_native: bool) -> Iterator[None]:
    with compiling_lock, joint.outside_any_trace(), torch.inference_mode(False), torch.no_grad():
        with targets.generating_code(is_native):
            yield


def _with_kernels(body: Body, given: set[Buffer], faults: list[Fault]) -> Body:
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
    return body


def _with_layouts(
    body: Body, given: set[Buffer], residuals: Sequence[View], forward: Program | None
) -> tuple[Body, list[Any]]:
    """The residuals are ours to lay out. A backward pass takes them as `forward` has left them."""
    own = [view.buffer for view in residuals]
    transposed = {b: rows for b, rows in zip(own, forward.layouts if forward else ()) if rows}
    fixed = given.difference(transposed if forward else own)
    body, changed = layout.choose_layouts(body, fixed, transposed)
    return body, list(map(changed.get, own))


def _compile_pass(
    loop: LoweredLoop, step: BackwardStep | None, saves: bool, forward: Program | None
) -> Program | str:
    """Or else why it could not be built."""
    operands, results = passes.new_arguments(loop, step, saves)
    given = {view.buffer for view in (*operands, *results) if view is not None}
    derived: dict[Symbol, Formula] = {}
    body = passes.with_inner_loops(passes.pass_on(loop, step, operands, results, {}), derived)
    residuals = operands[len(loop.input_types) :] if step else results[len(loop.users_types) :]
    body, layouts = _with_layouts(body, given, residuals[: len(loop.outputs.residuals)], forward)
    strides = [i.stride for i in walk(body) if isinstance(i, Loop)]
    derived |= {s: s.formula for stride in strides for s in symbols_in(stride) if s.formula}
    faults: list[Fault] = []
    try:
        body = _with_kernels(body, given, faults)
    except RuntimeError as error:
        return f"a pass's native code could not be compiled and loaded: {error}"
    arguments = [view and view.buffer for view in operands], [view.buffer for view in results]
    shared = buffers.share_memory(body, given)
    program = Program(*arguments, list(loop.symbols), derived, body, faults, shared, layouts)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s", describe(loop, step, program))
    return program


class Plan:
    """A lowered loop, and the programs that have been made of it."""

    step: Step  # The pure one, for the primitive's rules. Whoever makes the plan sets it.

    def __init__(
        self, loop: LoweredLoop, holds_for: Condition, traced: joint.Joint, description: str
    ) -> None:
        self.traced = traced  # Its examples keep alive what its operators call by name.
        self.loop, self.signature, self.holds_for = loop, loop.signature, holds_for
        self.reach = Reach(traced.lineage, loop)
        self._backward_steps: dict[tuple[bool, ...], BackwardStep] = {}
        self._programs: dict[tuple[BackwardStep | None, bool], Program | str] = {}
        self._is_native = targets.generates_code()
        self.key = register(self, description)

    @functools.cached_property
    def unread_carries(self) -> frozenset[int]:
        """No derivative of any order needs their first values. A while_loop runs again with all."""
        matters = self.signature.repeat is Repeat.COUNT and self.step.effects.mutated
        return self.traced.unread_carries() if matters else frozenset()

    def backward_step(self, gradients: Sequence[Any] | None = None) -> BackwardStep:
        """For these gradients of the outputs, some of which may be None, or for all."""
        outputs = self.loop.outputs
        count = len(outputs.carries) + len(outputs.ys)
        present = (
            (True,) * count
            if gradients is None
            else tuple([g is not None for g in gradients[:count]])
        )
        if present not in self._backward_steps:
            assert self.loop.backward is not None
            with _compiling(self._is_native):
                self._backward_steps.setdefault(present, self.loop.backward(present))
        return self._backward_steps[present]

    def _built(self, step: BackwardStep | None, saves: bool) -> Program:
        if (step, saves) not in self._programs:
            forward = self._built(None, True) if step else None
            with _compiling(self._is_native):
                if (step, saves) not in self._programs:
                    self._programs[step, saves] = _compile_pass(self.loop, step, saves, forward)
        if isinstance(program := self._programs[step, saves], str):
            raise BuildError(program)
        return program

    def program(self, step: BackwardStep | None = None, saves: bool = True) -> Program:
        """The backward pass of that step, or the forward pass, which `saves` what that needs."""
        return self._built(step, saves)


def make_plan(
    step: Function, signature: Signature, examples: Sequence[int] = (), has_slices: bool = False
) -> Plan:
    """`examples` has a value for each of the signature's sizes. The plan may take others too."""
    with joint.outside_any_trace():
        sizes = RunTimeSizes(dict(zip(signature.sizes, examples)), has_slices)
        traced = joint.trace(step, signature, sizes)
    with _compiling(targets.generates_code()):
        loop = lower_loop(traced)
        holds_for = sizes.condition()
    shapes = [([str(size) for size in type.shape], *type[1:]) for type in loop.outputs.flat()]
    return Plan(loop, holds_for, traced, repr((traced.module.code, signature, shapes)))
