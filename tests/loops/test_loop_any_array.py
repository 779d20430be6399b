"""Arrays of every kind in a rolled loop: their length, their growth, and those of the closure."""

import pytest
import torch
from loop_helpers import assert_like_plain, in_a_graph, rolled
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop


@pytest.mark.rotated(4)
def test_append_len_and_negative_indices(random, contiguous):
    def loop(x, compile):
        def step(ta, x):
            ta.append((ta[-1] * x + ta[-len(ta)]) / (len(ta) * 0.1 + 1), mask=x[0] > -0.3)
            return ta, ta[len(ta) // 2] * ta.size()

        ta = TensorArray(dynamic_size=True, contiguous=contiguous).append(x[0].exp())
        ta, ys = scan(step, ta, x, compile=compile)
        return ys, torch.tensor([len(ta), ta.size()]), ta.append(ta[-2]).stack()

    assert_like_plain(rolled, loop, random(9, 3).double(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("stride", [1, 7])
@pytest.mark.rotated(4)
def test_a_while_loop_grows_its_array(random, contiguous, stride, monkeypatch):
    monkeypatch.setattr("torch_tensorarray.loops._runtime.growing._LEAST_BYTES", 0)

    def loop(h, w, compile):
        def body(carry):
            t, h, ta = carry
            ta = ta.write(t * stride, (h @ w).sin())
            return t + 1, ta[t // 2 * stride] + h / 2, ta

        options = {"identical_element_shapes": True, "contiguous": contiguous}
        ta = TensorArray(torch.float32, size=0, dynamic_size=True, **options)
        return while_loop(lambda c: c[0] < 90, body, (0, h, ta), 70, compile=compile)[1:]

    assert_like_plain(rolled, loop, random(2, 3), random(3, 3), rtol=1e-3, atol=1e-3)


def test_a_loop_that_needs_more_room_draws_the_same_numbers():
    def last_slot(size):
        def step(ta, _):
            return ta.write(len(ta) + torch.randint(99, ()), torch.ones(1)), None

        torch.manual_seed(0)
        ta = TensorArray(size=size, dynamic_size=True)
        return len(scan(step, ta, length=5, compile=True)[0])

    assert last_slot(0) == last_slot(500) > 20


def test_overwrite_gives_each_value_its_own_gradient(roll, random):
    def loop(x, slots, compile):
        def step(ta, inputs):
            x, slot = inputs
            y = ta.read(slot) * x
            ta.write(slot, y.sin()).write(2, x.detach(), mask=slot == 1)
            return ta.scatter([3, 3], torch.stack([x, y])), y

        ta = TensorArray(size=4, overwrite=True).unstack(x[:4].exp())
        return scan(step, ta, (x, slots), compile=compile is not False)

    slots = torch.tensor([0, 2, 1, 2, 0, 3], device=random(1).device)
    assert_like_plain(roll, loop, random(6, 2), slots)


@pytest.mark.rotated(4)
def test_arrays_of_the_closure_are_read_and_written(random, contiguous):
    def loop(x, compile):
        inputs = TensorArray(size=len(x), contiguous=contiguous).unstack(x.exp())
        outputs = TensorArray(dynamic_size=True, contiguous=contiguous)

        def body(carry):
            t, h = carry
            h = (inputs[-1] * h + inputs.read(t)).sin()
            outputs.append(h)
            return t + 1, h

        while_loop(lambda c: c[0] < len(inputs) - 1, body, (0, x[0]), compile=compile)
        with pytest.raises(RuntimeError, match="cleared"):
            inputs.read(0)
        return outputs.stack(), inputs.read(len(x) - 1)

    for steps in (5, 8):
        assert_like_plain(rolled, loop, random(steps, 2))


def test_without_gradients_a_while_loop_takes_only_the_slots_that_it_reaches(contiguous):
    def loop(x, compile):
        def body(carry):
            t, ta = carry
            return t + 1, ta.write(t, ta[t - 1] + 1 + ta.read(2**16 - t))

        ta = TensorArray(x.dtype, 2**16, element_shape=[1], contiguous=contiguous).write(0, x * 2)
        ta.read(500)
        with torch.no_grad():
            while_loop(lambda c: c[0] < 40, body, (1, ta), compile=compile)
        with pytest.raises(RuntimeError, match="already read"):
            ta.write(500, x)
        return ta[:], torch.tensor(ta.size())

    assert_like_plain(rolled, loop, torch.ones(1, requires_grad=True))


def test_elements_without_rows_are_counted(contiguous):
    ta = TensorArray(size=5, contiguous=contiguous)
    scan(lambda ta, x: (ta.append(x), None), ta, torch.ones(3, 0, 4), compile=True)
    assert len(ta) == 3 and ta[:].shape == (3, 0, 4)


def test_after_a_loop_an_edit_of_one_element_leaves_the_others():
    def loop(x, compile):
        ta = TensorArray(size=3)
        scan(lambda ta, x: (ta.append(x * x), None), ta, x, compile=compile)
        return ta.read(0).mul_(2), ta.read(1)

    assert_like_plain(rolled, loop, torch.randn(3, 2, requires_grad=True))


def _fill(size=3, **options):
    return TensorArray(size=size, name="mine", **options).write(0, torch.ones(2))


@pytest.mark.parametrize(
    ("options", "use", "phrase"),
    [
        ({}, lambda ta, t: ta.read(t * 0), "cleared"),
        ({}, lambda ta, t: ta[t], "never written"),
        ({}, lambda ta, t: ta[-t - 1], "index -2 is out of range for length 1"),
        ({}, lambda ta, t: ta.append(ta[0]), "index 3 is out of range for size 3"),
        ({}, lambda ta, t: ta.write(2, ta[0], mask=t == 0)[: t + 1], "index 1 was never written"),
        ({}, lambda ta, t: (ta[:], ta.read(t * 0)), "index 0 was cleared"),
        ({}, lambda ta, t: ta[:t], "not fully defined"),
        ({"dynamic_size": True}, lambda ta, t: ta.write(-t, ta[0], mask=t > 0), "out of range"),
        ({"dynamic_size": True}, lambda ta, t: ta.read(t * 3), "out of range for size 3"),
        ({"dynamic_size": True}, lambda ta, t: ta.write(2**26 + t, ta[0]), "too large"),
        ({}, lambda ta, t: ta.append(torch.ones(2), mask=t), "invalid argument"),
    ],
)
@pytest.mark.rotated(6)
def test_errors_are_those_of_the_plain_loop_and_change_nothing(options, use, phrase):
    def step(ta, t):
        use(ta, t)
        return ta, None

    for compile in (False, True):
        ta = _fill(**options)
        with pytest.raises((RuntimeError, IndexError, TypeError), match=f"'mine'.*{phrase}"):
            scan(step, ta, torch.arange(4), compile=compile)
    assert (len(ta), ta.size(), ta.read(0).tolist()) == (1, 3, [1, 1])


def _under_no_grad(ta):
    ta.write(1, torch.ones(2, requires_grad=True))
    with torch.no_grad():
        scan(lambda ta, t: (ta.write(t, ta[0]), None), ta, torch.arange(2), compile=True)


@pytest.mark.parametrize(
    ("run", "phrase"),
    [
        (lambda ta: scan(lambda c, _: (c, ta[0]), ta, length=2, compile=True), "twice"),
        (lambda ta: scan(lambda c, _: (c, c[:]), ta, length=2, compile=True), "size varies"),
        (
            lambda ta: scan(lambda c, _: (c, c[0]), ta.append([1.0]), length=2, compile=True),
            "differ in shape",
        ),
        (_under_no_grad, "lose its elements' history"),
    ],
)
def test_refusals(run, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        run(_fill(overwrite=True))


@pytest.mark.slow
def test_inside_compile_a_growing_array_rolls_after_a_graph_break(traces):
    def loop(x):
        ta = TensorArray(dynamic_size=True)
        return scan(lambda ta, x: (ta.append(x.sin()), None), ta, x, compile=True)[0].stack()

    x = torch.randn(3, 2)
    assert_close(in_a_graph(lambda x, compile: loop(x), fullgraph=False)(x), x.sin())
    assert len(traces) == 1
    with pytest.raises(Exception, match="cannot hold an array that grows"):
        in_a_graph(lambda x, compile: loop(x + 1))(x)
