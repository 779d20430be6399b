"""Finds the plan that fits a call of a step, or makes one."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._native import binding
from ..._torch.dispatch import DisableAutocast
from .._compiler import BuildError, Plan, make_plan, targets
from .._compiler.autodiff.joint import EditsInputs
from .._compiler.ir.interface import Inputs
from .._compiler.ir.values import Type
from .._errors import BAD_INPUT
from .._isolation import isolated
from .._retracing import note_fixed_sizes, note_plan
from .._step import Groups, Purpose, Step, for_purpose
from .._step.numbers import SizeNames, fixed_value, present_value
from .call import Call, Role, SeenSizes, sort_operands
from .pure import PureFunction, pure_step

# For each step. They differ in what needs gradients, and in the numbers that they rely on.
_MOST_PLANS = 16
_MOST_KEYS = 256


class Choice(NamedTuple):
    call: Call
    plan: Plan
    function: PureFunction

    def serves(self, call: Call) -> bool:
        # As text, 0.0 differs from -0.0, and NaN equals NaN.
        return self.call.signature == call.signature and repr(self.call.roles) == repr(call.roles)


def _cause(last: Choice, new: Choice, sizes: list[int]) -> str:
    """Why another plan was needed."""
    if last.serves(new.call) and last.plan.holds_for(sizes):
        return f"it needs the values of floats that vary, now {list(new.function.fixed.values())}"
    if last.serves(new.call):
        return f"it needs more than the last plan knew of sizes that vary, now {sizes}"
    if repr(last.call.roles) != repr(new.call.roles):
        return "it needs the value of a number that varies"
    return "its sizes have changed, or which tensors need gradients"


class _Plans:
    """Those of one step. Other threads read them, so `choices` is replaced and not changed."""

    def __init__(self, step: Step) -> None:
        self.step, self.seen = step, SeenSizes()
        self.has_fixed_sizes = False
        self.mutated: set[int] = set()  # Counted through the carries, and then the closure.
        self.keeps_history = False  # Whether a branch has given a carry one under no_grad.
        self.choices: list[Choice] = []  # The newest first.
        self.by_key: dict[bytes, tuple[Choice, list[int]]] = {}  # For calls on real tensors.
        self.count = 0

    def _names(self, given: Inputs) -> tuple[Groups[SizeNames], Sequence[SizeNames]]:
        names = self.step.sizes or self.seen.names(given)
        if self.has_fixed_sizes:
            return names.like([None] * len(names.flat())), [None] * len(given.blocks)
        return names, self.step.element_sizes

    def find(self, given: Inputs, elements: Sequence[Type]) -> tuple[Choice, list[int]]:
        learned = self.mutated, self.keeps_history
        call, sizes = sort_operands(self.step, given, elements, *self._names(given), *learned)
        numbers = call.items(given.closure, Role.FLOAT)
        examples, floats = list(map(present_value, sizes)), list(map(present_value, numbers))
        for choice in self.choices:
            if choice.serves(call) and choice.plan.holds_for(examples):
                if all(floats[n] == value for n, value in choice.function.fixed.items()):
                    break
        else:
            if (made := self._make(call, examples, floats)) is None:
                return self.find(given, elements)
            choice = made
        if binding.has_dispatch_mode():  # An outer graph holds only where the plan does.
            choice.plan.holds_for(sizes)
            for position in choice.function.fixed:
                fixed_value(numbers[position])
        return choice, sizes

    @isolated
    def _make(self, call: Call, examples: list[int], floats: list[float]) -> Choice | None:
        """None if it has learned something of the step that calls for another signature."""
        step, function = self.step, PureFunction(self.step, call, self.mutated, floats)
        try:
            with (
                for_purpose(Purpose.PLAN),
                targets.generating_code(step.is_native),
                DisableAutocast() if step.is_pure else contextlib.nullcontext(),
            ):
                plan = make_plan(function, call.signature, examples, step.effects.has_slices)
        except EditsInputs as found:
            self.mutated.update(map(function.place_among_operands, found.positions))
            self.choices, self.by_key = [], {}
            return None
        except BAD_INPUT as error:
            if not examples:
                raise
            # Not all of torch's operators and derivatives can be traced with symbols. If those were
            # not the cause, the plan for fixed sizes raises the same.
            note_fixed_sizes(str(error).partition("\n")[0])
            self.has_fixed_sizes = True
            return None
        may_keep_one = step.effects.branching_ys is not None and not step.effects.turns_gradients_on
        is_unexpected = plan.loop.backward and not (call.signature.grad_mode or self.keeps_history)
        if may_keep_one and is_unexpected:
            self.keeps_history = True
            return None
        plan.step, plan.ancestry = pure_step(function, plan), call.ancestry
        choice = Choice(call, plan, function)
        self.count += 1
        if self.choices:
            note_plan(self.count, _cause(self.choices[0], choice, examples))
        self.choices, self.by_key = [choice, *self.choices[: _MOST_PLANS - 1]], {}
        return choice


def specialize(
    step: Step, given: Inputs, elements: Sequence[Type] = ()
) -> tuple[Choice, list[int]]:
    """Returns the plan for this call, and its run-time sizes. A warm call takes no lock."""
    key = None if given.blocks else binding.describe((given.carries, given.closure), given.xs)[0]
    if key is None and not targets.generates_code():
        step = through_aten(step)  # The loop around it has none either.
    plans = step.cache.get(_Plans) or step.cache.setdefault(_Plans, _Plans(step))
    if (found := plans.by_key.get(key)) is None:
        found = plans.find(given, elements)
        if len(plans.by_key) >= _MOST_KEYS:
            plans.by_key = {}
        if key is not None:
            plans.by_key[key] = found
    return found


def through_aten(step: Step, error: BuildError | None = None) -> Step:
    """The same step, for plans in which every operator is a call of ATen."""
    if step.is_native and through_aten not in step.cache:
        step.cache[through_aten] = replace(step, is_native=False)
        if error is not None:
            warnings.warn(
                "torch_tensorarray: a rolled loop runs through ATen, far more slowly, because "
                f"{error}",
                stacklevel=1,
            )
    return step.cache.get(through_aten, step)
