"""TensorArrays in the carry of a rolled loop."""

import functools

import pytest
import torch
from loop_helpers import assert_like_plain, in_a_graph, results_of, rolled, tree, tree_arguments
from torch.testing import assert_close

from torch_tensorarray import TensorArray, scan, while_loop


def test_an_array_in_the_carry(roll, random):
    assert_like_plain(roll, tree, *tree_arguments(random, 6))


def test_one_trace_serves_all_array_sizes(random, traces):
    for steps in (5, 9, 120):
        assert_like_plain(
            rolled,
            functools.partial(tree, name="sized"),
            *tree_arguments(random, steps),
            rtol=1e-3,
            atol=1e-3,
        )
    assert len(traces) == 1


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.rotated(8)
def test_masked_append_in_a_while_loop(roll, random, known):
    def loop(x, w, compile):
        def body(carry):
            t, h, kept, tags, untouched = carry
            kept.write_rows(kept.lengths() if known else t.expand(3), h, h[:, 0] > 0)
            return t + 1, (h @ w).sin() * 2, kept, tags.write(t, t * 2), untouched

        kept = TensorArray(
            size=5, element_shape=[3, 2] if known else None, device=x.device, contiguous=True
        )
        tags, untouched = (TensorArray(size=5, contiguous=True) for _ in range(2))
        init = torch.tensor(0, device=x.device), x, kept, tags, untouched
        while_loop(lambda c: c[0] < c[2].size(), body, init, compile=compile)
        return kept.lengths(), kept.stack(), tags.stack(), untouched.write(0, x).read(0)

    assert_like_plain(roll, loop, random(3, 2), random(2, 2))


def test_an_array_is_used_before_and_after_the_loop(roll, random):
    def loop(ta, x, compile):
        def step(ta, inputs):
            return ta.scatter(inputs + 2, ta.gather(inputs).cos()), None

        with torch.no_grad():
            scan(lambda ta, t: (ta.write(t, x[0]), None), ta, torch.tensor([6]), compile=compile)
        scan(step, ta, torch.tensor([[0, 1], [3, 2]]), compile=compile)

    def whole(x, loop):
        ta = TensorArray(size=8, clear_after_read=False, contiguous=True).unstack(x.exp())
        earlier = ta[:]
        loop(ta, x)
        return torch.cat([earlier, ta.append(ta[-2] * ta[0]).stack()])

    x = random(2, 3)
    got, wanted = (
        results_of(whole, (x, f)) for f in (roll(loop), functools.partial(loop, compile=False))
    )
    assert_close(got, wanted)


def test_no_grad_keeps_the_history_of_a_carried_array(roll, random):
    def loop(x, w, compile):
        def step(ta, t):
            with torch.no_grad():
                scale = ta[t - 1].abs().max()
                ta.write(t + 4, w * 2)
            return ta.write(t, ta[t - 1] * w / scale), None

        ta = TensorArray(size=8, contiguous=True).write(0, x * w)
        with torch.no_grad():
            scan(lambda ta, t: (ta.write(t, w), None), ta, torch.tensor([4]), compile=compile)
        return scan(step, ta, torch.arange(1, 4), compile=compile)[0].stack()

    assert_like_plain(roll, loop, random(3), random(3))


@pytest.mark.parametrize(
    ("index", "phrase"), [([0, 0], "already written"), ([0, 2], "out of range")]
)
def test_a_bad_index_in_a_rolled_loop_changes_nothing(index, phrase):
    ta = TensorArray(size=2, name="mine", contiguous=True)
    with pytest.raises((RuntimeError, IndexError), match=f"'mine'.*{phrase}"):
        scan(lambda ta, t: (ta.write(t, t), None), ta, torch.tensor(index), compile=True)
    assert len(ta) == 0


@pytest.mark.slow
def test_inside_compile_another_kind_of_array_unrolls(random):
    def loop(x, compile):
        ta = TensorArray(dynamic_size=True)
        return scan(lambda ta, x: (ta.append(x.sin()), None), ta, x, compile=compile)[0].stack()

    assert_like_plain(in_a_graph, loop, random(3, 2))
