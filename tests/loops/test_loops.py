"""scan and while_loop: each strategy against the plain loop."""

import functools

import pytest
import torch
from loop_helpers import assert_like_plain, in_a_graph, rnn, rolled
from modes import compiled
from test_threads import in_threads
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop


def test_the_plain_scan(random):
    x = random(4, 2)
    step = lambda total, x: (total + x["a"], {"sum": total + x["a"], "none": x["b"]})  # noqa: E731
    total, ys = scan(step, torch.zeros_like(x[0]), {"a": x, "b": None}, reverse=True)
    assert_close((total, ys), (x.sum(0), {"sum": x.flip(0).cumsum(0).flip(0), "none": None}))
    assert scan(lambda names, _: ([*names, "a"], None), [], length=2) == (["a", "a"], None)
    assert while_loop(lambda n: n < 9, lambda n: n + 2, 0, max_steps=3) == 6


def test_the_plain_scan_of_no_steps_learns_its_shapes(device):
    def step(carry, x):
        h, ta = carry
        return (torch.cat([h, x]), ta.append(x)), (x[None].double(), None)

    init = torch.ones(1, device=device), TensorArray(dynamic_size=True)
    carry, ys = scan(step, init, torch.ones(0, 3, device=device))
    assert carry is init and len(init[1]) == 0
    assert_close(ys, (torch.ones(0, 1, 3, dtype=torch.float64, device=device), None))
    assert scan(lambda n, x: (n + 1, x), 0, torch.ones(0, 2))[1].shape == (0, 2)
    with pytest.raises(RuntimeError, match="depends on data"):
        scan(lambda h, x: (h, x if x > 0 else -x), None, torch.ones(0))


@pytest.mark.parametrize("compile", [False, True])
def test_the_gradients_of_no_steps_are_zeros(random, compile):
    x, w = random(0, 3, 2), random(2, 2)
    gradients = torch.autograd.grad(rnn(x, w, compile)[1].sum(), (x, w))
    assert_close(gradients, (torch.zeros_like(x), torch.zeros_like(w)))
    assert not rnn(x.detach(), w.detach(), compile)[1].requires_grad
    assert not scan(lambda h, x: (h, x.detach()), None, x, compile=compile)[1].requires_grad


@pytest.mark.parametrize("reverse", [False, True])
def test_rnn(roll, random, reverse):
    assert_like_plain(
        roll, lambda x, w, compile: rnn(x, w, compile, reverse), random(7, 3, 5), random(5, 5)
    )


def test_one_trace_serves_all_lengths(random, traces):
    torch.compiler.reset()
    w = random(6, 6)
    for steps in (5, 0, 1, 2, 1500):
        x = random(steps, 16, 6)
        if steps:
            assert_like_plain(rolled, rnn, x, w * 0.5, rtol=1e-3, atol=1e-3)
        else:
            h, ys = rnn(x, w, True)
            assert ys.shape == x.shape and not h.requires_grad
    assert len(traces) == 1


@pytest.mark.slow
def test_inductor_with_a_dynamic_length(random):
    function = in_a_graph(
        lambda x, w, compile: rnn(x.sin(), w, compile), backend="inductor", dynamic=True
    )
    for steps in (7, 9, 40):
        assert_like_plain(
            lambda _: function,
            lambda x, w, compile: rnn(x.sin(), w, compile),
            random(steps, 3, 5),
            random(5, 5),
        )
    with torch.compiler.set_stance("fail_on_recompile"):
        function(random(11, 3, 5), random(5, 5))


@pytest.mark.parametrize(("steps", "wanted"), [(3, 12.0), (0, 0.0)])
def test_a_first_carry_that_needs_no_gradient(roll, device, steps, wanted):
    def by_scan(w, compile):
        return scan(lambda h, _: (h * w, None), torch.ones_like(w), length=steps, compile=compile)[
            0
        ]

    def by_while(w, compile):
        init = torch.tensor(0), torch.ones_like(w)
        return while_loop(
            lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] * w), init, compile=compile
        )[1]

    w = torch.tensor(2.0, device=device, requires_grad=True)
    for function in (by_scan, by_while):
        assert torch.autograd.grad(roll(function)(w) + 0 * w, w)[0] == wanted


