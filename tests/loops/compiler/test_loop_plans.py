"""What the compiler moves out of a step, saves for backward, and shares."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, in_a_graph, left_to_aten, rolled

from torch_tensorarray import scan, while_loop
from torch_tensorarray.loops._compiler import make_plan, targets
from torch_tensorarray.loops._compiler.ir.instructions import Kernel, Loop, Matmul, Nest, walk
from torch_tensorarray.loops._compiler.ir.interface import Signature
from torch_tensorarray.loops._compiler.ir.steps import Span
from torch_tensorarray.loops._compiler.ir.values import CPU, Type
from torch_tensorarray.loops._step import Repeat


def plan_of(step, *shapes, dtype=torch.float32):
    """`step(h, x, *captured)` returns the new `h` and a `y`."""

    def flat_step(carries, xs, captured):
        h, y = step(*carries, *xs, *captured)
        return [h], [y]

    h, x, *captured = (Type(shape, dtype, CPU, needs_grad=True) for shape in shapes)
    return make_plan(flat_step, Signature((h,), (x,), tuple(captured), (), Repeat.COUNT, True))


def passes_of(plan):
    return plan.program(), plan.program(plan.backward_step())


def saved_by(plan):
    return [(saved.value.type.shape, saved.span) for saved in plan.loop.saved]


def every(kind, body):
    return [instruction for instruction in walk(body) if isinstance(instruction, kind)]


def at_each_step(kind, program):
    return [
        i for loop in every(Loop, program.body) if loop.stride == 1 for i in every(kind, loop.body)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_the_recurrence_stays_in_the_step(dtype):
    def step(h, x, u, w):
        h = torch.tanh(x @ u.t() + h @ w)
        return h, (h @ u).softmax(1)

    plan = plan_of(step, (9, 8), (9, 8), (8, 8), (8, 8), dtype=dtype)
    for program, hoisted in zip(passes_of(plan), (2, 5)):
        assert len(at_each_step(Matmul, program)) == 1
        assert len(every(Matmul, program.body)) == 1 + hoisted


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_are_laid_out_once_for_each_pass(transposed):
    def step(h, x, w):
        for _ in range(2):
            h = torch.tanh(x + h @ (w.t() if transposed else w))
        return h, h

    for program in passes_of(plan_of(step, (2, 128), (2, 128), (128, 128))):
        (weights,) = {matmul.b for matmul in at_each_step(Matmul, program)}
        assert weights.shape[1:] == (128, targets.find(CPU).panel_width(torch.float32))
        assert not any(
            weights.buffer is v.buffer for n in at_each_step(Nest, program) for v in n.views()
        )


def gated(h, x, w):
    keep = torch.sigmoid(h @ w + x)
    h = keep * h + (1 - keep) * x
    return h, keep * h.tanh()


def test_what_follows_cheaply_from_saved_values_is_not_saved(random):
    assert len(plan_of(gated, (4, 8), (4, 8), (8, 8)).loop.saved) == 2  # `h` and `keep`

    def loop(h, x, w, compile):
        return scan(lambda h, x: gated(h, x, w), h, x, compile=compile)

    assert_like_plain(rolled, loop, random(4, 8), random(6, 4, 8), random(8, 8))


def attending(h, x, keys):
    h = (h[:, None] + keys).tanh().mean(1) + x
    return h, h


def test_a_broadcast_saves_its_operands_and_not_its_result():
    plan = plan_of(attending, (4, 8), (4, 8), (4, 9, 8))
    assert saved_by(plan) == [((4, 8), Span.CARRY)] and not left_to_aten(passes_of(plan))


def test_a_broadcast_that_backward_repeats(random):
    def loop(h, x, keys, compile):
        return scan(lambda h, x: attending(h, x, keys), h, x, compile=compile)

    assert_like_plain(rolled, loop, random(4, 8), random(6, 4, 8), random(4, 9, 8))


@pytest.mark.parametrize("function", [torch.logaddexp, torch.atan2, lambda h, w: (h * w).erf()])
def test_backward_finds_the_element_that_was_the_maximum(function, two_threads):
    def loop(h, x, w, compile):
        def step(h, x):
            largest = function(h[:, None], w).amax(0)
            return 0.1 * largest.mean() + x, largest

        return scan(step, h, x, compile=compile)

    for _ in range(10):
        h, x, w = torch.rand(5), torch.rand(25, 5), torch.rand(5, 301, requires_grad=True)
        assert torch.autograd.grad(loop(h, x, w, True)[1].sum(), w)[0].isfinite().all()


_calls = itertools.count()


@torch.library.custom_op("test_loop_plans::rounded_anyhow", mutates_args=())
def rounded_anyhow(x: torch.Tensor) -> torch.Tensor:
    """Like a sum by atomic additions."""
    return x * (1 + next(_calls) % 7 * 2**-22)


rounded_anyhow.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "largest",
    [
        lambda h, w: (h[:, :, None] + 2 * w).amax(1),
        lambda h, w: torch.cdist(h, w, math.inf),
        lambda h, w: h.scatter_reduce(1, (h > 0).long(), w, "amax"),
    ],
)
def test_backward_finds_the_maximum_after_a_nondeterministic_operator(largest, random):
    def loop(h, x, w, compile):
        def step(h, x):
            return largest(h, rounded_anyhow(w.detach())) + x, h

        return scan(step, h, x, compile=compile)

    assert_like_plain(rolled, loop, random(8, 8), random(5, 8, 8), random(8, 8))


def test_what_aten_makes_of_the_closure_is_saved_once():
    plan = plan_of(lambda h, x, keys: attending(h, x, keys.digamma()), (4, 8), (4, 8), (4, 9, 8))
    assert saved_by(plan) == [((4, 8), Span.CARRY), ((4, 9, 8), Span.ONCE)]


@pytest.mark.parametrize("steps", [0, 3])
def test_gradients_through_what_is_saved_once(roll, random, steps):
    def loops(h, x, keys, compile):
        def step(h, x):
            return attending(h, x, keys.flip(1).i0())

        def body(carry):
            return carry[0] + 1, step(carry[1], 1)[0]

        last = while_loop(lambda c: c[0] < steps, body, (torch.tensor(0), h), compile=compile)
        return scan(step, h, x, compile=compile), last[1]

    assert_like_plain(roll, loops, random(4, 8), random(steps, 4, 8), random(4, 9, 8))


@pytest.mark.slow
def test_a_plan_that_is_first_made_inside_torch_compile(random):
    def loop(h, x, w, compile):
        def step(h, x):
            return (h @ w).tanh() + x.transpose(0, 1).sin().sum(0), h

        return scan(step, h, x, compile=compile)

    assert_like_plain(in_a_graph, loop, random(2, 128), random(3, 2, 4, 128), random(128, 128) / 8)


def test_a_carry_that_is_a_view_does_not_get_its_base_saved():
    def step(h, x, w):
        wide = h @ w
        return wide[:, :8], wide[:, 8:9].sigmoid()

    saved = saved_by(plan_of(step, (4, 8), (4, 8), (8, 99)))
    assert saved == [((4, 8), Span.CARRY), ((4, 1), Span.EACH_STEP)]


@pytest.mark.parametrize("function", [F.hardswish, F.softshrink, torch.i0])
def test_a_hoisted_operator_need_not_broadcast(function, random):
    def loop(h, w, compile):
        return scan(lambda h, _: (h + function(w).t(), None), h, length=5, compile=compile)

    assert_like_plain(rolled, loop, random(4, 4), random(4, 4))


@pytest.mark.parametrize("shape", [(3,), (9, 3)])
def test_an_input_that_a_plain_loop_would_not_save_may_be_edited(shape, random):
    def loop(x, w, compile):
        x = x.clone()
        results = scan(lambda h, x: (h * (x + w), h), w, x, compile=compile)
        x.zero_()
        return results

    assert_like_plain(rolled, loop, random(4, 3), random(*shape))


@pytest.mark.parametrize("padding", [None, 2])
def test_an_embeddings_gradient_takes_no_table_for_each_step(padding, random):
    def step(h, x, table):
        return h * F.embedding((x.abs() * 5).long() % 9, table, padding), h

    def loop(h, x, table, compile):
        return scan(lambda h, x: step(h, x, table), h, x, compile=compile)

    assert_like_plain(rolled, loop, random(4, 3), random(6, 4), random(9, 3))
    backward = passes_of(plan_of(step, (4, 3), (4,), (9, 3)))[1]
    assert all(nest.maps[0].result.numel <= 12 for nest in at_each_step(Nest, backward))


def test_a_chain_of_elementwise_operators_stays_in_registers():
    def step(h, x):
        for _ in range(9):
            h = h + x
        return h, h

    (nest,) = at_each_step(Nest, plan_of(step, (4, 8), (4, 8)).program())
    assert len(nest.writes()) == 2  # The carry, and the `y`.


def test_temporaries_take_turns_on_the_same_memory():
    def step(h, x):
        for _ in range(9):
            h = h.roll(1, 0) + x
        return h, h

    program = plan_of(step, (64, 8), (64, 8)).program()
    written = {view.buffer for nest in at_each_step(Nest, program) for view in nest.writes()}
    assert len(written) > 9 and len({program.shared.get(b, b) for b in written}) <= 4


def test_a_step_of_generated_code_has_its_loop_inside():
    for program in passes_of(plan_of(gated, (4, 8), (4, 8), (8, 8))):
        on_the_host = [i for i in walk(program.body, into_kernels=False) if isinstance(i, Loop)]
        assert [loop.stride > 1 for loop in on_the_host] == [True]
        assert len(every(Kernel, on_the_host[0].body)) == 1


def invariant_y(h, x, w):
    y = w * 2
    return (h + x @ (y @ w)).tanh() + (x * y.sum()).sin(), y


def invariant_carry(h, x, w):
    new = w * 2
    return new, h * (x * new.sum()).sin()


def constant_table(h, x, w):
    table = torch.ones(1, device=h.device)
    step = lambda t, i: (t + table[i], None)  # noqa: E731
    return scan(step, h * w, (x[0] * 0).long(), compile=True)[0], x


def unused_inner_carry(h, x, w):
    body = lambda c: (c[0] + 1, c[1] * w, c[2] + 1)  # noqa: E731
    first = torch.zeros((), device=h.device)
    _, scaled, counts = while_loop(lambda c: c[0] < 2, body, (first, x, first), compile=True)
    return h.detach() + counts, scaled


@pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)
@pytest.mark.parametrize(
    "step",
    [
        invariant_y,
        invariant_carry,
        constant_table,
        unused_inner_carry,
        lambda h, x, w: (h, h * x),
        lambda h, x, w: ((h + x).t(), h * x),
    ],
)
@pytest.mark.rotated(6)
def test_values_that_are_outputs_and_are_saved_too(step, random):
    def loop(h, x, w, compile):
        return scan(lambda h, x: step(h, x, w), h, x, compile=compile)[1]

    assert_like_plain(rolled, loop, random(3, 3), random(5, 3, 3), random(3, 3))


class AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones((), device=gradient.device)


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("by_hook", [False, True])
def test_a_derivative_that_ignores_its_gradient(used, by_hook, random):
    def loop(h, x, w, compile):
        def step(h, x):
            scaled = w * x
            if not by_hook:
                return AuxiliaryLoss.apply(h + x, scaled.sum()), scaled.sin()
            added = scaled * 1
            added.register_hook(lambda gradient: torch.ones_like(gradient))
            return h + added, scaled.sin()

        return scan(step, h, x, compile=compile)[used]

    assert_like_plain(rolled, loop, random(2), random(4, 2), random(2))
