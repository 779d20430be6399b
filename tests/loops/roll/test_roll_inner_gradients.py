"""Gradients that a step takes itself, in a branch or for one."""

import pytest
import torch
from rolling import rolls, weights
from torch.autograd import forward_ad
from torch.func import grad, jacrev, vjp

from torch_tensorarray import roll

W = weights(4, 4)
CASES = {}


def case(function):
    return CASES.setdefault(function.__name__, function)


def energy(h):
    return (h @ W).sin().sum()


def force(h, create_graph=True):
    return torch.autograd.grad(energy(h), h, create_graph=create_graph)[0]


def in_a_branch(slope):
    def run(x):
        h = x[0]
        for row in x:
            h = h + row
            if row.sum() > 0:
                h = h - 0.1 * slope(h)
        return h

    return run


CASES["grad"] = in_a_branch(grad(energy))
CASES["vjp"] = in_a_branch(lambda h: vjp(energy, h)[1](torch.ones(()))[0])
CASES["jacrev"] = in_a_branch(jacrev(energy))
CASES["autograd"] = in_a_branch(force)
CASES["detached"] = in_a_branch(lambda h: force(h.detach().requires_grad_(), False))


@case
def until_it_is_flat(x):
    h = x[0]
    for _ in range(len(x)):
        slope = grad(energy)(h)
        if slope.norm() < 1e-6:
            break
        h = h - 0.01 * slope
    return h


@case
def dropped_where_it_is_infinite(x):
    h = x[0]
    for t, row in enumerate(x):
        slope = grad(lambda v: (v * W[0] * (t % 2)).square().sum().sqrt())(h + row)
        if t % 2:
            h = h - 0.1 * slope
    return h


@case
def of_an_earlier_value_that_is_infinite(x):
    h = x[0]
    for t, row in enumerate(x):
        moved = h + row
        size = (moved * (t % 2)).square().sum().sqrt()
        if t % 2:
            h = h - 0.1 * torch.autograd.grad(size, moved, create_graph=True)[0]
    return h


@pytest.mark.slow
@pytest.mark.rotated(4)
@pytest.mark.parametrize("name", CASES)
def test_it_is_the_plain_loops(name):
    rolls(CASES[name], W)


def for_a_tensor_with_two_names(h, row):
    first = chosen = (h + row).tanh()
    if row.sum() > 0:
        chosen = first * 2
    return torch.autograd.grad((chosen * first).sum(), chosen, create_graph=True)[0]


def that_may_be_none(h, row):
    used, other = row.detach().requires_grad_(), h.detach().requires_grad_()
    loss = used * other if row.sum() > 0 else used * 2
    slope = torch.autograd.grad(loss.sum(), (used, other), allow_unused=True)[1]
    return h + (1 if slope is None else slope)


def of_a_dual_tensor(h, row):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(forward_ad.make_dual(h, row).sin()).tangent
    return h if tangent is None else tangent


@pytest.mark.slow
@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (for_a_tensor_with_two_names, "a branch has chosen"),
        (that_may_be_none, "materialize_grads"),
        (of_a_dual_tensor, "dual"),
    ],
)
def test_one_that_a_trace_would_get_wrong_is_refused(step, cause):
    def run(x):
        h = x[0]
        for row in x:
            h = step(h, row)
        return h

    with pytest.raises(RuntimeError, match=f"cannot be rolled: .*{cause}"):
        roll(run, strict=True)(weights(12, 3, 4))