def test_pytrees_and_carries_of_every_kind(roll, random):
    def loop(x, a, compile):
        def step(c, x):
            first, second = c["pair"]
            new = {
                "pair": (second, first * x["x"] + a),
                "count": c["count"] + 1,
                "flag": ~c["flag"],
                "same": c["same"],
                "given": x["x"],
                "constant": a,
                "none": None,
            }
            return new, [
                first,
                first,
                torch.where(c["flag"], x["x"], c["constant"]),
                None,
                c["count"],
                a,
                c["given"],
            ]

        zero = torch.zeros_like(a)
        init = {
            "pair": (a, a),
            "count": zero.long(),
            "flag": zero.bool(),
            "same": a,
            "given": zero,
            "constant": zero,
            "none": None,
        }
        return scan(step, init, {"x": x, "unused": x}, compile=compile)

    assert_like_plain(roll, loop, random(5, 3), random(3))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 6)
        self.lstm, self.gru = nn.LSTMCell(6, 9), nn.GRUCell(9, 9)
        self.norm, self.dropout, self.head = nn.LayerNorm(9), nn.Dropout(0.5), nn.Linear(9, 7)

    def forward(self, carry, token):
        h, c = self.lstm(self.embedding(token), carry)
        h = self.dropout(self.norm(self.gru(h, c)))
        return (h, c), self.head(h).log_softmax(1)


def test_modules_and_their_modes(roll, device):
    cell = Cell().to(device)
    tokens = torch.randint(7, (6, 4), device=device)

    def loop(tokens, compile):
        zeros = torch.zeros(4, 9, device=device)
        return scan(cell, (zeros, zeros), tokens, compile=compile)

    for training in (True, False, True):
        cell.train(training)
        assert_like_plain(roll, loop, tokens, parameters=cell.parameters())


def test_backward_reuses_each_loops_own_mask(roll, device):
    def twice(x, compile):
        step = lambda _, x: (None, nn.functional.dropout(x))  # noqa: E731
        return [scan(step, None, x, compile=compile)[1] for _ in range(2)]

    x = torch.ones(200, 8, device=device, requires_grad=True)
    first, second = roll(twice)(x)
    assert not first.equal(second) and not first[0:100].equal(first[100:])
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_a_changed_constant_or_shape_or_hook_traces_again(random):
    linear = nn.Linear(2, 2, device=random().device)

    def loop(x, scale, compile):
        return scan(lambda h, x: (linear(h) * scale + x, h), x[0], x, compile=compile)

    for x, scale in [
        (random(3, 2), 2.0),
        (random(3, 2), 3.0),
        (random(3, 2), 4),
        (random(3, 5, 2), 4),
    ]:
        assert_like_plain(rolled, loop, x, scale)
    linear.register_forward_hook(lambda module, inputs, output: -output)
    assert_like_plain(rolled, loop, x, scale)


def test_a_changed_default_argument_traces_again(device):
    one = torch.ones((), device=device)
    for scale in (2, 3):
        assert scan(lambda h, _, k=scale: (h * k, None), one, length=2, compile=True)[0] == scale**2


@pytest.mark.parametrize(
    "stance",
    [
        {"stance": "eager_then_compile"},
        {"stance": "aot_eager_then_compile"},
        {"force_backend": "eager"},
        {"skip_guard_eval_unsafe": True},
    ],
)
def test_a_stance_for_other_functions_leaves_a_loop_alone(stance):
    def power(base):
        return scan(lambda h, _: (h * base, None), torch.ones(()), length=2, compile=True)[0]

    torch.compiler.reset()
    with torch.compiler.set_stance(**stance):
        assert [power(2), power(3)] == [4, 9]
    assert power(2) == 4


