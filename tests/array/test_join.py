"""The kernel behind stack, gather and concat, against ATen."""

import random

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from torch_tensorarray import TensorArray


def holding(values):
    ta = TensorArray(size=len(values), clear_after_read=False)
    for index, value in enumerate(values):
        ta.write(index, value)
    return ta


def oddly_laid_out(rng, shape, dtype, device):
    """A tensor with a random offset, order of dimensions, gaps and broadcast."""
    order = list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    base = torch.randint(0, 100, [shape[d] * steps[d] + 1 for d in order], device=device).to(dtype)
    base = base.permute([order.index(d) for d in range(len(shape))])
    starts = [rng.randrange(2) for _ in shape]
    cuts = [
        slice(at, at + n * step, step) for at, n, step in zip(starts, shape, steps, strict=True)
    ]
    value = base[tuple(cuts)]
    if rng.random() < 0.4:
        return value.contiguous()
    return value[:1].expand(shape) if shape and shape[0] and rng.random() < 0.2 else value


@pytest.mark.parametrize("seed", range(60))
def test_any_layout(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice([torch.uint8, torch.float16, torch.float32, torch.complex128])
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randrange(3))]
    shape += rng.choice([[], [7], [64], [1000], [5001]])
    values = [oddly_laid_out(rng, shape, dtype, device) for _ in range(rng.randint(1, 5))]
    for dim in range(len(shape) + 1):
        assert holding(values).stack(dim).equal(torch.stack(values, dim))
    ragged = [oddly_laid_out(rng, [rng.randrange(9), *shape], dtype, device) for _ in range(7)]
    assert holding(ragged).concat().equal(torch.cat(ragged))


@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag])
def test_lazy_conjugates_and_negations(lazy, device):
    values = [lazy(torch.randn(40, dtype=torch.complex64, device=device)) for _ in range(2)]
    assert_close(holding(values).stack(), torch.stack(values))


def test_subclasses_go_through_aten(device):
    x = torch.randn(2, 3, device=device)
    stacked = holding([TwoTensor(row.clone(), -row) for row in x]).stack()
    assert_close((stacked.a, stacked.b), (x, -x))


def test_autocast_casts_nothing(device):
    x = torch.randn(2, 40, 2, dtype=torch.float16, device=device).mT
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(holding(x.unbind()).stack(), x)


@pytest.mark.cuda
def test_one_launch_on_the_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.zeros(1000, 256, device="cuda")
        ta = holding(x.data.unbind())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            ta.stack()
            stream.synchronize()
        torch.cuda._sleep(10**8)
        x.add_(1)  # The kernel sees this only if it is queued behind it.
        assert ta.stack().eq(1).all()
    assert sum("join_tiles" in event.name for event in profile.events()) == 1


@pytest.mark.cuda
def test_more_than_2_to_the_32_bytes():
    element = torch.arange(251, dtype=torch.uint8, device="cuda").repeat(2**32 // 251 + 1)
    stacked = holding([element, element]).stack()
    assert stacked[0].equal(element) and stacked[1].equal(element)


@pytest.mark.cuda
def test_stack_in_a_cuda_graph():
    x = torch.zeros(3, 4, device="cuda")
    ta, graph = holding(x.data.unbind()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stacked = ta.stack()
    x.add_(1)
    graph.replay()
    assert_close(stacked, x)
