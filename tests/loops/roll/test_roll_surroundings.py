"""A rolled `for` inside torch's compilers and transforms."""

import pytest
import torch
from plain_loops import LOOPS
from rolling import assert_agrees, weights
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_tensorarray import roll

pytestmark = pytest.mark.slow
W = weights(4, 4)
# Those whose results have fixed shapes, and no Python numbers.
IN_GRAPHS = """
    counter_along_an_axis branches_in_a_helper branches_on_the_counter edited_in_place none_at_first
    rejected_candidates long_inner_loop while_in_a_helper layers_around growing_at_the_front
    """.split()


def rnn(x, w=W):
    h, ys = torch.zeros_like(x[0]), []
    for t in range(x.shape[0]):
        h = torch.tanh(x[t] + h @ w)
        if h.sum() > 0:
            h = h * 0.5
        ys.append(h)
    return torch.stack(ys)


def compiled(function, graphs, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=lambda g, _: graphs.append(g) or g.forward, **options)


def test_one_graph_for_all_lengths():
    graphs = []
    function = compiled(roll(rnn), graphs, fullgraph=True, dynamic=True)
    for steps in (5, 9, 40):
        assert_agrees(rnn, function, weights(steps, 3, 4), [W])
    assert len(graphs) == 1


@pytest.mark.rotated(10)
@pytest.mark.parametrize("name", IN_GRAPHS)
def test_in_one_graph(name):
    graphs, plain = [], LOOPS[name]
    function = compiled(roll(plain, strict=True), graphs, fullgraph=True)
    assert_agrees(lambda x: plain(x, W), lambda x: function(x, W), weights(40, 3, 4), [W])
    assert len(graphs[0].graph.nodes) < 150


@pytest.mark.rotated(18)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in LOOPS if name not in IN_GRAPHS])
def test_where_the_graph_may_break(name):
    plain = LOOPS[name]
    function = compiled(roll(plain), [])
    assert_agrees(lambda x: plain(x, W), lambda x: function(x, W), weights(9, 3, 4), [W])


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(W.detach().clone())

    def forward(self, x):
        return rnn(x, self.w)


def test_a_helpers_loop_in_a_graph():
    graphs, x = [], weights(40, 3, 4)
    assert_close(compiled(roll(Holder()), graphs, fullgraph=True)(x), rnn(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_for_any_length(strict):
    shapes = ({0: torch.export.Dim("length", min=2)},)
    program = torch.export.export(
        roll(Holder()), (torch.randn(5, 3, 4),), dynamic_shapes=shapes, strict=strict
    )
    for steps in (2, 9):
        x = torch.randn(steps, 3, 4)
        assert_close(program.module()(x), rnn(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_walk_through_a_tensor(strict):
    class Walking(nn.Module):
        def forward(self, x):
            h, ys = x[0], []
            for t, row in enumerate(x):
                h = h * 0.5 + row * t
                ys.append(h)
            return torch.cat(ys[1:], 1)

    shapes, x = ({0: torch.export.Dim.AUTO},), torch.randn(9, 3, 4)
    program = torch.export.export(roll(Walking()), (x,), dynamic_shapes=shapes, strict=strict)
    assert_close(program.module()(x[:6]), Walking()(x[:6]))


def second_derivative(function, x):
    (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


DERIVATIVES = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "second": second_derivative,
    "recomputed": lambda f, x: torch.autograd.grad(checkpoint(f, x, use_reentrant=False).sum(), x),
}


@pytest.mark.rotated(6)
@pytest.mark.parametrize("kind", DERIVATIVES)
@pytest.mark.parametrize(
    "name", ["branches_on_data", "rejected_candidates", "inner_loop_in_a_branch"]
)
def test_derivatives_through_branches(name, kind):
    def calling(function):
        return lambda x: torch.utils._pytree.tree_leaves(function(x, W))[0]

    x, plain = weights(9, 3, 4), LOOPS[name]
    got, wanted = (DERIVATIVES[kind](calling(f), x) for f in (roll(plain, strict=True), plain))
    assert_close(got, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_it_meets_the_same_steps(is_reentrant):
    @roll
    def noisy_sum(x, last):
        total, sums = torch.zeros_like(x[0]), []
        for t, row in enumerate(x):
            total = total + (torch.dropout(row, 0.5, True) if t % 2 else row)
            sums.append(total)
            if t == last:
                break
        return torch.stack(sums)[-1]

    for last in (190, 190, 3, 3, 190, 90):
        x = torch.ones(200, 4, requires_grad=True)
        total = checkpoint(noisy_sum, x, last, use_reentrant=is_reentrant)
        total.sum().backward()
        assert_close(x.grad.sum(0), total)


def test_checkpoints_save_less():
    def saved(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            function(torch.randn(400, 3, 4), W)
        return sum(sizes)

    plain = LOOPS["none_at_first"]
    sparing = roll(plain, checkpoint=True)
    assert saved(sparing) < saved(roll(plain))
    assert_agrees(lambda x: plain(x, W), lambda x: sparing(x, W), weights(100, 3, 4), [W])


def test_a_mode_that_counts_sees_the_plain_loop():
    counts = []
    for function in (rnn, roll(rnn, strict=True)):
        with FlopCounterMode(display=False) as mode:
            function(torch.ones(50, 3, 4))
        counts.append(mode.get_total_flops())
    assert counts[0] == counts[1] > 0