def test_autocast_and_no_grad(roll, random):
    def under(context):
        def loop(x, w, compile):
            with context(x):
                return rnn(x, w, compile)

        return loop

    x, w = random(6, 3, 4), random(4, 4)
    assert_like_plain(
        roll,
        under(lambda x: torch.autocast(x.device.type, torch.bfloat16)),
        x,
        w,
        rtol=0.05,
        atol=0.05,
    )
    assert_like_plain(roll, under(lambda _: torch.no_grad()), x, w)
    with torch.inference_mode():
        assert_close(roll(rnn)(x, w), rnn(x, w, False))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes(roll, random, dtype):
    x, w = (t.detach().to(dtype).requires_grad_() for t in (random(6, 3, 4), random(4, 4)))
    assert_like_plain(
        roll,
        lambda x, w, compile: rnn(x * (1 + 0.2j if dtype.is_complex else 1), w, compile)[1].abs(),
        x,
        w,
    )


def test_nesting(roll, random):
    def loop(x, w, compile):
        def step(h, x):
            inner, _ = scan(lambda h, row: ((h @ w + row).tanh(), None), h, x, compile=compile)
            small = while_loop(
                lambda v: v.abs().max() > 0.3, lambda v: v * w[0].sigmoid(), inner, compile=compile
            )
            return small, inner

        return scan(step, x[0, 0], x, compile=compile)

    assert_like_plain(roll, loop, random(4, 3, 5), random(5, 5))


def test_a_captured_tensor_at_a_tensor_index(roll, random):
    def loop(table, compile):
        def body(carry):
            t, h = carry
            return t + 1, (h + table[t] * table[..., t % 2].sum()).sin()

        return while_loop(lambda c: c[0] < 4, body, (torch.tensor(0), table[0]), compile=compile)

    assert_like_plain(roll, loop, random(4, 3))


def test_a_custom_backward_is_kept(roll, random):
    class ClippedGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp(-0.1, 0.1)

    def loop(x, w, compile):
        return scan(lambda h, x: (h + x * ClippedGradient.apply(w), h), x[0], x, compile=compile)

    assert_like_plain(roll, loop, random(6, 3), random(3))


@pytest.mark.parametrize("max_steps", [None, 0, 2, 1000])
def test_while_loop_on_data(roll, random, max_steps):
    def loop(x, w, compile):
        body = lambda h: nn.functional.dropout(h * w.sigmoid(), 0.1)  # noqa: E731
        return while_loop(lambda h: h.norm() > 0.01, body, x, max_steps, compile)

    assert_like_plain(roll, loop, random(8), random(8))


def test_a_long_while_loop_crosses_chunks(device):
    w = torch.tensor(1.0, dtype=torch.float64, device=device, requires_grad=True)
    for end in (1024, 1025, 3000):
        total = while_loop(
            lambda h, end=end: h < end, lambda h: h + w, torch.zeros_like(w), compile=True
        )
        assert total == end == torch.autograd.grad(total, w)[0]


def test_calls_do_not_disturb_each_other(random):
    w, inputs = random(4, 4), [random(200, 3, 4) for _ in range(4)]

    def gradient(x, compile):
        return torch.autograd.grad(rnn(x, w, compile)[1].sum(), w)[0]

    wanted = [gradient(x, False) for x in inputs]
    losses = [rnn(x, w, True)[1].sum() for x in inputs]
    for _ in range(2):
        assert_close(
            [torch.autograd.grad(y, w, retain_graph=True)[0] for y in losses],
            wanted,
            rtol=1e-4,
            atol=1e-3,
        )
    in_turns = in_threads(lambda n: [gradient(inputs[n], True) for _ in range(10)])
    assert_close(in_turns, [[w] * 10 for w in wanted], rtol=1e-4, atol=1e-3)


