"""Sizes and floats that vary between calls, which a loop takes at run time."""

import functools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, in_a_graph, left_to_aten, rnn, rolled, tree
from modes import compiled
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import scan, while_loop

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)
on_each_target = pytest.mark.parametrize("device", ["cpu", CUDA, EMULATED], indirect=True)


@pytest.fixture(autouse=True)
def symbols_suffice(caplog):
    """A loop that fell back on fixed sizes would pass most of these tests too."""
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "torch_tensorarray")
    yield
    assert not [r.message for r in caplog.get_records("call") if "symbols failed" in r.message]


def varying(tensor, *dims):
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


@on_each_target
@pytest.mark.rotated(8)
def test_an_attention_decoder(device, random, traces, programs):
    cell, head = nn.GRUCell(16, 8, device=device), nn.Linear(8, 5, device=device)

    def decode(memory, padding, xs, targets, compile):
        def step(h, inputs):
            scores = torch.bmm(memory, h[:, :, None])[:, :, 0] / math.sqrt(memory.shape[1])
            weights = scores.masked_fill(padding, -1e9).softmax(-1)
            h = cell(torch.cat([inputs[0], torch.bmm(weights[:, None], memory)[:, 0]], 1), h)
            return h, (F.cross_entropy(head(h), inputs[1]), weights)

        return scan(step, memory.mean(1), (xs, targets), compile=compile)

    for batch, source, steps in [(4, 7, 5), (6, 9, 8), (2, 2, 1), (8, 8, 8), (37, 70, 9)]:
        padding = torch.rand(batch, source, device=device) > 0.8
        targets = torch.randint(5, (steps, batch), device=device)
        arguments = random(batch, source, 8), padding, random(steps, batch, 8), targets
        parameters = [*cell.parameters(), *head.parameters()]
        assert_like_plain(rolled, decode, *arguments, parameters=parameters, rtol=1e-3, atol=1e-4)
    assert len(traces) == 2
    assert left_to_aten(programs[-2:]) <= {"addmm", "addmm_", "baddbmm", "baddbmm_", "bmm", "mm"}


