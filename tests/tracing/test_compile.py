"""What is particular to torch.compile. The shared cases run under it through the `mode` fixture."""

import pytest
import torch
from modes import assert_same, compiled, raises, run_python
from test_autograd import through_arrays, through_lists
from test_torchscript import History
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from torch_tensorarray import TensorArray

pytestmark = pytest.mark.slow


@pytest.fixture
def x(device):
    return torch.randn(4, 2, device=device, requires_grad=True)


def fill(ta, x):
    for t in range(x.shape[0]):
        ta.append(x[t].sin())
    return ta


def use(ta):
    return ta[:] * ta[1] + ta.read(2)


def reference(x, *_):
    return x.sin() * x[1].sin() + x[2].sin()


def new(size=4, **options):
    return TensorArray(size=size, **options)


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}, {"dynamic": True}], ids=str)
def test_inductor(x, contiguous, options):
    function = compiled(through_arrays, backend="inductor", **options)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(function, through_lists, x, contiguous)


def test_passed_in_and_returned(x, contiguous):
    def caller_sees_writes(x):
        ta = new(contiguous=contiguous)
        compiled(fill)(ta, x)
        return use(ta)

    def caller_sees_reads(x):
        ta = fill(new(contiguous=contiguous), x)
        result = compiled(use)(ta)
        with raises("cleared"):
            ta.read(2)
        return result

    def returned(x):
        return use(compiled(lambda x: fill(new(contiguous=contiguous), x))(x))

    for function in (caller_sees_writes, caller_sees_reads, returned):
        assert_same(function, reference, x)


def test_a_second_array_is_not_taken_for_the_first(x, contiguous):
    function = compiled(use)
    for scale in (1, 2):
        with_array = lambda x: function(fill(new(contiguous=contiguous), x))  # noqa: E731
        assert_same(with_array, reference, x * scale)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_module_attribute(x, contiguous, fullgraph):
    module = History(contiguous)
    function = compiled(module, fullgraph=fullgraph)
    for t in range(3):
        assert_close(function(x[t]), 2 * x[: t + 1])
    assert_same(lambda x: function(x[3]), lambda x: 2 * x, x)
    assert len(module.seen) == 4


def test_one_array_under_two_names(contiguous):
    @compiled
    def relay(a, b, x):
        a.write(0, x)
        return b.read(0)

    def blank():
        return new(element_shape=[2], contiguous=contiguous)

    x, first, second = torch.ones(2), blank(), blank()
    assert_close(relay(blank(), blank(), x), 0 * x)
    assert_close(relay(first, first, x), x)
    assert_close(relay(second, TensorArray.from_handle(second.handle), x), x)
    assert_close(relay(blank(), blank(), x), 0 * x)


def test_graph_breaks(x, contiguous):
    def between(x):
        ta = fill(new(contiguous=contiguous), x)
        torch._dynamo.graph_break()
        return use(ta)

    def inside_a_loop(x):
        ta = new(12, contiguous=contiguous)
        for t in range(12):
            ta[t] = x[t % 4].sin()
            torch._dynamo.graph_break()
            assert ta[t].shape == (2,)
        return use(ta)[:4]

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for function in (between, inside_a_loop):
            assert_same(compiled(function, fullgraph=False), reference, x)


@pytest.mark.parametrize("as_index", [int, torch.tensor])
def test_a_step_that_writes_is_one_graph_for_all_indices(as_index, device, contiguous):
    counter = CompileCounterWithBackend("aot_eager")
    step = compiled(lambda ta, t, x: ta.write(t, x.sin()), backend=counter)

    def loop(x):
        ta = new(30, contiguous=contiguous)
        for t, row in enumerate(x.unbind()):
            step(ta, as_index(t), row)
        with raises("already written", RuntimeError):
            step(ta, as_index(3), row)
        with raises("out of range", IndexError):
            step(ta, as_index(30), row)
        return ta.stack()

    assert_same(loop, torch.sin, torch.randn(30, 2, device=device, requires_grad=True))
    assert counter.frame_count <= 2


def indexed_step(ta, t, x):
    ta.write(t, (ta[t - 1] + x).tanh())


