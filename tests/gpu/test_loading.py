"""Finding a GPU's target, and loading, launching and unloading its kernels."""

import functools
import gc

import cuda_stand_in
import emulated_gpu
import pytest
import torch
from cuda_stand_in import first_use, plugged_in, setting, state
from emulated_gpu import GPUS, H100
from loop_helpers import assert_like_plain, left_to_aten, rnn, rolled
from modes import compiled
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from torch_tensorarray import scan
from torch_tensorarray._native import binding
from torch_tensorarray.loops._compiler.ir.instructions import Kernel, walk
from torch_tensorarray.loops._compiler.targets import cuda, cuda_launch
from torch_tensorarray.loops._compiler.targets.cuda_launch import Launch

pytestmark = pytest.mark.stand_in

CPU = torch.device("cpu")


def assert_an_rnn_agrees(width):
    x, w = torch.randn(2, 3, width), torch.randn(width, width) / width**0.5
    assert_like_plain(rolled, rnn, x, w, rtol=1e-3, atol=1e-3)


def empty_kernels(launch, attributes="", count=1):
    names = [f"kernel{n}" for n in range(count)]
    lines = [f'extern "C" __global__ void {attributes}{name}() {{}}' for name in names]
    codes = cuda.Cuda(H100).build(cuda._source(lines), dict.fromkeys(names, launch), CPU)
    return binding.Program([], 0, 0, [binding.device_kernel(*code, [], []) for code in codes])


@pytest.mark.parametrize(
    ("name", "width", "team"),
    [
        ("T4", 100, 1),
        ("L4", 140, 1),
        ("A100", 190, 1),
        ("H100-slice", 190, 2),
        ("H100", 190, 8),
        ("B200", 190, 8),
    ],
)
def test_each_gpu_gets_launches_that_it_takes(name, width, team, programs):
    with cuda_stand_in.running_loops_on(GPUS[name]):
        assert_an_rnn_agrees(width)
    kernels = [i for i in walk(programs[0].body) if isinstance(i, Kernel)]
    launches = [cuda_launch.find_launch(GPUS[name], kernel.body) for kernel in kernels]
    assert [launch.team for launch in launches if launch.shares] == [team]


@pytest.mark.parametrize(
    ("limits", "phrase"),
    [
        ({"cluster_blocks": 4}, "needs a cluster of 8 blocks"),
        ({"threads": 32}, "room for 32"),
        ({"shared_bytes": 1024}, "too much shared memory"),
        ({"has_code": False}, "no kernel image"),
    ],
)
def test_what_a_launch_would_fail_at_shows_while_loading(limits, phrase):
    attributes = "__cluster_dims__(8, 1, 1) __launch_bounds__(64) "
    with plugged_in(H100):
        empty_kernels(launch := Launch(8, 1, 8, 64, {}, 2048), attributes).run([], [])
        with setting(**limits), pytest.raises(RuntimeError, match=phrase):
            empty_kernels(launch, attributes)
    assert not cuda_stand_in.process.has_pending_error()


@pytest.mark.parametrize(
    ("launch", "attributes", "phrase"),
    [
        (Launch(0, 1, 1, 32, {}), "", "invalid grid size"),
        (Launch(2**31, 1, 1, 32, {}), "", "invalid grid size"),
        (Launch(3, 1, 1, 32, {}), "__cluster_dims__(2, 1, 1) ", "whole clusters"),
        (Launch(1, 1, 1, 0, {}), "", "invalid block size"),
    ],
)
def test_the_stand_in_refuses_what_a_gpu_would(launch, attributes, phrase):
    with plugged_in(H100), pytest.raises(RuntimeError, match=phrase):
        empty_kernels(launch, attributes).run([], [])


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_library_is_loaded_once_and_unloaded_when_nothing_can_run_it(is_captured):
    one_thread = Launch(1, 1, 1, 1, {})
    gc.collect()
    with plugged_in(H100):
        loads = state.loads
        program = empty_kernels(one_thread, count=3)
        assert state.loads == loads + 1
        unloads = state.unloads
        with setting(is_capturing=is_captured):
            program.run([], [])
        del program
        with setting(is_capturing=True):
            kept = [empty_kernels(one_thread)]
        assert state.unloads == unloads
        kept.append(empty_kernels(one_thread))
        assert state.unloads == unloads + (not is_captured)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_constant_outlasts_its_program_where_a_stream_or_a_graph_may_read_it(is_captured):
    constant, sizes = torch.ones(3), [binding.Size(3, [])]
    buffer = binding.Buffer(
        binding.Origin.TEMPORARY, sizes, torch.float32, constant.device, constant
    )
    memory, recorded = StorageWeakRef(constant.untyped_storage()), state.recorded_tensors
    with plugged_in(H100), setting(stream=2, is_capturing=is_captured):
        binding.Program([buffer], 0, 0, []).run([], [])
    del buffer, constant
    assert state.recorded_tensors == recorded + 1 and memory.expired() != is_captured


def test_a_full_gpu_is_tried_again(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    with plugged_in(H100):
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(binding, "copied_to", fail)
            first_use()
        assert first_use() is not None


@pytest.mark.parametrize("stream", [0, 2])
def test_a_loop_runs_on_the_current_stream(stream):
    with cuda_stand_in.running_loops_on(H100), setting(stream=stream):
        assert_an_rnn_agrees(8)


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("wait_for_team();", "", "a recurrence of width 133"),
        ("combine_in_warp(", "[](auto total, auto) { return total; }(", "a recurrence of width 19"),
        ("= erf(", "= tanh(", "the elementary functions"),
        ("= times(", "= plus(", "integers.*complex numbers"),
        ("matrix * 9", "matrix * 0", "linear algebra"),
        ("sort<0>", "sort<1>", "sorting"),
    ],
)
def test_a_wrong_kernel_is_found_at_first_use(monkeypatch, right, wrong, kind):
    if "thread" in "".join(emulated_gpu.compiler_version()[1]):
        pytest.skip("the sanitizer would end the process at the planted race")
    source = cuda._source
    monkeypatch.setattr(cuda, "_source", lambda lines: source(lines).replace(right, wrong))
    with plugged_in(H100), pytest.warns(UserWarning, match=f"disagrees with ATen.*{kind}") as seen:
        assert first_use() is None
    assert len(seen) == 1


def test_code_that_loads_only_lazily_is_found_at_first_use():
    with plugged_in(GPUS["A100"]), setting(has_code=False):
        with pytest.warns(UserWarning, match="call ATen.*no kernel image"):
            assert first_use() is None


def test_the_first_use_draws_no_numbers_and_ignores_the_defaults():
    before = torch.get_rng_state()
    with plugged_in(H100), torch.autocast("cpu"), torch.device("meta"):
        assert first_use().gpu == H100
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("mode", [torch.inference_mode(), torch.func.vmap, compiled])
def test_the_first_use_may_come_within_a_mode(mode, programs):
    def loop(xs, compile):
        return scan(lambda h, x: (h.sin() + x, h), xs[0], xs, compile=compile)[0]

    xs, find = torch.randn(3, 4, 5), functools.cache(cuda.find.__wrapped__)
    with plugged_in(GPUS["A100"]), emulated_gpu.finding_for_the_cpu(find):
        got, wanted = (mode(functools.partial(loop, compile=c))(xs) for c in (True, False))
    assert_close(got, wanted)
    assert find.cache_info().hits and not left_to_aten(programs)


def test_the_first_use_cannot_be_captured():
    with plugged_in(H100), setting(is_capturing=True):
        with pytest.raises(RuntimeError, match="run the loop once before the capture"):
            first_use()
