"""A step that asks about its tensors, or hides some, gets the plain loop's answer or a refusal."""

import itertools

import pytest
import torch
from loop_helpers import assert_like_plain, rolled
from torch.testing import assert_close

from torch_tensorarray import scan

ASKED = {
    "the input": lambda h, x, w: x,
    "the carry": lambda h, x, w: h,
    "a product": lambda h, x, w: x * w,
    "a cast": lambda h, x, w: (x * 2).type_as(w),
    "a detached tensor": lambda h, x, w: h.detach() + x,
}


def asking(asked, detaches=False):
    def run(h, xs, w, compile):
        def step(h, x):
            new = h * w + x * (2 if asked(h, x, w).requires_grad else 3)
            return new.detach() if detaches else new, None

        return scan(step, h, xs, compile=compile)[0]

    return run


@pytest.mark.rotated(4)
@pytest.mark.parametrize("detaches", [False, True])
@pytest.mark.parametrize("name", ASKED)
def test_whether_a_tensor_requires_grad(name, detaches):
    run = asking(ASKED[name], detaches)
    for flags in itertools.product([False, True], repeat=3):
        arguments = [torch.randn(3).requires_grad_(flag) for flag in flags]
        assert_close(run(*arguments, True), run(*arguments, False))


@pytest.mark.parametrize("name", ["the input", "the carry"])
def test_under_no_grad(name):
    arguments, run = [torch.randn(3, requires_grad=True) for _ in range(3)], asking(ASKED[name])
    with torch.no_grad():
        assert_close(run(*arguments, True), run(*arguments, False))


def test_in_a_graph_and_an_inner_loop(roll):
    def run(h, xs, w, compile):
        inner = asking(ASKED["the input"])
        return scan(lambda h, rows: (inner(h, rows, w, compile), None), h, xs, compile=compile)[0]

    for flag in (False, True):
        h, w = torch.randn(2, 3, requires_grad=True)
        assert_like_plain(roll, run, h, torch.randn(2, 2, 3, requires_grad=flag), w)


def test_under_a_transform():
    def gradient(compile):
        run = asking(ASKED["the input"])
        return torch.func.grad(lambda w: run(w, torch.ones(3, 2), w, compile).sum())(torch.ones(2))

    assert_close(gradient(True), gradient(False))


def test_an_answer_that_keeps_changing():
    def step(carry, _):
        return (carry[1] * (2 if carry[0].requires_grad else 3), carry[0]), None

    with pytest.raises(RuntimeError, match=r"cannot be rolled.*requires_grad"):
        scan(step, (torch.ones(()), torch.ones((), requires_grad=True)), length=4, compile=True)


