"""ATen's operators in a rolled loop, whose buffers are not laid out as a plain loop's tensors."""

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, rolled

from torch_tensorarray import scan, while_loop

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize(
    "loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy]
)
def test_a_loss_whose_out_form_resizes_its_result(loss, random):
    def loop(h, x, compile):
        def step(carry, x):
            h, total = carry
            error = loss(h.sigmoid(), x.detach().sigmoid())
            return (h + x, total + error), error

        return scan(step, (h, h.sum()), x, compile=compile)

    assert_like_plain(rolled, loop, random(16, 32), random(4, 16, 32))


def test_a_loss_as_the_condition(random):
    def loop(h, compile):
        return while_loop(lambda h: F.mse_loss(h, h * 0) > 1e-4, lambda h: h / 2, h, 99, compile)

    assert_like_plain(rolled, loop, random(16, 32))


def attention(t):
    return F.scaled_dot_product_attention(*[t[:, None]] * 3)


def unpooled(t):
    places = torch.arange(0, 16, 4, device=t.device).view(2, 2).repeat(2, 4, 1, 1)
    return F.max_unpool2d(t.view(2, 2, 2, 4).permute(0, 3, 1, 2), places, 2)


def masked_in_place(t):
    columns = t.mT * 1
    return attention(columns.masked_fill_(columns > 0.5, 0).mT)


def edited_through_views(t):
    columns = t.mT * 1
    columns[0].mul_(2)
    columns[:, 1:3].cumsum_(2)
    columns.diagonal().zero_()
    return F.group_norm(columns.mT.contiguous(), 2)


USES = {
    "attention": lambda t: attention(F.silu(t.mT).mT),
    "attention on a slice": lambda t: attention(t.mT.sin().mT[:1, 1:].expand(3, -1, -1)),
    "group norm": lambda t: F.group_norm(t.mT.tanh().mT, 2),
    "group norm's gradient": lambda t: F.group_norm(t, 2).mT.tanh().mT * t,
    "determinant": lambda t: torch.linalg.inv(t + 4 * torch.eye(4, device=t.device)).logdet(),
    "complex view": lambda t: torch.view_as_complex((t[..., :2].mT * 2).mT).abs(),
    "unpooling": unpooled,
    "masked in place": masked_in_place,
    "edited through views": edited_through_views,
    "as_strided": lambda t: (t.mT * 2)[1].as_strided((3, 2), (5, 1)),
    "as_strided_copy": lambda t: torch.as_strided_copy(t.mT * 2, (6,), (3,), 1),
    "as_strided_scatter": lambda t: torch.as_strided_scatter(t, t[0, 0] * 3, (4,), (2,), 1) * t,
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.rotated(6)
def test_an_operator_gets_the_strides_that_were_traced(name, random):
    def loop(h, x, compile):
        def step(h, x):
            h = (h + x).tanh()
            return h, USES[name](h)

        return scan(step, h, x, compile=compile)

    assert_like_plain(rolled, loop, random(2, 4, 4), random(3, 2, 4, 4), **TOLERANCES)


def test_a_scatter_into_a_steps_input_copies_only_that_step():
    x = torch.randn(1000, 256)

    def step(h, x):
        return h, torch.select_scatter(x, h, 0, 3)

    scan(step, x[0, 0], x, compile=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        ys = scan(step, x[0, 0], x, compile=True)[1]
    assert ys.equal(scan(step, x[0, 0], x)[1])
    assert sum(max(e.self_cpu_memory_usage, 0) for e in profile.events()) < 3 * x.nbytes
