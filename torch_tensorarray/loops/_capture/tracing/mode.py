"""The function mode of a step, which sees each call of torch's as Dynamo traces it."""

import functools
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._torch.control_flow import cond_op
from ...._torch.dynamo import Frame, VariableTracker
from ...._torch.names import member
from ...._tracing import tracer
from ...._tracing.tracer import for_real
from ..python.numbers import call_on_numpy, call_with_numbers, is_numpys, numpy_operand
from ..tensors import dropout, layouts
from ..tensors.distributions import as_a_check, is_a_check
from ..tensors.generators import without_generator
from ..tensors.indexing import assign, bincount, get, is_scalar_index, narrow
from ..tensors.prefixes import attention, has_a_steps_size
from ..tensors.recurrent import CELL_OF_LAYERS, as_cells, is_recurrent
from ..tensors.views import link_edited_rows, pick


@torch.compiler.allow_in_graph
def gradient(*args: Any, **kwargs: Any) -> Any:
    """The compiler checks that it stays within the step. Dynamo's own check refuses far more."""
    return torch.autograd.grad(*args, **kwargs)


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def _require_gradient(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """Dynamo would leave it out for a carry, which it takes to require a gradient already."""
    return tensor.requires_grad_(requires_grad)


# The names of all that `_call_special` looks for. Dynamo would trace its tests for every call.
_SPECIAL = """
    __getitem__ __setitem__ _is_all_true all bincount cond getitem grad narrow register_hook
    requires_grad_ scaled_dot_product_attention select unflatten
    """.split()


@torch.compiler.assume_constant_result
def _is_special(name: str) -> bool:
    return name in (*_SPECIAL, *layouts.QUESTIONS, *dropout.NAMES, *CELL_OF_LAYERS)


class StepMode(TorchFunctionMode):
    """Also notes which tensors get a hook, since only a mode sees that in every torch."""

    def __init__(self, has_numbers: bool) -> None:
        super().__init__()
        self.has_numbers = has_numbers
        self.hooked: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("generator") is not None:
            kwargs = without_generator(kwargs)
        is_special = _is_special(getattr(function, "__name__", ""))
        return (self._call_special if is_special else self._call)(function, args, kwargs)

    def _call(self, function: Callable[..., object], args: Any, kwargs: Any) -> Any:
        # Dynamo traces this for each call of the step, so the usual case comes first.
        if args and (isinstance(args[0], np.ndarray) or isinstance(args[-1], np.ndarray)):
            if is_numpys(function, args):
                return call_on_numpy(function, args)
            if len(args) == 2:
                args = numpy_operand(args[0], args[1]), numpy_operand(args[1], args[0])
        if not kwargs and (self.has_numbers or tracer.remembers("has_numbers")):
            return call_with_numbers(function, args)
        return function(*args, **(kwargs or {}))

    def _call_special(self, function: Callable[..., object], args: Any, kwargs: Any) -> Any:
        # Strict export passes the operator in place of the method.
        if function is Tensor.__getitem__ or function is operator.getitem:
            if isinstance(args[0], Tensor) and (found := get(*args)) is not None:
                return found
        if kwargs and "minlength" in kwargs:
            return bincount(*args, **kwargs)
        if function is Tensor.__setitem__:
            return assign(*args)
        if len(args) > 2 and not kwargs and is_scalar_index(args[2]):
            if function is Tensor.narrow or function is torch.narrow:
                return narrow(*args)
            if function is Tensor.select or function is torch.select:
                return pick(args[0], [(args[1] % args[0].dim(), args[2], None)])
        if (same := dropout.input_if_idle(function, args, kwargs)) is not None:
            return same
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
        if function is cond_op:  # A mode steps aside for the call, but the branches need it.
            branches = [functools.partial(call_in_mode, self, branch) for branch in args[1:3]]
            args = args[0], *branches, *args[3:]
        if function is Tensor.register_hook:
            self.hooked.append(args[0])
        return self._call(function, args, kwargs)


def _mode_stack(frame: Frame) -> deque[VariableTracker]:
    return member(frame, "symbolic_torch_function_state").mode_stack


def note_callers_modes(frame: Frame) -> None:
    """Each mode steps aside as it passes the loop on, but must act in its step."""
    frame.output.modes_of_the_loops_caller = list(_mode_stack(frame))


def _call_in_mode(
    frame: Frame, mode: VariableTracker, function: VariableTracker, *arguments: VariableTracker
) -> VariableTracker:
    stack, outside = _mode_stack(frame), list(_mode_stack(frame))
    stack.clear()
    stack.extend([*vars(frame.output).pop("modes_of_the_loops_caller", outside), mode])
    result = function.call_function(frame, list(arguments), {})
    stack.clear()
    stack.extend(outside)
    link_edited_rows(frame.output)
    return result


def call_in_mode(mode: StepMode, function: Callable[..., object], *arguments: object) -> Any:
    # Dynamo would refuse a `with` block here as a side effect.
    return for_real(_call_in_mode, mode, function, *arguments)
