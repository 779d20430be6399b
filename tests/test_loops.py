"""scan and while_loop: each strategy against the plain loop."""

import functools

import pytest
import torch
from modes import compiled, gradients
from test_threads import in_threads
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from torch_tensorarray import TensorArray, scan, while_loop
from torch_tensorarray.loops._planning import joint


def rolled(function):
    return functools.partial(function, compile=True)


def in_a_graph(function, **options):
    return functools.partial(compiled(function, **options), compile=None)


@pytest.fixture(params=[rolled, pytest.param(in_a_graph, marks=pytest.mark.slow)])
def roll(request):
    return request.param


def results_of(function, arguments, parameters=()):
    torch.manual_seed(1)
    outputs = pytree.tree_map_only(TensorArray, TensorArray.stack, function(*arguments))
    inputs = [
        t
        for t in pytree.tree_leaves((arguments, list(parameters)))
        if getattr(t, "requires_grad", False)
    ]
    joined = torch.cat([t.flatten().cpu() for t in pytree.tree_leaves(outputs) if t is not None])
    if not joined.requires_grad:
        return outputs, [torch.zeros_like(t) for t in inputs]
    return outputs, gradients(joined, inputs)


def assert_like_plain(roll, function, *arguments, parameters=(), **tolerances):
    """`function` takes `compile` last."""
    parameters = list(parameters)
    got = results_of(roll(function), arguments, parameters)
    wanted = results_of(functools.partial(function, compile=False), arguments, parameters)
    assert_close(got, wanted, **(tolerances or {"rtol": 1e-4, "atol": 1e-5}))


@pytest.fixture
def random(device):
    return lambda *shape: (0.5 * torch.randn(shape, device=device)).requires_grad_()


@pytest.fixture
def traces(monkeypatch):
    """The steps that have been planned."""
    seen, trace = [], joint.trace
    monkeypatch.setattr(joint, "trace", lambda *arguments: seen.append(1) or trace(*arguments))
    return seen


def rnn(x, w, compile, reverse=False):
    def step(h, x):
        h = torch.tanh(x + h @ w)
        return h, h

    return scan(step, x.new_zeros(x.shape[1:]), x, reverse=reverse, compile=compile)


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


@pytest.mark.parametrize("reverse", [False, True])
def test_rnn(roll, random, reverse):
    assert_like_plain(
        roll, lambda x, w, compile: rnn(x, w, compile, reverse), random(7, 3, 5), random(5, 5)
    )


def test_one_trace_serves_all_lengths(random, traces):
    w = random(6, 6)
    for steps in (5, 0, 1, 2, 1500):
        x = random(steps, 16, 6)
        if steps:
            assert_like_plain(rolled, rnn, x, w * 0.5, rtol=1e-3, atol=1e-3)
        else:
            h, ys = rnn(x, w, True)
            assert ys.shape == x.shape and torch.autograd.grad(h.sum(), w)[0].eq(0).all()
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
        assert torch.autograd.grad(roll(function)(w), w)[0] == wanted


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


def tree(x, w, parents, compile, **options):
    def step(carry, inputs):
        (t, states), (x, parent) = carry, inputs
        h = torch.tanh(x + states.read_rows(parent) @ w + states[t - 1])
        return (t + 1, states.write(t, h)), h.sum()

    states = TensorArray(size=x.shape[0], contiguous=True, **options).write(0, x[0])
    (_, states), ys = scan(step, (torch.tensor(1), states), (x[1:], parents[1:]), compile=compile)
    return states[2] * 3, states.stack(), ys


def tree_arguments(random, steps):
    x = random(steps, 3, 4)
    return (
        x,
        random(4, 4),
        (torch.rand(steps, 3) * torch.arange(steps)[:, None]).long().to(x.device),
    )


def test_an_array_in_the_carry(roll, random):
    assert_like_plain(roll, tree, *tree_arguments(random, 6))


def test_one_trace_serves_all_array_sizes(random, traces):
    for steps in (5, 9, 120):
        assert_like_plain(
            rolled,
            functools.partial(tree, name="sized"),
            *tree_arguments(random, steps),
            rtol=1e-3,
            atol=1e-3,
        )
    assert len(traces) == 1


