"""Torch's private APIs that importing the package needs. tests/test_private_apis.py pins them."""

from typing import Any

import torch


def never_compile_as_frame(function: Any) -> None:
    """Dynamo still inlines `function` into its callers, but runs a direct call of it eagerly."""
    if hasattr(function, "__code__"):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
