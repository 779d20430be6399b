"""Generates, compiles and caches native code. The stages before ask a `Target` what it can do."""

from collections.abc import Callable

import torch

from . import cpu, cuda
from .target import ProductShape, Target

__all__ = ["FINDERS", "ProductShape", "Target", "find"]

# By the type of device. Each gives None if this machine cannot compile for it.
FINDERS: dict[str, Callable[[torch.device], Target | None]] = {"cpu": cpu.find, "cuda": cuda.find}
_ATEN_ONLY = Target()


def find(device: torch.device) -> Target:
    finder = FINDERS.get(device.type)
    return (finder and finder(device)) or _ATEN_ONLY