@pytest.mark.parametrize("known", [False, True])
def test_masked_append_in_a_while_loop(roll, random, known):
    def loop(x, w, compile):
        def body(carry):
            t, h, kept, tags, untouched = carry
            kept.write_rows(kept.lengths() if known else t.expand(3), h, h[:, 0] > 0)
            return t + 1, (h @ w).sin() * 2, kept, tags.write(t, t * 2), untouched

        kept = TensorArray(
            size=5, element_shape=[3, 2] if known else None, device=x.device, contiguous=True
        )
        tags, untouched = (TensorArray(size=5, contiguous=True) for _ in range(2))
        init = torch.tensor(0, device=x.device), x, kept, tags, untouched
        while_loop(lambda c: c[0] < c[2].size(), body, init, compile=compile)
        return kept.lengths(), kept.stack(), tags.stack(), untouched.write(0, x).read(0)

    assert_like_plain(roll, loop, random(3, 2), random(2, 2))


def test_an_array_is_used_before_and_after_the_loop(roll, random):
    def loop(ta, x, compile):
        def step(ta, inputs):
            return ta.scatter(inputs + 2, ta.gather(inputs).cos()), None

        with torch.no_grad():
            scan(lambda ta, t: (ta.write(t, x[0]), None), ta, torch.tensor([6]), compile=compile)
        scan(step, ta, torch.tensor([[0, 1], [3, 2]]), compile=compile)

    def whole(x, loop):
        ta = TensorArray(size=8, clear_after_read=False, contiguous=True).unstack(x.exp())
        earlier = ta[:]
        loop(ta, x)
        return torch.cat([earlier, ta.append(ta[-2] * ta[0]).stack()])

    x = random(2, 3)
    got, wanted = (
        results_of(whole, (x, f)) for f in (roll(loop), functools.partial(loop, compile=False))
    )
    assert_close(got, wanted)


@pytest.mark.parametrize(
    ("index", "phrase"), [([0, 0], "already written"), ([0, 2], "out of range")]
)
def test_a_bad_index_in_a_rolled_loop_changes_nothing(index, phrase):
    ta = TensorArray(size=2, name="mine", contiguous=True)
    with pytest.raises((RuntimeError, IndexError), match=f"'mine'.*{phrase}"):
        scan(lambda ta, t: (ta.write(t, t), None), ta, torch.tensor(index), compile=True)
    assert len(ta) == 0


@pytest.mark.slow
def test_inside_compile_another_kind_of_array_unrolls(random):
    def loop(x, compile):
        ta = TensorArray(dynamic_size=True)
        return scan(lambda ta, x: (ta.append(x.sin()), None), ta, x, compile=compile)[0].stack()

    assert_like_plain(in_a_graph, loop, random(3, 2))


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


def test_strided_inputs_and_gradients_across_chunks(random):
    def loop(x, w, compile):
        return rnn(x.transpose(0, 1), w.t() * 0.3, compile)[1].sum(0)

    assert_like_plain(rolled, loop, random(16, 1100, 8), random(8, 8), rtol=1e-3, atol=1e-2)


def test_outputs_may_be_edited(random):
    def edited(x, w, compile):
        return rnn(x, w, compile)[1].mul_(2)

    assert_like_plain(rolled, edited, random(4, 3, 2), random(2, 2))


