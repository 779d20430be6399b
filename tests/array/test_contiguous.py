"""What only a contiguous array does. The shared cases reach it through the `contiguous` fixture."""

import contextlib

import pytest
import torch
from modes import assert_same, compiled, device_assertion, raises
from test_autograd import through_arrays, through_lists
from test_bad_input import snapshot
from test_saving import by_pickle
from test_threads import in_threads
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torch_tensorarray import TensorArray
from torch_tensorarray._native import binding


def block(size=4, **options):
    return TensorArray(size=size, contiguous=True, **options)


@pytest.fixture
def x(device):
    return torch.randn(4, 3, 2, dtype=torch.float64, device=device, requires_grad=True)


def test_views_share_the_block(x):
    ta = block(clear_after_read=False).unstack(x)
    start = ta.stack().data_ptr()
    assert ta.concat().data_ptr() == ta.stack(1).data_ptr() == start != x.data_ptr()
    assert ta[1:3].data_ptr() == start + x[0].nbytes


def attention(x: Tensor, grows: bool) -> Tensor:
    states = TensorArray(size=0 if grows else 4, dynamic_size=grows, contiguous=True).append(x[0])
    for t in range(1, 4):
        past = states.slice(0, t)
        states.append((x[t] + (past * (past * x[t]).softmax(0)).sum(0)).tanh())
    return states.stack()


def attention_by_list(x, _):
    states = [x[0]]
    for t in range(1, 4):
        past = torch.stack(states)
        states.append((x[t] + (past * (past * x[t]).softmax(0)).sum(0)).tanh())
    return torch.stack(states)


@pytest.mark.parametrize("grows", [False, True])
def test_views_stay_valid_as_the_loop_writes(mode, x, grows):
    assert_same(mode(attention), attention_by_list, x, grows)


def tree(x: Tensor, parents: Tensor) -> Tensor:
    states = TensorArray(size=x.size(0), contiguous=True).write(0, x[0])
    for t in range(1, x.size(0)):
        states.write(t, (states.read_rows(parents[t]) * x[t]).sin())
    return states.stack()


def tree_by_list(x, parents):
    states = [x[0]]
    for t in range(1, len(x)):
        states.append((torch.stack(states)[parents[t], torch.arange(x.size(1))] * x[t]).sin())
    return torch.stack(states)


PARENTS = [[0, 0, 0], [0, 0, 0], [1, 0, 1], [1, 2, 1]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.complex64])
def test_read_rows(mode, x, dtype):
    x = x.detach().to(dtype).requires_grad_()
    tolerances = {"rtol": 0.05, "atol": 0.05} if dtype.itemsize == 2 else {}
    assert_same(mode(tree), tree_by_list, x, torch.tensor(PARENTS, device=x.device), **tolerances)


def test_masked_append(mode, x):
    def keep(x: Tensor, alive: Tensor) -> Tensor:
        ta = TensorArray(x.dtype, 4, False, True, x.shape[1:], device=x.device, contiguous=True)
        for t in range(4):
            ta.write_rows(torch.where(alive[t], ta.lengths(), -99), x[t], alive[t])
        return ta.stack() * ta.lengths()[:, None]

    def reference(x, alive):
        columns = [x[:, b][alive[:, b]] for b in range(3)]
        return torch.stack([torch.cat([c, 0 * x[len(c) :, 0]]) * len(c) for c in columns], 1)

    alive = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 0], [1, 1, 0]], device=x.device).bool()
    assert_same(mode(keep), reference, x, alive)


def test_rows_of_a_passed_in_array_compile_once(x):
    @compiled
    def step(ta, t, parents, x):
        ta.write(t, (ta.read_rows(parents) * x).sin())

    def stepped(x, parents):
        ta = block().write(0, x[0])
        for t in range(1, 4):
            step(ta, torch.tensor(t, device=x.device), parents[t], x[t])
        return ta.stack()

    with torch._dynamo.config.patch(recompile_limit=3):
        assert_same(stepped, tree_by_list, x, torch.tensor(PARENTS, device=x.device))


def test_a_prefix_of_a_passed_in_array_compiles_for_all_lengths(device):
    def step(ta, t, x):
        ta.write(t, (ta[:t].mean(0) + x).sin())

    def loop(x, step):
        ta = block(20).write(0, x[0])
        for t in range(1, 20):
            step(ta, t, x[t].clone())
        return ta.stack()

    x = torch.randn(20, 2, device=device, requires_grad=True)
    assert_same(lambda x: loop(x, compiled(step)), lambda x: loop(x, step), x)


