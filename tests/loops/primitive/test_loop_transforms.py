"""Higher derivatives, forward mode and torch.func over rolled loops."""

import functools
import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from modes import compiled, eager
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop


def scanned(w, x, compile):
    def step(carry, x):
        t, h = carry
        h = (h @ w + x * t).tanh()
        return (t + 1, h), h * x

    (_, h), ys = scan(step, (torch.tensor(1, device=x.device), x[0].cos()), x, compile=compile)
    return ys.square().sum() + h[0]


def stopped(w, x, compile):
    """A step past its end would give NaN."""

    def body(carry):
        left, h = carry
        return left - 1, (h @ w).sin() * left.sqrt() + x[1]

    return (
        while_loop(lambda c: c[0] > 0, body, (3 * x[0, 0], x[2]), compile=compile)[1].square().sum()
    )


def nested(w, x, compile):
    def step(h, x):
        h = scan(lambda h, row: ((h * row + x).sin(), None), h, w, compile=compile)[0]
        return h, None

    return scan(step, x[0], x, compile=compile)[0].square().sum()


def implicit(w, x, compile):
    """A while_loop within each step."""

    def step(h, x):
        def body(carry):
            return carry[0] - 1, (carry[1] @ w + h).sin() * carry[0].sqrt()

        return while_loop(lambda c: c[0] > 0, body, (3 * x[0], x), compile=compile)[1] + h, None

    return scan(step, x[1], x[:3], compile=compile)[0].square().sum()


def editing(w, x, compile):
    rows, t = (x * w[0]).sin(), torch.tensor(0, device=x.device)

    def step(h, x):
        h += (rows.sum(0) @ w + x).sin()
        rows[t] = (h + x).sin()
        t.add_(1)
        return h, None

    h = scan(step, (x[0] * w[0]).sin(), x, compile=compile)[0]
    return h.square().sum() + rows.cos().sum()


def branching(w, x, compile):
    """The branch that is not taken would give NaN."""

    def step(h, x):
        branches = lambda h, x: (h @ w).sin() * x[0].sqrt(), lambda h, x: h.cos() * (-x[0]).sqrt()
        if compile:
            return torch.cond(x[0] > 0, *branches, (h, x)), None
        return branches[0 if x[0] > 0 else 1](h, x), None

    return scan(step, x[1].clone(), x, compile=compile)[0].square().sum()


def descending(w, x, compile):
    """Its step has transforms of its own."""

    def step(h, x):
        slope = grad(lambda h: vmap(torch.sin)(h @ w).sum())(h)
        return h - 0.1 * slope + x, None

    return scan(step, x[0], x, compile=compile)[0].square().sum()


def penalty(f, w, x):
    w, x = w.detach().requires_grad_(), x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(f(w, x), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), [w, x])


def by_dual_tensors(f, w, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.T.contiguous()), x)))


TRANSFORMS = {
    "penalty": penalty,
    "dual tensors": by_dual_tensors,
    "grad": lambda f, w, x: grad(f, (0, 1))(w, x),
    "jvp": lambda f, w, x: jvp(lambda x: f(w, x), (x,), (x.cos(),)),
    "hessian": lambda f, w, x: hessian(f)(w, x),
    "jacfwd of jacfwd": lambda f, w, x: jacfwd(jacfwd(f))(w, x),
    "jacrev of jacfwd": lambda f, w, x: jacrev(jacfwd(f))(w, x),
    "jacrev of jacrev": lambda f, w, x: jacrev(jacrev(f))(w, x),
}


@pytest.fixture
def operands(device):
    x = torch.randn(3, 5, 2, dtype=torch.float64, device=device)
    x[:, 0, 0] = torch.tensor([1.1, -0.4, 0.5])  # `stopped` takes four steps, none and two.
    return torch.randn(3, 2, 2, dtype=torch.float64, device=device), x


def forms(loop):
    return [functools.partial(loop, compile=compile) for compile in (True, False)]


@pytest.mark.parametrize(
    ("loop", "name"),
    list(
        itertools.product(
            [scanned, stopped, nested, implicit, editing, branching, descending], TRANSFORMS
        )
    ),
)
@pytest.mark.rotated(32)
def test_derivatives(loop, name, operands):
    assert_close(*(TRANSFORMS[name](f, operands[0][0], operands[1][0]) for f in forms(loop)))


@pytest.mark.rotated(4)
def test_forward_mode_within_forward_mode_is_refused():
    def run(w):
        def step(h, _):
            return jacfwd(torch.sin)(h * w) @ h, None

        return scan(step, w, None, 3, compile=True)[0]

    with pytest.raises(RuntimeError, match="uses forward mode itself"):
        jacfwd(run)(torch.ones(2))


