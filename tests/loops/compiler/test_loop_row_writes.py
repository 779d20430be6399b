"""A step that reads and writes a few rows of a large buffer costs those rows, in both passes."""

import math

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import assert_like_plain, in_a_graph, rolled
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop
from torch_tensorarray.loops._compiler.ir.instructions import (
    AtenCall,
    Loop,
    Region,
    While,
    Window,
    walk,
)
from torch_tensorarray.loops._compiler.ir.sizes import evaluate, symbols_in

STEPS, ROWS, BATCH, WIDTH = 5, 300, 3, 4
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)
# ATen is given the whole buffer for these, and touches only what the indices name.
AT_INDICES = ("index", "put_", "scatter", "take")


@pytest.fixture(autouse=True)
def fixed_sizes():
    """The cases share their step's code, so one's sizes would else vary in the next."""
    torch.compiler.reset()


def per_row(t):
    """Another place for each row of the batch."""
    return (t + torch.arange(BATCH, device=t.device)) % 4


# Each takes the buffer, the counter and a state, and returns the buffer and the next state.
def first_axis(out, t, h):
    out[t] = h
    return out, h


def second_axis(out, t, h):
    out[:, t] = h
    return out, h


def last_axis(out, t, h):
    out[..., t] = h
    return out, h


def part_of_a_row(out, t, h):
    out[:, t, :2] = h[:, 2:]
    return out, h


def cell(out, t, h):
    out[t % BATCH, t] = h[0] * out[(t - 1) % BATCH, t - 1].clone()
    out[t % 2, t + 1, t % WIDTH] += h[1, 1]
    return out, h + out[t % 2, t]


def patch(out, t, h):
    row, column = t % 2, t % 3
    out[row : row + 2, t, column : column + 2] = h[:2, :2]
    out[row : row + 2, t + 1, column : column + 2] *= 0.5
    return out, h + out[row, t : t + 2, column].sum()


def window(out, t, h):
    out[t : t + 2] = torch.stack([h, h * h])
    return out, h + out[t + 1 : t + 4].sum(0)


def window_in_a_ring(ring, t, h):
    size = len(ring) - (ROWS - 3)
    ring[t % size : t % size + 2] += h
    return ring, h


def added(out, t, h):
    out[t % 2] += h
    return out, h


def added_along_the_second_axis(out, t, h):
    out[:, t % 2] += h
    return out, h


def added_to_part_of_a_row(out, t, h):
    out[:, t % 2, 1:] += h[:, 1:]
    return out, h


def from_the_last_row(out, t, h):
    out[:, t] = (out[:, t - 1] + h).sin()
    return out, h


def delay_line(ring, t, h):
    before = ring[t % 3].clone() * ring[(t + 1) % 3].clone()
    ring[t % 3] = h + before
    return ring, h * ring[(t + 2) % 3].clone() + ring[t % 3]


def two_writes(out, t, h):
    out[t] = h
    out[2 * t] = out[t].clone().square()
    return out, h + out[t + 1]


def methods(out, t, h):
    at = t[None].clone()
    out.index_copy_(0, at, h[None])
    out.index_add_(0, at + 1, h[None].sin(), alpha=2)
    out.index_fill_(0, at + 3, 0.5)
    return out, h + out.index_select(0, at + 2)[0]


def places_by_row(out, t, h):
    rows = torch.arange(BATCH, device=t.device)
    out[rows, per_row(t)] = h + out[rows, per_row(t + 1)]
    return out, h


def scattered(out, t, h):
    places = per_row(t)[:, None, None].expand(-1, 1, WIDTH)
    out.scatter_(1, places, h[:, None])
    out.scatter_add_(1, places + 1, h[:, None].cos())
    return out, h


def duplicates(out, t, h):
    places = torch.stack([t, t + 1, t])
    out.index_put_((places,), h.expand(3, -1, -1), accumulate=True)
    out[places + 1] = h.cos()
    return out, h * out[places].prod(0).tanh()


def functional(old, t, h):
    places = per_row(t)[None, :, None].expand(1, -1, WIDTH)
    new = old.index_copy(0, t[None], h[None]).index_put((t[None] + 1,), h.sin())
    new = new.scatter(0, places, h[None].cos())
    return new, h * old[t] + new.gather(0, places + 1)[0] * old[1]


def fixed_rows(out, t, h):
    out[0] += h
    out[t + 1] = out[2].clone() * h
    out[3:5] = out[2:4].clone()
    return out, h + out[4]


def scatters_of_views(out, t, h):
    out = out.select_scatter(h * out[1], 0, 0).slice_scatter(out[:2].sin(), 0, 1, 3)
    return out, h + out[t]


def through_views(out, t, h):
    first, rest = out[0], out[1:].transpose(0, 1)
    first[t] = h[0]
    rest.index_add_(0, t[None], h[None, 1:])
    return out, h + first[t - 1] + rest[t].sum(0)


