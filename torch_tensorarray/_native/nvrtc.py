"""Compiles CUDA source at run time, with the NVRTC that torch's CUDA wheels bring."""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from . import binding, loader

KERNEL_NAME = "fused_steps"
_BINDINGS = "cuda.bindings.nvrtc"


class Gpu(NamedTuple):
    architecture: int  # 90 for compute capability 9.0.
    multiprocessors: int
    shared_bytes: int  # The most that one block can have.
    cluster_blocks: int = 1  # The most in one thread block cluster.


class Compiled(NamedTuple):
    binary: bytes
    log: str


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(importlib.import_module(_BINDINGS), name)(*arguments)
    except Exception as error:  # The bindings load libnvrtc here. Each version has its own errors.
        raise RuntimeError(f"NVRTC could not be called: {error}") from error
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def find_gpu(device: torch.device) -> Gpu | None:
    """None for a build that loads no kernels. Raises a RuntimeError if NVRTC cannot serve it."""
    if not binding.can_load_kernels:
        return None
    found: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    if architecture not in _call("nvrtcGetSupportedArchs"):
        raise RuntimeError(f"NVRTC does not know the architecture sm_{architecture} of {device}")
    return Gpu(architecture, found.multi_processor_count, found.shared_memory_per_block_optin)


@functools.cache
def version() -> tuple[int, ...]:
    return tuple(_call("nvrtcVersion"))


def options(architecture: int) -> list[str]:
    return [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",  # Each operator rounds its own result, as in the plain loop.
    ]


def _text(program: Any, what: str) -> bytes:
    text = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, text)
    return bytes(text)


def compile_source(source: str, architecture: int, *extra_flags: str) -> Compiled:
    flags = [*options(architecture), *extra_flags, f"--include-path={loader.sources()}"]
    program = _call("nvrtcCreateProgram", source.encode(), b"fused.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return Compiled(_text(program, "CUBIN"), _text(program, "ProgramLog").decode())
    except RuntimeError as error:
        raise RuntimeError(f"{error}:\n{_text(program, 'ProgramLog').decode()}") from None
    finally:
        _call("nvrtcDestroyProgram", program)
