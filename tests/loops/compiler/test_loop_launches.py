"""How rolled loops run on a GPU: generated kernels, their launches, and the waits between."""

import functools
import textwrap
from dataclasses import replace

import emulated_gpu
import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, left_to_aten, rnn, rolled
from modes import device_assertion
from plain_loops import events_at_other_times
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import TensorArray, roll, scan, while_loop
from torch_tensorarray._native import nvrtc
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.ir.instructions import Kernel, Loop, Matmul, While, walk
from torch_tensorarray.loops._compiler.ir.values import Type, View
from torch_tensorarray.loops._compiler.lower.aten import is_pointwise
from torch_tensorarray.loops._compiler.targets import cuda, cuda_launch

TOLERANCES = {"rtol": 1e-3, "atol": 1e-3}
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


def leaf(*shape, device, scale=0.5):
    return (scale * torch.randn(shape, device=device)).requires_grad_()


def weights(rows, columns, device):
    return leaf(rows, columns, device=device, scale=0.7 / rows**0.5)


def count_launches(run, device):
    """Of a second call. The emulator sees only the generated kernels."""
    run()
    if device.type != "cuda":
        before = emulated_gpu.scheduler().launches_so_far()
        run()
        return emulated_gpu.scheduler().launches_so_far() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def two_layers(x, up, down, compile):
    def step(h, x):
        wide = F.layer_norm(h @ up, up.shape[1:], eps=0.1).tanh()
        return (x + wide @ down).tanh(), wide.softmax(1)

    return scan(step, x[0].tanh(), x, compile=compile)


@pytest.mark.parametrize(
    ("batch", "narrow", "wide"),
    [
        (1, 1, 2),
        (3, 5, 7),
        (1, 130, 131),  # A team, of which one block has a row.
        (13, 37, 301),  # Its last blocks have fewer rows and columns.
        (301, 70, 150),  # Several rows for each block.
        (1500, 3, 9),
        (9000, 2, 3),  # Too many rows for our matmul.
        (9, 256, 1024),  # Too many weights for one launch.
        (2, 3, 4100),  # Too wide for a block.
    ],
)
@pytest.mark.rotated(6)
def test_matmuls_and_reductions_of_any_size(device, batch, narrow, wide):
    x = leaf(3, batch, narrow, device=device)
    up, down = weights(narrow, wide, device), weights(wide, narrow, device)
    assert_like_plain(rolled, two_layers, x, up, down, **TOLERANCES)


@on(EMULATED)
def test_a_teams_matmuls_and_reductions_without_a_gpu(device):
    test_matmuls_and_reductions_of_any_size(device, 13, 37, 301)


@on(EMULATED)
@pytest.mark.parametrize(("barrier", "width"), [("__syncthreads", 70), ("wait_for_team", 140)])
def test_the_emulator_notices_a_missing_barrier(device, monkeypatch, barrier, width):
    if barrier == "wait_for_team" and targets.find(device).gpu.cluster_blocks == 1:
        pytest.skip("this GPU has no clusters")
    x, (up, down) = torch.randn(3, 9, width), torch.randn(2, width, width) / width**0.5
    source = cuda._source
    monkeypatch.setattr(cuda, "_source", lambda lines: source(lines).replace(f"{barrier}()", ""))
    with pytest.raises(AssertionError, match="not close"):
        assert_like_plain(rolled, two_layers, x, up, down, **TOLERANCES)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h, w: h[:1] + h @ w,
        lambda h, w: h.t() @ w,
        lambda h, w: w @ h,
        lambda h, w: h @ h / 9,
        lambda h, w: torch.cat([h[5:], h[:5]]) @ w,
        lambda h, w: torch.cat([h[:, 5:], h[:, :5]], 1) * w,
        lambda h, w: (h.view(-1, 2) * w[0, :2]).view_as(h),
    ],
)
def test_steps_that_move_data_between_rows_or_columns(device, mix):
    def loop(x, w, compile):
        return scan(lambda h, x: ((x + mix(h, w)).tanh(), h), x[0], x, compile=compile)

    x, w = leaf(4, 132, 132, device=device), weights(132, 132, device)
    assert_like_plain(rolled, loop, x, w, **TOLERANCES)