def only_read(table, t, h):
    return table, h * table[t] + F.embedding(t, table.flatten(1)).view_as(h)


def inner_loop(out, t, h):
    def step(carry, row):
        place, h = carry
        out[place] = h = (h + row + out[place - 1]).sin()
        return (place + 1, h), None

    return out, scan(step, (2 * t, h), h[:2], compile=None)[0][1]


# Each with the axis along which its buffer is long.
EDITS = {
    first_axis: 0,
    second_axis: 1,
    last_axis: 2,
    part_of_a_row: 1,
    cell: 1,
    patch: 1,
    window: 0,
    window_in_a_ring: 0,
    added: 0,
    added_along_the_second_axis: 1,
    added_to_part_of_a_row: 1,
    from_the_last_row: 1,
    delay_line: 0,
    two_writes: 0,
    methods: 0,
    places_by_row: 1,
    scattered: 1,
    duplicates: 0,
    functional: 0,
    fixed_rows: 0,
    scatters_of_views: 0,
    through_views: 1,
    only_read: 0,
    inner_loop: 0,
}


def arguments(random, axis, rows=ROWS, dtype=torch.float64):
    shape = [BATCH, WIDTH]
    shape.insert(axis, rows)
    given = random(*shape), random(STEPS, BATCH, WIDTH), random(WIDTH, WIDTH)
    return [tensor.detach().to(dtype).requires_grad_() for tensor in given]


def in_the_carry(edit, reverse=False):
    def run(first, xs, w, compile):
        def step(carry, x):
            t, h, out = carry
            out, h = edit(out, t, (h @ w + x).tanh())
            return (t + 1, h, out), h

        init = torch.tensor(0, device=xs.device), xs[0], first.clone()
        (_, _, out), ys = scan(step, init, xs, reverse=reverse, compile=compile)
        return out, ys

    return run


def in_the_closure(edit):
    def run(first, xs, w, compile):
        out = first.clone()

        def step(carry, x):
            t, h = carry
            return (t + 1, edit(out, t, (h @ w + x).tanh())[1]), None

        scan(step, (torch.tensor(0, device=xs.device), xs[0]), xs, compile=compile)
        return out

    return run


def in_reverse(edit):
    return in_the_carry(edit, reverse=True)


def with_a_gradient_only_for_ys(edit):
    run = in_the_carry(edit)
    return lambda first, xs, w, compile: run(first, xs, w, compile)[1]


def in_a_while_loop(edit):
    def run(first, xs, w, compile):
        def body(carry):
            t, h, out = carry
            out, h = edit(out, t, (h @ w + first[t % 2, t % 3, t % 2] + xs[t]).tanh())
            return t + 1, h, out

        init = torch.tensor(0, device=xs.device), xs[0], first.clone()
        return while_loop(lambda carry: carry[0] < STEPS, body, init, compile=compile)[1:]

    return run


def elements(size, rows):
    """With that value for each run-time size, and one step to a chunk."""
    return evaluate(size, {s: rows if s.name[0] == "n" else 1 for s in symbols_in(size)})


def assert_costs_rows(programs, rows=ROWS):
    """No instruction in a loop goes through the buffer, and no history of it is kept."""
    assert programs
    buffer = rows * BATCH * WIDTH
    for program in programs:
        loops = [i for i in walk(program.body) if isinstance(i, (Loop, While))]
        for instruction in walk(loops):
            is_indexed = isinstance(instruction, AtenCall) and any(
                name in instruction.op.name() for name in AT_INDICES
            )
            if not (is_indexed or isinstance(instruction, (Region, Window))):
                shapes = [view.shape for view in instruction.views()]
                assert max(elements(math.prod(shape), rows) for shape in shapes) < buffer / 4
        assert all(elements(result.numel, rows) <= buffer for result in program.results)


def name_of(value):
    return getattr(value, "__name__", None)


each_edit = pytest.mark.parametrize(("edit", "axis"), EDITS.items(), ids=name_of)


@each_edit
@pytest.mark.rotated(6)
def test_a_step_costs_its_rows(edit, axis, random, programs):
    assert_like_plain(rolled, in_the_carry(edit), *arguments(random, axis))
    assert_costs_rows(programs)


@pytest.mark.rotated(32)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "loop", [in_the_closure, in_reverse, with_a_gradient_only_for_ys, in_a_while_loop]
)
def test_each_kind_of_loop(loop, edit, random, programs):
    assert_like_plain(rolled, loop(edit), *arguments(random, EDITS[edit]))
    # There these edit nothing, and each step drops a whole new tensor, as in the plain loop.
    if loop is not in_the_closure or edit not in (functional, scatters_of_views):
        assert_costs_rows(programs)


@each_edit
@pytest.mark.rotated(32)
def test_a_size_that_varies(edit, axis, random, programs):
    run = in_the_carry(edit)
    for rows in (ROWS, ROWS + 7, ROWS + 20):
        assert_like_plain(rolled, run, *arguments(random, axis, rows))
    assert_costs_rows(programs, ROWS + 20)


