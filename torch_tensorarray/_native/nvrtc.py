"""Compiles CUDA source at run time, with the NVRTC that torch's CUDA wheels bring."""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch

from . import binding, loader

KERNEL_NAME = "fused_steps"


class Gpu(NamedTuple):
    architecture: int  # 90 for compute capability 9.0.
    multiprocessors: int
    shared_bytes: int  # The most that one block can have.


def _call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status:
        raise RuntimeError(f"TensorArray.scan: {name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def find_gpu(device: torch.device) -> Gpu | None:
    """None unless kernels can be compiled and loaded for `device`."""
    if device.type != "cuda" or not binding.can_load_kernels:
        return None
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return None  # A torch built from source need not have it.
    found: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * found.major + found.minor
    if architecture not in _call("nvrtcGetSupportedArchs"):
        return None
    return Gpu(architecture, found.multi_processor_count, found.shared_memory_per_block_optin)


@functools.cache
def version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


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


def compile_source(source: str, architecture: int) -> bytes:
    flags = [*options(architecture), f"--include-path={loader.sources()}"]
    program = _call("nvrtcCreateProgram", source.encode(), b"fused.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return _text(program, "CUBIN")
    except RuntimeError as error:
        raise RuntimeError(f"{error}:\n{_text(program, 'ProgramLog').decode()}") from None
    finally:
        _call("nvrtcDestroyProgram", program)
