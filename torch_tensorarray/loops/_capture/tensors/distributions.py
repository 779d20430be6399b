"""Keeps the checks of torch.distributions in a step. They branch on data, which a trace cannot."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributions.utils import lazy_property

from ...._torch.dynamo import (
    Frame,
    Source,
    UserDefinedObjectVariable,
    VariableTracker,
    current_output,
    get_torch_obj_rule_map,
)
from ...._torch.names import member
from ...._torch.patches import shown_to_function_modes
from ...._torch.sizes import is_all_true
from ..._step.checks import require

# Their every `all()` decides whether an argument is valid.
_CHECKING_FILES = [
    str(Path(torch.distributions.__file__).with_name(f"{name}.py"))
    for name in ("constraints", "continuous_bernoulli", "geometric", "wishart")
]
_INVALID = "A distribution of torch.distributions got a parameter or a value outside its range"


def _taking_lazy_properties_as_they_are() -> AbstractContextManager[object]:
    """A check reads one from its class, and Dynamo would guard on what the result lacks."""
    usual = member(VariableTracker, "build")

    def build(
        frame: Frame,
        value: object,
        source: Source | None = None,
        *rest: object,
        **options: object,
    ) -> VariableTracker:
        if type(value) is lazy_property and hasattr(source, "member"):
            return UserDefinedObjectVariable(value)
        return usual(frame, value, source, *rest, **options)

    return mock.patch.object(VariableTracker, "build", staticmethod(build))


@contextlib.contextmanager
def tracing_checks() -> Iterator[None]:
    """Under the compile lock. Dynamo also has a rule against a function that the checks call."""
    rules, function = get_torch_obj_rule_map(), torch.distributions.constraints.is_dependent
    with contextlib.ExitStack() as stack:
        if function in rules:  # Otherwise an outer step has seen to all this.
            stack.callback(rules.__setitem__, function, rules.pop(function))
            stack.enter_context(shown_to_function_modes(is_all_true))
            stack.enter_context(_taking_lazy_properties_as_they_are())
        yield


@torch.compiler.assume_constant_result
def _is_called_by_a_check() -> bool:
    frame = current_output().current_tx
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.parent
    return frame.parent.f_code.co_filename in _CHECKING_FILES


def is_a_check(function: Callable[..., object], args: Any) -> bool:
    """For the step's function mode."""
    if function is Tensor.all and len(args) == 1:
        return _is_called_by_a_check()
    return function is is_all_true


def as_a_check(is_valid: Tensor) -> bool:
    """The trace goes on as for valid arguments, and the loop raises at a step that has others."""
    require(is_valid, "ValueError", _INVALID)
    return True