def test_write_rows_grows_and_counts_in_len(device):
    ones = torch.ones(2, device=device)
    ta = block(0, dynamic_size=True).write_rows([1, 9], ones, [True, False])
    assert (ta.size(), len(ta), ta.lengths().tolist()) == (2, 2, [2, 0])
    assert ta.append(2 * ones)[:].tolist() == [[0, 0], [1, 0], [2, 2]]


def test_read_rows_seals_only_its_rows(device):
    ones = torch.ones(2, device=device)
    ta = block(2, element_shape=[2], device=device)
    assert ta.read_rows([0, 1]).tolist() == [0, 0]
    assert ta.write_rows([1, 0], ones).stack().tolist() == [[0, 1], [1, 0]]


def test_repeated_indices_sum_their_gradients(x):
    def gathered(x, index):
        return block(clear_after_read=False).unstack(x).gather(index)

    index = torch.tensor([3, 1, 3, 3, 0], device=x.device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(gathered, lambda x, index: x[index], x, index)
    finally:
        torch.use_deterministic_algorithms(False)


BAD_CALLS = [
    ("ta.write_rows([2, 2, 0], x[0])", RuntimeError, "index 0 of row 2 was already written"),
    ("ta.write_rows([2, 2, 1], x[0])", RuntimeError, "already read"),
    ("ta.write_rows([2, 2, 4], x[0])", IndexError, "out of range"),
    ("ta.write_rows([2, 2, -1], x[0])", IndexError, "out of range"),
    ("ta.write_rows(torch.tensor([2, 2, 2**63 - 1]), x[0])", IndexError, "too large"),
    ("ta.write_rows([2, 2], x[0])", ValueError, "length mismatch"),
    ("ta.write_rows([2, 2, 2], x[0], torch.ones(3))", TypeError, "invalid argument"),
    ("ta.write_rows([2, 2, 2], x[0], [True])", ValueError, "length mismatch"),
    ("ta.write(3, x[0])", RuntimeError, "already written"),
    ("ta.scatter([2, 3], x[:2])", RuntimeError, "already written"),
    ("ta.read_rows([2, 2, 1])", RuntimeError, "cleared"),
    ("ta.read_rows([2, 2, 4])", IndexError, "out of range"),
    ("ta.read_rows(torch.zeros(3))", TypeError, "invalid argument"),
]


@pytest.mark.parametrize(("call", "kind", "phrase"), BAD_CALLS, ids=[c[0] for c in BAD_CALLS])
def test_a_bad_row_changes_nothing(call, kind, phrase):
    x = torch.randn(4, 3)
    ta = block().unstack(x[:2]).write_rows([0, 3, 0], x[0], [False, True, False])
    ta.read(1)
    before = snapshot(ta)
    with raises(phrase, kind):
        eval(call, {"ta": ta, "x": x, "torch": torch})
    assert snapshot(ta) == before


def test_what_needs_rows_or_a_block(mode):
    def lengths(size: int, shape: list[int] | None, overwrite: bool, contiguous: bool):
        return TensorArray(
            None, size, False, True, shape, False, "", None, overwrite, contiguous
        ).lengths()

    for arguments, phrase in [
        (([2], False, False), "contiguous=True"),
        (([2], True, True), "excludes"),
        ((None, False, True), "not fully defined"),
        (([], False, True), "scalar"),
    ]:
        with raises(phrase):
            mode(lengths)(1, *arguments)
    with raises("out of range"):
        block(0, element_shape=[2]).read_rows([0, 0])


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_edited_view_is_an_error(x, context):
    with context():
        ta = block().unstack(x[:2])
        ta[:1].mul_(2)
        for use in (lambda: ta[1], ta.stack, lambda: ta.append(x[0]), ta.detach, ta.__getstate__):
            with raises("modified in place"):
                use()


def test_an_edited_view_fails_backward(x):
    ta = block().unstack(x)
    edited, other = ta[:2], ta[1:]
    edited.mul_(2)
    with raises("modified in place"):
        other.sum().backward()


def test_early_row_calls_fix_neither_dtype_nor_device(device):
    ta, index = block(element_shape=[2]), torch.tensor([2, 99])
    ta.lengths()
    with torch.device("meta"), raises("out of range"):
        ta.read_rows(index)
    ta.unstack(torch.zeros(0, 2, dtype=torch.float64, device=device))
    assert_close(
        by_pickle(ta).gather([1, 0]), torch.zeros(2, 2, dtype=torch.float64, device=device)
    )


def test_selective_checkpointing(x):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def checkpointed(x, grows):
        return checkpoint(attention, x, grows, use_reentrant=False, context_fn=contexts)

    assert_same(checkpointed, attention_by_list, x, False)


def test_a_copy_keeps_its_later_writes_apart(x):
    def forked(x):
        ta = block(2).write(0, x[0])
        copy = ta.to(x.device)
        return copy.write(1, x[1]).stack() + 3 * ta.write(1, x[2]).stack()

    assert_same(forked, lambda x: x[:2] + 3 * x[[0, 2]], x)


def test_concurrent_backward_passes(x):
    loss = attention(x, False).sum()
    (wanted,) = torch.autograd.grad(attention_by_list(x, False).sum(), x)

    def passes(thread):
        return [torch.autograd.grad(loss * thread, x, retain_graph=True)[0] for _ in range(20)]

    for thread, results in enumerate(in_threads(passes)):
        assert_close(results, [thread * wanted] * 20)


def test_a_failed_backward_pass_leaves_nothing_behind(x):
    value = x * 1
    loss = through_arrays(value[:, 0], True).sum()
    hook = value.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    hook.remove()
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(through_lists(x[:, 0]).sum(), x))


