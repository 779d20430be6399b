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


_AVX2 = ("-mavx2", "-mfma", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_INSTRUCTION_SETS = [
    InstructionSet("AVX512", 64, 32, _AVX512),
    InstructionSet("AVX2", 32, 16, _AVX2),
]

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
    baseline = InstructionSet("baseline", 16, 16)
    return next((known for known in _INSTRUCTION_SETS if known.name == chosen), baseline)


def _run(command: list[str], source: str) -> bytes:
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
    compiler = shutil.which(command[0])
    if compiler is None:
        raise CompileError(f"the C++ compiler '{command[0]}' was not found")
    # Asking for its version would take as long as the rest of a cache hit.
    stat = os.stat(compiler)
    machine = platform.machine(), platform.libc_ver()
    key = source, command, os.path.realpath(compiler), stat.st_size, stat.st_mtime, machine
    try:
        binary = cached(key, lambda: _run(command, source))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(binary)
            return binding.KernelLibrary(str(path))
    except (OSError, RuntimeError) as error:
        raise CompileError(str(error)) from None
