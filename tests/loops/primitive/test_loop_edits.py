"""Steps that edit tensors in place, or assign to objects outside them."""

import collections
import contextlib
import copy

import numpy as np
import pytest
import torch
from loop_helpers import assert_like_plain, in_a_graph, rolled
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop
from torch_tensorarray.loops._compiler.ir.instructions import Loop, Nest, While, walk
from torch_tensorarray.loops._compiler.ir.sizes import typical


@pytest.mark.parametrize("momentum", [0.1, 1.0])
def test_batch_norm_in_training(momentum, roll, random, device):
    def run(norm, xs, compile):
        h = scan(lambda h, x: (norm(h + x * 2).sin(), None), xs[0], xs, compile=compile)[0]
        return h, list(norm.buffers())

    norm, xs = nn.BatchNorm1d(4, momentum=momentum, device=device), random(5, 3, 4, 2)
    outcomes = []
    for function, own in ((roll(run), norm), (lambda *a: run(*a, False), copy.deepcopy(norm))):
        function(own, xs)
        h, buffers = function(own, xs)
        outcomes.append((h, buffers, torch.autograd.grad(h.sum(), [xs, *own.parameters()])))
    assert_close(*outcomes, rtol=1e-3, atol=1e-4)


def test_batch_norm_before_the_loop_and_in_an_inner_one(roll, random, device):
    def run(xs, compile):
        inner = lambda h, x: (norm(h + x).sin(), None)  # noqa: E731
        outer = lambda h, rows: scan(inner, h, rows, compile=compile)  # noqa: E731
        return scan(outer, norm(xs[0, 0]), xs, compile=compile)[0]

    norm = nn.BatchNorm1d(4, eps=0.1, device=device)
    assert_like_plain(roll, run, random(2, 3, 5, 4), rtol=1e-3, atol=1e-4)
    assert norm.num_batches_tracked == 14


def test_attributes_that_are_views(roll, random):
    def run(xs, compile):
        keys, totals = xs.new_zeros(3, 2), [xs.new_zeros(2)]

        def step(t, x):
            keys[t] = x
            torch._foreach_add_(totals, [x])
            return t + 1, x @ keys.T + keys.mT[0] + keys.real.sum() + totals[0][0]

        return scan(step, torch.tensor(0), xs, compile=compile)[1], totals

    xs = random(3, 2).detach()
    assert_close(roll(run)(xs), run(xs, False))


def test_no_steps_edit_nothing():
    w, scale = torch.ones(2, requires_grad=True), torch.ones(2)
    pending = (w * scale).sum()
    step = lambda t: t + scale.add_(w).sum().long()  # noqa: E731
    while_loop(lambda t: t < 0, step, torch.tensor(0), compile=True)
    scan(lambda t, _: (step(t), None), torch.tensor(0), length=0, compile=True)
    assert not scale.requires_grad and torch.autograd.grad(pending, w)[0].equal(scale)


def test_memory_that_numpy_shares():
    array = np.ones(4)
    whole, part = torch.from_numpy(array), torch.from_numpy(array[2:])
    with pytest.raises(RuntimeError, match="shares memory"):
        scan(lambda _, x: (None, whole.mul_(x).sum() + part), None, torch.ones(2), compile=True)


@torch.library.custom_op("test_loop_edits::bump", mutates_args=["tensor"])
def bump(tensor: torch.Tensor) -> None:
    tensor.add_(1)


def test_a_custom_operator_that_edits():
    with pytest.raises(RuntimeError, match=r"cannot be rolled: the operator .*bump.* edits"):
        scan(lambda h, _: (h, bump(h * 2)), torch.ones(2), length=2, compile=True)


def cached(xs, w, compile):
    both, position = xs.new_zeros(2, 6, 100), torch.zeros(1, dtype=torch.int64, device=xs.device)
    keys, values = both[0], both[1]

    def step(h, x):
        keys.index_copy_(0, position.clone(), (x * w + h)[None])
        values[position.clone()] = h + values[0]
        position.add_(1)
        return (keys.sum(0) + values[0]).tanh(), keys[1].clone()

    return scan(step, xs[0], xs, compile=compile), both, position


