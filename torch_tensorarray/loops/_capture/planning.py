"""Finds the plan that fits a call of a traced step, or makes one, and runs it."""

import contextlib
import copy as copying
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor

from ..._native import binding
from ..._torch_private import (
    as_a_compilation,
    comes_from_item,
    has_static_value,
    is_traceable_wrapper_subclass,
    member,
    peek_interpreter_stack,
)
from .. import _transforms
from .._compiler import Plan, make_plan
from .._compiler.autodiff.inner_gradients import check_call, note_copy
from .._compiler.autodiff.joint import EDITS_UNSEEN, EditsInputs, layouts
from .._compiler.ir.interface import Block, Inputs, Repeat, Signature, split
from .._compiler.ir.values import CPU, Type
from .._errors import CANNOT_ROLL, only_first_derivatives
from .._routes import run_by_the_plan, run_transformed
from .._running.growing import Part
from .._running.segments import Checkpoint
from . import edits
from .floats import Float
from .retracing import note_fixed_sizes, note_plan

# For each trace. They differ in what needs gradients, and in the numbers that they rely on.
_MOST_PLANS = 16
_RUN_TIME_FLOAT = "float"


class Operands(NamedTuple):
    """Of a loop. Its closure holds tensors and numbers. `elements` has a type for each block."""

    control: Tensor
    carries: Sequence[Tensor]
    xs: Sequence[Tensor]
    closure: Sequence[Any]
    blocks: Sequence[Block] = ()
    elements: Sequence[Type] = ()
    parts: Sequence[Part] = ()
    checkpoint: Checkpoint = Checkpoint()


def _names_in(example: Any) -> Any:
    """For an integer, or for each size of a tensor: a name if it may vary, and otherwise None."""
    if isinstance(example, Tensor):
        names = tuple(map(_names_in, example.shape))
        return names if any(names) else None
    return f"<{example}>" if isinstance(example, SymInt) and not has_static_value(example) else None


def _present_value(number: Any) -> Any:
    """Without making it a condition of the graph that is being traced around the loop."""
    if isinstance(number, Float):
        return _present_value(number.value)
    if not isinstance(number, (SymInt, SymFloat, torch.SymBool)):
        return number
    if number.node.hint is None or comes_from_item(number):
        raise RuntimeError(
            f"{CANNOT_ROLL}the step uses a number or a size that depends on data, as from item(); "
            "keep it in a tensor of fixed shape, or use compile=False"
        )
    return number.node.hint


def _fixed(number: Any) -> Any:
    """Its value, which becomes a condition of that graph."""
    number = number.fixed() if isinstance(number, Float) else number
    return type(_present_value(number))(number)


def _check_plain(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        is_wrapper = type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)
        if is_wrapper or tensor.layout != torch.strided:
            raise RuntimeError(
                f"{CANNOT_ROLL}it takes only plain, dense tensors; use compile=False"
            )


