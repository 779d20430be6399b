"""Inner loops and branches, which become regions of the outer loop's own code."""

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, left_to_aten, rolled, tree, tree_arguments
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop


def scan_in_a_scan(x, w, compile):
    def step(above, row):
        cell = lambda left, xs: ((left * w[0, 0] + xs[0] * xs[1]).tanh(),) * 2  # noqa: E731
        return (scan(cell, above[0], (row[0], above), reverse=True, compile=compile)[1],) * 2

    return scan(step, w[0], x, compile=compile)


def three_deep(x, w, compile):
    def step(h, rows):
        def for_row(h, row):
            return scan(lambda h, t: ((h @ w + t).sin(), h), h, row, compile=compile)

        return scan(for_row, h, rows, compile=compile)

    return scan(step, w[0], x, compile=compile)


def shrink(h, w, compile, max_steps=None):
    return while_loop(
        lambda h: h.abs().max() > 0.2, lambda h: h * w[0].sigmoid(), h, max_steps, compile
    )


def while_in_a_scan(x, w, compile):
    def step(h, x):
        return shrink(h + x, w, compile), shrink(h * 9, w, compile, max_steps=2)

    return scan(step, x[0] * 0, x, compile=compile)


def loops_in_a_while(x, w, compile):
    def body(carry):
        t, h = carry
        h = scan(lambda h, row: ((h @ w + row).tanh(), None), h, x[t], compile=compile)[0]
        return t + 1, shrink(h, w, compile)

    return while_loop(
        lambda c: c[0] < len(x), body, (torch.tensor(0, device=x.device), w[0]), compile=compile
    )[1]


def on_the_closure_alone(x, w, compile):
    def step(h, x):
        powers = scan(lambda p, _: (p @ w, p), w, length=3, compile=compile)[1]
        nothing = scan(lambda p, row: (p + row, None), h, x[:0], compile=compile)[0]
        return (nothing @ powers.sum(0) + x).tanh(), None

    return scan(step, x[0], x, compile=compile)[0]


def branches(x, w, compile):
    def both(h, x):
        return (h @ w).tanh(), x.sum()

    def nested(h, x):
        inner = torch.cond(
            x[0, 0] > 0, lambda x: x * w[0], lambda x: shrink(x, w, compile) * 1, [x]
        )
        return inner, torch.ones_like(h[0, 0])

    return scan(
        lambda h, x: torch.cond(x.sum() > 0, both, nested, [h, x]), x[0] * 1, x, compile=compile
    )


LOOPS = [
    scan_in_a_scan,
    three_deep,
    while_in_a_scan,
    loops_in_a_while,
    on_the_closure_alone,
    branches,
]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.rotated(6)
def test_regions_and_their_gradients_call_nothing(loop, random, programs):
    x = random(8, 3, 4)
    if loop is branches:  # Eagerly, torch.cond would trace the plain inner loop.
        got, wanted = (scan_with_branches(x, w, c) for w in [random(4, 4)] for c in (True, False))
        assert_close(got, wanted)
    else:
        assert_like_plain(rolled, loop, x, random(4, 4))
    assert len(programs) == 2 and not left_to_aten(programs)


def scan_with_branches(x, w, compile):
    with pytest.MonkeyPatch.context() as patch:
        if not compile:
            patch.setattr(torch, "cond", lambda flag, yes, no, args: (yes if flag else no)(*args))
        h, ys = branches(x, w, compile)
    return h, ys, torch.autograd.grad(h.sin().sum() + ys.square().sum(), (x, w))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize("loop", [scan_in_a_scan, while_in_a_scan, branches])
@pytest.mark.rotated(6)
def test_regions_as_on_a_gpu(loop, random, programs):
    test_regions_and_their_gradients_call_nothing(loop, random, programs)


def test_a_long_inner_loop_has_chunks(random):
    def loop(x, w, compile):
        def step(h, row):
            h, ys = scan(lambda h, x: ((h * w + x).sin(), h.exp()), h, row, compile=compile)
            return h, ys.sum()

        return scan(step, x[0, 0], x, compile=compile)

    assert_like_plain(rolled, loop, random(2, 1100), random(), rtol=1e-3, atol=1e-3)


def test_a_branch_that_is_not_taken_is_not_run(roll, device):
    def loop(x, table, compile):
        def step(total, x):
            risky = lambda x: table[x.long() - 1].sqrt() * x.log() / table[0]  # noqa: E731
            return total + torch.cond(x > 0, risky, lambda x: 2 * x, [x]), None

        return scan(step, table.new_zeros(()), x, compile=compile)[0]

    table = torch.tensor([0.0, 4.0], device=device, requires_grad=True)
    x = torch.tensor([0.0, -99.0], device=device, requires_grad=True)
    total = roll(loop)(x, table)
    assert total == -198
    assert [g.tolist() for g in torch.autograd.grad(total, (x, table))] == [[2, 2], [0, 0]]


def test_random_numbers_in_regions_are_those_of_forward(device):
    def step(h, x):
        body = lambda c: (c[0] + 1, c[1] + F.dropout(w))  # noqa: E731
        h = while_loop(lambda c: c[0] < 3, body, (torch.zeros_like(x), h), compile=True)[1]
        return torch.cond(x > 0, lambda h: h + F.dropout(w), torch.clone, [h]), None

    w = torch.ones(50, device=device, requires_grad=True)
    total = scan(step, torch.zeros_like(w), torch.arange(4, device=device) % 2, compile=True)[0]
    state = torch.get_rng_state()
    assert len(total.unique()) > 3 and torch.autograd.grad(total.sum(), w)[0].equal(total)
    assert torch.get_rng_state().equal(state)


def test_branches_of_different_shapes_are_refused():
    def step(h, x):
        return h + torch.cond(x > 0, lambda: torch.ones(2), lambda: torch.ones(3), []).sum(), None

    with pytest.raises(RuntimeError, match=r"cannot be rolled.*same shapes"):
        scan(step, torch.zeros(()), torch.ones(2), compile=True)


def test_an_array_that_a_step_makes_for_its_inner_loop(random):
    x, w, parents = tree_arguments(random, 4)

    def loop(x, w, compile):
        return scan(
            lambda h, _: (tree(x + h, w, parents, compile)[0], h), x[0], length=2, compile=compile
        )

    assert_like_plain(rolled, loop, x, w)