def one_by_one(f, *batches):
    results = [f(*members) for members in zip(*batches)]
    return torch.stack(results)


@pytest.mark.parametrize("loop", [stopped, branching, scanned, nested, implicit, editing])
@pytest.mark.rotated(12)
def test_each_member_of_a_batch_has_its_own_steps_and_gradient(loop, operands):
    (rolled, plain), (w, x) = forms(loop), operands
    assert_close(
        vmap(grad(rolled), (None, 0))(w[0], x), one_by_one(lambda x: grad(plain)(w[0], x), x)
    )
    assert_close(vmap(rolled)(w, x), one_by_one(plain, w, x))
    shared, x = w[0].requires_grad_(), x.requires_grad_()
    got, wanted = vmap(rolled, (None, 0))(shared, x), one_by_one(lambda x: plain(shared, x), x)
    assert_close(*(torch.autograd.grad(y.sum(), [shared, x]) for y in (got, wanted)))


@pytest.mark.slow
@pytest.mark.parametrize("loop", [scanned, stopped])
@pytest.mark.rotated(8)
def test_gradcheck(loop, operands):
    inputs = [tensor[0].clone().requires_grad_() for tensor in operands]
    batched = {"check_batched_grad": True}
    options = {"check_forward_ad": True, "check_batched_forward_grad": True, **batched}
    assert torch.autograd.gradcheck(forms(loop)[0], inputs, **options)
    assert torch.autograd.gradgradcheck(forms(loop)[0], inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "name"),
    list(itertools.product([scanned, stopped, implicit], ["grad", "jvp", "hessian", "per sample"])),
)
@pytest.mark.rotated(24)
def test_inside_compile(loop, name, operands, traces):
    transform = TRANSFORMS.get(name, lambda f, w, x: vmap(grad(f), (None, 0))(w, x[None]))
    (rolled, plain), (w, x) = forms(loop), (tensor[0].clone() for tensor in operands)
    function = compiled(lambda w, x: transform(lambda *a: rolled(*a), w, x))
    wanted = transform(plain, w, x) if name in TRANSFORMS else grad(plain)(w, x)[None]
    assert_close(function(w, x), wanted)
    assert traces


@pytest.mark.parametrize("compile", [False, True])
def test_a_scan_of_no_steps(compile):
    def total(h, x):
        h, ys = scan(lambda h, x: (h * x, h), h * h, x, compile=compile)
        return h + ys.sum()

    assert grad(total)(torch.tensor(3.0), torch.ones(0)) == 6


def test_a_member_that_takes_no_step_reads_at_no_index(request):
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)

    def product(table, start):
        def body(carry):
            return carry[0] + 1, carry[1] * table[carry[0]]

        return while_loop(lambda c: c[0] < 3, body, (start, table[0]), compile=True)[1]

    slopes = vmap(grad(product), (None, 0))(torch.tensor([2.0, 3, 5]), torch.tensor([3, 1]))
    assert slopes.tolist() == [[1, 0, 0], [15, 10, 6]]


@pytest.mark.slow
def test_a_compiled_transform_takes_other_sizes_and_loses_no_tangent():
    def cube(w):
        return scan(lambda h, _: (h * w, None), w, length=2, compile=True)[0]

    batched, plain = compiled(vmap(cube)), compiled(cube)
    for w in (torch.rand(3), torch.rand(4)):
        assert_close(batched(w), w**3)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="dual tensor"):
        plain(forward_ad.make_dual(w, w))


def dropped(x):
    return scan(lambda h, x: (h, F.dropout(x * x)), x[0], x, compile=True)[1]


def test_every_rule_sees_the_random_numbers_of_the_loop(device):
    x = torch.ones(6, 5, device=device)
    ys, back = torch.func.vjp(dropped, x)
    assert ys.eq(0).any() and back(x)[0].equal(2 * ys)
    ys, tangent = jvp(dropped, (x,), (x,))
    assert tangent.equal(2 * ys)
    ys = dropped(x.requires_grad_())
    (slope,) = torch.autograd.grad(ys.sum(), x, create_graph=True)
    assert slope.equal(2 * ys) and torch.autograd.grad(slope.sum(), x)[0].equal(2 * ys)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmaps_randomness(randomness, device):
    def value_and_slope(x):
        ys, back = torch.func.vjp(dropped, x)
        return ys, back(torch.ones_like(ys))[0]

    x = torch.ones(2, 6, 5, device=device)
    ys, slopes = vmap(value_and_slope, randomness=randomness)(x)
    assert slopes.equal(2 * ys) and ys[0].equal(ys[1]) == (randomness == "same")
    unbatched = vmap(lambda k: k * dropped(x[0]), randomness=randomness)(x[:, 0, 0])
    assert unbatched[0].equal(unbatched[1]) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropped)(x)