def test_a_cache_with_gradients(roll, random):
    assert_like_plain(roll, cached, random(5, 100), random(100), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_cache_is_not_copied_at_each_step(needs_grad, programs):
    cache, xs = torch.zeros(1000, 8), torch.randn(5, 8, requires_grad=needs_grad)

    def step(t, x):
        cache[t] = x + cache[t - 1]
        return t + 1, None

    scan(step, torch.tensor(0), xs, compile=True)
    assert_close(cache[:5], xs.cumsum(0))
    loops = [i for i in walk(programs[0].body) if isinstance(i, (Loop, While))]
    nests = [i for i in walk(loops) if isinstance(i, Nest)]
    assert nests and max(typical(nest.shape[-1]) for nest in nests if nest.shape) <= 8


def test_a_carry_that_is_edited_and_returned(roll, random):
    def run(xs, compile):
        def body(carry):
            t, rows = carry
            rows[t] = rows[t - 1].sin() + xs[t]
            t += 1
            return t, rows

        init = torch.tensor(1, device=xs.device), xs * 2
        return while_loop(lambda carry: carry[0] < 4, body, init, compile=compile), init

    xs = random(5, 200).detach()
    assert_close(roll(run)(xs), run(xs, False))


def test_edits_in_an_inner_loop(random):
    def run(xs, compile):
        total = torch.zeros_like(xs[0, 0])
        add = lambda _, x: (None, total.add_(x).sum())  # noqa: E731
        step = lambda _, x: (None, scan(add, None, x, compile=compile)[1] + total[0])  # noqa: E731
        return scan(step, None, xs, compile=compile), total

    assert_like_plain(rolled, run, random(3, 2, 4))


def test_a_loop_that_fails_edits_nothing():
    counts = torch.zeros(3)

    def step(_, index):
        counts[index] += 1
        return None, None

    with pytest.raises(IndexError):
        scan(step, None, torch.tensor([0, 1, 3]), compile=True)
    assert counts.eq(0).all()


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda h, x, a, b: (h + b, a.add_(1).sum()), "shares memory"),
        (lambda h, x, a, b: (h, a.add_(1)), "also returns"),
        (lambda h, x, a, b: (a.add_(1)[:2], None), "also returns"),
        (lambda h, x, a, b: (h, a.data.add_(1).sum()), "behind autograd's back"),
        (lambda h, x, a, b: (h, a.unsqueeze_(0).sum()), "side effect|could not be traced"),
    ],
)
def test_edits_that_a_copy_would_not_show(use, cause):
    a = torch.zeros(3)
    b = a[1:]
    with pytest.raises(RuntimeError, match=f"cannot be rolled.*({cause})"):
        scan(lambda h, x: use(h, x, a, b), torch.ones(2), torch.ones(4), compile=True)
    assert a.tolist() == [0, 0, 0]


def test_an_optimizer_under_no_grad():
    w = nn.Parameter(torch.ones(2))

    def step(_, x):
        with torch.no_grad():
            w.mul_(x)
        return None, None

    with pytest.raises(RuntimeError, match="a parameter; run the whole loop under no_grad"):
        scan(step, None, torch.full([3], 2.0), compile=True)
    with torch.no_grad():
        scan(step, None, torch.full([3], 2.0), compile=True)
    assert w.tolist() == [8, 8]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.total, self.scale, self.names = torch.zeros(()), 1, []

    @contextlib.contextmanager
    def scaled(self, scale):
        before, self.scale = self.scale, scale
        self.names.append("scaled")
        yield
        self.names.pop()
        self.scale = before

    def forward(self, x):
        self.calls += 1
        with self.scaled(3):
            self.total += x * self.scale * len(self.names)
        return self.total * self.scale


def test_assignments_that_leave_an_object_as_it_was(roll):
    def run(counter, compile):
        seen = torch.zeros(())

        def step(_, x):
            nonlocal seen
            seen += x
            return None, counter(x)

        ys = scan(step, None, torch.arange(4.0), compile=compile)[1]
        return ys, seen, counter.calls, counter.total, counter.scale, counter.names

    assert_close(roll(run)(Counter()), run(Counter(), False))


def test_a_dict_that_is_made_in_the_compiled_function(roll):
    def run(xs, compile):
        state = {"total": torch.zeros(())}

        def step(_, x):
            state["total"] += x
            return None, None

        scan(step, None, xs, compile=compile)
        return state

    assert roll(run)(torch.ones(3)) == {"total": 3}


class State:
    def __init__(self):
        self.count, self.total, self.items = 0, torch.zeros(()), [1, 2]
        self.table, self.members = {"a": 1, "b": 2, "c": 3}, {1}
        self.queue = collections.deque([1, 2], maxlen=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda state, x: setattr(state, "count", state.count + 1),
        lambda state, x: setattr(state, "total", state.total + x),
        lambda state, x: setattr(state, "new", 1),
        lambda state, x: setattr(state, "count", False),
        lambda state, x: state.items.reverse(),
        lambda state, x: state.items.reverse() or state.items.reverse() or state.items.reverse(),
        lambda state, x: state.items.sort(reverse=True),
        lambda state, x: state.items.insert(0, state.items.pop()),
        lambda state, x: state.table.update(a=2),
        lambda state, x: state.table.update(a=state.table.pop("a")),
        lambda state, x: state.table.popitem() and None,
        lambda state, x: state.queue.append(3),
        lambda state, x: state.members.add(3),
    ],
)
@pytest.mark.rotated(4)
def test_assignments_that_last(change):
    def run(state, compile):
        step = lambda _, x: (None, change(state, x))  # noqa: E731
        scan(step, None, torch.ones(3), compile=compile)
        return repr(vars(state))

    with pytest.raises(RuntimeError, match=r"cannot be rolled.*side effect"):
        run(State(), True)
    assert in_a_graph(run, fullgraph=False)(State()) == run(State(), False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
@torch.no_grad()
@pytest.mark.rotated(8)
def test_a_hugging_face_model_with_its_static_cache(kind, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind == "Llama":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50, initializer_range=0.5, bos_token_id=0, eos_token_id=None, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    prompt = torch.randint(1, 50, (2, 5), device=device)
    wanted = model.generate(prompt, max_new_tokens=15, do_sample=False, pad_token_id=0)
    cache = transformers.StaticCache(config=config, max_cache_len=20)

    def following(tokens):
        return model(tokens, past_key_values=cache, use_cache=True).logits[:, -1:].argmax(-1)

    def body(carry):
        t, text = carry
        return t + 1, text.index_copy(1, t[None], following(text[:, t - 1, None]))

    text = torch.cat([prompt, following(prompt), prompt.new_zeros(2, 14)], 1)
    start = torch.tensor(6, device=device)
    assert while_loop(lambda c: c[0] < 20, body, (start, text), compile=True)[1].equal(wanted)
    assert len(wanted.unique()) > 10
