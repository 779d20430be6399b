"""A target that generates CUDA as for a GPU, and runs it on the CPU's tensors.

That checks the kernels' arithmetic, indices and barriers. `cuda_stand_in` adds loading and
launching. Neither says anything of a real GPU's order of memory accesses, or of speed.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from torch_tensorarray._native import binding, loader, nvrtc, recipe
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.ir.instructions import HostCode
from torch_tensorarray.loops._compiler.targets import cuda
from torch_tensorarray.loops._compiler.targets.cache import cached

GPUS = {
    "T4": nvrtc.Gpu(75, 40, 64 * 1024),
    "A100": nvrtc.Gpu(80, 108, 163 * 1024),
    "L4": nvrtc.Gpu(89, 58, 99 * 1024),
    "H100": nvrtc.Gpu(90, 132, 227 * 1024, 8),
    "H100-slice": nvrtc.Gpu(90, 16, 227 * 1024, 2),  # A partition that has only small clusters.
    "B200": nvrtc.Gpu(100, 148, 227 * 1024, 8),
}
H100 = GPUS["H100"]
HERE = Path(__file__).parent
# Nothing here defines what NVRTC leaves undefined, as -fwrapv and -fno-strict-aliasing would.
_FLAGS = "-std=c++17 -Og -w -ffp-contract=off -fstrict-aliasing".split()
_FLAGS += os.environ.get("EMULATED_GPU_FLAGS", "").split()
_KERNEL = re.compile(
    r"__global__ void (?:__cluster_dims__\((\d+), 1, 1\) )?"
    r"(?:__launch_bounds__\((\d+)(?:, 1)?\)\s)?(\w+)"
)


def _shared_library(source, flags):
    # A preloaded sanitizer is meant for this process.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        command = [*recipe.compiler_command(), *flags, f"-I{HERE}", f"-I{loader.sources()}"]
        command += ["-shared", "-fPIC", "-o", path, "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, env=env, check=True)
        return path.read_bytes()


def _loaded(binary, load):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        return load(file.name)


@functools.cache
def compiler_version():
    """For the cache of kernels, which does not know of this folder."""
    files = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    return recipe.compiler_command(), _FLAGS, hashlib.sha256(files).hexdigest()


@functools.cache
def scheduler():
    if hasattr(process := ctypes.CDLL(None), "launches_so_far"):
        return process
    source = '#include "scheduler.cpp"'
    binary = cached(compiler_version(), lambda: _shared_library(source, ["-std=c++20", "-O1"]))
    return _loaded(binary, lambda path: ctypes.CDLL(path, ctypes.RTLD_GLOBAL))


def compile_for_the_cpu(source):
    """Adds `describe_NAME` for each kernel, with the attributes that the source gives it."""
    lines = ['#include "builtins.h"']
    for team, threads, name in _KERNEL.findall(source):
        lines.append(f'extern "C" emulator::Function describe_{name}();')
        own = f"tensorarray::prelude::{name}, {team or 1}, {threads or 1024}"
        source += f"emulator::Function describe_{name}() {{ return emulator::describe({own}); }}\n"
    return _shared_library("\n".join([*lines, source]), _FLAGS)


class Emulator(cuda.Cuda):
    """Its kernels are host code to the library, so it works in any process."""

    def build(self, source, launches, device):
        scheduler()
        for name, launch in launches.items():
            grid = f"{{{launch.blocks}, {launch.threads}, {launch.shared_bytes}}}"
            source += (
                f'extern "C" void run_{name}(const int64_t* words) '
                f"{{ emulator::run_on_words(describe_{name}(), words, {grid}); }}\n"
            )
        binary = cached((source, compiler_version()), lambda: compile_for_the_cpu(source))
        library = _loaded(binary, binding.KernelLibrary)
        return [HostCode(library, f"run_{name}") for name in launches]


@contextlib.contextmanager
def finding_for_the_cpu(find):
    torch.compiler.reset()  # A trace keeps its plans, whatever their target.
    try:
        with mock.patch.dict(targets.FINDERS, cpu=find):
            yield
    finally:
        torch.compiler.reset()


def for_the_cpu(target):
    """Loops on the CPU's tensors are compiled for that target, or for none."""
    return finding_for_the_cpu(lambda device: target)
