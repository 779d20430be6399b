"""A frozen function in Python: what it takes, what it keeps, and what is refused."""

import itertools
import pickle
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from torch_tensorarray import TensorArray, freeze, scan
from torch_tensorarray.loops._freeze.proofs import holds_throughout

LENGTH = Dim("length")


def decay(x, h):
    return scan(lambda h, row: (0.5 * h + row, h), h, x)


def test_later_edits_do_not_reach_it_and_results_are_its_callers(device):
    linear, x = nn.Linear(3, 40, device=device), torch.randn(5, 3, device=device)

    def model(x):
        return linear(x), linear.bias, x

    frozen, wanted = freeze(model, (x,)), [tensor.detach().clone() for tensor in model(x)]
    with torch.no_grad():
        for tensor in (*linear.parameters(), *frozen(x)):
            tensor.mul_(2)
    assert_close(frozen(x), wanted)
    assert_close(frozen(x.T.contiguous().T), wanted)


def test_a_wrong_argument_is_named():
    def model(audio, state, gain):
        return audio.sum(0) * gain + state["h"] - state["c"].sum()

    audio, h = torch.ones(6, 2), torch.ones(2)
    state, length = {"h": h, "c": torch.ones(6)}, Dim("length", min=2, max=9)
    shapes = {"audio": {0: length}, "state": {"h": None, "c": [length]}, "gain": None}
    frozen = freeze(model, (audio, state, 2), shapes)
    for _ in range(2):
        assert frozen(audio, state, 2).tolist() == [7, 7]
        assert frozen(audio, dict(reversed(state.items())), 2).tolist() == [7, 7]
    for arguments, error, text in [
        ((audio.double(), state, 2), TypeError, "audio has the dtype torch.float64"),
        ((audio.to("meta"), state, 2), ValueError, "audio is on the device meta"),
        ((audio[0], state, 2), ValueError, r"audio has the shape \[2\], and must have \[length, 2"),
        ((audio[:5], state, 2), ValueError, r"state\['c'\] has the shape \[6\].* length is 5"),
        ((audio, {**state, "h": h[:1]}, 2), ValueError, r"state\['h'\] has the shape \[1\]"),
        ((audio[:1], {**state, "c": h[:1]}, 2), ValueError, "length is 1 in audio"),
        ((audio, state, 2.0), ValueError, "gain was frozen as 2"),
        ((audio, state), TypeError, "it takes exactly"),
        ((audio.numpy(), state, 2), TypeError, "audio must be a plain"),
        ((audio.clone().requires_grad_(), state, 2), RuntimeError, "audio requires a gradient"),
    ]:
        with pytest.raises(error, match=text):
            frozen(*arguments)
    with torch.no_grad():
        assert not frozen(nn.Parameter(audio), state, 2).requires_grad
    with pytest.raises(RuntimeError, match="no gradients"):
        torch.func.jvp(lambda audio: frozen(audio, state, 2), (audio,), (audio,))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(frozen)


