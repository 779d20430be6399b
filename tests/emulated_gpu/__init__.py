"""Plans loops on CPU tensors as for an H100, and runs the generated kernels' source on the CPU.

That checks their arithmetic, indices and barriers. It says nothing of loading and launching, CUDA
graphs, a real GPU's order of memory accesses, or speed.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from torch_tensorarray._native import binding, loader, nvrtc
from torch_tensorarray.loops._planning import Type
from torch_tensorarray.loops._running import passes

H100 = nvrtc.Gpu(90, 132, 232448)
CPU, STAND_IN = torch.device("cpu"), torch.device("meta")  # To the planner, any other is a GPU.

launches = []  # The name of each kernel that was launched.
_kernels = []
_lock = threading.Lock()


@functools.cache
def _library(source, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Og", "-shared", "-fPIC"]
        command += ["-I", Path(__file__).parent, "-I", loader.sources(), "-o", f"{folder}/a.so"]
        subprocess.run([*command, "-x", "c++", "-"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/a.so", mode)


def _run(source, words, *sizes):
    launch = _library('#include "scheduler.cpp"', ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_char_p
    source = source.replace(
        "extern __shared__ __align__(16) float shared[];", "float* shared = emulator::self->shared;"
    )
    entry = f"void entry(const int64_t* words) {{ call_with_words({nvrtc.KERNEL_NAME}, words); }}"
    kernel = _library(f'#include "builtins.h"\n{source}extern "C" {entry}').entry
    if failure := launch(kernel, (ctypes.c_int64 * len(words))(*words), *sizes):
        raise RuntimeError(f"device-side assertion: {failure.decode()}")


@torch.library.custom_op("emulated_gpu::launch", mutates_args=())
def _launch(number: int, steps: torch.Tensor, operands: list[torch.Tensor]) -> None:
    """As BoundLaunch in csrc/loop/program.cpp, but the operands are already at the first step."""
    source, blocks, threads, shared_bytes, has_independent_steps = _kernels[number]
    words = [0, len(steps)]
    for n, operand in enumerate(operands):
        words += [operand.data_ptr(), *[len(operand)] * (f"int64_t p{n}_size" in source)]
    team = int(found[1]) if (found := re.search(r"__cluster_dims__\((\d+)", source)) else 1
    layers = len(steps) if has_independent_steps else 1
    launches.append(nvrtc.KERNEL_NAME)
    with _lock:  # The scheduler's state is global.
        _run(source, words, blocks, layers, team, threads, shared_bytes)


class _Program(binding.Program):
    def add_phase(self, per_step):
        super().add_phase(per_step)
        self.steps = binding.Operand(0, 0, 0, [1], [0], -1 if per_step else 0, False)

    def add_generated_kernel(
        self, source, name, device, blocks, threads, shared_bytes, operands, has_independent_steps
    ):
        _kernels.append((source, blocks, threads, shared_bytes, has_independent_steps))
        inputs = [(torch.empty(0), operand) for operand in [self.steps, *operands]]
        steps, *tensors = (tensor for tensor, _ in inputs)
        arguments = len(_kernels) - 1, steps, tensors
        self.add_operator("emulated_gpu::launch", "", arguments, {}, inputs, [])


def install(monkeypatch):
    of, empty = Type.of, Type.empty
    monkeypatch.setattr(Type, "of", lambda *a, **k: of(*a, **k)._replace(device=STAND_IN))
    monkeypatch.setattr(Type, "empty", lambda type, *n: empty(type._replace(device=CPU), *n))
    monkeypatch.setattr(nvrtc, "find_gpu", lambda device: H100 if device == STAND_IN else None)
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, architecture: source)
    monkeypatch.setattr(binding, "Program", _Program)
    monkeypatch.setattr(passes, "_generator", lambda device: torch.default_generator)
