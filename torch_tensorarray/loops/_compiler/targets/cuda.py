"""The target that generates CUDA, which NVRTC compiles."""

import functools
import math

import torch

from ...._native import binding, nvrtc
from ..ir.instructions import (
    Algorithm,
    Body,
    DeviceCode,
    Fault,
    HostCode,
    Instruction,
    Kernel,
    Linalg,
    Map,
    Matmul,
)
from ..ir.operators import REGISTER_DTYPES, Op
from ..ir.sizes import is_bounded, most, most_in_a_typical_step, typical
from ..ir.values import Buffer, Type, View
from .cache import cached
from .cuda_check import check_against_aten
from .cuda_launch import FIRST_WITH_CLUSTERS, Launch, find_launch, largest_launch
from .cuda_source import CudaWriter
from .source import Functions
from .target import ProductShape, Target, tried_or_warn

_LARGEST_MATRIX = 8  # For linear algebra, in which one thread takes a whole one.
# One thread takes a whole row too. SELECT is absent: it breaks ties as the CPU's topk does.
_LONGEST_ROWS = {
    Algorithm.RUNNING_SUM: 128,
    Algorithm.RUNNING_PRODUCT: 128,
    Algorithm.SORT: 32,
    Algorithm.SEARCH: 128,
}
_LONGEST_REDUCTION = 2**13  # One warp takes it.
_MOST_ELEMENTS = 2**21  # Threads count in 32 bits, also through a chunk of 1,024 steps.


def _source(lines: list[str]) -> str:
    opening = ['#include "prelude/cuda.cuh"', "namespace tensorarray::prelude {"]
    return "\n".join([*opening, *lines, "}\n"])


def _has_few_elements(view: View) -> bool:
    return is_bounded(view.numel) and typical(view.numel) <= _MOST_ELEMENTS


def _suits_a_thread(linalg: Linalg) -> bool:
    if not linalg.lengths:
        return max(linalg.parameters[:2]) <= _LARGEST_MATRIX
    result, longest = linalg.results[0], _LONGEST_ROWS.get(linalg.algorithm, 0)
    return _has_few_elements(result) and most(result.shape[1]) <= longest


class Cuda(Target):
    chunk_bytes = 2**25
    separates_scalars = True  # It belongs to no row, so one block would have to take all of them.
    is_asynchronous = True

    def __init__(self, gpu: nvrtc.Gpu) -> None:
        self.gpu = gpu

    def takes(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Linalg):
            return _suits_a_thread(instruction)
        assert isinstance(instruction, Map)
        shape = instruction.shape
        # Threads that differ only in their index would race to add at the same place.
        shares_places = any(n != 1 and not s for n, s in zip(shape, instruction.result.strides))
        if instruction.op is Op.SCATTER and instruction.accumulates and shares_places:
            return False
        length = math.prod(shape[dim] for dim in instruction.reduced_dims())
        is_small = _has_few_elements(instruction.result)
        return is_small and most_in_a_typical_step(length) <= _LONGEST_REDUCTION

    def multiplies(self, shape: ProductShape, dtype: torch.dtype, reuses_b: bool) -> bool:
        batch, rows, depth, columns = shape
        result, a, b = (
            View.new(Type((batch, *sizes), torch.float32, torch.device("meta")))
            for sizes in ((rows, columns), (rows, depth), (depth, columns))
        )
        is_float = REGISTER_DTYPES.get(dtype) is torch.float32
        return is_float and self.can_launch([Matmul(result, a, b, None, True)])

    def gains_by_batching(self, instruction: Instruction) -> bool:
        """All does, since each stage that stays makes the recurrence wait."""
        return True

    def can_batch(self, instruction: Instruction) -> bool:
        """The steps of a scatter would race."""
        return not (
            isinstance(instruction, Map)
            and instruction.op is Op.SCATTER
            and instruction.accumulates
        )

    def can_fuse(self, nest: list[Map], map: Map) -> bool:
        """A thread or a warp takes an element of the result, so reductions must agree on those."""
        return len({tuple(m.reduced_dims()) for m in (*nest, map) if m.reduced_dims()}) <= 1

    def can_launch(self, body: Body) -> bool:
        return find_launch(self.gpu, body) is not None

    def split(self, body: Body) -> list[Body]:
        parts: list[Body] = []
        for instruction in body:
            if parts and self.can_launch([*parts[-1], instruction]):
                parts[-1].append(instruction)
            else:
                parts.append([instruction])
        return parts

    def shares(self, buffer: Buffer) -> bool:
        """Blocks do not wait for each other, so one may still use what another is done with."""
        return False

    def compile(self, kernels: list[Kernel], private: set[Buffer], faults: list[Fault]) -> None:
        functions, lines, launches = Functions(), [], {}
        for number, kernel in enumerate(kernels):
            launch, name = find_launch(self.gpu, kernel.body), f"{nvrtc.KERNEL_NAME}{number}"
            assert launch is not None
            lines += CudaWriter(functions, kernel, launch).write(name)
            launches[name] = launch
        source = _source([*functions.lines(), *lines])
        for kernel, code in zip(kernels, self.build(source, launches, kernels[0].device)):
            kernel.code = code

    def build(
        self, source: str, launches: dict[str, Launch], device: torch.device
    ) -> list[DeviceCode | HostCode]:
        """The code of each kernel that the source defines."""
        return list(map(DeviceCode, _load(source, launches, self.gpu, device)))


def _load(
    source: str, launches: dict[str, Launch], gpu: nvrtc.Gpu, device: torch.device
) -> list[binding.LoadedKernel]:
    key = source, nvrtc.options(gpu.architecture), nvrtc.version()
    binary = cached(key, lambda: nvrtc.compile_source(source, gpu.architecture).binary)
    sizes = [
        binding.KernelLaunch(name, launch.blocks, launch.threads, launch.shared_bytes)
        for name, launch in launches.items()
    ]
    return binding.load_kernels(binary, device, sizes)


def _with_its_clusters(gpu: nvrtc.Gpu, device: torch.device) -> nvrtc.Gpu:
    """Their size also depends on how the GPU is partitioned, so only the driver knows it."""
    if gpu.architecture < FIRST_WITH_CLUSTERS:
        return gpu
    source = _source([f'extern "C" __global__ void {nvrtc.KERNEL_NAME}() {{}}'])
    (kernel,) = _load(source, {nvrtc.KERNEL_NAME: largest_launch(gpu)}, gpu, device)
    return gpu._replace(cluster_blocks=max(kernel.largest_cluster(), 1))


def _checked_target(device: torch.device) -> Cuda | None:
    if (gpu := nvrtc.find_gpu(device)) is None:
        return None
    target = Cuda(_with_its_clusters(gpu, device))
    check_against_aten(target, device)
    return target


@functools.cache
def find(device: torch.device) -> Cuda | None:
    if binding.can_load_kernels and binding.is_capturing(device):
        raise RuntimeError(
            f"TensorArray.scan: invalid state: the first rolled loop on {device} checks that GPU's "
            "kernels, which a CUDA graph cannot capture; run the loop once before the capture"
        )
    return tried_or_warn(lambda: _checked_target(device))