def test_weights_that_change_at_each_step(device):
    def loop(h, w, compile):
        return scan(lambda h, w: ((h @ w).tanh(), h), h, w, compile=compile)

    w = leaf(4, 140, 140, device=device, scale=0.1)
    assert_like_plain(rolled, loop, leaf(11, 140, device=device), w, **TOLERANCES)


def with_cell(cell, x, compile):
    def step(state, x):
        state = cell(x, state)
        return state, state

    h = x.new_zeros(x.shape[1], cell.hidden_size)
    return scan(step, (h, h) if isinstance(cell, nn.LSTMCell) else h, x, compile=compile)[1]


@on(CUDA, EMULATED)
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.LSTMCell, nn.GRUCell])
@pytest.mark.rotated(6)
def test_torchs_cells_take_no_launch_for_each_step(device, kind):
    cell, x = kind(20, 48, device=device), leaf(300, 2, 20, device=device)
    loop = functools.partial(with_cell, cell)
    assert_like_plain(rolled, loop, x, parameters=cell.parameters(), **TOLERANCES)
    assert 0 < count_launches(lambda: loop(x, True)[0].sum().backward(), device) < 100


def masked(x, w, mask, time, compile):
    def step(h, inputs):
        x, mask, time = inputs
        new = torch.tanh(x + h @ w) * (time * 0.1).cos()
        h = mask[:, None] * new + (1 - mask)[:, None] * h
        return h, (h, h[0].exp())

    return scan(step, x[0], (x, mask, time), compile=compile)[1]


def masked_arguments(steps, device):
    mask, time = torch.rand(steps, 4, device=device).round(), torch.randn(steps, device=device)
    return leaf(steps, 4, 8, device=device), weights(8, 8, device), mask, time


def test_inputs_and_outputs_with_other_rows(device):
    assert_like_plain(rolled, masked, *masked_arguments(5, device), **TOLERANCES)


@on(CUDA, EMULATED)
def test_other_rows_take_no_launch_for_each_step(device):
    arguments = masked_arguments(300, device)
    assert 0 < count_launches(lambda: masked(*arguments, True)[0].sum().backward(), device) < 100


def with_scalars(x, w, compile):
    def step(carry, x):
        t, time, h, total = carry
        h = torch.tanh(x + (h @ w) * (time * t).cos())
        return (t + 1, time + w[0, 0], h, total * 0.9 + h.sum()), h

    zero = x.new_zeros(())
    return scan(step, (zero.long(), zero, x[0], zero), x / 100, compile=compile)


@on(CUDA, EMULATED)
def test_a_counter_and_a_total_in_the_carry_leave_the_rows_apart(device, programs):
    x, w = leaf(5, 70, 8, device=device), weights(8, 8, device)
    assert_like_plain(rolled, with_scalars, x, w, **TOLERANCES)
    for program in programs:
        kernels = [i for i in walk(program.body) if isinstance(i, Kernel)]
        recurrences = [
            kernel
            for kernel in kernels
            for loop in walk(kernel.body)
            if isinstance(loop, Loop) and any(isinstance(i, Matmul) for i in loop.body)
        ]
        assert [cuda_launch.find_launch(emulated_gpu.H100, k.body).rows for k in recurrences] == [
            70
        ]


@on(CUDA, EMULATED)
def test_a_state_with_few_but_wide_rows_is_one_kernel(device):
    def loop(x, compile):
        return scan(lambda h, x: (h.tanh() * x[..., None] + 1, None), start, x, compile=compile)[0]

    start, x = torch.randn(2, 600, 16, device=device), torch.randn(30, 2, 600, device=device)
    assert_like_plain(rolled, loop, x, **TOLERANCES)
    assert count_launches(lambda: loop(x, True), device) < 10