def appending_step(ta, t, x):
    ta.append((ta[-1] + x).tanh())


def recurrence(step, as_index, x, contiguous):
    rows = x.unbind()
    ta = new(len(rows), contiguous=contiguous).write(0, rows[0])
    for t in range(1, len(rows)):
        step(ta, as_index(t), rows[t])
    return ta.stack()


@pytest.mark.parametrize(
    ("step", "as_index"), [(indexed_step, int), (indexed_step, torch.tensor), (appending_step, int)]
)
def test_a_step_that_reads_stops_recompiling(step, as_index, device, contiguous):
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(step, fullgraph=False, backend=counter)
    x = torch.randn(40, 2, device=device, requires_grad=True)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert_same(
            lambda x: recurrence(fast, as_index, x, contiguous),
            lambda x: recurrence(step, as_index, x, False),
            x,
        )
    assert 1 <= counter.frame_count <= 5


def test_a_step_that_reads_names_the_way_out_of_fullgraph():
    with raises("fullgraph=False"):
        recurrence(compiled(indexed_step), int, torch.randn(20, 2), False)


def test_dynamic_batch_and_feature_sizes(device, contiguous):
    def doubled(x):
        ta = TensorArray(size=3, element_shape=[x.shape[0], -1], contiguous=contiguous)
        return ta.write(0, x).write(1, 2 * x).write(2, 3 * x).concat()

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(doubled, dynamic=True, backend=counter)
    for shape in [(4, 5), (6, 7), (9, 2)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        assert_same(function, lambda x: torch.cat([x, 2 * x, 3 * x]), x)
    assert counter.frame_count == 1


def test_autocast(x):
    def products(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return new(2).write(0, x @ x.t()).write(1, x @ x.t() * 2).stack()

    def halves(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return new(2).unstack(x[:2].half()).stack()

    assert_same(compiled(products), products, x, rtol=2e-2, atol=2e-2)
    assert_same(compiled(halves), halves, x)


def test_stored_values_outlive_the_graphs_buffers(device):
    def step(ta, t, x):
        ta.write(t, x @ x)
        return (x @ x).add_(1)

    step, ta = compiled(step, backend="inductor", mode="reduce-overhead"), new(5)
    for t in range(5):
        step(ta, t, torch.eye(2, device=device) * t).zero_()
    assert ta.stack()[:, 0, 0].tolist() == [0, 1, 4, 9, 16]


def test_an_index_stepped_in_place(x, contiguous):
    def stepped(ta, x, t):
        for row in x:
            ta.write(t, row.sin())
            t += 1

    def loop(x):
        ta = new(contiguous=contiguous)
        compiled(stepped)(ta, x, torch.tensor(0, device=x.device))
        return use(ta)

    assert_same(loop, reference, x)


def test_an_element_edited_before_the_call_is_caught():
    value = torch.ones(2)
    ta, read = new().write(0, value), compiled(lambda ta: ta[0] + 1, fullgraph=False)
    assert read(ta).tolist() == [2, 2]
    value.add_(1)
    with raises("modified in place"):
        read(ta)


def test_gradient_arrays_by_graph_breaks(x, contiguous):
    def tapped(x):
        ta = fill(new(contiguous=contiguous), x)
        ta.retain_grad()
        return ta[:].sum() + 10 * ta[1].sum(), ta.grad()

    loss, gradients = compiled(tapped, fullgraph=False)(x)
    loss.backward()
    assert gradients.stack()[:, 0].tolist() == [1, 11, 1, 1]
    with raises("fullgraph=False"):
        compiled(tapped)(x)


def test_operators_and_handles_by_graph_breaks(x):
    ops = torch.ops.tensorarray

    def by_operators(x):
        handle, flow = ops.create(4, torch.float32)
        flow = ops.scatter(handle, [0, 1, 2], x[:3].sin(), flow)
        flow = ops.write(handle, 3, x[3].sin(), flow)
        ta = TensorArray.from_handle(handle)
        return ta[:] * ta[1] + ops.read(ta.handle, 2, flow)

    function = compiled(by_operators, fullgraph=False)
    for _ in range(2):
        assert_same(function, reference, x)


def test_what_one_graph_cannot_do(x):
    def grows(x, t):
        return TensorArray(dynamic_size=True).write(t, x).stack()

    def ragged(x, t):
        return new().write(0, x).write(1, x[:1]).read(t)

    def measured(x, t):
        return x * len(new().write(t, x))

    t = torch.tensor(0)
    for function, way_out in [(grows, "fixed size"), (ragged, "int indices"), (measured, "size")]:
        with raises(way_out):
            compiled(function)(x, t)
        assert_same(compiled(function, fullgraph=False), function, x, t)


def test_bad_tensor_indices_raise_from_inductors_threads():
    source = """
        import torch
        from torch_tensorarray import TensorArray

        @torch.compile(fullgraph=True)
        def function(x, i, j):
            ta = TensorArray(size=3, name='a "name"').write(0, x.sin()).write(i, x.cos())
            return ta.read(j).sum() + x.exp()

        torch.set_num_threads(2)
        for i, j in [(0, 0), (3, 0), (1, -1), (1, 2), (2**62, 0), (1, 1)]:
            try:
                function(torch.ones(512, 512), torch.tensor(i), torch.tensor(j))
                print("fine")
            except RuntimeError as error:
                print(error)
    """
    lines = [line for line in run_python(source).splitlines() if line.startswith(("Tens", "fine"))]
    phrases = [
        "already written",
        "out of range",
        "out of range",
        "never written",
        "too large",
        "fine",
    ]
    assert len(lines) == 6 and all(phrase in line for phrase, line in zip(phrases, lines))


def test_checkpointing_inside_a_graph(x):
    class Block(nn.Module):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(through_arrays, x, use_reentrant=False)

    assert_same(compiled(Block()), through_lists, x)


@pytest.mark.parametrize("as_index", [int, torch.tensor])
def test_writes_after_a_cond_are_kept(x, contiguous, as_index):
    def branching(x):
        ta = new(3, contiguous=contiguous).write(as_index(0), x)
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [x])
        return ta.append(chosen).append(2 * x).stack()

    assert_same(
        compiled(branching),
        lambda x: torch.stack([x, x.sin() if x.sum() > 0 else x.cos(), 2 * x]),
        x,
    )


@pytest.mark.parametrize("is_passed_in", [False, True])
def test_a_tensor_index_under_no_grad_keeps_other_gradients(x, contiguous, is_passed_in):
    def peek(ta, x):
        with torch.no_grad():
            largest = ta[x[:, 0].argmax()] * 1
            ta.write(torch.tensor(4), largest * 2)
        return ta.stack() + largest

    def whole(x, peek=peek):
        return peek(new(5, contiguous=contiguous).unstack(x.sin()), x)

    function = (lambda x: whole(x, compiled(peek))) if is_passed_in else compiled(whole)
    assert_same(function, whole, x)


def test_jagged_and_iteration(x):
    def ragged(x):
        ta = new(2).split(x, [1, 3])
        return ta.to_jagged().sin().values() + sum(piece.sum() for piece in ta)

    assert_same(compiled(ragged), lambda x: x.sin() + x.sum(), x)
    for dynamic in (False, True):
        padded = compiled(
            lambda x: new(2).split(x, [1, 3]).to_jagged().to_padded_tensor(0.0), dynamic=dynamic
        )
        assert padded(x).shape[:2] == (2, 3)


def test_an_error_about_dynamic_shapes_keeps_its_phrase(x):
    with raises("shape mismatch"):
        compiled(lambda x: new(element_shape=[9, 2]).write(0, x), dynamic=True)(x)


def test_copies_of_a_passed_in_array(x, contiguous):
    def copies(ta, x):
        ta.write(3, x[3])
        return ta.to("cpu"), ta.detach()

    def whole(x, copies=copies):
        ta = new(5, element_shape=[2], contiguous=contiguous).unstack(x[:3].sin())
        ta.read(0)
        moved, detached = copies(ta, x)
        with raises("cleared"):
            moved.read(0)
        return moved.append(x[0].cpu())[1:] * detached[1].cpu() * len(ta)

    assert_same(lambda x: whole(x, compiled(copies)), whole, x)
