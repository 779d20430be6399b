"""Ordinary Python and PyTorch in the step of a `scan`."""

import math

import numpy as np
import pytest
import torch
from loop_helpers import assert_like_plain, rolled
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop

RATES, DT, COLUMN = np.array([0.5, 0.25, 0.1], "float32"), np.float64(0.01), np.int64(2)
pytestmark = pytest.mark.slow


def lowered(v, limit):
    v = v * 1
    v[v > limit] -= limit
    return v


def roots(v):
    v = v * 1
    v[v > 0] = (v[v > 0] * 2).sqrt()
    return v


def rows_scaled(v, scale):
    v, mask = v * 1, v[:, 0] > 0
    v[mask] = v[mask] * scale + v[mask]
    return v


def halved_real_part(h, x):
    z = torch.complex(h, x)
    z.real *= 0.5
    z.imag = 0.25
    return (z * z).real + x


UPDATES = {
    "numpy scalars": lambda h, x, t, xs: h + math.sqrt(DT) * x + h[:, COLUMN, None] * float(DT),
    "numpy arithmetic": lambda h, x, t, xs: h + x * (1 - DT / 2) + (RATES * 2)[1],
    "numpy array": lambda h, x, t, xs: h * RATES[0] + x * torch.from_numpy(RATES)[:, None].to(x),
    "under a mask": lambda h, x, t, xs: lowered(h + x, 0.3),
    "steep under a mask": lambda h, x, t, xs: roots(h + x),
    "rows under a mask": lambda h, x, t, xs: rows_scaled(h + x, xs[0, 0]).tanh(),
    "prefix": lambda h, x, t, xs: h.sin() + xs[: t + 1].mean(0),
    "suffix and stretch": lambda h, x, t, xs: h + xs[t:].sum(0) + xs[-t : 2 * t, :, 1:2].sum(0),
    "prefix of the last axis": lambda h, x, t, xs: h + xs.permute(1, 2, 0)[..., :t].sum(-1),
    "window at an int32": lambda h, x, t, xs: (
        h + (lambda n: xs[n : n + 2].sum(0))(torch.as_tensor(t % 3).int())
    ),
    "lists": lambda h, x, t, xs: h * [0.1, 0.5, 0.2][t % 3] + list(xs)[-t],
    "real part": lambda h, x, t, xs: halved_real_part(h.tanh(), x),
    "counts": lambda h, x, t, xs: (
        h * x + torch.bincount(x.argmax(-1), x[:, 0].detach(), minlength=4)
    ),
}


def looping(update):
    def run(xs, compile):
        step = lambda carry, x: ((carry[0] + 1, update(carry[1], x, carry[0], xs)), None)
        return scan(step, (0, torch.zeros_like(xs[0])), xs, compile=compile)[0][1]

    return run


@pytest.mark.rotated(4)
@pytest.mark.parametrize("name", UPDATES)
def test_it_rolls(name, random):
    assert_like_plain(rolled, looping(UPDATES[name]), random(6, 3, 4))


def edits_a_prefix(h, x, t, xs):
    xs[:t].mul_(2)
    return h


def edits_an_item(h, x, t, xs):
    [h, x * 1][t % 2].add_(1)
    return h


def two_masks(h, x, t, xs):
    h = h + x
    h[x.flip(0) < 0] = h[x < 0]
    return h


REFUSED = {
    "in place": edits_a_prefix,
    "another name": edits_an_item,
    "two masks": two_masks,
    "depends on data": lambda h, x, t, xs: h + x[x > 0].mean(),
    "outgrows its minlength": lambda h, x, t, xs: (
        h + torch.bincount(x.argmax(-1) + 3, minlength=4)[:4]
    ),
    "of one shape": lambda h, x, t, xs: h + [x, x[0]][t % 2],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_copy_cannot_stand_for_is_refused(cause):
    with pytest.raises(RuntimeError, match=f"cannot be rolled.*{cause}"):
        looping(REFUSED[cause])(torch.randn(6, 3, 4), True)


def test_a_list_has_pythons_bounds():
    with pytest.raises(IndexError, match="list index"):
        looping(lambda h, x, t, xs: h + [1.0, 2.0][t])(torch.randn(6, 3, 4), True)


@pytest.mark.parametrize("steps", [1, 2, 3, 6])
def test_a_carry_that_settles_at_the_second_step(steps, random):
    def run(xs, compile):
        def step(last, x):
            y = x + 0.5 * last[0] - 0.2 * last[1]
            return (y, last[0]), y

        def body(carry):
            return carry[0] + 1, (carry[1] + carry[2] + xs[0]).sin(), carry[1]

        last = while_loop(lambda c: c[0] < steps, body, (0, 0, 0), compile=compile)[1]
        return scan(step, (0, 0), xs, compile=compile)[1], last

    assert_like_plain(rolled, run, random(steps, 3, 4))


def test_like_modules_at_the_counter():
    layers, xs = nn.ModuleList(nn.Linear(4, 4) for _ in range(6)), torch.randn(6, 3, 4)
    run = looping(lambda h, x, t, xs: layers[t](h + x).tanh())
    assert_like_plain(rolled, run, xs, parameters=layers.parameters())
    layers = nn.ModuleList(nn.LeakyReLU(n / 9) for n in range(6))
    with pytest.raises(RuntimeError, match="differ only in their weights"):
        run(xs, True)


class Counting(nn.Module):
    def __init__(self, keep):
        super().__init__()
        keep(self, "count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + 1
        return x


@pytest.mark.parametrize(
    "keep", [nn.Module.register_buffer, lambda m, name, _: setattr(m, name, 0)]
)
def test_modules_at_the_counter_keep_no_state(keep):
    layers = nn.ModuleList(Counting(keep) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*(no state|side effect)"):
        looping(lambda h, x, t, xs: layers[t % 2](h + x))(torch.randn(6, 3, 4), True)


WEIGHTS = {
    "orthogonal": parametrizations.orthogonal,
    "weight norm": nn.utils.weight_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_weight_that_a_module_computes_and_keeps(kind):
    layer = WEIGHTS[kind](nn.Linear(4, 4))

    def run(xs, compile):
        with parametrize.cached():
            return looping(lambda h, x, t, xs: layer(h + x))(xs, compile), layer.weight

    for _ in range(2):
        assert_like_plain(rolled, run, torch.randn(6, 3, 4), parameters=layer.parameters())
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.mul_(0.9)


def test_a_generator_of_the_users(device):
    generator, w = torch.Generator(device), torch.ones((), device=device, requires_grad=True)

    def run(compile, **options):
        generator.manual_seed(3)
        step = lambda h, _: (
            (h * w + torch.randn(4, generator=generator, device=device)).sin(),
            None,
        )
        h = scan(step, torch.zeros(4, device=device), length=9, compile=compile, **options)[0]
        return h, torch.autograd.grad(h.sum(), w), torch.rand(2, generator=generator, device=device)

    before = torch.get_rng_state()
    assert_close(run(True), run(False))
    assert_close(run(True, checkpoint=3), run(False))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("second", [None, torch.Generator()], ids=["default", "another"])
def test_two_sources_of_random_numbers_are_refused(second):
    own = torch.Generator()

    def step(h, _):
        return h + torch.rand(2, generator=own) + torch.rand(2, generator=second), None

    with pytest.raises(RuntimeError, match=r"cannot be rolled.*generator.*use one"):
        scan(step, torch.zeros(2), length=3, compile=True)