def test_sparse_gradients_of_the_results(random):
    x, w = random(5, 3, 4), random(4, 4)
    cotangents = [x[0].detach().relu(), x.detach().relu()]
    got = torch.autograd.grad(rnn(x, w, True), (x, w), [c.to_sparse() for c in cotangents])
    wanted = torch.autograd.grad(rnn(x, w, False), (x, w), cotangents)
    assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def test_strided_inputs_and_gradients_across_chunks(random):
    def loop(x, w, compile):
        return rnn(x.transpose(0, 1), w.t() * 0.3, compile)[1].sum(0)

    assert_like_plain(rolled, loop, random(16, 1100, 8), random(8, 8), rtol=1e-3, atol=1e-2)


def test_outputs_may_be_edited(random):
    def edited(x, w, compile):
        return rnn(x, w, compile)[1].mul_(2)

    assert_like_plain(rolled, edited, random(4, 3, 2), random(2, 2))


def test_an_unused_output_with_an_infinite_derivative(roll, random):
    def loop(x, w, unused, compile):
        def step(carry, x):
            h, _ = carry
            return (h * w + x, (h * w).square().sum().sqrt()), (h * unused).abs().sqrt()

        return scan(step, (torch.zeros_like(w), w.sum()), x, compile=compile)[0][0]

    arguments = random(4, 3), random(3), random(3)
    assert_like_plain(roll, loop, *arguments)
    assert (
        torch.autograd.grad(loop(*arguments, True).sum(), arguments, allow_unused=True)[2] is None
    )


@pytest.mark.parametrize("function", [torch.sqrt, torch.log, torch.reciprocal])
def test_a_parameter_whose_unused_use_has_an_infinite_derivative(device, function):
    def step(carry, x):
        h, unused = carry
        return (h * w + x, unused + function(w)), h * function(w)

    w = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    ones = torch.ones(3, 2, device=device)
    (h, _), _ = scan(step, (ones[0], ones[0]), ones, compile=True)
    assert torch.autograd.grad(h.sum(), w)[0].tolist() == [1, 6]


def test_func_grad_checkpoint_and_setitem_in_a_step(random):
    def loop(x, w, compile):
        def step(carry, x):
            t, h, buffer = carry
            h = h - torch.func.grad(lambda q: (q * w).tanh().sum())(x)
            buffer = buffer.clone()
            buffer[t] = torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False)
            return (t + 1, h, buffer), None

        return scan(step, (torch.tensor(0), w, torch.zeros_like(x)), x, compile=compile)[0]

    assert_like_plain(rolled, loop, random(4, 3), random(3))


def test_sums_over_steps_neither_overflow_nor_invent_nan(device):
    w = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    x = torch.full((100, 1), 1000, dtype=torch.float16, device=device)
    ys = scan(lambda _, x: (None, x * (w * 1e-3)), None, x, compile=True)[1]
    assert torch.autograd.grad(ys.sum(), w)[0].item() == pytest.approx(100, rel=1e-2)
    b, zero = torch.ones((), device=device, requires_grad=True), torch.zeros((), device=device)
    ys = scan(lambda _, x: (None, x + b / zero), None, x[:0], compile=True)[1]
    assert torch.autograd.grad(ys.sum(), b)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("compile", [None, False])
def test_no_steps_inside_compile(random, compile):
    assert compiled(rnn)(random(0, 3, 2), random(2, 2), compile)[1].shape == (0, 3, 2)


@pytest.mark.slow
def test_where_breaks_are_allowed_a_step_that_cannot_roll_runs_plain(random):
    def loop(x, compile):
        return scan(lambda h, x: (h + x if x.sum() > 0 else h, h), x[0], x, compile=compile)

    assert_like_plain(functools.partial(in_a_graph, fullgraph=False), loop, random(5, 2))
