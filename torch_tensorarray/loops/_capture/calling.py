"""Calls a user's step for a trace that has to stand for every step."""

from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._torch_private import comptime
from ..._tracing import tracer
from .._carry import cannot_roll
from .guards import guard_all_that_was_read
from .indexing import call_with_tensor_indexing


def call_step(step: Any, *arguments: Any) -> Any:
    if not is_dynamo_compiling():
        return call_with_tensor_indexing(step, *arguments)
    draws = tracer.python_draws()
    result = call_with_tensor_indexing(step, *arguments)
    comptime(guard_all_that_was_read)
    if tracer.python_draws() != draws:
        cannot_roll(
            "the step uses Python's random module, which would draw once for all steps; use "
            "torch.rand, or draw beforehand and pass the numbers in xs"
        )
    return result
