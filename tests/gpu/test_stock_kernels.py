"""The kernels of the benchmarks and of torch's cells, as NVRTC and its ptxas compile them."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from compile_for_gpu import CompiledForGpu, Usage, check_fits, usages
from emulated_gpu import GPUS, H100, for_the_cpu
from test_loop_launches import with_cell
from torch import nn

from torch_tensorarray._native import binding, nvrtc
from torch_tensorarray.loops._compiler.targets import cuda, cuda_check
from torch_tensorarray.loops._compiler.targets.cuda_launch import Launch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import against_jax
import library_shapes
import loops
import peers
from measure import check_agreement

pytestmark = pytest.mark.nvrtc

STEPS = 4
APPLICATIONS = against_jax.FOR_A_GPU | against_jax.APPLICATIONS | against_jax.FIELDS


@pytest.fixture(params=["A100", "H100", "B200"])
def target(request):
    with for_the_cpu(target := CompiledForGpu(GPUS[request.param])):
        yield target


@pytest.mark.parametrize("case", loops.CASES["cuda"], ids=lambda case: "{}-{}x{}".format(*case))
def test_the_benchmarks_cells_do_not_spill(target, case):
    name, batch, hidden = case
    workload = loops.WORKLOADS[name]
    dtype = torch.bfloat16 if case == loops.IN_BFLOAT16 else torch.float32
    x, *parameters = (
        torch.zeros(shape, dtype=dtype, requires_grad=True)
        for shape in [(STEPS, batch, hidden), *workload.parameters(hidden)]
    )
    peers.rolled(workload, x, torch.zeros(STEPS, batch).long(), parameters)()
    assert target.seen and not target.spills()


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.LSTMCell, nn.GRUCell])
def test_torchs_cells_do_not_spill(target, kind):
    ys = with_cell(kind(256, 256), torch.randn(STEPS, 64, 256), True)
    (ys[0] if kind is nn.LSTMCell else ys).sum().backward()
    assert target.seen and not target.spills()


@pytest.mark.rotated(3)
@pytest.mark.parametrize("loop", library_shapes.SHAPES)
def test_the_shapes_of_libraries_loops_fit(target, loop):
    check_agreement(library_shapes.plain_and_rolled(loop, 12, "cpu"))
    assert target.seen


@pytest.mark.rotated(12)
@pytest.mark.parametrize("name", APPLICATIONS)
def test_the_benchmarks_applications_fit(target, name):
    against_jax.in_torch(APPLICATIONS[name], torch.device("cpu"), compile=True)()
    assert target.seen


@pytest.mark.parametrize("name", GPUS)
def test_the_check_at_first_use_compiles(name, monkeypatch):
    monkeypatch.setattr(cuda_check._Case, "agrees", lambda *_: True)  # Nothing can launch them.
    cuda_check.check_against_aten(target := CompiledForGpu(GPUS[name]), torch.device("cpu"))
    assert target.seen


def test_a_gpu_is_described_by_properties_that_torch_has(monkeypatch):
    properties = mock.Mock(spec_set=torch._C._CudaDeviceProperties, major=9, minor=0)
    properties.multi_processor_count = H100.multiprocessors
    properties.shared_memory_per_block_optin = H100.shared_bytes
    monkeypatch.setattr(binding, "can_load_kernels", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert nvrtc.find_gpu(torch.device("cuda", 0)) == H100._replace(cluster_blocks=1)


def test_signed_overflow_is_not_folded_away():
    def binary(expression):
        kernel = f'extern "C" __global__ void k(int* x) {{ *x = {expression} < 0; }}'
        return nvrtc.compile_source(cuda._source([kernel]), 90).binary

    assert binary("*x * 1103515245") == binary("*x") != binary("times(*x, 1103515245)")


def test_spills_and_launches_that_do_not_fit_are_noticed():
    source = """
        extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float* x, int count) {
          __shared__ float shared[256];
          float kept[64];
          #pragma unroll
          for (int k = 0; k < 64; ++k) kept[k] = x[k + threadIdx.x];
          for (int turn = 0; turn < count; ++turn) {
            #pragma unroll
            for (int k = 0; k < 64; ++k) kept[k] *= kept[(k + 1) % 64] + shared[turn];
            shared[threadIdx.x] = kept[0];
            __syncthreads();
          }
          #pragma unroll
          for (int k = 0; k < 64; ++k) x[k] = kept[k];
        }
    """
    usage = usages(source, 90)["crowded"]
    assert usage.spilled_bytes > 0 and usage.static_shared_bytes == 1024
    for launch, used, phrase in [
        (Launch(1, 1, 1, 512, {}), Usage(129, 0, 0), "registers"),
        (Launch(1, 1, 1, 32, {}, H100.shared_bytes), usage, "shared memory"),
        (Launch(16, 1, 16, 32, {}), usage, "cluster"),
    ]:
        with pytest.raises(AssertionError, match=phrase):
            check_fits(H100, launch, used)
    with pytest.raises(RuntimeError, match=r"(?s)nvrtcCompileProgram failed.*undeclared"):
        usages("__global__ void k() { undeclared(); }", 90)