class _Call:
    """One call, as a plan sees it.

    A tensor of the closure that the step edits joins the carries. Its other tensors are captured,
    and after them come one for each float and one for each size that the plan takes at run time.
    """

    def __init__(self, plans: "Plans", operands: Operands) -> None:
        self.operands, self.carry_count = operands, len(operands.carries)
        self.is_real = type(operands.control) is Tensor and not binding.has_dispatch_mode()
        self.sizes: dict[str, Any] = {}
        self.floats: list[Any] = []
        self.carries, self.captured = list(operands.carries), list[Tensor]()
        # For each item of the closure: where a tensor has gone, or what stands for a number.
        self.closure: list[Any] = []
        carry_names, x_names, closure_names, element_names = plans.names
        carry_names, captured_names = list(carry_names), list[Any]()
        for position, value in enumerate(operands.closure):
            if not isinstance(value, Tensor):
                self.closure.append(self._number(value, closure_names[position]))
                continue
            is_edited = self.carry_count + position in plans.edited
            self.closure.append(... if is_edited else None)
            (self.carries if is_edited else self.captured).append(value)
            (carry_names if is_edited else captured_names).append(closure_names[position])
        tensors = [*self.carries, *operands.xs, *self.captured]
        _check_plain(tensors)
        self.device = tensors[0].device if tensors else CPU
        elements = [
            element._replace(needs_grad=_row_type(block.values).needs_grad)
            for element, block in zip(operands.elements, operands.blocks)
        ]
        carries = tuple(map(self._named, map(Type.of, self.carries), carry_names))
        xs = tuple(map(self._named, map(_row_type, operands.xs), x_names))
        captured = list(map(self._named, map(Type.of, self.captured), captured_names))
        element_types = tuple(map(self._named, elements, element_names))
        captured += [Type((), torch.float64, self.device)] * len(self.floats)
        captured += [Type((name, 0), torch.bool, CPU) for name in self.sizes]
        self.signature = Signature(
            carries,
            xs,
            tuple(captured),
            element_types,
            plans.repeat,
            torch.is_grad_enabled(),
            tuple(self.sizes),
        )

    def _size(self, size: Any, name: str | None) -> int | str:
        """Operators treat sizes of 0 and 1 apart. A huge integer is no size."""
        if not 2 <= _present_value(size) < 2**31 or name is None:
            return int(size)
        self.sizes.setdefault(name, size)
        return name

    def _named(self, type: Type, names: Any) -> Type:
        if names is None and self.is_real:
            return type
        shape = tuple(map(self._size, type.shape, names or [None] * len(type.shape)))
        return type._replace(shape=shape)

    def _number(self, number: Any, name: str | None) -> Any:
        value = _present_value(number)
        if type(value) is int:
            return self._size(number, name)
        # Python raises at a division by zero, and a graph's conditions lose the sign of zero.
        if type(value) is not float or value == 0 or not math.isfinite(value):
            return _fixed(number)
        self.floats.append(number)
        return _RUN_TIME_FLOAT

    def is_transformed(self) -> bool:
        blocks = [block.values for block in self.operands.blocks]
        tensors = [self.operands.control, *self.carries, *self.operands.xs, *self.captured, *blocks]
        return binding.is_transformed(tensors)

    def without_tensors(self) -> "_Call":
        """For the plan's step, which outlives this call."""
        bare: Any = copying.copy(self)
        bare.operands, bare.floats, bare.sizes = None, [], dict.fromkeys(self.sizes)
        bare.carries, bare.captured = [None] * len(self.carries), [None] * len(self.captured)
        return bare

    def inputs(self) -> Inputs:
        captured = self.captured
        for number in self.floats:
            if isinstance(number, Float):
                captured.append(number.tensor.to(self.device))
            else:  # An outer graph keeps a float symbolic only in arithmetic.
                captured.append(torch.ones((), dtype=torch.float64, device=self.device) * number)
        captured += [torch.empty(n, 0, dtype=torch.bool, device=CPU) for n in self.sizes.values()]
        control, _, xs, _, blocks, *_ = self.operands
        return Inputs(control, self.carries, xs, captured, blocks)


