"""Python numbers in the carry, which a rolled loop keeps in tensors."""

import math

import pytest
import torch
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop


def time_and_state(t, y):
    before = t
    t += 0.25
    return t, y + (t - before) * y + t * y


def a_number_made_of_a_number(t, y):
    later = t + 1
    kept = later
    later *= 2
    return kept, y + later - kept


def a_ring(t, y):
    t += 1
    return t % 3, y + t


def in_full_precision(t, y):
    return t + 1, y + ((t + 2**30) / 3 - 2**30 / 3) + (2**30 + t * 0.1 - 2**30)


def reversed_operands(t, y):
    return t + 1, y + (5 - t) + 7 // (t + 1) + 2**t + (t - y) / 4 + (t > 1) * ((t > 0) + (t > 1))


def in_a_branch(t, y):
    return t + 1, torch.cond(y.sum() > 2, lambda: y * (t + 0.5), lambda: y + t * 0.5)


STEPS = [a_number_made_of_a_number, a_ring, in_full_precision, reversed_operands]
CASES = [(time_and_state, 0.0), (in_a_branch, 0), *[(step, 0) for step in STEPS]]


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize(("step", "start"), CASES)
@pytest.mark.rotated(6)
def test_they_act_as_numbers(step, start, shape):
    def run(compile):
        init = start, torch.ones(shape)
        return while_loop(lambda c: c[0] < 9, lambda c: step(*c), init, 5, compile=compile)

    (t, y), (plain_t, plain_y) = run(True), run(False)
    assert t == plain_t
    assert_close(y, plain_y)


@pytest.mark.parametrize("strict", [False, True])
def test_they_do_when_exported(strict):
    class Solver(torch.nn.Module):
        def forward(self, y):
            return while_loop(lambda c: c[0] < 1, lambda c: time_and_state(*c), (0.0, y))[1]

    y = torch.tensor(2.0)
    assert_close(torch.export.export(Solver(), (y,), strict=strict).module()(y), Solver()(y))


def test_a_sum_that_starts_as_a_float_beside_an_array():
    def step(carry, x):
        t, total, seen = carry
        total += x
        return (t + 1, total, seen.write(t, x * total)), None

    init = 0, 0.0, TensorArray(size=3, contiguous=True)
    _, total, seen = scan(step, init, torch.arange(3.0), compile=True)[0]
    assert total == 3 and seen.stack().tolist() == [0, 1, 6]


# Each with the first carry at which Python raises, or leaves what a tensor of that dtype can hold.
FAULTS = {
    "a division": (lambda t: 1 / (t - 3), 0, ZeroDivisionError),
    "a floor division": (lambda t: 7.0 // (t - 3), 0.0, ZeroDivisionError),
    "a remainder": (lambda t: 7 % (t - 3), 0, ZeroDivisionError),
    "a power of zero": (lambda t: (t - 3) ** -1.0, 0.0, ZeroDivisionError),
    "a large power": (lambda t: (t * 1e100) ** (t + 1), 0.0, OverflowError),
    "a shift": (lambda t: 8 >> (2 - t), 0, ValueError),
}
REFUSED = {
    "a large product": (lambda t: t * 2**62 % 7, 0, "outgrows int64"),
    "a large shift": (lambda t: (t << 62) % 7, 0, "outgrows int64"),
    "a negative power": (lambda t: 2 ** (2 - t), 0, "is a float"),
    "a complex root": (lambda t: abs((2 - t) ** 0.5), 0.0, "is complex"),
}


def total_of(term, start, steps, compile):
    step = lambda c, _: ((c[0] + 1, c[1] + term(c[0])), None)  # noqa: E731
    return scan(step, (start, torch.zeros((), dtype=torch.float64)), None, steps, False, compile)[
        0
    ][1]


@pytest.mark.parametrize("name", FAULTS)
def test_arithmetic_raises_as_pythons_does(name):
    term, start, error = FAULTS[name]
    assert_close(total_of(term, start, 2, True), total_of(term, start, 2, False))
    for compile in (False, True):
        with pytest.raises(error):
            total_of(term, start, 5, compile)


@pytest.mark.parametrize("name", REFUSED)
def test_or_is_refused_where_python_changes_its_type(name):
    term, start, phrase = REFUSED[name]
    assert_close(total_of(term, start, 2, True), total_of(term, start, 2, False))
    with pytest.raises((OverflowError, RuntimeError), match=f"cannot be rolled.*{phrase}"):
        total_of(term, start, 5, True)


@pytest.mark.parametrize(
    ("term", "error"),
    [
        (lambda gap: 1 / (gap - 1.0), ZeroDivisionError),
        (lambda gap: (gap - 1.0) ** -2, ZeroDivisionError),
        (lambda gap: math.sqrt(gap - 1.5), ValueError),
        (lambda gap: 10.0 ** (400 / gap), OverflowError),
    ],
)
def test_so_does_a_float_that_varies(term, error):
    def run(gap, compile=True):
        step = lambda h, _: (h + h * term(gap), None)  # noqa: E731
        return scan(step, torch.ones((), dtype=torch.float64), length=1, compile=compile)[0]

    for gap in (3.0, 2.5, 2.0):
        assert_close(run(gap), run(gap, compile=False))
    with pytest.raises(error):
        run(1.0)


@pytest.mark.parametrize("compile", [False, True])
def test_a_number_as_y(compile):
    times = scan(lambda t, dt: (t + dt, t), 0.0, torch.ones(3, 2), compile=compile)[1]
    assert_close(times, torch.arange(3.0)[:, None].expand(3, 2))
    counts = scan(lambda t, _: (t + 1, (t, 0.5, t > 0)), 0, length=2, compile=compile)[1]
    wanted = torch.tensor([0, 1]), torch.full((2,), 0.5).double(), torch.tensor([False, True])
    assert_close(counts, wanted)
