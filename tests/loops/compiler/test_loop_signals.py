"""Random numbers, Fourier transforms, stencils, and the order in which a loop takes its rows."""

import functools

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, left_to_aten, rolled
from torch.testing import assert_close

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.ir.instructions import AtenCall, Loop, Nest, walk


def in_a_step(program):
    loops = [i for i in walk(program.body) if isinstance(i, Loop) and i.stride == 1]
    return [instruction for loop in loops for instruction in walk(loop.body)]


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": 3}], ids=str)
@pytest.mark.rotated(3)
def test_numbers_drawn_for_many_steps_are_those_of_single_steps(options, monkeypatch, programs):
    monkeypatch.setattr(targets.find(torch.device("cpu")), "chunk_bytes", 1)

    def loop(h, xs, compile):
        def step(h, x):
            h = h * torch.randn(3, 1, dtype=h.dtype) + x * torch.rand(7) + torch.randn_like(h)
            h = F.dropout(h, 0.3) * torch.empty(7).exponential_(2) + torch.empty(1).uniform_(2, 3)
            return h.tanh() + torch.empty(3, 1).normal_(1, 0.1), h

        return scan(step, h, xs, compile=compile, **options)

    h, xs = (torch.randn(*n, 3, 7, dtype=torch.float64, requires_grad=True) for n in ((), (10,)))
    assert_like_plain(rolled, loop, h, xs)
    assert left_to_aten(programs) == {"draw"}
    assert not any(isinstance(i, AtenCall) for program in programs for i in in_a_step(program))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.rotated(4)
def test_fourier_transforms_keep_their_plans(dtype, programs):
    def loop(h, xs, compile):
        def step(h, x):
            fft, size = torch.fft, h.shape[-2:]
            h = fft.irfft(fft.rfft(h, norm="ortho") * fft.rfft(x), h.shape[-1]).tanh()
            z = fft.ifft2(fft.fft(h + 1j * x) * x, norm="forward")
            ys = fft.fft(x[0, :, 0] + 0j).real, fft.irfftn(z[..., :3])
            return fft.irfft2(fft.rfft2(z.imag.tanh()) * 0.5j, size), ys

        return scan(step, h, xs, compile=compile)

    h, xs = (torch.randn(*n, 2, 6, 5, dtype=dtype).mul(0.2).requires_grad_() for n in ((), (3,)))
    assert_like_plain(rolled, loop, h, xs, rtol=1e-3, atol=1e-3)
    is_planned = torch.ops._tensorarray_internal.has_fourier_plans()
    assert is_planned == (left_to_aten(programs[:1]) == {"fourier_transform"})


@pytest.mark.rotated(3)
def test_a_stencil_that_edits_slices_copies_no_whole_field(programs):
    def loop(e, h, speed, compile):
        def step(fields, _):
            e, h = (field.clone() for field in fields)
            h[:, :-1] = h[:, :-1] + e[:, 1:] - e[:, :-1]
            e[1:, 1:] = e[1:, 1:] + speed * (h[1:, 1:] - h[1:, :-1])
            e[3, 4] = e[3, 4] + 1
            return (e, h), e[7, 4]

        return scan(step, (e, h), None, 5, compile=compile)

    fields = [torch.randn(size, size, requires_grad=True) for size in (20, 20, 19)]
    assert_like_plain(rolled, loop, *fields, rtol=1e-4, atol=1e-3)
    shapes = [i.shape for program in programs for i in in_a_step(program) if isinstance(i, Nest)]
    assert shapes and not {(20, 20), (400,)} & set(shapes)


def lagging(h, xs, compile, **options):
    """It starts from a zero under a root, and hands a row of `xs` on as its carry."""

    def step(carry, x):
        total, last = carry
        return ((total.sqrt() + x.square() + last * h).abs(), x), total

    start = torch.zeros_like(h), h
    return scan(step, start, xs.movedim(-1, 0), reverse=True, compile=compile, **options)


@pytest.mark.parametrize("options", [{}, {"checkpoint": 8}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.rotated(6)
def test_a_reverse_loop_along_the_last_axis(dtype, options, roll, device):
    h, xs = (
        torch.rand(2, 19, *n, dtype=dtype, device=device).requires_grad_() for n in ((), (35,))
    )
    assert_like_plain(roll, functools.partial(lagging, **options), h, xs)


@pytest.mark.rotated(3)
def test_a_reverse_loop_under_transforms_and_without_a_flipped_copy():
    h, xs = torch.rand(3, dtype=torch.float64), torch.rand(3, 5, dtype=torch.float64)
    assert lagging(h, xs, True)[0][1].data_ptr() == xs.data_ptr()

    def derivatives(compile):
        def total(h):
            return (lagging(h, xs, compile)[1] * torch.arange(5)[:, None]).sum()

        return torch.func.jacfwd(total)(h), torch.func.hessian(total)(h)

    assert_close(derivatives(True), derivatives(False))


@pytest.mark.rotated(3)
def test_rows_with_nan_and_ties_are_ordered_as_in_aten():
    xs = torch.randint(5, (4, 2, 40)).double()
    xs[1:, :, ::7] = torch.nan

    def step(_, x):
        edges = x.sort()[0]
        places = [torch.searchsorted(e, x, right=r) for e in (edges, x[0]) for r in (False, True)]
        pooled = F.max_pool2d(x[None], (2, 9), return_indices=True)
        orders = x.sort(descending=True), x.sort(stable=True), x[:, :16].sort()
        return None, (orders, x.topk(9), x.repeat(1, 4).topk(2), places, pooled)

    got, wanted = (scan(step, None, xs, compile=compile)[1] for compile in (True, False))
    assert_close(got, wanted, equal_nan=True)
