"""Puts a real `with` block around Dynamo's tracing of a call.

One in the traced code would only be traced too, and would see none of Dynamo's errors.
"""

from collections.abc import Callable
from typing import Any

from ...._torch.dynamo import Frame, VariableTracker
from ...._tracing.tracer import for_real


def _call(
    frame: Frame, manager: VariableTracker, function: VariableTracker, *arguments: VariableTracker
) -> VariableTracker:
    with manager.get_function()(frame):
        return function.call_function(frame, list(arguments), {})


def call_within(
    manager: Callable[..., object], function: Callable[..., object], *arguments: object
) -> Any:
    """Under Dynamo. `manager` is a plain function, from Dynamo's frame to a context manager."""
    return for_real(_call, manager, function, *arguments)
