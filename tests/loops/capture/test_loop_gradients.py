"""Steps that call torch.autograd.grad."""

import pytest
import torch
from loop_helpers import assert_like_plain, rolled
from torch.autograd import grad
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan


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


def through_an_array(q, w):
    def step(carry, _):
        t, states = carry
        h = states[t] * w
        return (t + 1, states.write(t + 1, h)), grad(h.sum(), w, retain_graph=True)[0]

    return step, (torch.tensor(0), TensorArray(size=4, contiguous=True).write(0, q.detach()))


def through_a_carry_that_becomes_the_closure(q, w):
    return lambda h, _: (w, grad((h * w).sum(), h)[0]), q


def through_an_edited_tensor(q, w):
    state = w * 1

    def step(h, _):
        (slope,) = grad((h * state.clone()).sum(), state, retain_graph=True)
        return state.add_(1).sin(), slope

    return step, q


@pytest.mark.parametrize("make", [f for name, f in globals().items() if name.startswith("through")])
def test_a_gradient_that_would_leave_the_step(make, random):
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*also flow through earlier steps"):
        scan(*make(random(3), random(3)), length=3, compile=True)


def test_a_hook_on_what_it_asks_for(random):
    w = random(3)
    w.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with pytest.raises(RuntimeError, match="would run the hooks"):
        scan(lambda h, _: (h, grad(w.exp().sum(), w)[0]), None, length=2, compile=True)


@pytest.mark.parametrize("allow_unused", [False, True])
def test_through_a_rollout(allow_unused, random):
    def run(controls, compile):
        def improve(u, _):
            u = u.detach().requires_grad_()
            cost = scan(lambda a, r: (a.sin() + r * r, None), u[0] * 0, u, compile=compile)[0]
            (slope,) = grad(cost, u, allow_unused=allow_unused)
            return u if slope is None else u - 0.1 * slope, None

        return scan(improve, controls, length=3, compile=compile)[0]

    controls = random(4)
    assert_close(run(controls, True), run(controls, False))


def test_training_in_a_loop_under_no_grad(random):
    xs, start = random(5, 2, 3), random(3, 3)

    def run(compile):
        w, bias = start.detach().clone().requires_grad_(), start[0].detach().requires_grad_()

        def step(_, x):
            with torch.enable_grad():
                loss = (x @ w.T + bias).square().sum()
                of_w, of_bias = grad(loss, [w, bias])
            w.sub_(0.1 * of_w)
            return None, of_bias

        with torch.no_grad():
            return scan(step, None, xs, compile=compile)[1], w

    assert_close(run(True), run(False))