@on(CUDA, EMULATED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["one kernel", "cuBLAS"])
def test_a_while_loop_waits_once_for_a_chunk_of_steps(device, dtype, programs):
    def loop(h, w, limit, compile):
        def body(carry):
            t, h, seen = carry
            return t + 1, (h @ w).tanh(), seen.write(t, h)

        init = limit * 0, h, TensorArray(size=int(limit), contiguous=True)
        return while_loop(lambda carry: carry[0] < limit, body, init, compile=compile)

    h, w = leaf(3, 12, device=device).to(dtype), weights(12, 12, device).to(dtype)
    for steps in (1, 8, 11):  # One step more would write out of range.
        assert_like_plain(rolled, loop, h, w, torch.tensor(steps, device=device), **TOLERANCES)
    (waiting,) = (i for i in walk(programs[0].body) if isinstance(i, While))
    (chunk,) = (i for i in walk(waiting.body) if isinstance(i, Loop))
    assert chunk.total >= 8 and ("mm" in left_to_aten(programs[:1])) == (dtype is torch.float64)


def test_an_out_overload_is_as_pointwise_as_its_functional_form():
    aten = torch.ops.aten
    assert all(map(is_pointwise, [aten.where.self_out, aten.gelu.out, aten.max.out]))
    assert not any(map(is_pointwise, [aten.max.dim, aten.max.default, aten.mm.out]))


def by_parents(x, w, parents, compile):
    def step(states, inputs):
        t, parent, row = inputs
        h = torch.tanh(row + states.read_rows(parent) @ w)
        return states.write_rows(t.expand(len(h)), h, h.sum(1) > -1), None

    states = TensorArray(size=len(x), contiguous=True).write(0, x[0])
    slots = torch.arange(1, len(x), device=x.device)
    return scan(step, states, (slots, parents[1:], x[1:]), compile=compile)[0].stack()


@on("cpu", CUDA, EMULATED)
def test_an_array_beside_a_teams_matmul(device):
    x, w = leaf(7, 11, 140, device=device), weights(140, 140, device)
    parents = (torch.rand(7, 11) * torch.arange(7)[:, None]).long().to(device)
    assert_like_plain(rolled, by_parents, x, w, parents, **TOLERANCES)


@on(CUDA, EMULATED)
@pytest.mark.slow
@pytest.mark.parametrize(("index", "phrase"), [(0, "already written"), (2, "out of range")])
def test_a_bad_index_in_a_generated_kernel_is_a_device_assertion(device, index, phrase):
    statements = f"""
        x, ta = torch.ones(3, 4, device="{device}"), TensorArray(size=2, contiguous=True)
        slots = torch.tensor([0, {index}], device="{device}")
        scan(lambda ta, t: (ta.write(t, x), None), ta, slots, compile=True)
    """
    if device.type == "cuda":
        assert phrase in device_assertion(statements)
    else:
        with pytest.raises(RuntimeError, match=f"device-side assertion.*{phrase}"):
            exec(
                textwrap.dedent(statements),
                {"torch": torch, "scan": scan, "TensorArray": TensorArray},
            )


@on(CUDA, EMULATED)
def test_a_refusal_at_run_time_is_no_device_assertion(device):
    def step(_, x):
        return None, x.bincount(minlength=3)

    with pytest.raises(RuntimeError, match=r"^The loop cannot be rolled: bincount outgrows"):
        scan(step, None, torch.tensor([[0, 2], [1, 3]], device=device), compile=True)


@on(CUDA, EMULATED)
def test_a_wrong_guess_of_rolls_is_no_device_assertion(device):
    x, w = torch.randn(9, 3, 4, device=device), torch.randn(4, 4, device=device)
    assert_close(roll(events_at_other_times, strict=True)(x, w), events_at_other_times(x, w))


@pytest.mark.cuda
@pytest.mark.parametrize("shared_bytes", [None, 64 * 1024, 163 * 1024])
def test_without_nvrtc_and_on_gpus_without_clusters(monkeypatch, shared_bytes):
    gpu = nvrtc.find_gpu(torch.device("cuda", 0))
    smaller = shared_bytes and gpu._replace(shared_bytes=min(shared_bytes, gpu.shared_bytes))
    monkeypatch.setitem(targets.FINDERS, "cuda", lambda device: smaller and cuda.Cuda(smaller))
    torch.compiler.reset()
    width = 170 + (shared_bytes or 0) // 2**16  # A plan of its own.
    x, w = leaf(5, 9, width, device="cuda"), weights(width, width, "cuda")
    assert_like_plain(rolled, rnn, x, w, **TOLERANCES)


