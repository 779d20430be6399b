"""Traces and plans live as long as something needs them, and no longer."""

import gc

import pytest
import torch
from loop_helpers import rnn
from modes import compiled
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import scan
from torch_tensorarray.loops._capture import traces as eager
from torch_tensorarray.loops._compiler import registry

pytestmark = pytest.mark.slow


@pytest.fixture
def new_plans():
    """Counts the plans that were made in this test and are still alive."""
    torch.compiler.reset()
    earlier = list(registry._plans.values())

    def count():
        while gc.collect():
            pass
        return len(registry._plans) - len(earlier)

    return count


def total(rank=1, name="a"):
    """Each rank has traces of its own, and each name is another one among those."""
    step = lambda h, x: (h + len(name) * x, None)  # noqa: E731
    return scan(step, torch.zeros([1] * rank), torch.ones(2), compile=True)[0]


@pytest.mark.rotated(8)
def test_old_traces_are_dropped(new_plans, monkeypatch):
    monkeypatch.setattr(eager, "MOST_TRACES", 8)
    for n in [*range(1, 13), 1]:
        assert total(rank=n) == 2 and total(name="a" * n) == 2 * n
        assert 0 < new_plans() <= 8


def test_a_trace_in_use_is_kept(monkeypatch, traces):
    monkeypatch.setattr(eager, "MOST_TRACES", 8)
    torch.compiler.reset()
    for rank in range(2, 12):
        total(1), total(rank)
    assert len(traces) == 11


def nested(x, w, compile):
    return scan(lambda h, row: (rnn(x + row, w, compile)[0] + h, h), x[0], x, compile=compile)


def recomputed(x, w, compile):
    return checkpoint(rnn, x, w, compile, use_reentrant=False)


@pytest.mark.parametrize(
    ("loop", "backend"),
    [
        (rnn, None),
        (nested, None),
        (rnn, "eager"),
        (nested, "aot_eager"),
        (rnn, "inductor"),
        (recomputed, "aot_eager"),
    ],
)
@pytest.mark.rotated(12)
def test_a_reset_frees_all_but_what_a_graph_needs(loop, backend, new_plans):
    x, w = torch.randn(3, 2, 4), torch.randn(4, 4, requires_grad=True)
    function = loop if backend is None else compiled(loop, backend=backend)
    wanted = torch.autograd.grad(loop(x, w, False)[0].sum(), w)
    with torch.no_grad():
        function(x, w, True)
        assert new_plans() > 0
        function(x, w, True)
    first, second = (function(x, w, True)[0].sum() for _ in range(2))
    assert_close(torch.autograd.grad(first, w), wanted)
    torch.compiler.reset()
    assert new_plans() > 0
    assert_close(torch.autograd.grad(second, w), wanted)
    del first, second, function
    torch.compiler.reset()
    assert new_plans() == 0
