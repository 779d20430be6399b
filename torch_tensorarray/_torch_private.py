"""Torch's private API for what Dynamo compiles. docs/architecture.md names its tests."""

import contextlib
from typing import Any

import torch


def _set_frame_action(function: Any, name: str) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    action = getattr(frames._FrameAction, name)
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(action, action))


def never_compile_as_frame(function: Any) -> None:
    """Dynamo still inlines `function` into its callers, but runs a direct call of it eagerly."""
    if hasattr(function, "__code__"):
        _set_frame_action(function, "SKIP")


def compile_as_frame_again(function: Any) -> None:
    """After some failures, Dynamo skips the function for good."""
    _set_frame_action(function, "DEFAULT")


def stance_for_tracing() -> Any:
    """A context without the stances that delay a trace, replace its backend or skip its guards."""
    now = torch._dynamo.eval_frame._stance
    delays = now.stance.endswith("_then_compile")
    if delays or now.backend or now.skip_guard_eval_unsafe:
        return torch.compiler.set_stance("default" if delays else now.stance)
    return contextlib.nullcontext()
