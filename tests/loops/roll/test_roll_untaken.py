"""An untaken branch edits nothing, and what only it reads gets no gradient."""

import copy

import pytest
import torch
from rolling import rolls, weights
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import roll

CASES = {}


def case(function):
    """A function of `x`, `h`, two weights, and a flag for each step."""
    return CASES.setdefault(function.__name__, function)


@case
def in_a_branch(x, h, a, b, flags):
    for row, flag in zip(x, flags):
        h = (row + h @ a).tanh()
        if flag:
            h = h @ b
    return h


@case
def on_each_side(x, h, a, b, flags):
    ys = []
    for row, flag in zip(x, flags):
        h = (row + h @ (b if flag else a)).tanh()
        ys.append(h)
    return torch.stack(ys)


@case
def computed_and_dropped(x, h, a, b, flags):
    for row, flag in zip(x, flags):
        other = (h @ b).sin()
        h = other if flag else (row + h @ a).tanh()
    return h


@case
def forgotten_at_a_reset(x, h, a, b, flags):
    for t, flag in enumerate(flags):
        if t == 3:
            h = h @ b
        if flag:
            h = torch.zeros_like(h)
        h = (x[t] + h @ a).tanh()
    return h


@case
def with_a_gradient_of_zero(x, h, a, b, flags):
    for row, flag in zip(x, flags):
        h = (row + h @ a).tanh()
        if flag:
            h = h + (h @ b - 100).relu()
    return h


@case
def for_a_result_that_the_loss_ignores(x, h, a, b, flags):
    ys, others = [], []
    for row, flag in zip(x, flags):
        others.append(row @ b)
        h = (row + h @ a).tanh()
        ys.append(h @ b if flag else h)
    return torch.stack(ys) + torch.stack(others).detach()


@case
def from_a_list(x, h, a, b, flags):
    both = [a, b]
    for row, flag in zip(x, flags):
        h = (row + h @ both[-int(flag)]).tanh()
    return h


@case
def in_an_edit(x, h, a, b, flags):
    out, total = torch.zeros_like(x), h * 1
    for t, flag in enumerate(flags):
        if flag:
            out[t] = x[t] @ b
            total += a[0]
    return out + total


@case
def after_a_break(x, h, a, b, flags):
    ys = []
    for t, flag in enumerate(flags):
        if flag:
            h = h @ b
        ys.append(h := (x[t] + h @ a).tanh())
        if t > 6 and h.sum() < 100:
            break
    return torch.stack(ys)


@case
def in_a_while(x, h, a, b, flags):
    t = 0
    while t < len(x) and h.sum() < 100:
        h = (x[t] + h @ a).tanh() if not flags[t] else h @ b
        t += 1
    return h


@case
def in_an_inner_loop(x, h, a, b, flags):
    for row, flag in zip(x, flags):
        for _ in range(9):
            h = (row + h @ a).tanh()
            if flag:
                h = h @ b
    return h


@pytest.mark.slow
@pytest.mark.rotated(6)
@pytest.mark.parametrize("checkpoint", [False, 4], ids=["whole", "segments"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_none_where_the_plain_ones_are(name, checkpoint, device):
    inputs = [weights(*shape) for shape in [(12, 3, 4), (3, 4), (4, 4), (4, 4)]]
    rolled, seen = roll(CASES[name], strict=True, checkpoint=checkpoint), set()
    for steps in ([], [0], [5], [11], [2, 9], range(12)):
        flags = torch.tensor([t in steps for t in range(12)])
        got, wanted = (
            torch.autograd.grad(
                function(*(t.to(device) for t in (*inputs, flags))).sum(), inputs, allow_unused=True
            )
            for function in (rolled, CASES[name])
        )
        assert_close(got, wanted, rtol=1e-4, atol=1e-5)
        seen.add(tuple(gradient is None for gradient in wanted))
    assert len(seen) > 1


class Experts(nn.Module):
    """It has more parameters than a word has bits."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(35))

    def forward(self, x, choices):
        h = x[0]
        for row, choice in zip(x, choices):
            h = self.experts[choice](h + row).tanh()
        return h


@pytest.mark.slow
def test_weight_decay_spares_the_experts_that_were_not_chosen():
    plain, x = Experts(), torch.randn(8, 3, 4)
    rolled = roll(copy.deepcopy(plain), strict=True)
    for model in (plain, rolled):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)
        for choices in ([0, 34, 1, 1, 30, 31, 0, 0], [33, 33, 2, -1, 2, 2, 33, 17]):
            optimizer.zero_grad()
            model(x, torch.tensor(choices)).sum().backward()
            optimizer.step()
    assert_close(rolled.state_dict(), plain.state_dict())


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.5


leaky, capped, elu = (kind(inplace=True) for kind in (nn.LeakyReLU, nn.ReLU6, nn.ELU))
idle = nn.Dropout().eval()
EDITS = {
    "leaky_relu": lambda new, total: leaky(new),
    "relu6": lambda new, total: capped(new),
    "elu": lambda new, total: elu(new),
    "by position": lambda new, total: nn.functional.relu(new, True),
    "foreach": lambda new, total: torch._foreach_add_([new, total], 1.0),
    "after an idle dropout": lambda new, total: idle(new).relu_(),
    "foreach with one tensor twice": lambda new, total: torch._foreach_add_([total, total], 1.0),
    "foreach in turn": lambda new, total: torch._foreach_add_([new, new[0]], [total, new[1]]),
    "out": lambda new, total: torch.add(total, 1, out=total),
}


@pytest.mark.slow
@pytest.mark.rotated(3)
@pytest.mark.parametrize("name", EDITS)
def test_each_way_to_edit_in_place(name):
    edit = EDITS[name]

    def run(x):
        ys, total = [], torch.zeros(4)
        for row in x:
            new = row * 9
            if row.sum() > 0:
                edit(new, total)
            ys.append(new + total)
        return torch.stack(ys), total

    rolls(run)


@pytest.mark.slow
@pytest.mark.rotated(3)
def test_a_dropped_function_has_no_backward():
    def run(x):
        h = x[0]
        for row in x:
            penalized = Penalty.apply(row * 2)
            if row.sum() > 0:
                h = h + penalized
        return h

    rolls(run)


W, MEAN, VARIANCE = weights(8), torch.zeros(4), torch.ones(4)
REFUSED = {
    "as_strided_copy": lambda h: torch.as_strided_copy(W[1:], (4,), (1,), 0),
    "expanded": lambda h: MEAN.expand(3, 4).zero_(),
    "by batch_norm": lambda h: torch.batch_norm(h, None, None, MEAN, VARIANCE, True, 0.1, 1, False),
    "update_stats": lambda h: torch.batch_norm_update_stats(h, MEAN, VARIANCE, 0.1)[0],
}


@pytest.mark.slow
@pytest.mark.rotated(4)
@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_leave_a_trace_is_refused(cause):
    call = REFUSED[cause]

    def run(x):
        h = x[0]
        for row in x:
            if row.sum() > 0:
                h = h + call(h)
        return h

    with pytest.raises(RuntimeError, match=f"cannot be rolled: .*{cause}"):
        roll(run, strict=True)(torch.ones(9, 3, 4))