def test_save_on_cpu_and_checkpointed_readers(x):
    def offloaded(x, grows):
        with torch.autograd.graph.save_on_cpu():
            return attention(x, grows)

    assert_same(offloaded, attention_by_list, x, False)
    for reentrant in (False, True):
        ta, x.grad = block().unstack(x[:2]), None
        read = checkpoint(torch.sin, ta[:], use_reentrant=reentrant)
        ta.append(read[0])[:].sum().backward()
        assert_close(x.grad[:2], torch.stack([1 + x[0].cos(), torch.ones_like(x[0])]))


def test_retained_gradients_of_rows(x):
    ta = block().unstack(x[:2]).write_rows([3, 3, 2], x[2])
    ta.retain_grad()
    rows = ta.read_rows([3, 0, 0])
    rows.register_hook(lambda gradient: 2 * gradient)
    rows.mul_(3).sum().backward()
    assert ta.grad()[:][..., 0].tolist() == [[0, 6, 6], [0, 0, 0], [0, 0, 0], [6, 0, 0]]


@pytest.mark.parametrize(
    "derive",
    [
        lambda f, x: torch.autograd.gradgradcheck(f, x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.gradcheck(f, x, check_forward_ad=True),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.vmap(f)(x[None]),
    ],
)
def test_higher_derivatives_name_the_default_storage(derive, x):
    with raises("use the default storage"):
        derive(lambda x: attention(x, False), x)


@pytest.mark.skipif(
    binding.has_cuda or not torch.cuda.is_available(), reason="needs a GPU and a build without CUDA"
)
def test_missing_kernels_say_what_to_install():
    with raises("install the CUDA toolkit"):
        block().write(0, torch.ones(1, device="cuda"))


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_cuda_indices_never_sync():
    x = torch.randn(4, 3, 2, device="cuda", requires_grad=True)
    parents, order = torch.tensor(PARENTS, device="cuda"), torch.tensor([2, 0, 3, 1], device="cuda")
    with no_syncs():
        ta = block(clear_after_read=False).write(order[0], x[0]).scatter(order[1:], x[1:])
        result = tree(ta.gather(order), parents) + ta.read(order[1])
        got = torch.autograd.grad(result.sum(), x)
    assert_close(got, torch.autograd.grad((tree_by_list(x, parents) + x[1]).sum(), x))


@pytest.mark.cuda
def test_a_step_replays_in_a_cuda_graph():
    ta = block(6, dtype=torch.float32, element_shape=[2], device="cuda")
    ta.write(0, torch.ones(2, device="cuda"))
    t, graph = torch.ones((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ta.write(t, ta[t - 1] + ta.read_rows((t - 1).expand(2)))
        t += 1
        with raises("CUDA graph"):
            len(ta)
    for _ in range(5):
        graph.replay()
    assert ta[:][:, 0].tolist() == [1, 2, 4, 8, 16, 32]


@pytest.mark.cuda
def test_reads_on_two_streams():
    x = torch.randn(4, 1 << 20, device="cuda", requires_grad=True)
    ta, losses = block().unstack(x), []
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses.append(ta[:].square().sum())
        torch.cuda.current_stream().wait_stream(stream)
    assert_close(torch.autograd.grad(sum(losses), x)[0], 4 * x)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("index", "phrase"), [(0, "already written"), (2, "out of range")])
def test_a_bad_cuda_index_is_a_device_assertion(index, phrase):
    assert phrase in device_assertion(f"""
        x = torch.ones(2, device="cuda")
        ta = TensorArray(size=2, contiguous=True).write(0, x)
        ta.write(torch.tensor({index}, device="cuda"), x)
    """)
