"""Generates, compiles and caches native code. The stages before ask a `Target` what it can do."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch

from . import cpu, cuda
from .target import ProductShape, Target

__all__ = ["FINDERS", "ProductShape", "Target", "find", "generates_code", "generating_code"]

# By the type of device. Each gives None if this machine cannot compile for it.
FINDERS: dict[str, Callable[[torch.device], Target | None]] = {"cpu": cpu.find, "cuda": cuda.find}
_ATEN_ONLY = Target()
_generates_code = contextvars.ContextVar("generates_code", default=True)
generates_code = _generates_code.get


@contextlib.contextmanager
def generating_code(is_on: bool) -> Iterator[None]:
    """While it is off, every device leaves every operator to ATen."""
    token = _generates_code.set(is_on)
    try:
        yield
    finally:
        _generates_code.reset(token)


def find(device: torch.device) -> Target:
    finder = FINDERS.get(device.type) if generates_code() else None
    return (finder and finder(device)) or _ATEN_ONLY
