import os

import cuda_stand_in
import emulated_gpu
import pytest
import torch
from compile_for_gpu import CompiledAndEmulated, CompiledForGpu, has_nvrtc
from loop_helpers import in_a_graph, rolled
from modes import MODES
from rotation import seed_of_this_commit, waiting_for_their_turn

SEED = seed_of_this_commit()


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail the CUDA tests if there is no GPU"
    )
    parser.addoption(
        "--all-cases", action="store_true", help="also run the cases whose turn it is not"
    )
    parser.addoption(
        "--emulate-gpu", action="store_true", help="plan the CPU cases' loops as for a GPU"
    )
    parser.addoption(
        "--compile-for-gpu", action="store_true", help="the same, and compile them with NVRTC"
    )
    parser.addoption("--gpu", default="H100", help="which of emulated_gpu.GPUS those two take")
    parser.addoption("--install", action="store_true", help="also test real installations")
    parser.addoption("--cases", help="a recording to replay in place of the checked-in one")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "stand_in: needs the stand-in for CUDA's runtime")
    config.addinivalue_line("markers", "nvrtc: needs a CUDA build of torch, and no GPU")
    config.addinivalue_line("markers", "uniform: runs on the cases with one element shape")
    config.addinivalue_line("markers", "slow: compiles, or starts processes; not a core test")
    config.addinivalue_line("markers", "rotated(n): each case runs at one commit in n")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if config.option.gpu not in emulated_gpu.GPUS:
        raise pytest.UsageError(f"--gpu takes one of {', '.join(emulated_gpu.GPUS)}")
    if config.option.compile_for_gpu and not has_nvrtc():
        raise pytest.UsageError("--compile-for-gpu needs a CUDA build of torch, which brings NVRTC")
    if cuda_stand_in.IS_LOADED:
        os.environ.pop("LD_PRELOAD")  # It is meant for this process, and not for its compilers.


def _is_wanted(item, options):
    """When the CPU plays a GPU, only a test that is meant for any device can pass."""
    device = getattr(item, "callspec", None) and item.callspec.params.get("device")
    if cuda_stand_in.IS_LOADED:
        return device in ("cpu", "emulated") or item.get_closest_marker("stand_in")
    if options.compile_for_gpu:
        return device in ("cpu", "emulated") or item.get_closest_marker("nvrtc")
    return not item.get_closest_marker("stand_in") and not item.get_closest_marker("nvrtc")


@pytest.hookimpl(tryfirst=True)  # Before -k and -m, which must not change whose turn it is.
def pytest_collection_modifyitems(config, items):
    waiting = dict.fromkeys(item for item in items if not _is_wanted(item, config.option))
    if not (config.getoption("--all-cases") or any("::" in argument for argument in config.args)):
        waiting |= dict.fromkeys(waiting_for_their_turn(items, SEED))
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]


def pytest_terminal_summary(terminalreporter):
    torch_version = torch.__version__.partition("+")[0]
    terminalreporter.line(f"To repeat this run: make test SEED={SEED} TORCH=torch=={torch_version}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if item.config.getoption("--require-cuda"):
            pytest.fail("--require-cuda was given, and there is no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def leaves_torch_as_it_was():
    yield
    assert torch._C._autograd._saved_tensors_hooks_is_enabled()
    assert torch._C._functorch.maybe_current_level() is None
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """A test may also ask for "emulated": CPU tensors, whose loops run as on a GPU."""
    options = request.config.option
    emulates_all = request.param == "cpu" and (options.emulate_gpu or options.compile_for_gpu)
    if request.param == "cuda":  # By default, the plain loop's convolutions would be in TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.empty(0, device="cuda").device
        return
    if request.param != "emulated" and not emulates_all:
        yield torch.device("cpu")
        return
    gpu = emulated_gpu.GPUS[options.gpu]
    kind = emulated_gpu.Emulator
    if options.compile_for_gpu:
        kind = CompiledForGpu if request.param == "cpu" else CompiledAndEmulated
    with (
        cuda_stand_in.running_loops_on(gpu)
        if cuda_stand_in.IS_LOADED
        else emulated_gpu.for_the_cpu(kind(gpu))
    ):
        yield torch.device("cpu")


@pytest.fixture(params=list(MODES))
def mode(request):
    """Turns a function into its form in each mode."""
    return MODES[request.param]


@pytest.fixture(params=[False, True], ids=["slots", "block"])
def contiguous(request):
    return request.param


@pytest.fixture(params=[rolled, pytest.param(in_a_graph, marks=pytest.mark.slow)])
def roll(request):
    """Turns a function that takes `compile` into each kind of rolled loop."""
    return request.param


@pytest.fixture
def random(device):
    return lambda *shape: (0.5 * torch.randn(shape, device=device)).requires_grad_()


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def traces(monkeypatch):
    """The steps that have been planned."""
    from torch_tensorarray.loops._compiler.autodiff import joint

    seen, trace = [], joint.trace
    monkeypatch.setattr(joint, "trace", lambda *arguments: seen.append(1) or trace(*arguments))
    return seen


@pytest.fixture
def programs(monkeypatch):
    """The passes that have been run."""
    from torch_tensorarray.loops._compiler import Plan

    seen, program = [], Plan.program
    monkeypatch.setattr(Plan, "program", lambda *given: seen.append(program(*given)) or seen[-1])
    return seen
