"""Puts a real `with` block around Dynamo's tracing of a call.

One in the traced code would only be traced too, and would see none of Dynamo's errors.
"""

from collections.abc import Callable
from typing import Any

from ...._torch.dynamo import ComptimeContext, comptime, dynamo_frame, dynamo_variable


def _call(context: ComptimeContext) -> None:
    frame = dynamo_frame(context)
    manager, function, arguments = (
        dynamo_variable(context, name) for name in ("manager", "function", "arguments")
    )
    with manager.get_function()(frame):
        frame.symbolic_locals["result"] = function.call_function(frame, list(arguments.items), {})


def call_within(manager: Callable[..., Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Under Dynamo. `manager` is a plain function, from Dynamo's frame to a context manager."""
    result = None
    comptime(_call)
    del manager, function, arguments  # Dynamo forgets a variable that no later line names.
    return result