log, counter, norm = [], torch.zeros(()), nn.BatchNorm1d(2)
outside = TensorArray(size=3, contiguous=True)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda h, x: (h, log.append(x)), "side effect"),
        (lambda h, x: (h, counter.add_(1)), "side effect"),
        (lambda h, x: (h.add_(x), None), "side effect"),
        (lambda h, x: (h, norm(x)), "side effect"),
        (lambda h, x: (h, outside.write(0, x) and None), "side effect"),
        (lambda h, x: (h if x.sum() > 0 else -h, None), "branch"),
        (lambda h, x: (h * x.sum().item(), None), "depends on data"),
        (lambda h, x: (h + x[x > 0].sum(), None), "depends on data"),
        (lambda h, x: (torch.cat([h, x]), None), r"shape from \[2, 2\] to \[4, 2\]"),
        (lambda h, x: (h.double(), None), "dtype mismatch"),
        (lambda h, x: ((h, h), None), "structure"),
        (lambda h, x: h, r"must return \(carry, y\)"),
    ],
)
def test_a_step_that_cannot_be_rolled(step, cause):
    init = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match=f"(?s)cannot be rolled.*{cause}"):
        scan(step, init, torch.ones(3, 2, 2), compile=True)
    assert not log and counter == 0 and init.eq(1).all() and len(outside) == 0


@pytest.mark.parametrize(
    ("init", "step", "cause"),
    [
        (TensorArray(size=3), lambda ta, x: (ta, None), "contiguous=True"),
        ((outside, outside), lambda c, x: (c, None), "twice"),
        (outside, lambda ta, x: (ta.append(x), None), "carry a counter"),
        (outside, lambda ta, x: (ta, ta.close()), "before or after"),
        (0, lambda n, x: (n, None), "make it a tensor"),
    ],
)
def test_a_carry_that_cannot_be_rolled(init, step, cause):
    with pytest.raises(RuntimeError, match=f"cannot be rolled.*{cause}"):
        scan(step, init, torch.ones(3), compile=True)


@pytest.mark.parametrize(
    "derive",
    [
        torch.autograd.gradgradcheck,
        lambda f, x: torch.autograd.gradcheck(f, x, check_forward_ad=True),
        lambda f, x: torch.func.grad(f)(x),
    ],
)
def test_higher_derivatives_name_the_plain_loop(derive):
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match="compile=False"):
        derive(lambda x: scan(lambda h, x: (h * x, None), x[0], x, compile=True)[0], x)


@pytest.mark.parametrize("compile", [False, True])
def test_bad_arguments(compile):
    def keep(carry, x=None):
        return carry, None

    for arguments, phrase in [
        ({}, "pass xs or length"),
        ({"length": -1}, "negative"),
        ({"length": 1.0}, "integer"),
        ({"xs": torch.ones(())}, "scalar"),
        ({"xs": [1, 2]}, "not a tensor"),
        ({"xs": (torch.ones(2), torch.ones(3))}, "length mismatch"),
        ({"xs": torch.ones(2), "length": 3}, "length mismatch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=phrase):
            scan(keep, None, compile=compile, **arguments)
    with pytest.raises(TypeError, match="cond must return a bool"):
        while_loop(lambda x: x > 0, torch.neg, torch.ones(2), compile=compile)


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


def test_no_grad_keeps_the_history_of_a_carried_array(roll, random):
    def loop(x, w, compile):
        def step(ta, t):
            with torch.no_grad():
                scale = ta[t - 1].abs().max()
                ta.write(t + 4, w * 2)
            return ta.write(t, ta[t - 1] * w / scale), None

        ta = TensorArray(size=8, contiguous=True).write(0, x * w)
        with torch.no_grad():
            scan(lambda ta, t: (ta.write(t, w), None), ta, torch.tensor([4]), compile=compile)
        return scan(step, ta, torch.arange(1, 4), compile=compile)[0].stack()

    assert_like_plain(roll, loop, random(3), random(3))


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
    h = while_loop(lambda h: h > 0, lambda h: h + b / zero, zero, compile=True)
    assert torch.autograd.grad(h, b)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("compile", [None, False])
def test_no_steps_inside_compile(random, compile):
    assert compiled(rnn)(random(0, 3, 2), random(2, 2), compile)[1].shape == (0, 3, 2)


@pytest.mark.slow
def test_where_breaks_are_allowed_a_step_that_cannot_roll_runs_plain(random):
    def loop(x, compile):
        return scan(lambda h, x: (h + x if x.sum() > 0 else h, h), x[0], x, compile=compile)

    assert_like_plain(functools.partial(in_a_graph, fullgraph=False), loop, random(5, 2))
