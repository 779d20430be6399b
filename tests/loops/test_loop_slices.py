"""Prefixes and windows of an array in a rolled loop, whose length varies from step to step."""

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, in_a_graph, left_to_aten, rolled

from torch_tensorarray import TensorArray, scan, while_loop

EMULATED = pytest.param("emulated", marks=pytest.mark.slow)
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def by_broadcasting(ta, t, h, w):
    return ((ta[:t] * h).sum(2).softmax(0)[..., None] * ta[:t]).sum(0)


def by_einsum(ta, t, h, w):
    past = ta[:]
    return torch.einsum("tb,tbh->bh", torch.einsum("tbh,bh->tb", past, h).softmax(0), past)


def by_torchs_attention(ta, t, h, w):
    keys, values = (ta[: t + 1].unflatten(2, (2, 2)).permute(1, 2, 0, 3) for _ in range(2))
    return F.scaled_dot_product_attention(h.view(3, 2, 1, 2), keys, values * 2).flatten(1)


def by_masked_attention(ta, t, h, w):
    keys = ta[:].transpose(0, 1)
    mask = keys[:, None, :, 0] > 0
    return F.scaled_dot_product_attention(torch.stack([h, -h], 1), keys, keys, mask, scale=2).sum(1)


def a_window(ta, t, h, w):
    return ta[t - 2 : t + 1].sum(0) + ta[-2:].mean(0) * ta[t:-1].sum(0).cos()


def with_a_layer(ta, t, h, w):
    return F.linear(torch.cat([ta[:t], h[None]]), w, w[0]).tanh().mean(0)


def with_positions(ta, t, h, w):
    past = ta[:]
    count = past.shape[0]
    decay = 0.5 ** (count - torch.arange(count, device=h.device))
    return (past * decay[:, None, None]).amax(0) / count


def with_two_lengths_that_must_fit(ta, t, h, w):
    return (torch.cat([h[None], ta[:t]]) * ta[: t + 1]).sum(0)


def without_a_batch(ta, t, h, w):
    keys = ta[:][:, 0]
    return (h @ keys.T).softmax(-1) @ keys + (keys @ h[0]).cumsum(0) @ keys


def as_a_convolution(ta, t, h, w):
    ta.append(h).append(h * h)
    return (ta[-3:] * w[:3, None]).sum(0) + ta[t : t + 1].reshape(h.shape)


def for_a_truth(ta, t, h, w):
    return h * (ta[:t] > 0).any(0) + (ta[:t] > 0).all(0)


USES = [
    without_a_batch,
    as_a_convolution,
    for_a_truth,
    by_broadcasting,
    by_einsum,
    by_torchs_attention,
    by_masked_attention,
    a_window,
    with_a_layer,
    with_positions,
    with_two_lengths_that_must_fit,
]


def looking_back(use, x, w, compile, **options):
    def step(carry, x):
        t, h, ta = carry
        ta.append(x + h)
        h = (use(ta, t, h, w) @ w).tanh()
        return (t + 1, h, ta), h

    options = options or {"size": 3 * len(x), "contiguous": True}
    init = torch.tensor(0, device=x.device), x[0], TensorArray(**options)
    (_, _, ta), ys = scan(step, init, x, compile=compile)
    return ys, ta


@pytest.mark.parametrize("use", USES)
@pytest.mark.rotated(8)
def test_uses_of_a_slice(use, random):
    assert_like_plain(rolled, looking_back, use, random(6, 3, 4), random(4, 4))


@pytest.mark.slow
def test_a_slice_inside_compile(random):
    assert_like_plain(in_a_graph, looking_back, by_torchs_attention, random(6, 3, 4), random(4, 4))


@pytest.mark.parametrize("device", ["cpu", CUDA, EMULATED], indirect=True)
def test_attention_calls_nothing_and_saves_no_prefix(device, random, programs):
    assert_like_plain(rolled, looking_back, by_torchs_attention, random(6, 3, 4), random(4, 4))
    assert left_to_aten(programs) <= {"copy_"}
    saved = [buffer.type.shape for buffer in programs[0].results]
    assert all(sum(not isinstance(size, int) for size in shape) <= 1 for shape in saved)


def test_a_slice_keeps_its_values_when_they_are_overwritten(random):
    def overwriting(ta, t, h, w):
        past = ta[:]
        ta.write(t // 2, h * h)
        return (past * past).mean(0)

    def loop(x, w, compile):
        options = {"dynamic_size": True, "overwrite": True}
        return looking_back(overwriting, x, w, compile, **options)

    assert_like_plain(rolled, loop, random(6, 3, 4), random(4, 4))


def test_a_prefix_of_a_growing_array_in_a_while_loop(random, monkeypatch):
    monkeypatch.setattr("torch_tensorarray.loops._with_arrays._FIRST_ROOM", 2)

    def loop(h, compile):
        def body(ta):
            return ta.append((ta[:] * ta[-1]).sum(0).sin())

        ta = TensorArray(dynamic_size=True).append(h)
        return while_loop(lambda ta: len(ta) < 9, body, ta, compile=compile)

    assert_like_plain(rolled, loop, random(3))


def test_dropout_on_a_prefix_has_one_mask_in_both_passes(device):
    def step(ta, x):
        return ta, F.dropout(ta.append(x)[:]).sum(0)

    x = torch.ones(5, 7, device=device, requires_grad=True)
    ys = scan(step, TensorArray(dynamic_size=True), x, compile=True)[1]
    assert torch.autograd.grad(ys.sum(), x)[0].sum(0).equal(ys.sum(0))


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda ta, t, h, w: (ta[:] * ta[:3]).sum(0), "does not fit its use"),
        (lambda ta, t, h, w: ta[:t].amax(0), "does not fit its use|non-zero size"),
        (lambda ta, t, h, w: ta[:][0] + ta[:t][0], "does not fit its use"),
        (lambda ta, t, h, w: ta[:t].max(0).values, "non-zero size"),
        (lambda ta, t, h, w: ta[:][t + 1], "out of bounds"),
        (lambda ta, t, h, w: (ta[-3:] * w[:3, None]).sum(0), "does not fit its use"),
        (lambda ta, t, h, w: h * ta[:].squeeze().sum(0).mean(), "squeeze"),
        (lambda ta, t, h, w: (ta[-4:] * w[: ta[-4:].shape[0], None]).sum(0), "cannot follow"),
        (lambda ta, t, h, w: F.scaled_dot_product_attention(h, *[ta[:]] * 2, t), "bool or float"),
        (lambda ta, t, h, w: ta[:][::2].sum(0), "cannot follow"),
        (lambda ta, t, h, w: h if ta[:].shape[0] > 2 else -h, "cannot be rolled"),
    ],
)
@pytest.mark.rotated(6)
def test_what_a_length_does_not_allow(use, phrase):
    with pytest.raises((RuntimeError, IndexError), match=phrase):
        looking_back(use, torch.randn(6, 3, 4), torch.randn(4, 4), compile=True)


@pytest.mark.slow
def test_slices_without_generated_code(random):
    from emulated_gpu import for_the_cpu

    def use(ta, t, h, w):
        ta.write(t, ta[-1] * 2)
        return by_broadcasting(ta, t + 1, h, w)

    def loop(x, w, compile):
        return looking_back(use, x, w, compile, dynamic_size=True, overwrite=True)

    with for_the_cpu(None):
        assert_like_plain(rolled, loop, random(4, 3, 4), random(4, 4))
