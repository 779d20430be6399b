"""Runs tests with a stand-in for CUDA's runtime, to which the CPU's tensors are on a GPU.

So csrc/cuda and the code that loads and launches generated kernels run as they are, on top of
`emulated_gpu`. `python -m cuda_stand_in` starts a process that has it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from unittest import mock

import emulated_gpu
import torch

from torch_tensorarray._native import nvrtc
from torch_tensorarray.loops._compiler.targets import cuda

process = ctypes.CDLL(None)
IS_LOADED = hasattr(process, "forget_first_use")


class _State:
    """The variables of runtime.h, without their prefix."""

    def __getattr__(self, name: str) -> int:
        return ctypes.c_long.in_dll(process, f"gpu_{name}").value

    def __setattr__(self, name: str, value: int) -> None:
        ctypes.c_long.in_dll(process, f"gpu_{name}").value = value


state = _State()


@contextlib.contextmanager
def setting(**values: int) -> Iterator[None]:
    before = {name: getattr(state, name) for name in values}
    try:
        for name, value in values.items():
            setattr(state, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(state, name, value)


def _compile(source: str, architecture: int) -> nvrtc.Compiled:
    return nvrtc.Compiled(emulated_gpu.compile_for_the_cpu(source), "")


@contextlib.contextmanager
def plugged_in(gpu: nvrtc.Gpu) -> Iterator[None]:
    """The runtime has that GPU's limits, and NVRTC compiles for the emulator."""
    with (
        setting(
            shared_bytes=gpu.shared_bytes,
            cluster_blocks=gpu.cluster_blocks * (gpu.architecture >= 90),
        ),
        mock.patch.multiple(
            nvrtc,
            find_gpu=lambda device: gpu._replace(cluster_blocks=1),  # Torch does not know that.
            version=emulated_gpu.compiler_version,
            compile_source=_compile,
        ),
    ):
        yield


def first_use() -> cuda.Cuda | None:
    """The target that the product finds for the GPU that is plugged in."""
    return cuda.find.__wrapped__(torch.device("cpu"))


@functools.cache
def _target(gpu: nvrtc.Gpu) -> cuda.Cuda:
    target = first_use()
    assert target is not None and target.gpu == gpu
    return target


@contextlib.contextmanager
def running_loops_on(gpu: nvrtc.Gpu) -> Iterator[None]:
    with plugged_in(gpu), emulated_gpu.for_the_cpu(_target(gpu)):
        yield
