"""A value that is dropped gives no NaN, and one that is only passed on keeps its history."""

import pytest
import torch
import torch.nn.functional as F
from rolling import weights
from torch.testing import assert_close

from torch_tensorarray import roll, scan, while_loop

pytestmark = pytest.mark.slow

BAD_STEP = 6
WITH_A_NAN, UNDER_NO_GRAD = {}, {}


def case(cases):
    """A function of `x` and a weight."""
    return lambda function: cases.setdefault(function.__name__, function)


@case(WITH_A_NAN)
def skipped_after_an_edit(x, w):
    total = x.new_zeros(())
    for row in x:
        loss = F.relu(row @ w, inplace=True).square().mean()
        loss += w.square().sum()
        loss *= w[0, 0]
        if not loss.isfinite():
            continue
        total = total + loss
    return total


@case(WITH_A_NAN)
def stopped_with_a_bad_state(x, w):
    h, loss = x.new_zeros(4), x.new_zeros(())
    for row in x:
        h = ((h + row) @ w).tanh()
        if not h.isfinite().all():
            break
        loss = loss + h.sum()
    return loss


@case(WITH_A_NAN)
def stopped_before_an_append(x, w):
    h, ys = x.new_zeros(4), []
    for row in x:
        h = ((h + row) @ w).tanh()
        if not h.isfinite().all():
            break
        ys.append(h)
    return torch.stack(ys).sum()


@case(WITH_A_NAN)
def only_the_first_states(x, w):
    h, ys = x.new_zeros(4), []
    for row in x:
        h = ((h + row) @ w).tanh()
        ys.append(h)
    return torch.stack(ys[:BAD_STEP]).sum()


@case(WITH_A_NAN)
def result_of_an_inner_loop(x, w):
    total = x.new_zeros(())
    for row in x:
        h, other = row, w[0]
        for _ in range(9):
            h, other = (h @ w).tanh(), (other @ w).tanh()
        total = total + other.sum()
        if h.isfinite().all():
            total = total + h.sum()
    return total


@case(WITH_A_NAN)
def operand_of_an_inner_loop(x, w):
    h = x.new_zeros(4)
    for row in x:
        term = row @ w
        for _ in range(9):
            h = h / 2 + (term if term.isfinite().all() else w[0])
    return h.sum()


@case(WITH_A_NAN)
def not_chosen_from_a_list(x, w):
    total = x.new_zeros(())
    for row in x:
        total = total + [row @ w, w[0] * 2][int(row.isnan().any())].sum()
    return total


@case(WITH_A_NAN)
def last_state_divided_by_a_count_of_zero(x, w):
    h, loss = x.new_zeros(4), x.new_zeros(())
    for t in range(BAD_STEP):
        loss = loss + h.sum()
        h = h + w[0] * x[t] / (BAD_STEP - 1 - t)
    return loss


@case(UNDER_NO_GRAD)
def clipped_at_some_steps(x, w):
    h, loss = x.new_zeros(4), x.new_zeros(())
    for row in x:
        h = (h @ w + row).tanh()
        with torch.no_grad():
            if h.norm() > 1.2:
                h = h / h.norm()
        loss = loss + h.sum()
    return loss


@case(UNDER_NO_GRAD)
def chosen_from_a_list(x, w):
    h = x.new_zeros(4)
    for row in x:
        options = [(h @ w + row).tanh(), (row @ w).tanh()]
        with torch.no_grad():
            h = options[int(row.sum() > 0)]
    return h.sum()


@case(UNDER_NO_GRAD)
def inner_loop_that_may_take_no_step(x, w):
    h, loss = x.new_zeros(4), x.new_zeros(())
    for row in x:
        h = (h @ w + row).tanh()
        with torch.no_grad():
            while h.norm() > 1.2:
                h = h / 2
        loss = loss + h.sum()
    return loss


def assert_same_gradients(function, rolled, x, device):
    w = weights(4, 4)
    got, wanted = (
        torch.autograd.grad(own(x.to(device), w.to(device)), w) for own in (rolled, function)
    )
    assert wanted[0].isfinite().all() and wanted[0].any()
    assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("name", WITH_A_NAN)
def test_a_dropped_value_gives_no_nan(name, device):
    x, function = torch.randn(12, 4), WITH_A_NAN[name]
    x[BAD_STEP] = torch.nan
    assert_same_gradients(function, roll(function, strict=True), x, device)


@pytest.mark.rotated(2)
@pytest.mark.parametrize("name", UNDER_NO_GRAD)
def test_no_grad_detaches_only_what_it_computes(name, device):
    function = UNDER_NO_GRAD[name]
    assert_same_gradients(function, roll(function, strict=True), torch.randn(12, 4), device)


@pytest.mark.rotated(2)
def test_a_while_loop_of_no_steps_in_a_step_of_scan(device):
    def loop(compile):
        def step(h, row, w):
            h = (h @ w + row).tanh()
            with torch.no_grad():
                h = while_loop(lambda h: h.norm() > 1.2, lambda h: h / 2, h)
            return h, h

        return lambda x, w: scan(lambda h, r: step(h, r, w), x[0], x, compile=compile)[1].sum()

    assert_same_gradients(loop(False), loop(True), torch.randn(12, 4), device)


def test_a_loop_under_no_grad_has_a_history_only_where_it_keeps_a_tensor(device):
    @torch.no_grad()
    def run(h, first, x, resets):
        for row, is_reset in zip(x, resets):
            if row.sum() > 0:
                h = h + row
            if is_reset:
                h = first
        return h

    rolled, leaves = roll(run, strict=True), [weights(4), weights(4)]
    for sign, reset, source in [(-1, [], 0), (1, [], None), (1, [3], None), (1, [8], 1)]:
        x = sign * torch.ones(9, 4, device=device)
        resets = torch.tensor([t in reset for t in range(9)], device=device)
        given = *((leaf * 2).to(device) for leaf in leaves), x, resets
        got, wanted = rolled(*given), run(*given)
        assert_close(got, wanted)
        assert got.requires_grad == wanted.requires_grad == (source is not None)
        if source is not None:
            gradients = torch.autograd.grad(got.sum(), leaves, allow_unused=True)
            assert gradients[source].tolist() == [2] * 4 and gradients[1 - source] is None


def reset_at_times(first, x):
    h = first
    for row in x:
        h = (h + row).tanh()
        if row[0] > 5:
            h = first
    return h


def stopped_at_times(first, x):
    h, ys = first, []
    for row in x:
        if row[0] > 5:
            break
        ys.append(h := (h + row).tanh())
    return h, torch.stack(ys)


@pytest.mark.rotated(2)
@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [(reset_at_times, False), (reset_at_times, True), (stopped_at_times, False)],
)
def test_inference_from_a_learned_state_needs_no_gradient(function, is_compiled):
    first, x, rolled = weights(4), torch.rand(9, 4), roll(function, strict=True)
    x[6, 0] = 9
    rolled = torch.compile(rolled, backend="aot_eager", fullgraph=True) if is_compiled else rolled
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            got, wanted = rolled(first, x), function(first, x)
        assert_close(got, wanted)
        assert not any(t.requires_grad for t in (got if isinstance(got, tuple) else [got]))


def test_a_graph_may_read_a_list_and_edit_another_tensor():
    def run(x):
        values, out = [], torch.zeros_like(x)
        for row in x:
            values.append(row.sin())
        for t in reversed(range(len(x))):
            out[t] = values[t] * 2
        return out

    x = torch.randn(9, 4)
    assert_close(torch.compile(roll(run), backend="aot_eager", fullgraph=True)(x), run(x))