def _row_type(stacked: Tensor) -> Type:
    """The plain loop takes a row outside the step, so it has no gradient under no_grad."""
    row = Type.of(stacked, skip=1)
    return row if torch.is_grad_enabled() else row._replace(needs_grad=False)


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
    ) -> None:
        self.repeat, self.has_slices, self.has_a_function = repeat, has_slices, has_a_function
        self.obstacle_to_transforms = obstacle_to_transforms
        self.names = [list(map(_names_in, group)) for group in examples]
        self.edited: set[int] = set()  # Counted through the carries, and then the closure.
        self.edited_quietly: set[int] = set()  # Counted through a plan's carries.
        self.choices: list[_Choice] = []  # The newest first.
        self.count = 0

    def find(self, step: Callable[..., Any], operands: Operands) -> tuple[Plan, _Call]:
        call = _Call(self, operands)
        # As text, 0.0 differs from -0.0, and NaN equals NaN.
        key, sizes = (call.signature, repr(call.closure)), list(call.sizes.values())
        examples, floats = list(map(_present_value, sizes)), list(map(_present_value, call.floats))
        for choice in self.choices:
            if choice.key == key and choice.plan.holds_for(examples):
                if all(floats[n] == value for n, value in choice.fixed_floats.items()):
                    break
        else:
            with as_a_compilation():
                made = self._make(step, call, key, examples, floats)
            if made is None:
                return self.find(step, operands)
            choice = made
        if binding.has_dispatch_mode():  # An outer graph holds only where the plan does.
            choice.plan.holds_for(sizes)
            for position in choice.fixed_floats:
                _fixed(call.floats[position])
        if isinstance(obstacle := choice.plan.recurrence, str) and call.is_transformed():
            raise RuntimeError(obstacle)
        if self.edited:
            edited = self._edited(call)
            others = [c for n, c in enumerate(call.carries) if n not in edited]
            edits.check_operands(list(edited.values()), [*others, *operands.xs, *call.captured])
        if pairs := choice.plan.loop.independences:
            check_call(pairs, [*call.carries, *operands.xs, *call.captured])
        return choice.plan, call

    def run(self, step: Callable[..., Any], operands: Operands) -> Sequence[Tensor]:
        """Returns the carries, the `ys` and the blocks."""
        plan, call = self.find(step, operands)
        inputs, is_transformed = call.inputs(), call.is_transformed()
        if self.edited and (is_transformed or plan.loop.backward is not None):
            with torch.enable_grad():  # A derivative may need them as they are now.
                inputs = inputs.with_own_carries()
        if is_transformed:
            checkpoint = operands.checkpoint if torch.is_grad_enabled() else Checkpoint()
            results = run_transformed(plan, inputs, checkpoint)
        else:
            results = run_by_the_plan(plan, inputs, operands.parts, operands.checkpoint)
        if not self.edited:
            return results
        results = list(results)
        steps = results[1] if self.repeat is Repeat.WHILE else operands.control.shape[0]
        for position, tensor in self._edited(call).items():
            if is_transformed or not (call.is_real and steps == 0):
                edits.write_back(tensor, results[position], position in self.edited_quietly)
            results[position] = tensor
        return [*results[: call.carry_count], *results[len(call.carries) :]]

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
                for device_type, dtype in casts.items():
                    stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
                carries, _, ys = flat_step(carries, [], xs, closure)
            return carries, ys

        generators, orders = list(plan.loop.random_states), 1 if self.has_a_function else math.inf
        return _transforms.Recurrence(function, self.repeat, generators, orders, edited)

    def _edited(self, call: _Call) -> dict[int, Tensor]:
        """By their places among the plan's carries."""
        carries = enumerate(call.carries)
        return {n: carry for n, carry in carries if n >= call.carry_count or n in self.edited}

    def _make(
        self, step: Any, call: _Call, key: Any, examples: list[int], floats: list[float]
    ) -> _Choice | None:
        """None if it has learned something of the step that calls for another signature."""
        fixed: dict[int, float] = {}
        flat_step = functools.partial(self._flat_step, step, call.without_tensors(), floats, fixed)
        try:
            plan = make_plan(flat_step, call.signature, examples, self.has_slices)
        except EditsInputs as found:
            places = [n for n, item in enumerate(call.closure, call.carry_count) if item is None]
            places = [*range(len(call.carries)), *places]
            self.edited.update(places[position] for position in found.positions)
            self.choices = []
            return None
        except Exception as error:
            if not examples:
                raise
            # Not all of torch's operators and derivatives can be traced with symbols.
            note_fixed_sizes(error)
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
        call: _Call,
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
            _RUN_TIME_FLOAT: (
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
