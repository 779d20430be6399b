"""The function mode of a step, which lets it index with a 0-d tensor such as a counter."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_private import comptime, cond_op, dynamo_frame, dynamo_variable, member
from .views import link_edited_rows, pick


def _is_scalar_index(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64)


def _dimensions(part: Any) -> int:
    is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
    return part.dim() if is_mask else int(part is not None and not isinstance(part, bool))


def _index(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    """`tensor[key]`. Torch would turn a 0-d tensor in it into a Python int."""
    for position, part in enumerate(key):
        if _is_scalar_index(part):
            before, after = key[:position], key[position + 1 :]
            dim = sum([_dimensions(other) for other in before])
            if any(other is Ellipsis for other in before):
                dim = tensor.dim() - 1 - sum([_dimensions(other) for other in after])
            return _index(pick(tensor, dim, part), (*before, *after))
    return tensor[key]


def setitem_arguments(tensor: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    return tensor, key.reshape(1) if _is_scalar_index(key) else key, value


class StepMode(TorchFunctionMode):
    """Also notes which tensors get a hook, since only a mode sees that in every torch."""

    def __init__(self) -> None:
        super().__init__()
        self.hooked: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Strict export passes the operator in place of the method.
        if function is Tensor.__getitem__ or function is operator.getitem:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_scalar_index(part) for part in key):
                return _index(args[0], key)
        if function is Tensor.__setitem__:
            args = setitem_arguments(*args)
        if function is cond_op:  # A mode steps aside for the call, but the branches need it.
            branches = [functools.partial(call_in_mode, self, branch) for branch in args[1:3]]
            args = args[0], *branches, *args[3:]
        if function is Tensor.register_hook:
            self.hooked.append(args[0])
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
    if not torch.compiler.is_dynamo_compiling():
        with mode:
            return function(*arguments)
    # Dynamo would refuse a `with` block here as a side effect.
    comptime(_enter_modes)
    result = function(*arguments)
    comptime(_leave_modes)
    comptime(link_edited_rows)
    return result
