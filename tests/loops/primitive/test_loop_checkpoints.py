"""The `checkpoint` option, and torch.utils.checkpoint in a step."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, in_a_graph, results_of, rolled
from modes import compiled, eager
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import TensorArray, scan, while_loop
from torch_tensorarray.loops._primitive.table import RULES


def saved_bytes(run):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = run()
    return sum(sizes.values()), result


def scanned(x, w, segments, compile, dropout=0.0):
    def step(carry, x):
        h, unused = carry
        h = F.dropout(h @ w + x, dropout).tanh()
        return (h, (unused * h).abs().sqrt()), h.exp()

    init = torch.zeros_like(x[0]), torch.zeros_like(x[0])
    (h, _), ys = scan(step, init, x, reverse=True, compile=compile, checkpoint=segments)
    return h, ys


def stopped(x, w, segments, compile, dropout=0.0, steps=(9, 20)):
    def body(carry):
        t, h = carry
        return t + 1, F.dropout(h @ w + x[t], dropout).tanh()

    init = 0, torch.zeros_like(x[0])
    return while_loop(lambda c: c[0] < steps[0], body, init, steps[1], compile, segments)[1]


@pytest.mark.parametrize("loop", [scanned, stopped])
@pytest.mark.parametrize("compile", [False, True])
def test_segments_change_no_result_and_no_random_number(loop, compile, random):
    x, w = random(10, 2, 3), random(3, 3)
    wanted = results_of(loop, (x, w, False, compile, 0.3))
    for segments in (True, 1, 3, 100):
        assert_close(results_of(loop, (x, w, segments, compile, 0.3)), wanted)


@pytest.mark.parametrize("steps", [(0, 5), (5, 0), (6, None), (9, 6), (9, 7)])
@pytest.mark.parametrize("compile", [False, True])
def test_a_while_loop_stops_within_a_segment_or_at_its_end(steps, compile):
    x, w = torch.randn(10, 2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    got = results_of(stopped, (x, w, 3, compile, 0.0, steps))
    assert_close(got, results_of(stopped, (x, w, False, False, 0.0, steps)))


@pytest.mark.parametrize("compile", [False, True])
def test_only_the_carries_are_saved(compile):
    x, w = torch.randn(400, 1, 1), torch.randn(64, 64, requires_grad=True)

    def run(segments):
        def step(h, x):
            return (h @ w + x).tanh(), None

        return scan(step, torch.ones(64, 64), x, compile=compile, checkpoint=segments)

    assert saved_bytes(lambda: run(True))[0] < saved_bytes(lambda: run(False))[0] / 15


@pytest.mark.slow
def test_segments_inside_compile(random):
    def loop(x, w, compile):
        return scanned(x, w, compile is not False and 4, compile)

    assert_like_plain(in_a_graph, loop, random(10, 2, 3), random(3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("loop", [stopped, scanned])
@pytest.mark.rotated(4)
def test_random_segments_inside_compile(loop, random):
    x, w = random(10, 2, 3), random(3, 3)
    got = results_of(compiled(lambda x, w: loop(x, w, 4, True, 0.3)), (x, w))
    assert_close(got, results_of(loop, (x, w, False, True, 0.3)))


def test_a_checkpoint_of_an_inner_while_loop(random):
    def loop(x, w, compile):
        def step(h, x):
            return h + stopped(x * h, w, compile and 4, compile, 0.3), None

        return scan(step, x[0, 0], x, compile=compile)[0]

    assert_like_plain(rolled, loop, random(2, 10, 2, 3), random(3, 3))


def squared(loop, segments, dropout):
    def loss(x, w):
        torch.manual_seed(1)
        return sum(t.square().sum() for t in tree_leaves(loop(x, w, segments, True, dropout)))

    return loss


def until_large(x, w, segments, compile, dropout):
    """The members of a batch stop in different segments."""

    def body(carry):
        return carry[0] + 1, F.dropout(carry[1] @ w + x[1], dropout).tanh()

    return while_loop(lambda c: c[0] < 5, body, (9 * x[0, 0, 0], x[2]), 12, compile, segments)[1]


TRANSFORMS = {
    "grad": lambda f, x, w: grad(f, (0, 1))(x[0], w),
    "per sample": lambda f, x, w: vmap(grad(f, 1), (0, None), randomness="different")(x, w),
    "ensemble": lambda f, x, w: torch.autograd.grad(vmap(f, (0, None), 0, "same")(x, w).sum(), w),
    "hessian": lambda f, x, w: jacfwd(jacrev(f, 1), 1, randomness="same")(x[0], w),
    "penalty": lambda f, x, w: grad(lambda w: grad(f)(x[0], w).square().sum())(w),
}


@pytest.mark.parametrize(
    ("loop", "name", "dropout"),
    list(itertools.product([scanned, until_large], TRANSFORMS, [0.0, 0.3])),
)
@pytest.mark.rotated(16)
def test_segments_under_transforms(loop, name, dropout, random):
    x, w = random(3, 7, 2, 3).double(), random(3, 3).double()
    assert_close(*(TRANSFORMS[name](squared(loop, n, dropout), x, w) for n in (3, False)))


@pytest.mark.parametrize("segments", [False, 2])
@pytest.mark.parametrize("wrap", [eager, pytest.param(compiled, marks=pytest.mark.slow)])
def test_a_carry_that_the_loss_ignores_gives_no_nan_before_the_loop(segments, wrap):
    def loss(w):
        step = lambda carry, _: ((carry[0] * w[0], carry[1] * 2), None)  # noqa: E731
        return scan(step, (w[0], w[1].sqrt()), length=3, compile=True, checkpoint=segments)[0][0]

    w = torch.tensor([2.0, 0.0])
    assert wrap(grad(loss))(w).tolist() == [32, 0]
    assert torch.autograd.grad(wrap(loss)(w.requires_grad_()), w)[0].tolist() == [32, 0]


@pytest.mark.slow
def test_compiled_autograd_with_a_carry_that_the_loss_ignores():
    w = torch.tensor(2.0, requires_grad=True)
    step = lambda carry, _: ((carry[0] * w, carry[1] * 2), None)  # noqa: E731
    loss = scan(step, (w * 1, w * 3), length=3, compile=True)[0][0]
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert w.grad == 32


def test_under_a_transform_no_pass_takes_more_than_a_segment(monkeypatch):
    lengths, run = set(), RULES.impl

    def note(plan, step, operands, *rest):
        results = run(plan, step, operands, *rest)
        lengths.update(len(t) for t in results if t.dim() == 3)
        return results

    def loss(w):
        return scan(lambda h, _: ((h @ w).sin(), None), w, None, 50, False, True, 5)[0].sum()

    monkeypatch.setattr(RULES, "impl", note)
    grad(loss)(torch.ones(2, 2))
    assert max(lengths) == 6  # The carries before and after five steps.


@pytest.mark.parametrize(
    "options",
    [{"size": 12, "contiguous": True}, {"dynamic_size": True}, {"size": 12, "overwrite": True}],
)
@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.rotated(6)
def test_segments_with_an_array(options, stops, random):
    def loop(x, compile):
        def body(ta):
            past = ta[:]
            return ta.append(((past * ta[-1]).mean(0) + x[len(ta)]).sin())

        ta, segments = TensorArray(**options).append(x[0]), compile and 3
        if stops:
            return while_loop(lambda ta: len(ta) < 11, body, ta, None, compile, segments)
        return scan(lambda ta, _: (body(ta), None), ta, None, 10, False, compile, segments)[0]

    assert_like_plain(rolled, lambda x, compile: loop(x, compile)[:], random(12, 2))


def test_a_second_derivative_through_segments():
    x, w = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 2), (2, 2)]
    )
    assert torch.autograd.gradgradcheck(lambda *a: scanned(*a, 2, True), (x, w), fast_mode=True)


@pytest.mark.parametrize("value", [0, -1, 1.5, "all"])
def test_a_bad_checkpoint(value):
    with pytest.raises((TypeError, ValueError), match=r"invalid argument.*checkpoint"):
        scan(lambda h, x: (h, None), 0, length=3, checkpoint=value)


def test_a_plain_loop_with_an_array_refuses_a_checkpoint():
    ta = TensorArray(size=3)
    with pytest.raises(ValueError, match="takes no checkpoint"):
        scan(lambda ta, x: (ta.append(x), None), ta, torch.ones(3), checkpoint=True)
    assert len(ta) == 0


def wide(h, w):
    return ((h @ w).sin() @ w.T).amax(1, keepdim=True) * h


def inner_loop(h, w):
    return scan(lambda h, column: ((h * column).sin() + h, None), h, w.T, compile=True)[0]


@pytest.mark.parametrize("layer", [wide, inner_loop])
def test_torchs_checkpoint_in_a_step_saves_only_its_inputs(layer, random):
    def loop(x, w, compile):
        def step(h, x):
            return checkpoint(layer, h + x, w, use_reentrant=False).tanh(), None

        return scan(step, x[0], x, compile=compile)[0]

    x, w = random(40, 16, 4), random(4, 50)
    assert_like_plain(rolled, loop, x[:4], w, rtol=1e-3, atol=1e-3)
    assert saved_bytes(lambda: loop(x, w, True))[0] < 5 * x.nbytes


def test_a_checkpoint_in_a_step_draws_once(device):
    def step(h, x):
        return h, checkpoint(lambda x: F.dropout(x * x) * x, x, use_reentrant=False)

    x = torch.ones(5, 9, device=device, requires_grad=True)
    ys = scan(step, x[0], x, compile=True)[1]
    assert torch.autograd.grad(ys.sum(), x)[0].equal(3 * ys)


@pytest.mark.parametrize("layer", ["rrelu", "batch_norm"])
def test_a_checkpoint_around_an_operator_with_hidden_edits(layer):
    def loop(x, compile):
        statistics = torch.zeros(3), torch.ones(3)

        def region(h):
            if layer == "rrelu":
                return F.rrelu(h, 0.3, 0.3, training=True)
            return F.batch_norm(h, *statistics, training=True)

        def step(h, x):
            return checkpoint(region, h + x, use_reentrant=False) if compile else region(h + x), h

        return scan(step, x[0], x, compile=compile), statistics

    assert_like_plain(rolled, loop, torch.randn(3, 4, 3, requires_grad=True), rtol=1e-3, atol=1e-4)


def test_a_scan_over_large_layers_is_several_nodes_with_one_result(random, monkeypatch):
    def loop(h, w, compile):
        return scan(lambda h, w: ((h @ w).sin().cos(), h.sum(0)), h, w, compile=compile)

    monkeypatch.setattr("torch_tensorarray.loops._primitive.segments._LEAST_BYTES_TO_FREE", 1)
    h, w = random(9, 3).detach(), random(25, 3, 3)
    assert_like_plain(rolled, loop, h, w)
    assert "Cat" in loop(h, w, True)[1].grad_fn.name()
