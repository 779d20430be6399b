"""What a step does, crossed with where its loop stands and with what changes between two calls.

Each call must give the plain loop's values and gradients, or a refusal that is expected.
"""

import contextlib
import functools
import os
import random
import re
import types

import pytest
import torch
from modes import compiled, gradients
from step_pieces import PIECES
from test_export import Wrapped
from test_loop_transforms import TRANSFORMS
from test_threads import in_threads
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import scan, while_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*(non-tuple sequence|global hooks|requires_grad)")


def by_scan(body, h, xs, compile):
    def step(carry, x):
        h = body(carry[1], x, carry[0])
        return (carry[0] + 1, h), h

    (_, h), ys = scan(step, (torch.tensor(0), h), xs, compile=compile)
    return h + ys.mean(0)


def by_while_loop(body, h, xs, compile):
    def step(carry):
        t, h = carry
        return t + 1, body(h, xs.index_select(0, t[None])[0], t)

    return while_loop(lambda c: c[0] < xs.shape[0], step, (torch.tensor(0), h), compile=compile)[1]


def inside(outer):
    def nest(loop):
        def nested(h, xs, compile):
            return outer(lambda h, x, t: loop(h + x, xs, compile), h, xs[:2], compile)

        return nested

    return nest


def checkpointed(loop):
    return lambda h, xs, compile: checkpoint(loop, h, xs, compile, use_reentrant=False)


def on_a_budget(budget):
    def place(run):
        return torch._functorch.config.patch(activation_memory_budget=budget)(compiled(run))

    return place


def exported(run):
    def export_and_run(h, xs):
        h, xs = h.detach(), xs.detach()
        return torch.export.export(Wrapped(run), (h, xs)).module()(h, xs)

    return export_and_run


def in_two_threads(run):
    def run_twice(h, xs):
        grad_mode = torch.is_grad_enabled()

        def in_a_thread(_):
            with torch.set_grad_enabled(grad_mode):
                return run(h, xs)

        first, second = in_threads(in_a_thread, 2)
        assert_close(first, second)
        return second

    return run_twice


def as_it_is(function):
    return function


# What is put around both loops, and what only around the rolled one.
PLACES = {
    "eager": (as_it_is, as_it_is),
    "in a scan": (inside(by_scan), as_it_is),
    "in a while_loop": (inside(by_while_loop), as_it_is),
    "checkpointed": (checkpointed, as_it_is),
    "in threads": (as_it_is, in_two_threads),
    "compiled": (as_it_is, compiled),
    "compiled without AOTAutograd": (as_it_is, functools.partial(compiled, backend="eager")),
    "dynamic": (as_it_is, functools.partial(compiled, dynamic=True)),
    "compiled and nested": (inside(by_scan), compiled),
    "compiled and checkpointed": (checkpointed, compiled),
    "on a small budget": (as_it_is, on_a_budget(0.01)),
    "on no budget": (as_it_is, on_a_budget(0.0)),
    "exported": (as_it_is, exported),
}
# There the generator's numbers go to other steps than in the plain loop.
DRAWS_IN_ANOTHER_ORDER = ("in threads", "exported")
# Torch's own loops raise on these, in some versions or in all.
NOT_FOR_EXPORT = [
    "a_tensor_for_none",
    "a_sum_at_a_counter",
    "a_straight_through_edit",
    "an_edit_through_data",
    "an_edit_of_a_picked_rows_data",
]
CHANGES = {
    "nothing": {},
    "length": {"steps": 5},
    "rows": {"rows": 4},
    "dtype": {"dtype": torch.float64},
    "grad mode": {"grad_mode": False},
    "which inputs need gradients": {"carry_needs_grad": False},
}


def outcome(
    run, weight, steps=3, rows=2, dtype=torch.float32, grad_mode=True, carry_needs_grad=True
):
    torch.manual_seed(0)
    h = torch.randn(rows, 3, dtype=dtype, requires_grad=carry_needs_grad)
    xs = torch.randn(steps, rows, 3, dtype=dtype, requires_grad=True)
    with torch.set_grad_enabled(grad_mode):
        result = run(h, xs)
    inputs = [tensor for tensor in (h, xs, weight) if tensor.requires_grad]
    return result, lambda: gradients(result, inputs) if result.requires_grad else None