@pytest.mark.cuda
def test_the_tf32_setting_is_followed(monkeypatch):
    x, u, w = (torch.randn(shape, device="cuda") for shape in [(64, 64, 128), *[(128, 128)] * 2])
    exact = x.double() @ u.double() + (x[0].double() @ w.double())

    def error():
        ys = scan(lambda h, x: (h + 0, x @ u + h @ w), x[0], x, compile=True)[1]
        return (ys - exact).abs().max()

    assert error() < 1e-3
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert (error() > 1e-3) == torch.cuda.is_tf32_supported()


@pytest.mark.cuda
def test_on_another_stream_and_inside_a_users_graph():
    x, w = torch.randn(50, 4, 8, device="cuda"), torch.randn(8, 8, device="cuda") / 4
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    rnn(x, w, True)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.mul_(2)  # The loop sees this only if it is queued behind it.
        assert_close(rnn(x, w, True), rnn(x, w, False), **TOLERANCES)
    with torch.cuda.graph(graph):
        results = rnn(x, w, True)
    x.add_(1)
    graph.replay()
    assert_close(results, rnn(x, w, False), **TOLERANCES)


@on("cpu", CUDA, "emulated")
def test_signed_integers_wrap_around(device, programs):
    """A compiler that may assume no overflow folds each of these comparisons."""

    def wrapped(x):
        signs = x * 1103515245 < 0, x + 5 > x, x - 5 < x, -x < 0, x.abs() < 0, x * 2 // 2 == x
        totals = x.sum(dtype=x.dtype), x.cumsum(0, dtype=x.dtype), x.cumprod(0, dtype=x.dtype)
        return *signs, *totals, x << 20, x // -1, x * x, -x, x.abs()

    def step(_, xs):
        return None, [wrapped(x) for x in xs]

    def extremes(dtype):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        row = [least + 1, most, most - 3, most // 3, -most // 5, 2, 3, -2, 0]
        return torch.tensor([row, row[::-1]], dtype=dtype, device=device)

    xs = [extremes(torch.int32), extremes(torch.int64)]
    assert_close(*(scan(step, None, xs, compile=compile)[1] for compile in (True, False)))
    assert not left_to_aten(programs)


@on(CUDA, EMULATED)
@pytest.mark.parametrize(
    ("length", "left"), [(32, set()), (33, {"sort"}), (129, {"sort", "cumsum", "searchsorted"})]
)
def test_one_thread_takes_only_a_short_row(device, length, left, programs):
    def loop(xs, compile):
        def step(h, x):
            edges, order = (h + x).sort(stable=True)
            places = torch.searchsorted(edges, x), torch.bucketize(x, edges[0])
            return edges.cumsum(1).sin(), (order, *places, x.topk(2)[0])

        return scan(step, xs[0], xs, compile=compile)

    xs = torch.randn(3, 5, length, dtype=torch.float64, device=device)
    assert_close(loop(xs, True), loop(xs, False))
    assert left_to_aten(programs) == {"topk", *left}


def test_a_matmul_beyond_32_bit_offsets_is_left_to_cublas():
    def fits(row_stride):
        result, a, b = (
            View.new(Type((1, 4, 4), torch.float32, torch.device("meta"))) for _ in "rab"
        )
        matmul = Matmul(result, replace(a, strides=(0, row_stride, 1)), b, None, True)
        return cuda.Cuda(emulated_gpu.H100).can_launch([matmul])

    assert fits(2**28) and not fits(2**30)


@pytest.mark.cuda
def test_a_loop_that_calls_cublas_at_each_step_fits_in_a_users_graph():
    x, w = (torch.randn(shape, device="cuda").double() / 8 for shape in [(100, 8, 64), (64, 64)])
    graph = torch.cuda.CUDAGraph()
    rnn(x, w, True)
    with torch.cuda.graph(graph):
        results = rnn(x, w, True)
    x.add_(1)
    graph.replay()
    assert_close(results, rnn(x, w, False))
