"""Python numbers in the carry, which a rolled loop keeps in tensors."""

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
