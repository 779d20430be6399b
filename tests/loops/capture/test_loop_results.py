"""A rolled loop's results share memory, and require and get gradients, as the plain loop's do."""

import itertools

import pytest
import torch
from loop_helpers import in_a_graph
from modes import compiled
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop

# From three carries, an input and a tensor of the closure to the new carries.
STEPS = {
    "one tensor twice": lambda a, b, c, x, w: (*[a + x * w] * 2, c + 1),
    "left alone": lambda a, b, c, x, w: (a * w, b, c.detach()),
    "a queue": lambda a, b, c, x, w: (a + w, a, b),
    "one old carry twice": lambda a, b, c, x, w: (b + c, a, a),
    "changing places": lambda a, b, c, x, w: (b, c, a),
    "the input and the closure": lambda a, b, c, x, w: (x, a, w),
    "views of a result": lambda a, b, c, x, w: (h := a * w, h.T, h.detach()),
    "views of what it is given": lambda a, b, c, x, w: (x.T, w.view(2, 2), a.flatten().view(2, 2)),
    "views that change nothing": lambda a, b, c, x, w: (b[:], a.reshape(2, 2), c.data),
    "a detached carry": lambda a, b, c, x, w: (a * x, b.detach() + 1, c + b.detach()),
    "a late gradient": lambda a, b, c, x, w: (w * 2, a * 2, b * 2),
}


def by_scan(step, init, xs, w, compile):
    return scan(lambda c, x: (step(*c, x, w), None), init, xs, compile=compile)[0]


def by_while_loop(step, init, xs, w, compile, **options):
    def body(carry):
        return carry[0] + 1, step(*carry[1], w + 1, w)

    start, steps = (torch.tensor(0), init), torch.tensor(len(xs))
    return while_loop(lambda c: c[0] < steps, body, start, compile=compile, **options)[1]


def facts(loop, step, steps, needs_grad, compile):
    torch.manual_seed(0)
    init = tuple(torch.randn(2, 2, requires_grad=flag) for flag in needs_grad[:3])
    xs = torch.randn(steps, 2, 2, requires_grad=needs_grad[3])
    w = torch.randn(2, 2, requires_grad=needs_grad[4])
    results, given = loop(step, init, xs, w, compile=compile), [*init, xs, w]
    storages = [t.untyped_storage().data_ptr() for t in (*results, *given) if t.numel()]
    leaves = [tensor for tensor in given if tensor.requires_grad]
    gradients = [
        torch.autograd.grad(r.square().sum(), leaves, retain_graph=True, allow_unused=True)
        for r in results
        if r.requires_grad
    ]
    flags = [r.requires_grad for r in results], [[g is None for g in row] for row in gradients]
    return (list(map(storages.index, storages)), flags), (results, gradients)


def check(loop, name, steps, needs_grad, roll=lambda loop: loop):
    wanted, wanted_values = facts(loop, STEPS[name], steps, needs_grad, False)
    got, values = facts(roll(loop), STEPS[name], steps, needs_grad, True)
    assert got == wanted, (steps, needs_grad)
    assert_close(values, wanted_values)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    "loop", [by_scan, pytest.param(by_while_loop, marks=pytest.mark.rotated(6))]
)
def test_after_any_number_of_steps(loop, name):
    choices = [True] * 5, [False, True, False, False, True]
    for needs_grad, steps in itertools.product(choices, (0, 1, 2, 3, 7, 8)):
        check(loop, name, steps, needs_grad)


def test_with_a_checkpoint():
    def loop(*arguments, compile):
        return by_while_loop(*arguments, compile, checkpoint=2 * compile or False)

    check(loop, "changing places", 5, [True] * 5)


@pytest.mark.slow
@pytest.mark.rotated(6)
@pytest.mark.parametrize("name", STEPS)
def test_memory_inside_torch_compile(name):
    check(by_scan, name, 4, [False] * 5, roll=compiled)


@pytest.mark.slow
def test_what_compiled_code_sees_after_the_loop():
    def run(a, b, compile):
        a, b = scan(lambda c, _: ((c[0] * 2, c[1].detach() + 1), None), (a, b), length=3)[0]
        return a.requires_grad, b.requires_grad, b

    found = in_a_graph(run)(*torch.ones(2, requires_grad=True))
    assert found[:2] == (True, False) and not found[2].requires_grad


def test_a_view_of_a_size_that_varies():
    def step(carry, _):
        h = carry[0] + 1
        return (h, h.view(h.shape[0], 1)), None

    for size in (2, 3, 4):
        h, column = scan(step, (torch.zeros(size), torch.zeros(size, 1)), None, 2, compile=True)[0]
        h += 1
        assert column.tolist() == [[3]] * size


def test_numbers_stay_apart():
    a, b = scan(lambda c, _: ((c[0] + 1,) * 2, None), (0, 0), length=3, compile=True)[0]
    a += 1
    assert (a, b) == (4, 3)


