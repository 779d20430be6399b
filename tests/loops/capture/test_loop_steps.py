"""Ordinary Python in a step, which has to roll as it is written."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from loop_helpers import assert_like_plain, left_to_aten, rolled
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop

RATE = np.float64(0.01)


def edited(h, edit):
    h = h.clone()
    edit(h)
    return h


def with_hook(h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


# `h` is [2, 4], `w` is [4, 4], and `t` counts from 0 to 2.
UPDATES = {
    "unflatten": lambda h, w, t: (h @ w).unflatten(-1, (2, 2)).softmax(-1).flatten(1),
    "two numbers": lambda h, w, t: h @ w * torch.div(1, 2) + torch.add(0.5, 1),
    "jacfwd": lambda h, w, t: (torch.func.jacfwd(torch.sin)(h[0]) @ w)[:2],
    "numpy scalars": lambda h, w, t: np.sqrt(RATE) * h + (RATE - w[0, 0]) * RATE + RATE * t,
    "complex constant": lambda h, w, t: (torch.exp(1j * w[:2]) * h).real,
    "narrow": lambda h, w, t: h.sin() + w.narrow(0, t, 2) + torch.narrow(w, -1, t - 4, 2).T,
    "select": lambda h, w, t: h.sin() * w.select(1, t) + torch.select(w, -2, -t),
    "slice": lambda h, w, t: h * w[t : t + 2] + w[..., t + 1 - 1 : t + 2].T + w[t : t + 2 : 2],
    "assign a column": lambda h, w, t: edited(
        h, lambda h: h.__setitem__((slice(None), t), w[0, :2])
    ),
    "assign an element": lambda h, w, t: edited(h, lambda h: h.__setitem__((t % 2, t), w[t, t])),
    "edit a window": lambda h, w, t: edited(h, lambda h: h.narrow(1, t, 2).mul_(w[:2, :2])),
    "hook on the carry": lambda h, w, t: (with_hook(h) @ w).tanh(),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.rotated(6)
def test_an_update(name, random):
    def loop(h, w, compile):
        counter = torch.arange(3, device=h.device)
        return scan(lambda h, t: (UPDATES[name](h, w, t), None), h, counter, compile=compile)[0]

    assert_like_plain(rolled, loop, random(2, 4).detach(), random(4, 4))


def test_assignments_at_a_counter(roll, random):
    def loop(h, w, compile):
        def step(h, t):
            h = h.clone()
            h[:, t] = h[:, t - 1] + w[0, t]
            h[t % 2, ..., t] += 1
            return h, w[t : t + 2]

        return scan(step, h, torch.arange(3, device=h.device), compile=compile)

    assert_like_plain(roll, loop, random(2, 4), random(4, 4))


@pytest.mark.parametrize("start", [3, -1, -5])
@pytest.mark.parametrize("window", [lambda x, t: x[t : t + 2], lambda x, t: x.narrow(0, t, 2)])
def test_a_window_that_the_plain_loop_would_cut_short_raises(window, start):
    with pytest.raises(IndexError, match="out of bounds"):
        scan(lambda x, t: (x, window(x, t)), torch.ones(4), torch.tensor([start]), compile=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(4, 3),
        lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False, batch_first=True),
        lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True, proj_size=2),
    ],
)
@pytest.mark.rotated(6)
def test_recurrent_modules(make, random, device, programs):
    module, x = make().to(device), random(3, 2, 2, 4)

    def loop(x, compile):
        return scan(lambda state, x: module(x, state)[::-1], None, x, compile=compile)

    assert_like_plain(rolled, loop, x, parameters=module.parameters())
    assert x.is_cuda or not left_to_aten(programs)


def test_anomaly_detection_stays_on(random):
    def loop(x, compile):
        return scan(lambda h, x: ((h * x).sqrt(), None), x[0], x, compile=compile)[0]

    with pytest.warns(UserWarning), torch.autograd.detect_anomaly():
        assert_like_plain(rolled, loop, random(3, 2).abs())
        with pytest.raises(RuntimeError, match="returned nan"):
            loop(-random(3, 2).abs(), True).sum().backward()


@dataclasses.dataclass(frozen=True)
class State:
    h: torch.Tensor
    rest: object = None


def test_dataclasses_are_pytrees(roll, random):
    def loop(x, w, compile):
        def step(state, x):
            h = (state.h @ w + x.h).tanh()
            return State(h, [State(state.rest[0].h + h)]), State(h)

        state, ys = scan(step, State(x[0], [State(x[1])]), State(x), reverse=True, compile=compile)
        return state.h, state.rest[0].h, ys.h

    assert_like_plain(roll, loop, random(3, 2, 4), random(4, 4))


# Each has an `init`, and a step that gives the carry another type, which it then keeps.
FIRST_STEPS = {
    "none": (None, lambda h, x: (x if h is None else h * x,) * 2),
    "broadcast": (torch.tensor(1.0), lambda h, x: (h * x,) * 2),
    "dtype": (torch.ones(2, dtype=torch.int32), lambda h, x: (h * x,) * 2),
    "number": (0.5, lambda h, x: (h * x.sum(),) * 2),
    "order": (
        {"a": torch.ones(2), "b": torch.zeros(2)},
        lambda c, x: ({"b": c["b"] + x, "a": c["a"] * x}, torch.cat(list(c.values()))),
    ),
}


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("name", FIRST_STEPS)
@pytest.mark.rotated(4)
def test_a_first_step_that_changes_the_carry(name, steps, programs):
    def loop(x, compile):
        init, step = FIRST_STEPS[name]
        return scan(step, init, x, reverse=True, compile=compile)

    assert_like_plain(rolled, loop, torch.randn(steps, 2, requires_grad=True))
    assert programs


@pytest.mark.slow
def test_a_float32_init_under_autocast(roll):
    cell, x = nn.RNNCell(4, 4), torch.randn(3, 2, 4)

    def loop(x, compile):
        with torch.autocast("cpu"):
            return scan(lambda h, x: (cell(x, h),) * 2, x[0], x, compile=compile)

    assert_like_plain(roll, loop, x, parameters=cell.parameters(), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("max_steps", [None, 0, 1, 2])
def test_python_numbers_in_the_carry_come_back_as_tensors(max_steps):
    def loop(compile):
        body = lambda c: (c[0] + 1, c[1] * 0.5, c[2] + torch.ones(2), c[0] % 2 == 0)  # noqa: E731
        return while_loop(lambda c: c[0] < 3, body, (0, 1.0, 0, False), max_steps, compile)

    count, rate, total, flag = loop(False)
    wanted = torch.tensor(count), torch.tensor(rate, dtype=torch.float64), torch.as_tensor(total)
    assert_close(loop(True), (*wanted, torch.tensor(flag)))


def test_a_python_counter_beside_an_array():
    step = lambda c, x: ((c[0] + 1, c[1].write(c[0], x)), None)  # noqa: E731
    array = TensorArray(size=3, contiguous=True)
    (count, _), _ = scan(step, (0, array), torch.arange(3.0), compile=True)
    assert count.equal(torch.tensor(3)) and array.stack().tolist() == [0, 1, 2]


SPARSE = nn.Embedding(3, 2, sparse=True)


@pytest.mark.parametrize(
    ("step", "cause", "has_line"),
    [
        (lambda h, x: (h * math.sin(x.sum()), None), "depends on data", False),
        (lambda h, x: (h if x.sum() > 0 else -h, None), "torch.cond", True),
        (lambda h, x: (h, print(x)), "print", True),
        (lambda h, x: (h + SPARSE(x.long()).sum(), None), "sparse", False),
    ],
)
def test_a_refusal_is_a_few_lines(step, cause, has_line):
    with pytest.raises(RuntimeError, match=f"cannot be rolled.*{cause}") as raised:
        scan(step, torch.ones(2), torch.ones(3, 2), compile=True)
    text = str(raised.value)
    assert (
        len(text) < 700
        and len(text.splitlines()) <= 4
        and "torch.where" not in text.replace("torch.where or", "")
    )
    assert not has_line or f'File "{__file__}"' in text


def test_one_step_takes_carries_of_several_structures_in_turn():
    def step(carry, x):
        if isinstance(carry, dict):
            return {"a": carry["a"] + x, "b": carry["b"] * 2}, None
        return type(carry)([carry[0] - x, carry[1] * (3 if type(carry) is list else 4)]), None

    a, b, xs = torch.ones(2), torch.arange(2.0), torch.ones(3, 2)
    carries = [{"a": a, "b": b}, (a, b), [a, b], {"a": b, "b": a}]
    for carry in [*carries, *carries[::-1], *carries]:
        for _ in range(2):  # The second call skips the guards on the structure.
            assert_close(scan(step, carry, xs, compile=True)[0], scan(step, carry, xs)[0])


@pytest.mark.parametrize("kind", ["namedtuple", "dataclass"])
@pytest.mark.parametrize(
    "use",
    [
        lambda carry: carry.of_the_closure(),
        lambda carry: carry.of_a_default(),
        lambda carry: carry.as_a_property,
        lambda carry: carry.as_a_static_method(),
        lambda carry: carry.of_a_tensor(),
        lambda carry: carry.settings["gain"],
        lambda carry: carry.gains[0],
        lambda carry: carry.gain,
    ],
)
@pytest.mark.rotated(4)
def test_a_change_in_what_the_carrys_class_reads(kind, use):
    def of_a_default(self, gain=0):
        return gain

    members = {
        "of_the_closure": lambda self: gain,
        "of_a_default": of_a_default,
        "as_a_property": property(lambda self: gain),
        "as_a_static_method": staticmethod(lambda: gain),
        "of_a_tensor": lambda self: tensor,
        "settings": {},
        "gains": [0],
        "gain": 0,
    }
    if kind == "namedtuple":
        make = type("State", (collections.namedtuple("State", "h"),), members)
    else:
        make = dataclasses.make_dataclass("State", ["h"], namespace=members)

    def step(carry, x):
        return type(carry)(carry.h + x * use(carry)), None

    for gain in (2, 3, 4):
        of_a_default.__defaults__, tensor = (gain,), torch.tensor(float(gain))
        make.settings["gain"] = make.gains[0] = make.gain = gain
        assert scan(step, make(torch.zeros(())), torch.ones(6), compile=True)[0].h == 6 * gain
