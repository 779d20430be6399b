"""Loops under torch.export, and in ONNX."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from modes import run_python
from test_loop_steps import FIRST_STEPS, UPDATES, State
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import TensorArray, scan, while_loop

pytestmark = pytest.mark.slow


class Scanning(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        def step(h, x):
            h = torch.tanh(x + self.linear(h))
            return h, {"h": h, "none": None}

        h, ys = scan(step, x.new_zeros(3), x, reverse=True)
        assert ys["none"] is None
        return h + ys["h"]


class Halving(Scanning):
    def forward(self, x):
        def body(carry):
            return carry[0] + 1, carry[1] * self.linear.bias.sigmoid()

        count, x = while_loop(lambda c: c[1].abs().max() > 0.1, body, (torch.tensor(0), x), 50)
        return x * count


class Recording(Scanning):
    def forward(self, x):
        def step(carry, x):
            t, ta = carry
            return (
                t + 1,
                ta.write(t + 1, self.linear(ta[t // 2]) + x),
            ), None

        ta = TensorArray(size=x.shape[0] + 1, contiguous=True).write(0, x[0])
        scan(step, (torch.tensor(0), ta), x)
        return ta.stack()


class Indexing(Scanning):
    def forward(self, x):
        body = lambda carry: (carry[0] + 1, carry[1] + x[carry[0]])  # noqa: E731
        return while_loop(lambda carry: carry[0] < x.shape[0], body, (torch.tensor(0), x[0]))[1]


def export(module, strict):
    torch.compiler.reset()
    length = torch.export.Dim("length", min=2, max=1000 if type(module) is Recording else None)
    return torch.export.export(
        module, (torch.randn(5, 3),), dynamic_shapes=({0: length},), strict=strict
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("model", [Scanning, Halving, Recording])
@pytest.mark.rotated(6)
def test_another_length(model, strict):
    module, x = model(), torch.randn(9, 3)
    program = export(module, strict)
    assert "tensorarray" not in program.graph_module.code
    assert_close(program.module()(x), module(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_example_of_no_steps_is_refused(strict):
    with pytest.raises(RuntimeError, match="at least one step"):
        torch.export.export(Scanning(), (torch.ones(0, 3),), strict=strict)


@pytest.mark.rotated(6)
def test_a_loop_rolls_after_the_first_one_was_exported():
    run_python("""
        import torch
        from torch_tensorarray import scan

        class Total(torch.nn.Module):
            def forward(self, x):
                return scan(lambda h, x: (h + x, None), x.new_zeros(()), x, compile=True)[0]

        torch.export.export(Total(), (torch.ones(3),))
        assert Total()(torch.ones(4)) == 4
    """)


def test_a_counter_as_an_index():
    x = torch.randn(9, 3)
    assert_close(export(Indexing(), strict=False).module()(x), x[0] + x.sum(0))


@pytest.mark.parametrize("model", [Scanning, Halving, Recording])
def test_backward_is_right_or_refused(model):
    module, x = model(), torch.ones(4, 3)
    output = export(module, strict=False).module()(x)
    if model is Scanning and torch.__version__ >= (2, 13):
        bias = module.linear.bias
        assert_close(*(torch.autograd.grad(y.sum(), bias) for y in (output, module(x))))
    else:
        with pytest.raises(RuntimeError, match="no gradients after export"):
            output.sum().backward()


@pytest.mark.parametrize("model", [Scanning, Halving])
@pytest.mark.rotated(4)
def test_onnx(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, x = model().eval().requires_grad_(False), torch.randn(9, 3)
    torch.onnx.export(export(module, strict=False), f=tmp_path / "loop.onnx", verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "loop.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(output), module(x))


both_exports = pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
TABLE = torch.linspace(-1, 1, 16).view(4, 4)


class Looping(nn.Module):
    """Runs `loop(self, xs)` on `xs` of shape [length, 2, 4]."""

    def __init__(self, loop, layer=None):
        super().__init__()
        self.loop, self.layer, self.rolls = loop, layer, True
        self.w = self.tied = nn.Parameter(torch.randn(4, 4) / 2)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, xs):
        return self.loop(self, xs)


def by_scan(model, update, h, xs):
    return scan(lambda h, x: (update(h, x), None), h, xs, compile=model.rolls)[0]


def by_while_loop(model, update, h, xs):
    body = lambda c: (c[0] + 1, update(c[1], xs[c[0]]))  # noqa: E731
    return while_loop(lambda c: c[0] < xs.shape[0], body, (torch.tensor(0), h), None, model.rolls)[
        1
    ]


def updating(update, loop=by_scan, layer=None):
    return Looping(lambda m, xs: loop(m, functools.partial(update, m), xs[0], xs), layer)


def assert_exports(model, strict, lengths=(5,)):
    """The program and its decomposition give the plain loop's results and buffers."""
    torch.compiler.reset()
    plain = copy.deepcopy(model)
    plain.rolls = False
    shapes = ({0: torch.export.Dim("length", min=2, max=99)},) if len(lengths) > 1 else None
    example = (torch.randn(5, 2, 4),)
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    assert "higher_order" in program.graph_module.code
    for module in (program.module(), program.run_decompositions().module()):
        names = dict(plain.named_buffers()).keys() & dict(module.named_buffers()).keys()
        for name in names:
            plain.get_buffer(name).detach().copy_(module.get_buffer(name).detach())
        for length in lengths:
            xs = torch.randn(length, 2, 4)
            assert_close(module(xs), plain(xs), rtol=1e-4, atol=1e-4)
        for name in names:
            assert_close(module.get_buffer(name), plain.get_buffer(name), rtol=1e-4, atol=1e-4)