def dropped_in_rows(x):
    return scan(lambda h, x: (h, dropped(x)), x[0], x, compile=True)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "wrap", "randomness"),
    list(itertools.product([dropped, dropped_in_rows], [eager, compiled], ["same", "different"])),
)
@pytest.mark.rotated(16)
def test_derivatives_see_the_random_numbers_in_a_graph_or_a_step(loop, wrap, randomness, device):
    def with_slopes(x):
        ys, back = torch.func.vjp(loop, x)
        return (ys, *back(torch.ones_like(ys))), jvp(loop, (x,), (x,))

    function = wrap(lambda x: vmap(with_slopes, randomness=randomness)(x))
    x = torch.ones(2, 6, 5, device=device)
    first, second = function(x), function(x)
    for ys, slopes in (*first, *second):
        assert slopes.equal(2 * ys) and ys[0].equal(ys[1]) == (randomness == "same")
    assert not first[0][0].equal(second[0][0]) and not first[0][0].equal(first[1][0])


def test_no_history_is_kept_of_a_sum_over_the_steps(programs):
    def loss(w, x):
        return scan(lambda h, x: ((h @ w + x).tanh(), None), x[0], x, compile=True)[0].sum()

    vmap(grad(loss), (None, 0))(torch.ones(7, 7), torch.ones(2, 3, 7))
    shapes = [buffer.type.shape for program in programs for buffer in program.results]
    assert [shape for shape in shapes if shape[-2:] == (7, 7)] == [(2, 7, 7)]


def test_a_second_derivative_through_a_batch_norm_leaves_its_statistics_alone():
    def run(compile):
        norm = torch.nn.BatchNorm1d(2).double()

        def loss(w, x):
            return scan(lambda h, x: (norm(h @ w + x).sin(), None), x[0], x, compile=compile)[
                0
            ].sum()

        return penalty(loss, w, x), list(norm.buffers())

    w, x = torch.randn(2, 2).double(), torch.randn(3, 5, 2).double()
    assert_close(run(True), run(False))


def test_an_input_that_was_edited_is_noticed_only_by_a_second_derivative():
    x = torch.ones(3, requires_grad=True)
    shift = x.detach().clone()
    y = scan(lambda h, x: ((h + x + shift[0]).sin(), None), x[0], x, compile=True)[0]
    shift.add_(1)
    torch.autograd.grad(y, x, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(y, x, create_graph=True)


def test_the_closures_constants_stay_constants(operands):
    """Batch norm refuses statistics that need a gradient, and a step may ask."""

    def loss(w, statistics, compile):
        def step(h, _):
            h = F.batch_norm(h @ w, statistics[0], statistics[1].exp())
            return h.sin() + statistics.requires_grad, None

        return scan(step, w, length=2, compile=compile)[0].sum()

    w, x = operands
    assert_close(*(vmap(grad(f))(w, x) for f in forms(loss)))


def accumulating(w, compile):
    total = torch.zeros(())
    scan(lambda h, _: (h * w + 0 * total.add_(h), None), torch.ones(()), length=3, compile=compile)
    return total


def test_an_edit_gives_a_tensor_its_first_tangents():
    assert jacfwd(functools.partial(accumulating, compile=True))(torch.tensor(3.0)) == 7


def test_each_member_edits_until_it_stops():
    def count(n):
        total = n * 0
        while_loop(lambda t: t < n, lambda t: total.add_(1).clone(), total.clone(), compile=True)
        return total

    assert vmap(count)(torch.tensor([1.0, 0, 3])).tolist() == [1, 0, 3]


@pytest.mark.slow
def test_a_branch_that_draws():
    def power(w):
        branches = lambda h: h * w * (torch.rand(()) + 1), lambda h: h * w * 2
        step = lambda h, _: (torch.cond(w > 1, *branches, (h,)), None)  # noqa: E731
        return scan(step, torch.ones(()), length=3, compile=True)[0]

    w = torch.tensor([0.5, 2, 3])
    slopes, values = vmap(torch.func.grad_and_value(power), randomness="different")(w)
    assert_close(slopes, 3 * values / w)


@pytest.mark.parametrize("name", ["penalty", "dual tensors", "grad", "jvp"])
def test_an_array_is_refused_by_name(name):
    def loop(w, x):
        ta = TensorArray(size=len(x))
        return scan(lambda ta, x: (ta.append(x @ w), None), ta, x, compile=True)[0].stack().sum()

    with pytest.raises(RuntimeError, match=r"cannot be rolled.*TensorArray"):
        TRANSFORMS[name](loop, torch.ones(2, 2), torch.ones(3, 2))
