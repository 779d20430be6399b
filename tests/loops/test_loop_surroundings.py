"""A rolled loop and what is around it: compilers, modes, threads, and memory that others own."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, rnn, rolled
from modes import compiled
from test_export import Wrapped
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import TensorArray, scan, while_loop

ZERO, ONES = torch.zeros(()), torch.ones(4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "eager"}], ids=str)
def test_a_python_float_that_keeps_changing(options, random):
    def decay(x, w, rate, compile):
        return scan(lambda h, x: (h * rate + x * w, h), x[0], x, compile=compile)

    function = compiled(decay, **options)
    for rate in (0.5, 0.25, 2.0, 0.0, 0.25):
        assert_like_plain(lambda _: lambda *a: function(*a, None), decay, random(4), random(), rate)


@pytest.mark.slow
def test_the_sign_of_a_zero_that_has_become_a_symbol():
    divide = compiled(lambda k: scan(lambda h, x: (h, x / k), ZERO, ONES)[1], fullgraph=False)
    for k in (1.0, 2.0, 0.0, -0.0):
        assert divide(k).equal(ONES / k)


def test_hooks_in_a_step(random):
    def loop(x, w, place, compile):
        def step(h, x):
            new = h * w + x
            {"closure": w, "old carry": h, "new carry": new}[place].register_hook(lambda g: g / 2)
            return new, new

        return scan(step, x[0] * 1, x, compile=compile)

    x, w = random(4, 3), random(3)
    assert_like_plain(rolled, loop, x, w, "new carry")
    for place in ("closure", "old carry"):
        with pytest.raises(RuntimeError, match=r"cannot be rolled.*registers a hook"):
            loop(x, w, place, True)


def test_a_second_run_that_writes_other_numbers_to_an_array():
    @torch.library.custom_op("test_loop_surroundings::unseeded", mutates_args=())
    def unseeded(like: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.random.default_rng().random(like.shape, "f4"))

    def body(carry):
        return carry[0] + 1, carry[1].write(carry[0], w * unseeded(ONES))

    unseeded.register_fake(torch.empty_like)
    w, array = torch.ones(4, requires_grad=True), TensorArray(size=3, contiguous=True)
    while_loop(lambda carry: carry[0] < 3, body, (torch.tensor(0), array), compile=True)
    with pytest.raises(RuntimeError, match="ran the loop again"):
        array.stack().sum().backward()


def masked_sum(w):
    """At w = 1, the gradient is the result, whichever masks were drawn."""
    return scan(lambda h, _: (h + F.dropout(w), None), torch.zeros_like(w), length=3, compile=True)[
        0
    ]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(("in_a_checkpoint", "budget"), [(True, 1.0), (False, 0.1), (False, 0.0)])
@pytest.mark.rotated(6)
def test_recomputation_draws_the_same_numbers(device, backend, in_a_checkpoint, budget):
    def twice(w):
        return masked_sum(w) + masked_sum(w)

    function = (lambda w: checkpoint(twice, w, use_reentrant=False)) if in_a_checkpoint else twice
    w = torch.ones(64, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = compiled(function, backend=backend)(w)
        assert_close(torch.autograd.grad(result.sum(), w)[0], result)
    assert (result % 4 == 2).any()  # The two loops did not share their masks.


def test_an_inner_loop_draws_anew_at_each_outer_step(device):
    w = torch.ones(64, device=device, requires_grad=True)
    ys = scan(lambda _, x: (None, masked_sum(w)), None, length=5, compile=True)[1]
    assert len(ys.unique(dim=0)) == 5

    def body(carry):
        return carry[0] + 1, carry[1] + masked_sum(w)

    total = while_loop(lambda c: c[0] < 3, body, (ZERO, torch.zeros_like(w)), compile=True)[1]
    assert_close(torch.autograd.grad(total.sum(), w)[0], total)


def test_steps_that_differ_only_in_what_has_a_gradient(random):
    def loop(x, first, compile):
        def step(h, x):
            results = []
            for has_gradient in (first, not first):
                with torch.set_grad_enabled(has_gradient):
                    results.append(h + x)
            return h, results

        return scan(step, x[0].detach(), x, compile=compile)[1]

    for first in (True, False):
        assert_like_plain(rolled, loop, random(3), first)


def test_an_operator_that_is_defined_again_or_removed():
    def define(factor):
        library = torch.library.Library("test_loop_surroundings", "FRAGMENT")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor, "CompositeExplicitAutograd")
        return library

    def power(w):
        def body(h):
            return torch.ops.test_loop_surroundings.scale(h.detach()) * w

        return while_loop(lambda h: h < 20, body, ONES[0], compile=True)

    w = torch.ones((), requires_grad=True)
    for factor, wanted in [(2, 32), (3, 27)]:
        library = define(factor)
        result = power(w)
        assert result == wanted
        library._destroy()
    with pytest.raises(RuntimeError, match="removed or redefined"):
        result.backward()


@pytest.mark.parametrize("stops", [False, True])
def test_memory_that_the_plain_loop_would_not_save_may_be_refilled(stops):
    def loop(w, compile):
        shift, start = np.ones(3, "f4"), np.ones(3, "f4")

        def body(h, offset=torch.from_numpy(shift)):  # noqa: B008
            return (h + 1) * (w + offset).sigmoid() + offset

        if stops:
            result = while_loop(lambda h: h[0] > 0, body, torch.from_numpy(start), 3, compile)
        else:
            result = scan(
                lambda h, _: (body(h), None), torch.from_numpy(start), None, 3, compile=compile
            )[0]
        shift[:], start[:] = 100, 100
        return result

    assert_like_plain(rolled, loop, torch.randn(3, requires_grad=True))


def test_a_step_may_turn_gradients_on(roll, random):
    def loop(h, x, w, compile):
        def step(carry, x):
            with torch.enable_grad():
                new = carry[1] * w * x
            return (carry[1], new), new

        with torch.no_grad():
            (_, last), ys = scan(step, (h, h), x, compile=compile)
        return last, ys

    assert_like_plain(roll, loop, random(3), random(4, 3), random(3))


def test_no_grad_gives_no_gradients(random):
    w = random(4, 4)
    with torch.no_grad():
        (kept, h), ys = scan(lambda c, x: ((c[0], c[1] @ w), w), (w, w), length=2, compile=True)
    assert kept is w and not (h.requires_grad or ys.requires_grad)


def test_gradients_for_an_array_under_no_grad_are_refused():
    def step(array, t):
        with torch.enable_grad():
            return array.write(t, w * 2), None

    w = torch.ones((), requires_grad=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"cannot be rolled.*no_grad"):
        scan(step, TensorArray(size=2, contiguous=True), torch.arange(2), compile=True)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("place", ["init", "xs", "closure"])
def test_a_subclass_is_refused(place):
    tensors = {"init": ZERO, "xs": ONES, "closure": ONES[0]}
    tensors[place] = tensors[place].as_subclass(Marked)
    init, xs, w = tensors.values()
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*Marked is a subclass"):
        scan(lambda h, x: (h + x * w, None), init, xs, compile=True)


def test_a_parameter_that_overrides_functions_is_a_subclass():
    class Logged(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs or {})

    assert scan(lambda h, x: (h + x, None), torch.nn.Parameter(ZERO), ONES, compile=True)[0] == 4
    with pytest.raises(RuntimeError, match="Logged is a subclass"):
        scan(lambda h, x: (h + x, None), Logged(ZERO), ONES, compile=True)


class DoubledTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.tanh else result


def test_a_function_mode_acts_once(roll, random):
    def loop(x, w, compile):
        with DoubledTanh():
            return rnn(x, w, compile)

    x, w = random(3, 2, 4), random(4, 4)
    for function in (rnn, loop, rnn):
        assert_like_plain(roll, function, x, w)


def test_the_default_device_reaches_the_step():
    with torch.device("meta"):
        ys = scan(lambda h, x: (h, x * torch.ones(()).is_meta), ZERO, ONES, compile=True)[1]
    assert ys.equal(ONES)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["rolled loop", "compiled function"])
def test_planning_does_not_disturb_another_thread(work):
    def loop(function):
        return scan(lambda h, x: (function(h + x), None), ZERO, ONES, compile=True)[0]

    sine = compiled(lambda: ONES.sin())
    serve = sine if work == "compiled function" else lambda: loop(torch.sin)
    wanted, results, is_done = serve(), [], threading.Event()

    def keep_serving():
        while not is_done.wait(0.001):
            try:
                results.append(serve())
            except RuntimeError as error:
                results.append(error)

    thread = threading.Thread(target=keep_serving)
    thread.start()
    try:
        for function in (torch.cos, torch.atan, torch.erf):
            loop(function)
    finally:
        is_done.set()
        thread.join()
    assert results and [r for r in results if isinstance(r, Exception) or not r.equal(wanted)] == []


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_counter_counts(strict):
    def loop(x):
        def step(carry, _):
            t, rows = carry[0], carry[1].clone()
            rows[t][0] = x[t][1]
            return (t + 1, rows), None

        return scan(step, (torch.tensor(0), torch.zeros_like(x)), x)[0][1]

    x = torch.randn(4, 2)
    assert_close(torch.export.export(Wrapped(loop), (x,), strict=strict).module()(x), loop(x))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_refuses_a_transform_in_a_step(strict):
    def descend(x):
        slope = torch.func.grad(lambda x: x.square().sum())
        return scan(lambda h, rate: (h - rate * slope(h), None), x, x)[0]

    with pytest.raises(RuntimeError, match="cannot be rolled: export cannot keep"):
        torch.export.export(Wrapped(descend), (ONES,), strict=strict)


@pytest.mark.parametrize("length", [2**50, 2**62, 2**63, 10**30])
def test_a_length_too_large_to_run(length, roll):
    def loop(h, compile):
        return scan(lambda h, _: (h, h), h, length=length, compile=compile)

    with pytest.raises((ValueError, RuntimeError), match="too large"):
        roll(loop)(torch.ones(2**14))


def test_a_limit_too_large_to_count():
    def halve(limit, compile):
        return while_loop(lambda h: h > 0.3, lambda h: h / 2, ONES[0], limit, compile)

    assert halve(2**63 - 1, True) == halve(2**63, False) == 0.25
    with pytest.raises(ValueError, match=r"max_steps \d+ is too large"):
        halve(2**63, True)
