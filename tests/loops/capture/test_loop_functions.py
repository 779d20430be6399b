"""An autograd.Function in a step keeps its own rules under a transform, or is refused."""

import functools

import pytest
import torch
from modes import compiled
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

from torch_tensorarray import scan


class Rounded(torch.autograd.Function):
    """A product that is rounded, with the slopes of one that is not."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return (x * w).round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        pairs = zip(reversed(ctx.saved_tensors), ctx.needs_input_grad)
        return tuple(gradient * other if is_needed else None for other, is_needed in pairs)


class WithTangents(Rounded):
    @staticmethod
    def jvp(ctx, dx, dw):
        return dx + dw


class WithOwnVmap(Rounded):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, dims, x, w):
        return x + w, 0


def power(w, function=Rounded.apply, compile=True):
    return scan(lambda h, _: (function(h, w), None), torch.ones_like(w), None, 3, False, compile)[0]


def by_backward(f, w):
    return torch.autograd.grad(f(w.requires_grad_()).sum(), w)


def with_a_constant(w, compile):
    step = lambda h, _: (Rounded.apply(h * w, h.new_full((), 1.5)), None)  # noqa: E731
    return scan(step, w, length=3, compile=compile)[0]


@pytest.mark.parametrize(
    ("loop", "transform"),
    [
        (power, lambda f, w: vmap(grad(f))(w)),
        (with_a_constant, lambda f, w: grad(lambda w: vmap(f)(w).sum())(w)),
        (with_a_constant, lambda f, w: by_backward(vmap(f), w)),
    ],
)
def test_first_derivatives_of_a_batch(loop, transform, device):
    w = torch.tensor([1.2, 2.2], device=device)
    assert_close(*(transform(functools.partial(loop, compile=c), w) for c in (True, False)))


def test_an_argument_that_got_its_history_through_a_view():
    def edited(h, w):
        x = torch.zeros(2)
        x[:1].copy_((h * w)[:1])
        return Rounded.apply(x, torch.tensor(1.5)) + h

    forms = (functools.partial(power, function=edited, compile=c) for c in (True, False))
    assert_close(*(by_backward(form, torch.tensor([1.2, 2.2])) for form in forms))


def test_a_subclass_with_another_backward_is_traced_again():
    class Doubled(Rounded):
        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient, 2 * gradient

    w = torch.tensor([1.2, 2.2])
    for function in (Rounded.apply, Doubled.apply):
        forms = (functools.partial(power, function=function, compile=c) for c in (True, False))
        assert_close(*(by_backward(form, w) for form in forms))


REFUSED = {
    "second derivative": lambda w: grad(grad(power))(w[0]),
    "batched closure": lambda w: by_backward(vmap(power), w),
    "forward mode": lambda w: jacfwd(power)(w),
    "own jvp": lambda w: torch.no_grad()(jacfwd(power))(w, WithTangents.apply),
    "own vmap": lambda w: vmap(lambda w: power(w, WithOwnVmap.apply))(w),
    "vmap in the step": lambda w: by_backward(
        lambda w: power(w, vmap(lambda h, w: Rounded.apply(h, w))), w
    ),
    "grad in a graph": lambda w: compiled(grad(lambda w: power(w, Rounded.apply)))(w[0]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_no_rule_is_dropped_silently(name):
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*Function"):
        REFUSED[name](torch.tensor([1.2, 2.2]))
