"""A warm call finds its trace and its plan by keys. No two calls that differ may share either."""

import collections
import functools

import pytest
import torch
from loop_helpers import assert_like_plain, rolled
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_map

from torch_tensorarray import scan

pytestmark = pytest.mark.slow
Pair = collections.namedtuple("Pair", "a b")


def test_each_structure_comes_back_as_it_was():
    a, b, xs = torch.ones(2), torch.zeros(2), torch.ones(3, 2)

    def step(carry, x):
        return tree_map(lambda t: None if t is None else t + x, carry), carry

    carries = (
        (a, b),
        [a, b],
        Pair(a, b),
        {"a": a, "b": b},
        {"b": a, "a": b},
        ((a,), b),
        (a, None, b),
    )
    for init in carries * 2:
        got, wanted = (tree_flatten(scan(step, init, xs, compile=c)) for c in (True, False))
        assert got[1] == wanted[1]
        assert_close(got[0], wanted[0])


def test_each_type_of_operand_gets_its_own_plan():
    def loop(h, xs, w, compile):
        return scan(lambda h, x: (h * w + x, h + x.is_contiguous()), h, xs, compile=compile)

    h, xs, w = torch.rand(2), torch.rand(3, 2), torch.rand(2)
    calls = [
        (h, xs, w),
        (h, xs[:1], w),
        (h, xs.T.contiguous().T, w),
        (h.double(), xs.double(), w.double()),
        (h, xs, w.clone().requires_grad_()),
        (h, xs.clone().requires_grad_(), w),
        (h, xs, w[:1]),
        *((h, xs, number) for number in (2, 2.0, 3.0, 0.0, True)),
    ]
    for arguments in calls * 2:
        assert_like_plain(rolled, loop, *arguments)


def test_a_loop_trains_after_a_call_in_inference_mode():
    def loop(w, compile):
        return scan(lambda h, _: (h * w, None), torch.ones(()), length=37, compile=compile)[0]

    w = torch.tensor(1.01, requires_grad=True)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert not loop(w, True).requires_grad
        assert_like_plain(rolled, loop, w)


def test_a_method_may_change_after_many_calls(monkeypatch):
    class Base:
        def move(self, h):
            return h + 1

    class Mover(Base):
        def __call__(self, h, _):
            return self.move(h), None

    run = functools.partial(scan, Mover(), torch.zeros(()), length=2, compile=True)
    assert [run()[0] for _ in range(5)] == [2] * 5
    monkeypatch.setattr(Base, "move", lambda self, h: h - 1)
    assert run()[0] == -2
    Mover.__bases__ = (type("Other", (), {"move": lambda self, h: h + 3}),)
    assert run()[0] == 6
    monkeypatch.setattr(Mover, "move", lambda self, h: h + 5, raising=False)
    assert run()[0] == 10


def test_a_function_of_torchs_may_change(monkeypatch):
    """Dynamo meets `torch` in our own code first, whose guards are dropped."""
    step = lambda h, _: (torch.tanh(h), None)  # noqa: E731
    run = functools.partial(scan, step, torch.ones(()), length=1, compile=True)
    assert_close(run()[0], torch.ones(()).tanh())
    monkeypatch.setattr(torch, "tanh", torch.sin)
    assert_close(run()[0], torch.ones(()).sin())
