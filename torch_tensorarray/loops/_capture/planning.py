"""Finds the plan that fits a call of a traced step, or makes one, and runs it."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import binding
from ..._torch_private import (
    member,
    peek_interpreter_stack,
    wrapped_in,
)
from .. import _transforms
from .._compiler import Plan, make_plan
from .._compiler.autodiff.inner_gradients import check_call, note_copy
from .._compiler.autodiff.joint import EDITS_UNSEEN, EditsInputs, layouts
from .._compiler.autodiff.lineage import places
from .._compiler.ir.interface import Repeat, split
from .._errors import BAD_INPUT, CANNOT_ROLL, only_first_derivatives
from .._isolation import isolated
from .._routes import run_by_the_plan, run_transformed
from .._running import generators
from .._running.growing import TAKEN
from .._running.reach import Steps, results_without_gradients
from .._running.segments import Checkpoint
from . import edits
from .call import RUN_TIME_FLOAT, Call, Operands, fixed_value, names_in, present_value
from .floats import Float
from .questions import for_a_transform
from .retracing import note_fixed_sizes, note_plan

# For each trace. They differ in what needs gradients, and in the numbers that they rely on.
_MOST_PLANS = 16


def _check_no_history(tensors: list[Tensor]) -> None:
    if any(layer.requires_grad for tensor in tensors for layer in wrapped_in(tensor)):
        raise RuntimeError(
            f"{CANNOT_ROLL}under no_grad and a transform, the step turns gradients on, and its "
            "results would lose that history; turn them on around the whole loop"
        )


class _Choice(NamedTuple):
    key: Any
    plan: Plan
    fixed_floats: dict[int, float]  # By their places among a call's.


def _cause(last: _Choice, key: Any, sizes: list[int], fixed_floats: dict[int, float]) -> str:
    """Why another plan was needed."""
    if last.key == key and last.plan.holds_for(sizes):
        return f"it needs the values of floats that vary, now {list(fixed_floats.values())}"
    if last.key == key:
        return f"it needs more than the last plan knew of sizes that vary, now {sizes}"
    if last.key[1] != key[1]:
        return "it needs the value of a number that varies"
    return "its sizes have changed, or which tensors need gradients"


class Plans:
    """Those of one step. `step(carries, flows, xs, closure)` is otherwise as for `make_plan`.

    `examples` are one step's carries, inputs, closure and elements as Dynamo has traced them.
    """

    def __init__(
        self,
        repeat: Repeat,
        examples: Sequence[Sequence[Any]],
        has_slices: bool = False,
        obstacle_to_transforms: str | None = None,
        has_a_function: bool = False,
        turns_gradients_on: bool = False,
    ) -> None:
        self.turns_gradients_on = turns_gradients_on
        self.repeat, self.has_slices, self.has_a_function = repeat, has_slices, has_a_function
        self.obstacle_to_transforms = obstacle_to_transforms
        self.names = [list(map(names_in, group)) for group in examples]
        self.edited: set[int] = set()  # Counted through the carries, and then the closure.
        self.edited_quietly: set[int] = set()  # Counted through a plan's carries.
        self.choices: list[_Choice] = []  # The newest first.
        self.count = 0

    def find(self, step: Callable[..., Any], operands: Operands) -> tuple[Plan, Call]:
        call = Call(operands, self.repeat, self.names, self.edited)
        # As text, 0.0 differs from -0.0, and NaN equals NaN.
        key, sizes = (call.signature, repr(call.closure)), list(call.sizes.values())
        examples, floats = list(map(present_value, sizes)), list(map(present_value, call.floats))
        for choice in self.choices:
            if choice.key == key and choice.plan.holds_for(examples):
                if all(floats[n] == value for n, value in choice.fixed_floats.items()):
                    break
        else:
            made = self._make(step, call, key, examples, floats)
            if made is None:
                return self.find(step, operands)
            choice = made
        if binding.has_dispatch_mode():  # An outer graph holds only where the plan does.
            choice.plan.holds_for(sizes)
            for position in choice.fixed_floats:
                fixed_value(call.floats[position])
        if isinstance(obstacle := choice.plan.recurrence, str) and call.is_transformed():
            raise RuntimeError(obstacle)
        if self.turns_gradients_on and not torch.is_grad_enabled() and call.is_transformed():
            _check_no_history([*call.carries, *call.captured])
        if self.edited:
            edited = self._edited(call)
            others = [c for n, c in enumerate(call.carries) if n not in edited]
            edits.check_operands(list(edited.values()), [*others, *operands.xs, *call.captured])
        if pairs := choice.plan.loop.independences:
            check_call(pairs, [*call.carries, *operands.xs, *call.captured])
        return choice.plan, call

    def run(self, step: Callable[..., Any], operands: Operands) -> tuple[list[Tensor], Steps]:
        """Returns the carries, the `ys` and the blocks, and how many steps it has taken."""
        plan, call = self.find(step, operands)
        inputs, is_transformed = call.inputs(), call.is_transformed()
        if self.edited and (is_transformed or plan.loop.backward is not None):
            with torch.enable_grad():  # A derivative may need them as they are now.
                inputs = inputs.with_own_carries()
        if is_transformed:
            checkpoint = operands.checkpoint if torch.is_grad_enabled() else Checkpoint()
            run = functools.partial(run_transformed, plan, inputs, checkpoint)
        else:
            run = functools.partial(
                run_by_the_plan, plan, inputs, operands.parts, operands.checkpoint
            )
        may_repeat = is_transformed or operands.parts or plan.loop.backward is not None
        is_guarded = plan.loop.takes_a_generator and may_repeat and not binding.has_dispatch_mode()
        results = list(generators.undisturbed(run) if is_guarded else run())
        is_counted = self.repeat is Repeat.WHILE and call.is_real and not is_transformed
        steps = Steps.of(self.repeat, operands.control, results[TAKEN] if is_counted else None)
        for position in () if is_transformed else results_without_gradients(plan, steps):
            results[position] = results[position].detach()
        if not self.edited:
            return results, steps
        for position, tensor in self._edited(call).items():
            if is_transformed or not (call.is_real and steps.exactly == 0):
                edits.write_back(tensor, results[position], position in self.edited_quietly)
            results[position] = tensor
        return [*results[: call.carry_count], *results[len(call.carries) :]], steps

    def constant_results(self, step: Callable[..., Any], operands: Operands) -> list[int]:
        """Of those that `run` would return, the carries and `ys` that require no gradient."""
        plan, call = self.find(step, operands)
        if call.is_transformed():
            return []
        needless = results_without_gradients(plan, Steps.of(self.repeat, operands.control, None))
        types = enumerate((*plan.loop.outputs.carries, *plan.loop.outputs.ys))
        flags = [n in needless or not type.needs_grad for n, type in types]
        return sorted(places([*flags[: call.carry_count], *flags[len(call.carries) :]]))

    def _recurrence(
        self, flat_step: Any, plan: Plan, edited: list[int]
    ) -> _transforms.Recurrence | str:
        """The step as it runs now, whatever the modes are when a derivative is taken."""
        signature = plan.signature
        if cause := "uses a TensorArray" if signature.elements else self.obstacle_to_transforms:
            return only_first_derivatives(cause)
        types = {type.device.type for group in signature[:3] for type in group}
        casts = {t: torch.get_autocast_dtype(t) for t in types if torch.is_autocast_enabled(t)}

        def function(carries: Any, xs: Any, closure: Any) -> Any:
            with torch.set_grad_enabled(signature.grad_mode), contextlib.ExitStack() as stack:
                stack.enter_context(for_a_transform())
                for device_type, dtype in casts.items():
                    stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
                carries, _, ys = flat_step(carries, [], xs, closure)
            return carries, ys

        devices, orders = list(plan.loop.random_states), 1 if self.has_a_function else math.inf
        slopes = None if edited else _transforms.Slopes(plan.traced)
        return _transforms.Recurrence(function, self.repeat, devices, orders, edited, slopes=slopes)

    def _edited(self, call: Call) -> dict[int, Tensor]:
        """By their places among the plan's carries."""
        carries = enumerate(call.carries)
        return {n: carry for n, carry in carries if n >= call.carry_count or n in self.edited}

    @isolated
    def _make(
        self, step: Any, call: Call, key: Any, examples: list[int], floats: list[float]
    ) -> _Choice | None:
        """None if it has learned something of the step that calls for another signature."""
        fixed: dict[int, float] = {}
        flat_step = functools.partial(self._flat_step, step, call.without_tensors(), floats, fixed)
        try:
            plan = make_plan(flat_step, call.signature, examples, self.has_slices)
        except EditsInputs as found:
            captured = [n for n, item in enumerate(call.closure, call.carry_count) if item is None]
            inputs = [*range(len(call.carries)), *captured]
            self.edited.update(inputs[position] for position in found.positions)
            self.choices = []
            return None
        except BAD_INPUT as error:
            if not examples:
                raise
            # Not all of torch's operators and derivatives can be traced with symbols. If those were
            # not the cause, the plan for fixed sizes raises the same.
            note_fixed_sizes(str(error).partition("\n")[0])
            self.names = [[None] * len(group) for group in self.names]
            return None
        plan.recurrence = self._recurrence(flat_step, plan, list(self._edited(call)))
        self.count += 1
        if self.choices:
            note_plan(self.count, _cause(self.choices[0], key, examples, fixed))
        choice = _Choice(key, plan, fixed)
        self.choices = [choice, *self.choices[: _MOST_PLANS - 1]]
        return choice

    def _flat_step(
        self,
        step: Any,
        call: Call,
        values: list[float],
        fixed: dict[int, float],
        carries: Sequence[Tensor],
        flows: list[Tensor],
        xs: list[Tensor],
        captured: list[Tensor],
    ) -> Any:
        with torch.enable_grad():  # Under no_grad too, the step may ask for a gradient.
            copies = {position: carries[position].clone() for position in self._edited(call)}
        histories = {position: copy.grad_fn for position, copy in copies.items()}
        # Those of a transform have no storage, and the plan's own trace has checked the step.
        watched = {} if peek_interpreter_stack() is not None else copies
        for position, copy in watched.items():
            note_copy(copy, carries[position])
        before = layouts(list(watched.values()))
        carries, hidden = split(
            [copies.get(*pair) for pair in enumerate(carries)], [call.carry_count]
        )
        tensors, floats, sizes = split(captured, [len(call.captured), len(values)])
        supplies: dict[Any, Any] = {
            None: iter(tensors),
            ...: iter(hidden),
            RUN_TIME_FLOAT: (
                Float(tensor, value, [functools.partial(fixed.setdefault, n, value)])
                for n, (tensor, value) in enumerate(zip(floats, values))
            ),
        }
        numbers = {name: tensor.shape[0] for name, tensor in zip(call.sizes, sizes)}
        closure = [
            next(supplies[item]) if item in supplies else numbers.get(item, item)
            for item in call.closure
        ]
        carries, flows, ys = step(carries, flows, xs, closure)
        if before != layouts(list(watched.values())):
            raise RuntimeError(EDITS_UNSEEN)
        if watched:
            edits.check_results(watched, [*carries, *hidden], ys)
            self.edited_quietly = {n for n, copy in copies.items() if member(copy, "_version") == 0}
        carries = [*carries, *hidden]
        for position, copy in copies.items():
            if not torch.is_grad_enabled() and copy.grad_fn is histories[position]:
                carries[position] = copy.detach()
        return carries, flows, ys