def check(names, loop, place, change):
    pieces = [PIECES[name] for name in names]
    refusals = [piece.refusal for piece in pieces if piece.refusal is not None]
    weight = torch.linspace(0.5, 1, 3, requires_grad=True)
    with contextlib.ExitStack() as stack:
        lives = [stack.enter_context(contextlib.closing(piece.start())) for piece in pieces]
        functions = [next(life) for life in lives]

        def body(h, x, t):
            """Torch's exported scan may close only over the tensors of a module."""
            for function in functions:
                h = function(h, x, t)
            return (h * (0.7 if place == "exported" else weight) + x).tanh()

        around_both, around_rolled = PLACES[place]
        run = around_both(functools.partial(loop, body))
        rolled = around_rolled(lambda h, xs: run(h, xs, True))

        def compare(**options):
            wanted, wanted_gradients = outcome(lambda h, xs: run(h, xs, False), weight, **options)
            got, got_gradients = outcome(rolled, weight, **options)
            assert_close(got, wanted, rtol=1e-4, atol=1e-5)
            if place != "exported":
                assert_close(got_gradients(), wanted_gradients(), rtol=1e-3, atol=1e-4)

        if refusals:
            with pytest.raises(RuntimeError, match="|".join(refusals)):
                outcome(rolled, weight)
            return
        compare()
        for life in lives:
            next(life)
        try:
            compare(**CHANGES[change])
        except RuntimeError as error:
            if not re.search(r"cannot be rolled: a float .* is -0\.0", str(error)):
                raise
            assert "a_zero" in names or "zeros_in_a_tuple" in names


@pytest.mark.slow
@pytest.mark.parametrize("name", PIECES)
@pytest.mark.rotated(8)
def test_each_piece(name):
    check([name], by_scan, "eager", "nothing")


@pytest.mark.slow
@pytest.mark.parametrize("place", [p for p in PLACES if p not in DRAWS_IN_ANOTHER_ORDER])
@pytest.mark.rotated(8)
def test_a_float_and_random_numbers_in_each_place(place):
    check(["a_float", "dropout"], by_scan, place, "nothing")


@pytest.mark.slow
def test_edits_in_an_exported_step():
    names = ["a_straight_through_edit", "an_edit_of_a_picked_row"]
    check(names, by_while_loop, "exported", "nothing")


def drawn_case(seed):
    rng = random.Random(seed)
    place = rng.choice(list(PLACES))
    names = [
        name
        for name, piece in PIECES.items()
        if not (piece.draws and place in DRAWS_IN_ANOTHER_ORDER)
        and not (name in NOT_FOR_EXPORT and place == "exported")
        and (piece.refusal is None or rng.random() < 0.1)
    ]
    return types.SimpleNamespace(
        names=rng.sample(names, rng.randint(1, 3)),
        loop=rng.choice([by_scan, by_while_loop]),
        place=place,
        change=rng.choice(["nothing", rng.choice(list(CHANGES))]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 36))))
@pytest.mark.rotated(18)
def test_a_random_program(seed):
    case = drawn_case(seed)
    print(case)
    check(**vars(case))


# All that a transform refuses beyond the pieces' own refusals. A new one fails its test.
CUSTOM, DATA = "cannot be rolled.*calls a custom operator", "cannot be rolled.*uses .data"
REFUSED_UNDER_THEIR_TRANSFORM = {
    "a_redefined_operator": CUSTOM,
    "a_redefined_derivative": CUSTOM,
    "a_number_in_a_derivative": CUSTOM,
    "a_replaced_composite": CUSTOM,
    "noise_from_an_operator": CUSTOM,
    "an_edit_of_a_picked_rows_data": DATA,
    "an_edit_through_data": DATA,
    "a_straight_through_edit": DATA,
    "a_foreach_edit_of_a_picked_row": "cannot be rolled.*by a _foreach_ operator",
}
# Torch.func forbids that for any other operator in the plain loop too.
REFUSED_BY_TORCH_FUNC = {"a_foreach_edit_of_the_closure": "would mutate a captured Tensor"}
CRASHES_TORCH_FUNC = {"an_assignment_to_the_closures_data"}


def check_transformed(name, loop, transform):
    """Wherever torch can transform the plain loop, the rolled one agrees or is a known refusal."""
    if name in CRASHES_TORCH_FUNC:
        transform = "penalty"
    refusals = REFUSED_UNDER_THEIR_TRANSFORM
    if transform not in ("penalty", "dual tensors"):
        refusals = refusals | REFUSED_BY_TORCH_FUNC
    with contextlib.closing(PIECES[name].start()) as life:
        function = next(life)

        def total(compile, w, xs):
            def body(h, x, t):
                return (function(h, x, t) * w[0] + x).tanh()

            return loop(body, xs[0], xs, compile).square().sum()

        def transformed(compile):
            torch.manual_seed(0)
            operands = torch.rand(3, 3), torch.randn(3, 2, 3)
            return TRANSFORMS[transform](functools.partial(total, compile), *operands)

        try:
            wanted = transformed(False)
        except (RuntimeError, AssertionError) as error:
            pytest.skip(f"torch cannot transform the plain loop: {error}")
        if refusal := PIECES[name].refusal or refusals.get(name):
            with pytest.raises(RuntimeError, match=refusal):
                transformed(True)
        else:
            assert_close(transformed(True), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(PIECES)))
@pytest.mark.rotated(48)
def test_a_piece_under_a_random_transform(seed):
    rng = random.Random(seed)
    case = list(PIECES)[seed], rng.choice([by_scan, by_while_loop]), rng.choice(list(TRANSFORMS))
    print(case)
    check_transformed(*case)
