"""Generates, compiles and caches native code. The stages before ask a `Target` what it can do."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import torch

from . import cpu, cuda
from .standalone import Standalone
from .target import ProductShape, Target

__all__ = [
    "FINDERS",
    "ProductShape",
    "Target",
    "find",
    "generates_code",
    "generating_code",
    "standing_alone",
    "stands_alone",
]

# By the type of device. Each gives None if this machine cannot compile for it.
FINDERS: dict[str, Callable[[torch.device], Target | None]] = {"cpu": cpu.find, "cuda": cuda.find}
_ATEN_ONLY = Target()
_generates_code = contextvars.ContextVar("generates_code", default=True)
generates_code = _generates_code.get
_stands_alone = contextvars.ContextVar("stands_alone", default=False)
stands_alone = _stands_alone.get


@functools.cache
def _standalone(usual: cpu.Cpu) -> Standalone:
    return Standalone(usual.instruction_set)


@contextlib.contextmanager
def generating_code(is_on: bool) -> Iterator[None]:
    """While it is off, every device leaves every operator to ATen."""
    token = _generates_code.set(is_on)
    try:
        yield
    finally:
        _generates_code.reset(token)


@contextlib.contextmanager
def standing_alone() -> Iterator[None]:
    """For a frozen function. Its plans serve all sizes, and leave to ATen only what they must."""
    token = _stands_alone.set(True)
    try:
        yield
    finally:
        _stands_alone.reset(token)


def find(device: torch.device) -> Target:
    finder = FINDERS.get(device.type) if generates_code() else None
    target = (finder and finder(device)) or _ATEN_ONLY
    is_alone = stands_alone() and isinstance(target, cpu.Cpu)
    return _standalone(target) if is_alone else target
