"""The function mode of a step, which lets it index with a 0-d tensor such as a counter."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_private import comptime, cond_op, dynamo_frame, dynamo_variable, member
from ..._tracing import tracer
from .numbers import call_with_numbers, numpy_operand
from .prefixes import attention, has_a_steps_size
from .recurrent import as_cells, is_recurrent
from .views import link_edited_rows, pick, put
from .windows import as_counter, window_length

_FAR_OUTSIDE = 2**40  # An index at which a read raises.


def _is_scalar_index(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64)


def _is_at_a_counter(part: Any) -> bool:
    return _is_scalar_index(part) or window_length(part) is not None


def _dimensions(part: Any) -> int:
    is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
    return part.dim() if is_mask else int(part is not None and not isinstance(part, bool))


def _first_counter(tensor: Tensor, key: tuple[Any, ...]) -> tuple[int, int] | None:
    """Where `key` first has a 0-d tensor or a slice at one, and which dimension that indexes."""
    for position, part in enumerate(key):
        if _is_at_a_counter(part):
            before, after = key[:position], key[position + 1 :]
            if any(other is Ellipsis for other in before):
                return position, tensor.dim() - 1 - sum([_dimensions(other) for other in after])
            return position, sum([_dimensions(other) for other in before])
    return None


def _at_counter(key: tuple[Any, ...], position: int) -> tuple[Tensor, int | None, tuple[Any, ...]]:
    """Where that part of the key starts, how many it takes, and what it leaves of the key."""
    part, before, after = key[position], key[:position], key[position + 1 :]
    if isinstance(part, Tensor):
        return part, None, (*before, *after)
    start, length = as_counter(part.start), window_length(part) or 0
    # In a slice, an end of 0 is the start and not the end.
    start = torch.where((start < 0) & (start + length >= 0), _FAR_OUTSIDE, start)
    return start, length, (*before, slice(None, None, part.step), *after)


def _index(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    """`tensor[key]`. Torch would turn a 0-d tensor in it into a Python int."""
    found = _first_counter(tensor, key)
    if found is None:
        return tensor[key]
    start, length, rest = _at_counter(key, found[0])
    return _index(pick(tensor, found[1], start, length), rest)


def assign(tensor: Any, key: Any, value: Any) -> None:
    """`tensor[key] = value`, likewise."""
    parts = key if isinstance(key, tuple) else (key,)
    found = _first_counter(tensor, parts) if isinstance(tensor, Tensor) else None
    if found is None:
        tensor[key] = value
        return
    start, length, rest = _at_counter(parts, found[0])
    part = pick(tensor, found[1], start, length)
    assign(part, rest or ..., value)
    put(tensor, found[1], start, length, part)


def _narrow(tensor: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    start = torch.where((start < 0) & (start + length > 0), _FAR_OUTSIDE, start.long())
    return pick(tensor, dim % tensor.dim(), start, length)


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
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_at_a_counter(part) for part in key):
                return _index(args[0], key)
        if function is Tensor.__setitem__:
            return assign(*args)
        if len(args) > 2 and not kwargs and _is_scalar_index(args[2]):
            if function is Tensor.narrow or function is torch.narrow:
                return _narrow(*args)
            if function is Tensor.select or function is torch.select:
                return pick(args[0], args[1] % args[0].dim(), args[2], None)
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