@both_exports
@pytest.mark.parametrize("loop", [by_scan, by_while_loop])
@pytest.mark.rotated(8)
def test_a_closure_whose_tensors_share_memory(loop, strict):
    def run(m, xs):
        back, top, bottom, last = m.w.T, m.w[:2], m.tied[2:], xs[-1]
        update = lambda h, x: ((h @ m.w + x * last) @ back + top * bottom).tanh()  # noqa: E731
        return loop(m, update, xs[0], xs)

    assert_exports(Looping(run), strict, lengths=(2, 7))


@both_exports
@pytest.mark.parametrize("inner", [by_scan, by_while_loop])
@pytest.mark.parametrize("outer", [by_scan, by_while_loop])
@pytest.mark.rotated(8)
def test_nested_loops(outer, inner, strict):
    def update(m, h, rows):
        return inner(m, lambda h, row: (h @ m.w + row).tanh(), h, rows)

    assert_exports(updating(update, outer), strict, lengths=(2, 7))


def branching(m, h, x):
    branches = lambda h: h @ m.w + torch.tensor([1.0, 2, 3, 4]), lambda h: h.cos()
    return torch.cond(x.sum() > 0, *branches, (h,)).tanh()


def adding_to_a_buffer(m, h, x):
    m.total.add_(x)
    return (h @ m.w + m.total).tanh()


def counting_without_gradients(m, h, x):
    with torch.no_grad():
        m.total.add_(h)
    return (h @ m.w + m.total).tanh()


STEPS = {
    "an edit under no_grad": counting_without_gradients,
    "checkpoint": lambda m, h, x: checkpoint(lambda h: (h @ m.w).sin(), h + x, use_reentrant=False),
    "literals": lambda m, h, x: (h @ m.w)[[1, 0]] + x * torch.tensor([1.0, 2, 3, 4]),
    "a global tensor": lambda m, h, x: (h @ TABLE + x).tanh(),
    "cond": branching,
    "an edit of a buffer": adding_to_a_buffer,
    "an edit in an inner loop": lambda m, h, x: by_scan(
        m, functools.partial(adding_to_a_buffer, m), h, x
    ),
}


@both_exports
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.rotated(8)
def test_a_step(name, strict):
    assert_exports(updating(STEPS[name]), strict)


@pytest.mark.parametrize("name", [name for name in UPDATES if name != "jacfwd"])
@pytest.mark.rotated(8)
def test_what_a_rolled_step_takes(name):
    def run(m, xs):
        return by_scan(m, lambda h, t: UPDATES[name](h, m.w, t), xs[0], torch.arange(3))

    assert_exports(Looping(run), strict=False)


@both_exports
@pytest.mark.parametrize("loop", [by_scan, by_while_loop])
@pytest.mark.rotated(8)
def test_batch_norm_in_training(loop, strict):
    model = updating(lambda m, h, x: m.layer(h @ m.w + x).tanh(), loop, nn.BatchNorm1d(4, eps=0.1))
    assert_exports(model, strict, lengths=(2, 3))


