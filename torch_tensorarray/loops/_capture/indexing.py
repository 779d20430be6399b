"""The function mode of a step, which lets it index with a 0-d tensor such as a counter."""

import functools
import operator
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_private import comptime, cond_op, dynamo_frame, dynamo_variable, member
from ..._tracing import tracer
from . import layouts
from .distributions import as_a_check, is_a_check
from .numbers import call_with_numbers, numpy_operand
from .prefixes import attention, has_a_steps_size
from .recurrent import as_cells, is_recurrent
from .views import Place, copy_rows, link_edited_rows, pick, put
from .windows import as_counter, window_length

_FAR_OUTSIDE = 2**40  # An index at which a read raises.


def _is_scalar_index(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64)


def _is_everything(part: Any) -> bool:
    if isinstance(part, slice):
        return all(isinstance(n, NoneType) for n in (part.start, part.stop, part.step))
    return isinstance(part, EllipsisType)


def _dimensions(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return int(not isinstance(part, (NoneType, EllipsisType, bool)))


def _at_counters(tensor: Any, key: Any) -> tuple[Place, tuple[Any, ...]]:
    """Where `key` has 0-d tensors or slices at them, and what it takes of that part in turn."""
    parts = key if isinstance(key, tuple) else (key,)
    left_out = tensor.dim() - sum([_dimensions(part) for part in parts])
    if left_out < 0:  # Torch has the error for that.
        return [], parts
    place: Place = []
    rest, dim = [], 0
    for part in parts:
        if _is_scalar_index(part):
            place.append((dim, part, None))
        elif (length := window_length(part)) is not None:
            start = as_counter(part.start)
            # In a slice, an end of 0 is the start and not the end.
            start = torch.where((start < 0) & (start + length >= 0), _FAR_OUTSIDE, start)
            place.append((dim, start, length))
            rest.append(slice(None, None, part.step))
        else:
            rest.append(part)
        dim += left_out if isinstance(part, EllipsisType) else _dimensions(part)
    return place, tuple(rest)


def assign(tensor: Any, key: Any, value: Any) -> None:
    """`tensor[key] = value`. Torch would turn a 0-d tensor in the key into a Python int."""
    place, rest = _at_counters(tensor, key) if isinstance(tensor, Tensor) else ([], ())
    if not place:
        tensor[key] = value
        return
    part = copy_rows(tensor, place)
    if all(_is_everything(other) for other in rest):
        part = torch.empty_like(part)  # Then neither pass has to read what it replaces.
    part[rest or ...] = value
    put(tensor, place, part)


def _narrow(tensor: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    start = torch.where((start < 0) & (start + length > 0), _FAR_OUTSIDE, start.long())
    return pick(tensor, [(dim % tensor.dim(), start, length)])


@torch.compiler.allow_in_graph
def gradient(*args: Any, **kwargs: Any) -> Any:
    """The compiler checks that it stays within the step. Dynamo's own check refuses far more."""
    return torch.autograd.grad(*args, **kwargs)


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def _require_gradient(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """Dynamo would leave it out for a carry, which it takes to require a gradient already."""
    return tensor.requires_grad_(requires_grad)


class StepMode(TorchFunctionMode):
    """Also notes which tensors get a hook, since only a mode sees that in every torch."""

    def __init__(self, has_numbers: bool) -> None:
        super().__init__()
        self.has_numbers = has_numbers
        self.hooked: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Strict export passes the operator in place of the method.
        if function is Tensor.__getitem__ or function is operator.getitem:
            place, rest = _at_counters(*args)
            if place:
                return pick(args[0], place)[rest]
        if function is Tensor.__setitem__:
            return assign(*args)
        if len(args) > 2 and not kwargs and _is_scalar_index(args[2]):
            if function is Tensor.narrow or function is torch.narrow:
                return _narrow(*args)
            if function is Tensor.select or function is torch.select:
                return pick(args[0], [(args[1] % args[0].dim(), args[2], None)])
        if layouts.is_a_question(function):
            return layouts.answer(function, *args, **(kwargs or {}))
        if not kwargs and is_a_check(function, args):
            return as_a_check(args[0])
        if function is torch.autograd.grad:
            function = gradient
        if function is Tensor.requires_grad_:
            function = _require_gradient
        if is_recurrent(function) and not kwargs:
            return as_cells(function, *args)
        if function is torch.nn.functional.scaled_dot_product_attention:
            if any(has_a_steps_size(given) for given in (*args, *(kwargs or {}).values())):
                function = attention
        if function is Tensor.unflatten:  # Dynamo cannot follow its Python.
            function = torch.unflatten
        if len(args) == 2:
            args = numpy_operand(args[0], args[1]), numpy_operand(args[1], args[0])
        if function is cond_op:  # A mode steps aside for the call, but the branches need it.
            branches = [functools.partial(call_in_mode, self, branch) for branch in args[1:3]]
            args = args[0], *branches, *args[3:]
        if function is Tensor.register_hook:
            self.hooked.append(args[0])
        if not kwargs and (self.has_numbers or tracer.recall("has_numbers")):
            return call_with_numbers(function, args)
        return function(*args, **(kwargs or {}))


def _mode_stack(context: Any) -> Any:
    return member(dynamo_frame(context), "symbolic_torch_function_state").mode_stack


def note_callers_modes(context: Any) -> None:
    """For `comptime`. Each mode steps aside as it passes the loop on, but must act in its step."""
    dynamo_frame(context).output.modes_of_the_loops_caller = list(_mode_stack(context))


def _enter_modes(context: Any) -> None:
    frame, stack = dynamo_frame(context), _mode_stack(context)
    frame.modes_outside_the_step = list(stack)
    modes = vars(frame.output).pop("modes_of_the_loops_caller", list(stack))
    stack.clear()
    stack.extend([*modes, dynamo_variable(context, "mode")])


def _leave_modes(context: Any) -> None:
    _mode_stack(context).clear()
    _mode_stack(context).extend(dynamo_frame(context).modes_outside_the_step)


def call_in_mode(mode: StepMode, function: Any, *arguments: Any) -> Any:
    # Dynamo would refuse a `with` block here as a side effect.
    comptime(_enter_modes)
    result = function(*arguments)
    comptime(_leave_modes)
    comptime(link_edited_rows)
    return result
