"""Compiles and loads generated C++, with the compiler that builds the library."""

import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from ...._native import binding, loader, recipe
from .cache import cached


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    registers: int
    flags: tuple[str, ...] = ()
    test: str = ""  # For the preprocessor: whether the compiler has been given it.


_AVX2 = ("-mavx2", "-mfma", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTION_SETS = [
    InstructionSet("AVX512", 64, 32, _AVX512, "defined(__AVX512BW__) && defined(__AVX512VL__)"),
    InstructionSet("AVX2", 32, 16, _AVX2, "defined(__AVX2__)"),
]
BASELINE = InstructionSet("baseline", 16, 16)

FLAGS = [
    "-std=c++17",
    "-O2",
    "-fno-tree-vectorize",  # The source has its own vectors, so this would only take time.
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-fwrapv",  # Integers wrap around, as ATen's do.
    "-ffp-contract=off",  # Each operator rounds its own result, as in the plain loop.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
]


class CompileError(RuntimeError):
    """Generated source did not become a library that loads."""


@functools.cache
def instruction_set() -> InstructionSet:
    """What ATen has chosen. The flags name it, so no machine finds another's code in the cache."""
    chosen = torch.backends.cpu.get_cpu_capability()
    return next((known for known in INSTRUCTION_SETS if known.name == chosen), BASELINE)


def _run(command: list[str], source: str) -> bytes:
    if shutil.which(command[0]) is None:
        raise CompileError(f"the C++ compiler '{command[0]}' was not found")
    # A preloaded sanitizer is meant for this process, and would slow the compiler down.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.so")
        paths = ["-I", str(loader.sources()), "-o", str(output)]
        run = subprocess.run(
            [*command, *paths, "-x", "c++", "-"],
            input=source,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if run.returncode:
            raise CompileError(f"{command[0]} failed:\n{run.stderr[:3000]}")
        return output.read_bytes()


def load(source: str, flags: list[str]) -> binding.KernelLibrary:
    command = [*recipe.compiler_command(), *flags]
    # Any compiler's code serves, so that a machine without one can use a cache that it was given.
    key = source, command, platform.machine(), platform.libc_ver()
    try:
        binary = cached(key, lambda: _run(command, source))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(binary)
            return binding.KernelLibrary(str(path))
    except (OSError, RuntimeError) as error:
        raise CompileError(str(error)) from None