def test_a_y_that_gets_its_gradient_late():
    w = torch.ones((), requires_grad=True)
    for steps in (1, 2):
        ys = scan(lambda h, _: (h * w, h), torch.ones(()), length=steps, compile=True)[1]
        assert ys.requires_grad == (steps > 1)


def test_under_no_grad_a_carry_that_is_left_alone_keeps_its_history():
    kept = torch.ones(2, requires_grad=True) * 2
    with torch.no_grad():
        h, same = scan(
            lambda c, _: ((c[0] * c[1], c[1]), None), (kept, kept), None, 2, False, True
        )[0]
    assert same is kept and not h.requires_grad


def test_under_no_grad_no_history_is_lost_in_an_array():
    w = torch.ones(2, requires_grad=True)

    def fill(value, **options):
        step = lambda ta, _: (ta.append(value()), None)  # noqa: E731
        return scan(step, TensorArray(size=2, **options), length=2, compile=True)[0]

    with torch.no_grad():
        assert fill(lambda: w * 2).stack().sum() == 8
        assert fill(lambda: w, contiguous=True).stack().sum() == 4
        with pytest.raises(RuntimeError, match=r"cannot be rolled.*no_grad.*history"):
            fill(lambda: w)


def test_nor_under_a_transform():
    w = torch.ones((), requires_grad=True)

    def step(h, _):
        with torch.enable_grad():
            return h * w, None

    with torch.no_grad(), pytest.raises(RuntimeError, match=r"cannot be rolled.*no_grad.*history"):
        torch.vmap(lambda h: scan(step, h, length=2, compile=True)[0])(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stops", [False, True])
def test_a_gradient_in_half_precision_is_summed_in_full_over_segments(stops, dtype):
    w, options = torch.ones(2, dtype=dtype, requires_grad=True), {"compile": True, "checkpoint": 3}
    steps = {torch.bfloat16: 1536, torch.float16: 3072}[dtype]
    if stops:
        total = while_loop(lambda h: True, lambda h: h + w, torch.zeros(2), steps, **options)
    else:
        total = scan(lambda h, _: (h + w, None), torch.zeros(2), length=steps, **options)[0]
    assert torch.autograd.grad(total.sum(), w)[0].tolist() == [steps] * 2


def test_a_checkpoint_takes_inputs_from_inference_mode():
    with torch.inference_mode():
        xs = torch.ones(6, 2)
    w = torch.ones(2, requires_grad=True)
    total = scan(lambda h, x: (h + w + x, None), torch.zeros(2), xs, compile=True, checkpoint=True)[
        0
    ]
    assert torch.autograd.grad(total.sum(), w)[0].tolist() == [6, 6]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("edit", [lambda t: t.data.add_(1), lambda t: t.numpy().fill(2)])
def test_create_graph_sees_an_edit_that_autograd_does_not(edit, size):
    w, xs = torch.ones((), requires_grad=True), torch.ones(2, size)
    total = scan(lambda h, x: ((h * w + x).tanh(), None), xs[0] * 0, xs, compile=True)[0].sum()
    edit(xs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(total, w, create_graph=True)


def test_a_leaf_that_the_step_makes():
    w = torch.ones(2, requires_grad=True)
    h = scan(lambda h, _: ((h * w).detach().requires_grad_(), None), w, None, 3, compile=True)[0]
    h.sum().backward()
    assert h.grad.tolist() == [1, 1] and w.grad is None


def test_views_that_need_the_plain_loops_strides():
    def run(compile):
        def step(carry, x):
            h = x.T * 2
            with torch.no_grad():
                row = w[0]
            return (h, h.T.view(6) + turned.T.view(6), h.T.view(6), row), None

        init = torch.ones(3, 2), torch.ones(6), torch.ones(6), torch.ones(3)
        return scan(step, init, xs, compile=compile)[0]

    xs, w, turned = torch.randn(2, 2, 3), torch.randn(2, 3, requires_grad=True), torch.randn(2, 3).T
    assert_close(run(True), run(False))


def test_create_graph_gives_none_too():
    init = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    h = scan(lambda c, _: ((c[1].tanh(), c[1] * 2), None), init, length=3, compile=True)[0][0]
    first, second = torch.autograd.grad(h.sum(), init, allow_unused=True, create_graph=True)
    assert first is None and second.requires_grad


@pytest.mark.slow
@pytest.mark.rotated(4)
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_a_derivative_follows_the_length_of_an_inner_loop(transform):
    def first_of_two(a, xs):
        swap = lambda c, _: ((c[1], c[0]), None)  # noqa: E731
        step = lambda c, _: scan(swap, c, xs, compile=True)  # noqa: E731
        return scan(step, (a, torch.zeros(())), length=1, compile=True)[0][0] + 0 * a

    for length in (3, 5, 4):
        assert transform(first_of_two)(torch.ones(()), torch.ones(length)) == 1 - length % 2
