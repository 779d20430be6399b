"""The primitive's rules. They run loops themselves, so their callers reach them through a table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._compiler import Plan
from .._compiler.ir.interface import Inputs
from .._compiler.ir.steps import BackwardStep
from .._compiler.ir.values import Type
from .._runtime.generators import States
from .._runtime.growing import Part
from .._step import Flags, Groups, Step, Tensors

Gradients = Sequence[Tensor | None]
Dims = Sequence[int | None]  # Where each tensor has the batch of a vmap, if it has one.


class Options(NamedTuple):
    """What a call of a loop has besides its tensors."""

    checkpoint: int = False  # As the user gives it.
    overwrites: bool = False  # Whether one of its arrays has overwrite=True.
    skipped: int = 0  # For export: how many rows of `xs` belong to steps that ran before the loop.
    exports: bool = False
    reverse: bool = False
    elements: Sequence[Type] = ()  # Of each array.
    parts: Sequence[Part] = ()  # The arrays of which it has been given only the first slots.


class Run(NamedTuple):
    """One run of a pure step, and the residuals that a rule needs to repeat it."""

    step: Step
    control: Tensor
    given: Groups[Tensor]
    noise: Tensor | None = None  # See `batches.new_noise`.
    states: States | None = None  # Of the generators, before the first step.
    history: Tensors | None = None  # Each step's carries. Without it, backward runs the loop again.


class Rules:
    # A plan's forward pass, or the backward pass of that step, on real tensors. The flag says
    # whether forward saves its residuals.
    impl: Callable[[Plan, BackwardStep | None, Gradients, bool], list[Tensor]]
    # The same for a tracer, which sees one operator. That cannot move ahead of the last argument.
    fake: Callable[[Plan, BackwardStep | None, Gradients, Tensor | None], list[Tensor]]
    # From the results' gradients to those of the inputs that want one. It is differentiable.
    vjp: Callable[[Run, Gradients, Flags], Gradients]
    # From the inputs' tangents to the results'.
    jvp: Callable[[Run, Gradients], Gradients]
    # From the dimensions of the control, of the noise and of the inputs, and the batch's size.
    vmap: Callable[[Run, Dims, int], tuple[Tensors, Dims]]
    # The loop in segments that backward takes again. The flag says whether it is transformed.
    checkpoint: Callable[[Plan, Inputs, Options, bool], Tensors]
    # The loop as torch's own operators, from a captured step.
    export: Callable[[Step, Inputs, Options], Tensors]


RULES = Rules()