SIZES = {
    "one is special": (lambda x: x.squeeze().sum(-1), LENGTH, [1, 2, 9]),
    "a branch": (
        lambda x: x + 1 if len(x) > 20 else x[: 1 if len(x) == 3 else 2],
        LENGTH,
        [1, 3, 4, 20, 21],
    ),
    "differences": (lambda x: x[2:] - x[:-2], LENGTH, [1, 2, 3, 4, 50]),
    "frames": (lambda x: x.view(-1, 4, 2).amax(1) / len(x), 4 * LENGTH, [4, 8, 4000]),
    "halves": (lambda x: x[: len(x) // 2].cumsum(0), Dim("length", min=2), [2, 3, 4, 7, 30]),
    "a hint": (lambda x: x.flip(0), Dim.DYNAMIC, [1, 2, 30]),
    "a hint that is fixed": (lambda x: x * torch.ones(8, 1), Dim.AUTO, [8]),
    "a long sum": (lambda x: (x.abs() + 1).mean(0), LENGTH, [3, 4_000_000]),
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.rotated(8)
def test_every_size_gets_the_plain_answer(name):
    function, dim, lengths = SIZES[name]
    frozen = freeze(function, (torch.ones(8, 2),), [{0: dim}])
    for x in (torch.randn(length, 2) for length in lengths):
        assert_close(frozen(x), function(x))


def clipped(x):
    y = x.clone()
    y[y > 0.5] = 0.5
    y[y[:, 0] < 0] = -1
    return y


def with_a_jacobian(x):
    def step(state, row):
        return state + torch.func.jacrev(torch.sin)(state) @ row, state

    return scan(step, x[0], x)


def appended(x):
    array = TensorArray(x.dtype, len(x), element_shape=[2])
    return scan(lambda seen, row: (seen.append(row), seen[:].sum(0)), array, x)[1]


def layers(*modules):
    module = nn.Sequential(*modules).eval()
    return lambda x: module(x.T[None])


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    return lambda x: layer(x.repeat(1, 1, 2))


LAYERS = {
    "causal": lambda: layers(
        *(m for n in (1, 2) for m in (nn.ZeroPad1d((n, 0)), nn.Conv1d(2, 2, 2, dilation=n)))
    ),
    "pools": lambda: layers(nn.Upsample(scale_factor=3), nn.MaxPool1d(2, ceil_mode=True)),
    "global pool": lambda: layers(nn.AdaptiveMaxPool1d(1)),
    "encoder": encoder,
    "einsum": lambda: lambda x: torch.einsum("ta,tb,ta->tb", x, x, x),
    "ramp": lambda: lambda x: x.roll(2, 0) * torch.linspace(1, 3, len(x))[:, None],
    "nothing at length one": lambda: lambda x: x.diff(dim=0).abs().sum(),
    "array": lambda: appended,
    "masks": lambda: clipped,
    "jacobian": lambda: with_a_jacobian,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.rotated(10)
@torch.no_grad()
def test_ordinary_layers_take_any_length_and_are_saved(name, tmp_path):
    if name == "pools" and torch.__version__ < "2.13":
        pytest.skip("that torch needs to know whether the stride divides the size")
    function = LAYERS[name]()
    frozen = freeze(function, (torch.ones(8, 2),), [{0: LENGTH}])
    for x in (torch.randn(length, 2) for length in (1, 2, 3, 7, 40)):
        assert_close(frozen(x), function(x))
    frozen.save(tmp_path)


@pytest.mark.rotated(6)
def test_a_size_at_which_the_function_raises_is_out_of_range():
    frozen = freeze(lambda x: x.unfold(0, 40, 1).sum(1), (torch.ones(50),), [{0: LENGTH}])
    assert frozen(torch.ones(40)).tolist() == [40]
    with pytest.raises(ValueError, match="out of range: length is 39 in x"):
        frozen(torch.ones(39))


class Stateful(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.calls, self.norm = edit, [], nn.BatchNorm1d(2)
        self.register_buffer("h", torch.zeros(2))

    def forward(self, x):
        self.edit(self, x)
        return x + self.h


@pytest.mark.parametrize(
    "edit",
    [
        lambda self, x: self.h.add_(1),
        lambda self, x: setattr(self, "h", x[0]),
        lambda self, x: self.calls.append(1),
        lambda self, x: self.norm(x),
        lambda self, x: x.mul_(2),
    ],
)
@pytest.mark.rotated(5)
def test_a_function_that_edits_its_closure_is_refused(edit):
    model, x = Stateful(edit), torch.ones(3, 2)
    with pytest.raises(RuntimeError, match=r"^freeze: .*(edits|side effect)") as caught:
        freeze(model, (x,))
    assert "compile=False" not in str(caught.value)
    assert not (model.h.any() or model.calls or model.norm.running_mean.any()) and x.sum() == 6


@pytest.mark.rotated(6)
def test_a_size_that_the_function_needs_cannot_vary():
    with pytest.raises(RuntimeError, match=r"(?s)length cannot vary.*x\.unbind\(\)"):
        freeze(lambda x: torch.stack(x.unbind()[::-1]), (torch.ones(5, 2),), [{0: LENGTH}])


def noisy(x):
    return scan(lambda h, row: (h + row * torch.randn(2), None), x[0], x)[0]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (noisy, r"aten.randn draws random numbers"),
        (lambda x: torch.fft.rfft(x).abs(), r"aten._fft_r2c cannot be generated"),
        (lambda x: x[x > 0] * 2, r"depends on data \(aten.(index|nonzero)"),
    ],
)
@pytest.mark.rotated(5)
def test_what_c_cannot_have_runs_in_python_and_is_not_saved(function, text, tmp_path):
    x = torch.randn(3, 2)
    frozen, results = freeze(function, (torch.ones(3, 2),)), []
    for run in frozen, function:
        torch.manual_seed(1)
        results.append(run(x))
    assert_close(*results)
    with pytest.raises(RuntimeError, match=rf"{text}.*\n.*test_freeze_calls.py\", line"):
        frozen.save(tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.rotated(5)
def test_save_loses_none_of_the_users_files(tmp_path):
    frozen = freeze(decay, (torch.ones(3, 2), torch.ones(2)))
    with pytest.raises(ValueError, match="ASCII letter"):
        frozen.save(tmp_path, "../model")
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(FileExistsError, match=r"CMakeLists\.txt"):
        frozen.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["project(mine)"]
    for _ in range(2):
        frozen.save(tmp_path / "own")
    assert str(tmp_path.parent) not in (tmp_path / "own" / "model.cpp").read_text()


@pytest.mark.rotated(6)
def test_what_the_weights_alone_decide_is_worked_out_once(tmp_path):
    rates = torch.randn(3, 3)

    def model(x):
        return scan(lambda h, row: (h @ torch.linalg.matrix_exp(rates) + row, None), x[0], x)[0]

    frozen = freeze(model, (x := torch.randn(4, 3),))
    assert_close(frozen(x), model(x))
    frozen.save(tmp_path)  # Which has no matrix_exp.


def test_a_condition_that_is_said_to_hold_throughout_does():
    rng, proven = random.Random(0), 0
    terms = (
        "n",
        "m",
        "n * m",
        "n // 2",
        "(n + 3) // 4 * m",
        "n % 3",
        "2 % n",
        "m % n",
        "7",
        "n // m",
    )
    for _ in range(60):
        a, b, c = rng.choices(terms, k=3)
        condition = eval(f"lambda n, m: bool({a} - {b} {rng.choice(['<', '>=', '!='])} {c} - 2)")
        ranges = [range(first := rng.randint(2, 9), first + rng.randint(1, 30)) for _ in "nm"]
        if holds_throughout(lambda sizes, own=condition: own(*sizes), ranges):
            assert all(itertools.starmap(condition, itertools.product(*ranges)))
            proven += 1
    assert proven > 15