@each_edit
@pytest.mark.rotated(32)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(edit, axis, dtype, random, programs):
    given = arguments(random, axis, dtype=dtype)
    tolerance = 20 * torch.finfo(dtype).eps
    assert_like_plain(rolled, in_a_while_loop(edit), *given, rtol=tolerance, atol=tolerance)
    assert_costs_rows(programs)


@pytest.mark.slow
@each_edit
@pytest.mark.rotated(32)
def test_in_a_graph(edit, axis, random, programs):
    assert_like_plain(in_a_graph, in_the_carry(edit), *arguments(random, axis))
    assert_costs_rows(programs)


@each_edit
@pytest.mark.rotated(32)
@pytest.mark.parametrize("device", [EMULATED], indirect=True)
def test_as_on_a_gpu(edit, axis, random, programs):
    assert_like_plain(rolled, in_the_carry(edit), *arguments(random, axis))
    assert_costs_rows(programs)


def test_two_buffers_that_feed_each_other(random, programs):
    def run(first, xs, w, compile):
        def step(carry, x):
            t, a, b = carry
            new_a = a.index_copy(0, t[None], (b[t - 1] @ w + x)[None])
            new_b = b.index_copy(0, t[None], (new_a[t] * a[t + 1])[None])
            return (t + 1, new_a, new_b), a[t] * b[t]

        return scan(step, (torch.tensor(0, device=xs.device), first, -first), xs, compile=compile)

    assert_like_plain(rolled, run, *arguments(random, 0))
    assert_costs_rows(programs)


def test_a_carry_that_is_only_read_has_no_copy_for_each_step(random, programs):
    def run(table, xs, w, compile):
        def step(carry, x):
            t, table = carry
            return (t + 1, table), (table[t] + x).tanh() @ w

        return scan(step, (torch.tensor(0, device=xs.device), table), xs, compile=compile)

    assert_like_plain(rolled, run, *arguments(random, 0))
    assert_costs_rows(programs)


def test_too_many_indices():
    table = torch.zeros(3, 3)
    with pytest.raises((IndexError, RuntimeError), match="too many indices"):
        scan(lambda t, _: (t + 1, table[..., t, 0, 0]), torch.tensor(0), length=2, compile=True)


def read_whole(out, t, h):
    out[t] = h + out.mean(0).sin()
    return out, h * out.mean(0)


def old_rows_chosen_by_new_ones(old, t, h):
    new = old.index_copy(0, t[None], h[None])
    return new, h + old[(new[t].sum() > 0) + t]


def written_from_itself(out, t, h):
    return out.index_copy(0, (torch.arange(ROWS, device=t.device) + t) % ROWS, out), h + out[t]


def put_back_elsewhere(out, t, h):
    changed = out[0].index_copy(0, t[None], h[:1])
    return out.select_scatter(changed, 0, 1), h


@pytest.mark.parametrize(
    ("edit", "axis"),
    [
        (read_whole, 0),
        (old_rows_chosen_by_new_ones, 0),
        (written_from_itself, 0),
        (put_back_elsewhere, 1),
    ],
    ids=name_of,
)
def test_a_step_that_needs_the_whole_buffer(edit, axis, random):
    assert_like_plain(rolled, in_the_carry(edit), *arguments(random, axis))


def test_a_write_out_of_range_edits_nothing():
    out = torch.zeros(3, 1000)

    def step(t, x):
        out[t] = x
        return t + 1, None

    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        scan(step, torch.tensor(0), torch.ones(4), compile=True)
    assert_close(out, torch.zeros(3, 1000))


def test_an_update_of_a_column_under_a_transform(random):
    def total(xs, compile):
        def step(t, x):
            out[:, t] += x * out[:, t - 1].clone()
            return t + 1, None

        out = xs.T.sin()
        scan(step, torch.tensor(0), xs, compile=compile)
        return out.sum()

    xs = random(3, 2)
    torch.testing.assert_close(*(torch.func.grad(total)(xs, compile) for compile in (True, False)))


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.rotated(2)
def test_a_second_derivative_through_a_buffer(reads):
    """Backward keeps the buffer's first values only if the step reads them."""

    def second_derivative(compile):
        torch.manual_seed(0)
        w, xs = torch.rand(3, requires_grad=True), torch.rand(4, 3)
        out = torch.rand(5, 3) * w

        def step(carry, x):
            t, h = carry
            h = (h * w + x + (out[t + 1].clone().square() if reads else 0)).sin()
            out[t] = h
            return (t + 1, h), None

        scan(step, (torch.tensor(0), xs[0]), xs, compile=compile)
        (gradient,) = torch.autograd.grad(out.square().sum(), w, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), w)

    torch.testing.assert_close(second_derivative(True), second_derivative(False))