@both_exports
@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.rotated(8)
def test_a_recurrent_module_for_one_step(kind, strict):
    if kind is nn.LSTM and not strict and torch.__version__ < "2.13":
        pytest.skip("this export gives an LSTM's state a dimension too many, also without a loop")

    def run(m, xs):
        return scan(lambda state, x: m.layer(x[None], state)[::-1], None, xs, compile=m.rolls)

    assert_exports(Looping(run, kind(4, 3)), strict)


@both_exports
def test_dataclasses(strict):
    def run(m, xs):
        step = lambda state, x: (State((state.h @ m.w + x.h).tanh()), state)  # noqa: E731
        last, states = scan(step, State(xs[0]), State(xs), compile=m.rolls)
        return last.h, states.h

    assert_exports(Looping(run), strict)


@pytest.mark.parametrize(
    ("strict", "lengths"),
    [(False, (5,)), (False, (2, 7)), (True, (2, 7))],
)
@pytest.mark.parametrize("name", FIRST_STEPS)
@pytest.mark.rotated(6)
def test_a_first_step_that_changes_the_carry(name, strict, lengths):
    init, step = FIRST_STEPS[name]
    model = Looping(lambda m, xs: scan(step, init, xs[..., 0], reverse=True, compile=m.rolls))
    assert_exports(model, strict, lengths)


@both_exports
def test_python_numbers_in_a_while_loop(strict):
    def run(m, xs):
        body = lambda c: (c[0] + 1, c[1] * c[0] + xs.sum())  # noqa: E731
        return while_loop(lambda c: c[0] < 4, body, (0, 0.0), compile=m.rolls)[1]

    assert_exports(Looping(run), strict)