# Each takes `x` of shape [rows, columns], and `w` of shape [columns, 20].
USES = """
    x.T @ x; x @ w; (x @ w) @ w.T; x @ x.T; x @ x[0]; x.mean(); x.mean(0); x.argmax()
    x.max(0); x.softmax(0); x.log_softmax(1); F.layer_norm(x, x.shape[1:]); F.mse_loss(x, x.sin())
    x[1:] * x[:-1]; x[:, -1] * 2; x[-2:].sin(); x[x.shape[0] - 1].cos(); x.flatten().sin()
    x.T.reshape(-1).sin(); torch.cat([x, x.T @ x]); torch.stack([x, x], -1); x.roll(-1, 1)
    x.flip(0); x.repeat(2, 3); x.tril(1); F.pad(x, (1, 2)); x[0].diag(); x.cumsum(1); x.sort(0)
    x * x.shape[0]; x / x.numel(); x.new_full([3], x.shape[1]); x[0] + torch.arange(len(x[0])).to(x)
    x.gather(1, x.argmin(1, keepdim=True)); x[x.argmax(0)]; x.detach().long() % x.shape[0]
    x > x.shape[0] - 4; x.sum(0).expand(x.shape[0], -1); x[:, None] - x[None]; x.unfold(1, 2, 1) * 2
    torch.fft.fft(x, x.shape[1] + 1).real; x.topk(2); x.i0() * x.shape[1]
    F.scaled_dot_product_attention(w[None, :2], w[None], w[None]); torch.einsum("rc,cd->dr", x, w)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", CUDA, pytest.param("emulated", marks=pytest.mark.rotated(12))], indirect=True
)
def test_operators(device, random, traces):
    cases = [case.strip() for case in USES.replace(";", "\n").splitlines() if case.strip()]
    functions = [eval(f"lambda x, w: {case}") for case in cases]

    def run(xs, w, compile):
        step = lambda _, x: (None, [tree_leaves(f(x, w)) for f in functions])  # noqa: E731
        return dict(zip(cases, scan(step, None, xs, compile=compile)[1]))

    for rows, columns in [(5, 7), (4, 4), (3, 19), (70, 3), (33, 67)]:
        arguments = varying(random(2, rows, columns), 1, 2), varying(random(columns, 20), 0)
        assert_like_plain(rolled, run, *arguments, rtol=2e-3, atol=2e-3)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[::2].sum(),
        lambda x: x.var(),
        lambda x: x.chunk(2)[1].sum(),
        lambda x: x[1:].sum() * x[2:].sum() + x[:3].sum(),
        lambda x: F.avg_pool1d(x[None], 2).sum(),
        lambda x: torch.linalg.solve(x.diag() + 9 * torch.eye(len(x)), x).sum(),
        lambda x: x.sum() if len(x) % 3 else x.prod(),
    ],
)
@pytest.mark.slow
@pytest.mark.rotated(8)
def test_a_step_that_needs_more_of_a_size(use):
    def run(xs, compile):
        return scan(lambda h, x: (h * 0.5 + use(x), None), torch.zeros(()), xs, compile=compile)[0]

    for size in (6, 7, 2, 3, 4, 6):
        assert_like_plain(rolled, run, varying(torch.randn(3, size, requires_grad=True), 1))


def test_sizes_of_zero_one_and_thousands(random):
    w = random(3, 3)
    for batch in (2, 3, 1, 0, 5000, 4):
        assert_like_plain(rolled, rnn, random(3, batch, 3), w, rtol=1e-3, atol=1e-3)


def nested(xs, memory, compile):
    def step(h, x):
        inner = lambda h, row: ((h + row * x).tanh(), h.sum())  # noqa: E731
        h, sums = scan(inner, h, memory, compile=compile)
        halve = lambda c: (c[0] + 1, c[1] / 2 + x)  # noqa: E731
        h = while_loop(lambda c: c[0] < len(x), halve, (x.new_zeros(()), h), compile=compile)[1]
        if compile is False:
            return h.sin() if x.sum() > 0 else h * len(memory), sums
        return torch.cond(x.sum() > 0, lambda: h.sin(), lambda: h * len(memory)), sums

    return scan(step, torch.zeros_like(xs[0]), xs, compile=compile)


@pytest.mark.slow
@on_each_target
@pytest.mark.rotated(8)
def test_inner_loops_and_branches(random, traces):
    counts = []
    for batch, rows in [(2, 3), (4, 5), (7, 2), (3, 40)]:
        assert_like_plain(
            rolled, nested, random(4, batch, 3), random(rows, 3), rtol=1e-3, atol=1e-3
        )
        counts.append(len(traces))
    assert counts[1] == counts[-1]


@on_each_target
@pytest.mark.rotated(4)
def test_arrays(device, random, traces):
    w = random(4, 4)
    for steps, batch in [(4, 3), (6, 5), (3, 2), (9, 8)]:
        parents = (torch.rand(steps, batch) * torch.arange(steps)[:, None]).long().to(device)
        assert_like_plain(rolled, tree, random(steps, batch, 4), w, parents)
    assert len(traces) == 2


def test_a_bad_index_raises_atens_error():
    def run(table, index):
        return scan(lambda _, i: (None, table[i]), None, index, compile=True)[1]

    assert run(varying(torch.arange(3), 0), varying(torch.tensor([[2, 0]]), 1)).tolist() == [[2, 0]]
    with pytest.raises(IndexError, match="index 5 is out of bounds for dimension 0 with size 4"):
        run(torch.arange(4), torch.tensor([[3, 5, 0]]))


def test_marks_are_respected(traces):
    for batch in (3, 4, 5):
        h, xs = torch.ones(batch), torch.ones(2, batch)
        torch._dynamo.mark_dynamic(h, 0)
        torch._dynamo.mark_dynamic(xs, 1)
        assert scan(lambda h, x: (h + x, None), h, xs, compile=True)[0].sum() == 3 * batch
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.rotated(6)
def test_an_outer_dynamic_graph(backend, random, traces):
    def run(xs, w, scale, compile):
        return scan(lambda h, x: ((h @ w * scale + x).tanh(), h), xs[0], xs, compile=compile)

    function = in_a_graph(run, backend=backend, dynamic=True)
    assert_like_plain(lambda _: function, run, random(5, 3, 4), random(4, 4), 0.5)
    count = len(traces)
    with torch.compiler.set_stance("fail_on_recompile"):
        for steps, batch, width in [(2, 9, 4), (7, 200, 6), (4, 4, 4)]:
            arguments = random(steps, batch, width), random(width, width), 1 / batch
            assert_like_plain(lambda _: function, run, *arguments, rtol=1e-3, atol=1e-3)
    assert len(traces) == count


def euler(xs, dt, compile):
    def step(h, x):
        h = h + dt * x - h * (dt * dt / 2) + math.sqrt(dt) / (1 + x * x)
        h = checkpoint(lambda h: h.clamp(-1, 3 * dt), h, use_reentrant=False)
        h = scan(lambda h, _: (h - h * dt, None), h, length=2, compile=compile)[0]
        return h, (x > dt, x.long() * dt, x[0] * dt, (dt * x.bfloat16()).float())

    return scan(step, xs[0], xs, compile=compile)


def test_a_float_that_the_step_computes_with(random, traces):
    xs, counts = random(5, 4), []
    for dt in (0.1, 0.2, 0.3, 1e-9, 0.75):
        assert_like_plain(rolled, euler, xs, dt, rtol=1e-2, atol=1e-5)
        counts.append(len(traces))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, v: x.add(x, alpha=v),
        lambda x, v: F.leaky_relu(x, v),
        lambda x, v: x + torch.full_like(x, v),
        lambda x, v: x * int(v) + (x if v > 1 else -x),
        lambda x, v: (x * v).reciprocal().sign(),
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traced 16 times")
@pytest.mark.rotated(4)
def test_a_float_whose_value_the_step_needs(use, caplog):
    xs = torch.randn(2, 3)
    for value in (0.5, 1.5, 2.5, 0.0, -0.0, math.pi, 1.5):
        run = functools.partial(scan, lambda _, x, value=value: (None, use(x, value)), None, xs)
        assert_close(run(compile=True), run(compile=False))
    caplog.clear()  # A symbol cannot stand for -0.0.


def test_a_scalar_tensor_is_no_float():
    for value in (1.0, 2.0, 3.0):
        w = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        total = scan(lambda h, _, w=w: (h * w, None), w.new_ones(()), length=2, compile=True)[0]
        assert torch.autograd.grad(total, w)[0] == 2 * value


def test_where_symbols_fail_the_sizes_are_fixed(caplog):
    def run(xs, w, compile):
        branches = lambda x: (x @ w).flatten(), lambda x: (x * w[0]).flatten()
        step = lambda _, x: (None, torch.cond(x.sum() > 0, *branches, (x,)))  # noqa: E731
        return scan(step, None, xs, compile=compile)[1]

    def kron(xs, compile):
        return scan(lambda h, x: (h + x, torch.kron(h, x)), xs[0], xs, compile=compile)[1]

    compiled_kron = in_a_graph(kron)
    for rows, columns in [(3, 3), (4, 4), (5, 7)]:
        xs, w = torch.randn(3, rows, columns), torch.randn(columns, columns)
        assert_close(run(xs, w, True), run(xs, w, False))
        assert_close(compiled_kron(xs), kron(xs, False))
    caplog.clear()


GAIN = 1.0


def test_a_float_in_a_global_or_an_attribute(traces, monkeypatch):
    model, xs = nn.Module(), torch.randn(3, 4)
    for value in (0.5, 0.7, 0.9, 1.1):
        model.temperature = value
        monkeypatch.setitem(globals(), "GAIN", value + 1)
        step = lambda _, x: (None, (x * GAIN / model.temperature).softmax(0))  # noqa: E731
        assert_close(scan(step, None, xs, compile=True), scan(step, None, xs))
    assert len(traces) == 2


def total_of(w, xs, compile):
    def step(h, x):
        h = torch.tanh(x + h @ w)
        return h, h.square().mean()

    return scan(step, torch.zeros_like(xs[0]), xs, compile=compile)[1].sum()


def penalty(f, w, xs):
    w = w.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(f(w, xs), w, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), w)


SIZED_TRANSFORMS = {
    "grad": lambda f, w, xs: torch.func.grad(f)(w, xs),
    "jvp": lambda f, w, xs: torch.func.jvp(f, (w, xs), (w.cos(), xs.cos())),
    "vmap of grad": lambda f, w, xs: torch.vmap(torch.func.grad(f), (None, 1))(w, xs[:, :, None]),
    "create_graph": penalty,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZED_TRANSFORMS)
@pytest.mark.rotated(8)
def test_a_transform_takes_sizes_at_run_time(name, traces):
    torch.compiler.reset()
    transform, w, counts = SIZED_TRANSFORMS[name], 0.3 * torch.randn(4, 4), []
    for steps, batch in [(3, 2), (4, 3), (2, 5), (6, 7), (3, 4), (5, 19)]:
        xs = torch.randn(steps, batch, 4)
        got, wanted = (
            transform(functools.partial(total_of, compile=c), w, xs) for c in (True, False)
        )
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        counts.append(len(traces))
    assert counts[1] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.func.grad(lambda h: f(h).sum())])
@pytest.mark.rotated(4)
def test_a_transformed_step_in_a_graph_reads_a_size_that_varies(transform):
    w = torch.arange(10.0)

    def run(h, compile):
        def step(h, _):
            return h * w[: h.shape[0]].sum() * h.shape[0], None

        return transform(lambda h: scan(step, h, length=2, compile=compile)[0])(h)

    in_a_graph = compiled(run)
    for size in (3, 4, 5):
        h = torch.rand(size + 1, size)
        assert_close(in_a_graph(h, True), run(h, False))