@pytest.mark.parametrize("ask", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_about_its_history(ask):
    def run(xs):
        return scan(lambda h, x: (h + (x if ask(x) else -x), None), xs[0], xs, compile=True)[0]

    assert run(torch.ones(2)) == 3
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*(is_leaf|grad_fn)"):
        run(torch.ones(2, requires_grad=True))


LOOKS = {
    "stride": lambda t: t * t.stride(0),
    "is_contiguous": lambda t: t * 2 if t.is_contiguous() else t,
    "storage_offset": lambda t: t + t.storage_offset(),
    "as_strided": lambda t: t.as_strided((2, 2), (1, 2)),
    "as_strided at an offset": lambda t: torch.as_strided(t, (2, 2), (1, 1), 0),
    "stride of a result": lambda t: t * (t + 1).stride(0),
}
LAYOUTS = {
    "contiguous": lambda t: t[..., :2].contiguous(),
    "transposed": lambda t: t[..., :2].contiguous().mT,
    "with gaps": lambda t: t[..., :2],
    "at an offset": lambda t: torch.stack([t[..., :2], t[..., 1:]])[1],
}


@pytest.mark.rotated(4)
@pytest.mark.parametrize("name", LOOKS)
@pytest.mark.parametrize("which", range(3), ids=["carry", "input", "closure"])
def test_a_look_at_the_strides(which, name):
    def run(h, xs, w, compile):
        return scan(lambda h, x: (h + LOOKS[name]((h, x, w)[which]), None), h, xs, compile=compile)[
            0
        ]

    for layout, arrange in LAYOUTS.items():
        given = [torch.randn(2, 3), torch.randn(3, 2, 3), torch.randn(2, 3)]
        given = [(arrange if n == which else LAYOUTS["contiguous"])(t) for n, t in enumerate(given)]
        try:
            got = run(*given, True)
        except RuntimeError as error:
            assert "cannot be rolled" in str(error) and name.split()[0] in str(error)
            assert layout != "contiguous" or "offset" in name
        else:
            assert_close(got, run(*given, False))


def test_a_look_at_a_result_allows_inputs_with_gaps(random):
    def run(h, xs, compile):
        step = lambda h, x: (LOOKS["as_strided"](h + x).contiguous(), None)  # noqa: E731
        return scan(step, h, xs.transpose(0, 1), compile=compile)[0]

    assert_like_plain(rolled, run, random(2, 2), random(2, 3, 2))


def edit_a_reshaped_result(h, x):
    doubled = x * 2
    doubled.flatten()[0] = 100
    return h + doubled, None


def test_an_edit_of_what_may_be_a_copy():
    def run(state):
        scan(lambda h, _: (h, state.reshape(-1).add_(1).sum()), None, length=2, compile=True)
        return state.sum()

    h, xs = torch.zeros(2, 2), torch.ones(3, 2, 2)
    assert run(h.clone()) == 8 and scan(edit_a_reshaped_result, h, xs, compile=True)[0][0, 0] == 300
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*reshape.*not contiguous"):
        run(h.clone().T)
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*flatten.*not contiguous"):
        scan(edit_a_reshaped_result, h, xs.mT, compile=True)


def test_harmless_uses_of_strided_tensors(roll, random):
    def run(xs, compile):
        def step(t, x):
            scale = 1 if x.is_contiguous() else 2
            x = x if x.is_contiguous() else x.contiguous()
            out[t] = (x * scale).reshape(-1).relu_()[:2] * x.is_contiguous()
            return t + 1, out.reshape(-1).sum()

        out = xs.new_zeros(2, 3).T
        return scan(step, torch.tensor(0), xs, compile=compile)[1]

    for xs in (random(3, 2, 2), random(2, 3, 2).transpose(0, 1)):
        assert_like_plain(roll, run, xs)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        if potential.requires_grad:
            ctx.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs())


def test_a_function_that_asks_what_to_save(random):
    def run(xs, compile):
        return scan(
            lambda v, x: (v + x - Spike.apply(v), None), torch.zeros(2), xs, compile=compile
        )

    assert_like_plain(rolled, run, random(4, 2))


@torch.library.custom_op("loop_questions::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a @ b).float()


product.register_fake(lambda a, b: torch.empty_like(a, dtype=torch.float32))


def test_a_custom_operator_under_autocast():
    def run(step, compile=True):
        with torch.autocast("cpu"):
            return scan(lambda h, _: (step(h), None), w, length=2, compile=compile)[0]

    def without_autocast(h):
        with torch.autocast("cpu", enabled=False):
            return product(h, w)

    w = torch.randn(3, 3)
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*product would not see autocast"):
        run(lambda h: product(h, w))
    assert_close(run(without_autocast), run(without_autocast, compile=False))


def test_a_tensor_that_dynamo_does_not_see():
    @torch.library.custom_op("loop_questions::doubled", mutates_args=())
    def doubled(h: torch.Tensor) -> torch.Tensor:
        return 2 * h

    slope, h = torch.tensor([2.0, 2.0]), torch.ones(2, requires_grad=True)
    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(lambda _, gradient: gradient * slope)
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*derivative.*closure"):
        scan(lambda h, _: (doubled(h), None), h, length=2, compile=True)
