"""An infinite slope gives NaN only where it does in the plain loop, which has no needless zeros."""

import functools

import pytest
import torch
from loop_helpers import assert_like_plain
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop

XS = torch.tensor([[1.0, 2.0], [0.5, 1.5], [2.0, 1.0], [1.0, 0.0]])


def from_rest(w, compile, **options):
    step = lambda v, x: (v + w * (x + 1) - 0.1 * v.sqrt(), None)  # noqa: E731
    return scan(step, torch.zeros(2), XS, compile=compile, **options)[0].sum()


def from_rest_until_full(w, compile):
    body = lambda v: v + w - 0.1 * v.sqrt()  # noqa: E731
    return while_loop(lambda v: v.sum() < 9, body, torch.zeros(2), compile=compile).sum()


def two_steps_late(w, compile):
    def step(carry, x):
        speed, place = carry
        return (speed + w, place + speed + place**0.5), place

    return scan(step, (torch.zeros(2),) * 2, XS, compile=compile)[1].square().sum()


def an_unused_last_carry(w, compile, **options):
    step = lambda h, x: ((h * w * x).sqrt(), h)  # noqa: E731
    return scan(step, torch.ones(2), XS, compile=compile, **options)[1].square().sum()


def only_the_last_step_counts(w, compile):
    step = lambda c, x: ((c[0] + w, (w * x).sqrt()), None)  # noqa: E731
    return sum(scan(step, (XS[0], XS[1]), XS.flip(0), compile=compile)[0]).square().sum()


def an_unused_estimate(w, compile):
    def body(carry):
        left, level, size = carry
        return left - 1, level + size * w, (w * (left - 1)).sqrt()

    init = torch.tensor(3.0), XS[0], XS[1]
    return while_loop(lambda c: c[0] > 0, body, init, compile=compile)[1].square().sum()


def padding_in_the_last_input(w, compile):
    xs = torch.cat([XS, torch.full((1, 2), torch.nan)])[:, None].repeat(1, 8, 8)
    weights = w.repeat(8).diag() / 4
    step = lambda h, x: ((h + x @ weights).tanh(), h)  # noqa: E731
    return scan(step, xs[0], xs, compile=compile)[1].square().sum()


def in_an_inner_loop(w, compile):
    step = lambda h, _: (h + an_unused_last_carry(h * w, compile) / 50, None)  # noqa: E731
    return scan(step, torch.ones(2), length=2, compile=compile)[0].sum()


def unused_by_the_outer_loop(w, compile):
    def step(carry, _):
        inner = lambda c, _: ((c[0] * w + c[1], (c[2] * w).sqrt(), c[2] - 1), None)  # noqa: E731
        return scan(inner, carry, length=1, compile=compile)

    return scan(step, (XS[0], XS[1], torch.ones(2)), length=2, compile=compile)[0][0].sum()


def a_constant_carry(w, compile):
    step = lambda c, x: ((c[0] * w + c[1].sqrt(), c[1] * 2), None)  # noqa: E731
    return scan(
        step, (XS[0], torch.zeros(2)), XS, compile=compile, checkpoint=2 * compile or False
    )[0][0].sum()


def twice_by_backward(function):
    def hessian_row(w):
        w = w.requires_grad_()
        (gradient,) = torch.autograd.grad(function(w), w, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), w)

    return hessian_row


def tangent_under_no_grad(function):
    return torch.no_grad()(lambda w: torch.func.jvp(function, (w,), (torch.ones(2),)))


AT_THE_START = [from_rest, from_rest_until_full, two_steps_late]
AT_THE_END = [an_unused_last_carry, only_the_last_step_counts, an_unused_estimate]
DERIVATIVES = [tangent_under_no_grad, twice_by_backward, torch.func.hessian]
CASES = [
    *((loop, derivative) for loop in AT_THE_START for derivative in DERIVATIVES),
    *(
        (loop, derivative)
        for loop in AT_THE_END
        for derivative in (torch.func.grad, DERIVATIVES[1])
    ),
    (functools.partial(from_rest, checkpoint=2), twice_by_backward),
    (padding_in_the_last_input, torch.func.grad),
    (a_constant_carry, torch.func.jacfwd),
]


@pytest.mark.slow
@pytest.mark.rotated(8)
@pytest.mark.parametrize(("loop", "derivative"), CASES)
def test_under_a_transform(loop, derivative):
    got, wanted = (
        derivative(functools.partial(loop, compile=compile))(torch.tensor([2.0, 1.5]))
        for compile in (True, False)
    )
    assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "loop",
    [
        *AT_THE_END,
        padding_in_the_last_input,
        in_an_inner_loop,
        unused_by_the_outer_loop,
        functools.partial(an_unused_last_carry, checkpoint=3),
    ],
)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("emulated", marks=pytest.mark.rotated(6))], indirect=True
)
def test_by_backward(loop, device):
    w = torch.tensor([2.0, 1.5], requires_grad=True)
    assert_like_plain(lambda run: functools.partial(run, compile=True), loop, w)


def test_in_a_graph(roll):
    assert_like_plain(roll, only_the_last_step_counts, torch.tensor([2.0, 1.5], requires_grad=True))


def test_a_slope_that_a_gradient_does_reach_still_gives_nan():
    w = torch.zeros(2, requires_grad=True)
    step = lambda h, x: ((h * w).sqrt(), h * h)  # noqa: E731
    for compile in (False, True):
        ys = scan(step, torch.ones(2), XS, compile=compile)[1]
        assert torch.autograd.grad(ys.sum(), w)[0].isnan().all()
