"""A target that generates CUDA as for an H100, and runs it on the CPU's tensors.

That checks the kernels' arithmetic, indices and barriers. It says nothing of loading and launching,
a real GPU's order of memory accesses, or speed.
"""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from torch_tensorarray._native import nvrtc, recipe
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.ir.instructions import HostCode
from torch_tensorarray.loops._compiler.targets import cuda, toolchain

H100 = nvrtc.Gpu(90, 132, 232448)
HERE = Path(__file__).parent


@functools.cache
def scheduler():
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-o", f"{folder}/scheduler.so"]
        subprocess.run([*recipe.compiler_command(), *options, HERE / "scheduler.cpp"], check=True)
        return ctypes.CDLL(f"{folder}/scheduler.so", ctypes.RTLD_GLOBAL)


class Emulator(cuda.Cuda):
    def build(self, source, launches, device):
        scheduler()
        # The cache of kernels does not know of our headers.
        headers = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.h"))))
        lines = [f'#include "builtins.h"  // {headers.hexdigest()}', source]
        for name, launch in launches.items():
            kernel = f"[](const int64_t* w) {{ call_with_words(tensorarray::prelude::{name}, w); }}"
            sizes = f"{launch.blocks}, {launch.team}, {launch.threads}, {launch.shared_bytes}"
            lines.append(
                f'extern "C" void run_{name}(const int64_t* words) '
                f"{{ emulator::launch({kernel}, words, {sizes}); }}"
            )
        library = toolchain.load("\n".join(lines), [*toolchain.FLAGS, "-Og", f"-I{HERE}"])
        return [HostCode(library, f"run_{name}") for name in launches]


@contextlib.contextmanager
def for_the_cpu(target):
    """Loops on the CPU's tensors are compiled for that target, or for none."""
    torch.compiler.reset()  # A trace keeps its plans, whatever their target.
    try:
        with mock.patch.dict(targets.FINDERS, cpu=lambda device: target):
            yield
    finally:
        torch.compiler.reset()
