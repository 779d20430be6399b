"""Runs a script, and compiles the kernels that a GPU would get for each of its loops on the CPU.

NVRTC and its ptxas need no GPU. A kernel fails if its launch cannot have the registers, the shared
memory or the cluster that it needs. The loops then run as C++, at their usual speed.
"""

import argparse
import re
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import emulated_gpu
import torch

from torch_tensorarray._native import nvrtc
from torch_tensorarray.loops._compiler.ir.instructions import Fault, Kernel
from torch_tensorarray.loops._compiler.ir.values import Buffer
from torch_tensorarray.loops._compiler.targets import cpu, cuda, toolchain
from torch_tensorarray.loops._compiler.targets.cache import cached
from torch_tensorarray.loops._compiler.targets.cuda_launch import Launch

# Each quarter of a multiprocessor has its own registers, which a warp gets 8 for each thread at a
# time.
_QUARTERS, _REGISTERS_IN_A_QUARTER, _WARP, _GRAIN = 4, 16384, 32, 8


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    static_shared_bytes: int


def has_nvrtc() -> bool:
    try:
        return bool(nvrtc.version())
    except RuntimeError:
        return False


def usages(source: str, architecture: int) -> dict[str, Usage]:
    """What ptxas reports of each kernel, by name."""

    def report() -> bytes:
        return nvrtc.compile_source(source, architecture, "--ptxas-options=-v").log.encode()

    log = cached(("ptxas", source, nvrtc.options(architecture), nvrtc.version()), report).decode()
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: Usage(
            int(re.search(r"Used (\d+) registers", text)[1]),
            int(re.search(r"(\d+) bytes spill stores", text)[1]),
            sum(map(int, re.findall(r"(\d+) bytes smem", text))),
        )
        for name, text in zip(parts[::2], parts[1::2])
    }


def check_fits(gpu: nvrtc.Gpu, launch: Launch, usage: Usage) -> None:
    warps_in_a_quarter = -(-launch.threads // (_WARP * _QUARTERS))
    registers = warps_in_a_quarter * _WARP * -(-usage.registers // _GRAIN) * _GRAIN
    assert registers <= _REGISTERS_IN_A_QUARTER, f"too many registers: {usage} for {launch}"
    shared_bytes = launch.shared_bytes + usage.static_shared_bytes
    assert shared_bytes <= gpu.shared_bytes, f"too much shared memory: {usage} for {launch}"
    assert launch.team <= gpu.cluster_blocks, f"too large a cluster: {launch}"


class CompiledForGpu(cuda.Cuda):
    """Its failures are assertions, at which no loop falls back to ATen."""

    def __init__(self, gpu: nvrtc.Gpu) -> None:
        super().__init__(gpu)
        self.seen: list[tuple[Launch, Usage]] = []

    def build(self, source: str, launches: dict[str, Launch], device: torch.device) -> list[Any]:
        try:
            found = usages(source, self.gpu.architecture)
        except RuntimeError as error:
            raise AssertionError(str(error)) from None
        for name, launch in launches.items():
            check_fits(self.gpu, launch, found[name])
            self.seen.append((launch, found[name]))
        return [None] * len(launches)

    def compile(self, kernels: list[Kernel], private: set[Buffer], faults: list[Fault]) -> None:
        super().compile(kernels, private, faults)
        cpu.Cpu(toolchain.instruction_set()).compile(kernels, private, faults)

    def spills(self) -> list[tuple[int, Usage]]:
        return [(launch.threads, usage) for launch, usage in self.seen if usage.spilled_bytes]


class CompiledAndEmulated(emulated_gpu.Emulator):
    """For a test that looks at launches, barriers or device assertions."""

    def build(self, source: str, launches: dict[str, Launch], device: torch.device) -> list[Any]:
        CompiledForGpu(self.gpu).build(source, launches, device)
        return super().build(source, launches, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=emulated_gpu.GPUS, default="H100")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not has_nvrtc():
        parser.error("this needs a CUDA build of torch, which brings NVRTC")
    sys.argv, sys.path[0] = [str(args.script), *args.arguments], str(args.script.parent)
    with emulated_gpu.for_the_cpu(target := CompiledForGpu(emulated_gpu.GPUS[args.gpu])):
        runpy.run_path(str(args.script), run_name="__main__")
    print(
        f"{len(target.seen)} kernels fit the {args.gpu}, and {len(target.spills())} of them spill"
    )


if __name__ == "__main__":
    main()