@both_exports
def test_dropout_draws_at_every_step_and_backward_sees_its_mask(strict):
    def run(m, xs):
        return scan(lambda h, x: (h + x, F.dropout(x)), xs[0], xs, compile=True)[1]

    xs = torch.ones(5, 8, 8, requires_grad=True)
    program = torch.export.export(Looping(run), (xs,), strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        ys = module(xs)
        assert ys.unique().tolist() == [0, 2] and len(ys.detach().unique(dim=0)) == 5
        if torch.__version__ >= (2, 13):
            assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def counting(m, xs):
    step = lambda c, x: ((c[0] + 1, (c[1] @ m.w + x * c[0]).tanh()), c[1])  # noqa: E731
    return scan(step, (torch.tensor(0), xs[0]), xs, compile=m.rolls)[1]


def rotating(m, xs):
    decay = torch.polar(m.w[0].sigmoid(), m.w[1])
    return scan(lambda z, x: (decay * z + x, z.real.clone()), xs[0] + 0j, xs, compile=m.rolls)[1]


def appending(m, xs):
    def step(ta, x):
        return ta.append((ta[-1] @ m.w + x).tanh() / len(ta)), None

    start = TensorArray(size=xs.shape[0] + 1).write(0, xs[0])
    return scan(step, start, xs, compile=m.rolls)[0].stack()


def giving(output):
    def run(m, xs):
        step = lambda h, x: ((h @ m.w + x).tanh(), output(m, h, x))  # noqa: E731
        h, ys = scan(step, xs[0], xs, compile=m.rolls)
        return h + ys

    return run


def without_gradients(m, h, x):
    with torch.no_grad():
        scale = h @ m.w
    return scale * h


# Each with whether its program has gradients.
LOOPS = {
    "counter": (counting, False),
    "complex": (rotating, False),
    "array": (appending, False),
    "index": (giving(lambda m, h, x: h.argmax(-1, keepdim=True)), False),
    "function": (giving(lambda m, h, x: StraightThrough.apply(3 * h)), False),
    "no derivative": (giving(lambda m, h, x: h // 0.3), False),
    "edit of the carry": (
        lambda m, xs: by_scan(m, lambda h, x: h.add_(x @ m.w), xs[0] * 1, xs),
        False,
    ),
    "while_loop": (lambda m, xs: by_while_loop(m, lambda h, x: h @ m.w + x, xs[0], xs), False),
    "constant y": (giving(lambda m, h, x: torch.ones(4)[None]), True),
    "y of x alone": (giving(lambda m, h, x: x.sin()), True),
    "cond": (giving(branching), True),
}


@both_exports
@pytest.mark.parametrize("for_inference", [False, True])
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.rotated(16)
def test_a_saved_program_runs_with_gradients_on(name, for_inference, strict):
    (loop, has_gradients), xs, file = LOOPS[name], torch.randn(5, 2, 4), io.BytesIO()
    model = Looping(loop)
    torch.compiler.reset()
    with torch.set_grad_enabled(not for_inference):
        torch.export.save(torch.export.export(model, (xs,), strict=strict), file)
    file.seek(0)
    loaded, model.rolls = torch.export.load(file).module(), False
    got, wanted = loaded(xs), model(xs)
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    if has_gradients and torch.__version__ >= (2, 13):
        got.sum().backward()
        (found,) = {p.grad for p in loaded.parameters() if p.grad is not None}
        assert_close(found, torch.autograd.grad(wanted.sum(), model.w)[0], rtol=1e-3, atol=1e-3)
    else:
        with pytest.raises(RuntimeError, match="no gradients after export"):
            got.sum().backward()


@both_exports
@pytest.mark.rotated(4)
def test_a_block_without_gradients_keeps_none(strict):
    model, xs = Looping(giving(without_gradients)), torch.randn(5, 2, 4)
    result, model.rolls = torch.export.export(model, (xs,), strict=strict).module()(xs), False
    if torch.__version__ >= (2, 13):
        assert_close(*(torch.autograd.grad(y.sum(), model.w) for y in (result, model(xs))))
    else:
        assert_close(result, model(xs))


@both_exports
@pytest.mark.parametrize("loop", [by_scan, by_while_loop])
@pytest.mark.rotated(4)
def test_no_grad_around_a_loop(loop, strict):
    def run(m, xs):
        with torch.no_grad():
            before = xs[0] @ m.w
            h = loop(m, lambda h, x: (h @ m.w + x).tanh(), before, xs)
            after = h @ m.w
        return (before + h + after) @ m.w

    model, xs = Looping(run), torch.randn(5, 2, 4)
    result, model.rolls = torch.export.export(model, (xs,), strict=strict).module()(xs), False
    assert_close(*(torch.autograd.grad(y.sum(), model.w) for y in (result, model(xs))))


@pytest.mark.parametrize("loop", [counting, appending, giving(branching)])
@pytest.mark.rotated(6)
def test_a_batch_of_any_size(loop):
    model, shapes = Looping(loop), ({1: torch.export.Dim("batch", min=2)},)
    program = torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=shapes)
    xs, model.rolls = torch.randn(5, 2000, 4), False
    assert_close(program.module()(xs), model(xs), rtol=1e-4, atol=1e-4)


def with_a_gradient(m, h, x):
    energy = (h @ m.w).sum()
    return h - torch.autograd.grad(energy, m.w)[0][:2]


def editing_a_list(m, h, x):
    torch._foreach_add_([m.total], 1.0)
    return h


def editing_what_a_view_reads(m, xs):
    row = m.total[0]
    return by_scan(m, lambda h, x: adding_to_a_buffer(m, h, x) + row, xs[0], xs)


def attending(m, xs):
    return scan(lambda ta, x: (ta.append(x), ta[:].sum(0)), TensorArray(size=5), xs, compile=True)[
        1
    ]


def with_autocast(m, h, x):
    with torch.autocast("cpu"):
        return h + h @ m.w


REFUSED = {
    "autocast": lambda: updating(with_autocast),
    "autograd.grad": lambda: updating(with_a_gradient),
    "one by one": lambda: updating(editing_a_list),
    "shares memory": lambda: Looping(editing_what_a_view_reads),
    "also returns": lambda: updating(lambda m, h, x: m.total.add_(h)),
    "changes its input": lambda: updating(lambda m, h, x: h + x.add_(1)),
    "depends on data": lambda: updating(lambda m, h, x: h + TABLE[x.argmax().item() % 4]),
    "a slice of an array": lambda: Looping(attending),
    r"from \[2, 4\] to \[4, 4\]": lambda: updating(
        lambda m, h, x: torch.cat([h, x]), by_while_loop
    ),
    "torch.cond": lambda: updating(
        lambda m, h, x: by_scan(m, lambda h, x: h if x.any() else x, h, x)
    ),
}


@both_exports
@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.rotated(4)
def test_a_refusal_is_a_few_lines(cause, strict):
    with pytest.raises(RuntimeError, match=f"^The loop cannot be rolled: .*{cause}") as raised:
        torch.export.export(REFUSED[cause](), (torch.randn(5, 2, 4),), strict=strict)
    text = str(raised.value)
    assert len(text) < 800 and "export" in text
    assert strict or type(raised.value) is RuntimeError
    # The others are of the whole loop, and its call is in the traceback.
    if strict or cause in ("autograd.grad", "one by one", "depends on data", "torch.cond"):
        assert f'File "{__file__}"' in text
