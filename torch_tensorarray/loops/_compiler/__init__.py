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
from collections.abc import Iterator, Sequence

import torch

from .._isolation import compiling_lock
from .._step import Repeat, Step
from .._step.ancestry import Ancestry
from .._step.step import Function
from . import targets
from .autodiff import joint
from .autodiff.decompositions import DECOMPOSITIONS
from .autodiff.symbolic import Condition, RunTimeSizes
from .ir.instructions import Program
from .ir.interface import Signature
from .ir.steps import BackwardStep, LoweredLoop
from .lower import decompositions_without_aten, lower_loop
from .programs import BuildError, compile_function, compile_pass
from .reach import Reach
from .registry import find_plan, register

__all__ = ["BuildError", "Plan", "find_plan", "make_plan"]


@contextlib.contextmanager
def _compiling(is_native: bool) -> Iterator[None]:
    with compiling_lock, joint.outside_any_trace(), torch.inference_mode(False), torch.no_grad():
        with targets.generating_code(is_native):
            yield


class Plan:
    """A lowered loop, and the programs that have been made of it."""

    # Whoever makes the plan sets these two.
    step: Step  # The pure one, for the primitive's rules.
    ancestry: Ancestry | None = None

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

    def backward_step(self, gradients: Sequence[object] | None = None) -> BackwardStep:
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
                    try:
                        self._programs[step, saves] = compile_pass(self.loop, step, saves, forward)
                    except BuildError as error:
                        self._programs[step, saves] = str(error)
        if isinstance(program := self._programs[step, saves], str):
            raise BuildError(program)
        return program

    def program(self, step: BackwardStep | None = None, saves: bool = True) -> Program:
        """The backward pass of that step, or the forward pass, which `saves` what that needs."""
        return self._built(step, saves)

    def as_a_function(self) -> tuple[Program, Program]:
        """The programs of `compile_function`."""
        with _compiling(self._is_native):
            return compile_function(self.loop)


def make_plan(
    step: Function, signature: Signature, examples: Sequence[int] = (), has_slices: bool = False
) -> Plan:
    """`examples` has a value for each of the signature's sizes. The plan may take others too."""
    with joint.outside_any_trace():
        is_alone = targets.stands_alone()
        sizes = RunTimeSizes(dict(zip(signature.sizes, examples)), has_slices, is_alone)
        table = decompositions_without_aten() if is_alone else DECOMPOSITIONS
        traced = joint.trace(step, signature, sizes, table)
    with _compiling(targets.generates_code()):
        loop = lower_loop(traced)
        holds_for = sizes.condition()
    shapes = [([str(size) for size in type.shape], *type[1:]) for type in loop.outputs.flat()]
    return Plan(loop, holds_for, traced, repr((traced.module.code, signature, shapes)))
