"""Steps that call torch.autograd.grad."""

import pytest
import torch
from loop_helpers import assert_like_plain, rolled
from torch.autograd import grad
from torch.testing import assert_close

from torch_tensorarray import scan


def test_a_force_with_a_graph(random):
    def run(q, w, xs, compile):
        def step(carry, x):
            (q, p), scaled = carry, w * 2
            q = q + 0.1 * p
            energy = (q @ scaled).tanh().sum()
            return (q, p + x - 0.1 * grad(energy, q, create_graph=True)[0]), energy

        return scan(step, (q, q.cos()), xs, compile=compile)

    assert_like_plain(rolled, run, random(2, 4), random(4, 4), random(5, 2, 4))


def test_with_respect_to_the_carry_and_the_input(random):
    def run(q, w, xs, compile):
        w = w.sin()

        def step(q, x):
            of_q, of_x = grad((q @ w * x).tanh().sum(), [q, x], create_graph=True)
            return q - 0.1 * of_q, of_x

        return scan(step, q, xs, compile=compile)

    assert_like_plain(rolled, run, random(2, 4), random(4, 4), random(5, 2, 4))


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("detaches", [False, True])
def test_descent_without_a_graph(grad_mode, detaches, random):
    w, start = random(4, 4), random(2, 4).detach()

    def step(q, _):
        with torch.enable_grad():
            q = (q.detach() if detaches else q).requires_grad_()
            energy = (q @ w).square().sum()
            (slope,) = grad(energy, q)
        return (q - 0.1 * slope).detach(), energy.detach()

    with torch.set_grad_enabled(grad_mode):
        got, wanted = (scan(step, start.clone(), length=4, compile=c) for c in (True, False))
    assert_close(got, wanted)
    assert not got[0].requires_grad


def through_another_carry(q, w):
    def step(carry, _):
        q = carry[0] - grad((carry[0] * carry[1]).sum(), carry[0], create_graph=True)[0]
        return (q, q.sin()), None

    return step, (q, w)


def through_the_carry(q, w):
    return lambda h, _: (h * w - grad((h * w).sum(), w, create_graph=True)[0], None), q


def through_the_closure(q, w):
    made = q.sin()
    return lambda h, _: (h - grad((h * made).sum(), h, create_graph=True)[0], None), q


def through_an_inner_loop(q, w):
    inner, _ = through_the_closure(q, w)
    return lambda h, _: scan(inner, h, length=2, compile=True), q


@pytest.mark.parametrize(
    "make", [through_another_carry, through_the_carry, through_the_closure, through_an_inner_loop]
)
def test_a_gradient_that_would_leave_the_step(make, random):
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*also flow through earlier steps"):
        scan(*make(random(3), random(3)), length=3, compile=True)
