"""Loops over many small systems: their layout, their tiles and their threads."""

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, rolled
from torch.testing import assert_close

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.ir.instructions import Tiles, walk


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(targets.find(torch.device("cpu")), "tile_bytes", 1024)


def has_tiles(program):
    return any(isinstance(instruction, Tiles) for instruction in walk(program.body))


def falling(h, x, w, t):
    square = (h * h).sum(-1, keepdim=True) + 1
    return h - w[0, 0] * h / square.sqrt() + x, square[:, 0]


def filtering(h, x, w, t):
    spread = w @ (h[:, :, None] * x[:, None]) @ w.T
    return (h @ w + spread[:, 0] / (2 + spread[:, 1, 1, None].square())).tanh(), spread.mean()


def driven(h, x, w, t):
    return torch.stack([h[:, 1], -h[:, 0].sin() + (0.3 * t).cos(), h[:, 2] * x[:, 0]], -1), t * 2


def attracted(h, x, w, t):
    return (h - h.mean() * w[0]).tanh(), h[5]


def chained(h, x, w, t):
    return (h.roll(1) - h * w[1]).tanh() + x, h.amax()


def looked_up(h, x, w, t):
    return (h + w[h.argmax(1)]).tanh(), h.gather(1, x.argmin(1, keepdim=True))


def integrated(h, x, w, t):
    return (h.cumsum(1) + torch.special.i0(x * h)).tanh(), F.pad(h, (1, 0))


INDEPENDENT = falling, filtering, driven


def loop_of(step, **options):
    def loop(h, xs, w, compile):
        def with_time(carry, x):
            h, y = step(carry[0], x, w, carry[1])
            return (h, carry[1] + 1), y

        return scan(with_time, (h, h.new_zeros(())), xs, compile=compile, **options)

    return loop


def arguments(rows):
    shapes = (rows, 3), (6, rows, 3), (3, 3)
    return [(0.5 * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("rows", [320, 331])
@pytest.mark.parametrize("step", [*INDEPENDENT, attracted, chained, looked_up, integrated])
@pytest.mark.rotated(5)
def test_only_independent_rows_get_tiles(step, rows, small_tiles, two_threads, programs):
    torch.compiler.reset()
    loop = loop_of(step, reverse=rows % 2 == 1)
    assert_like_plain(rolled, loop, *arguments(rows), rtol=1e-9, atol=1e-10)
    assert has_tiles(programs[0]) == (step in INDEPENDENT)


@pytest.mark.rotated(3)
def test_a_batch_that_varies_is_saved_with_its_rows_innermost(small_tiles, programs):
    for rows in 300, 301, 470, 2, 65:
        assert_like_plain(rolled, loop_of(falling), *arguments(rows), rtol=1e-9, atol=1e-10)
    assert any(programs[2].layouts) and has_tiles(programs[2])


@pytest.mark.rotated(3)
def test_every_thread_flushes_subnormal_numbers_if_asked(two_threads):
    def decay():
        start = torch.full((40_000, 3), 1e-30)
        return scan(lambda h, _: (h * 0.9, None), start, None, 200, compile=True)[0]

    assert_close(decay(), torch.full((40_000, 3), 1e-30 * 0.9**200), rtol=1e-3, atol=0)
    torch.set_flush_denormal(True)
    try:
        flushed = decay()
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any() and decay().all()
