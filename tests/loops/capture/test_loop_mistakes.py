"""A mistake in a step raises what the plain loop raises, from the user's own line."""

import math
import re
import runpy
import traceback

import pytest
import torch
import torch.nn.functional as F
from modes import compiled
from torch import distributions, nn

from torch_tensorarray import TensorArray, scan, while_loop

layer, rates, options = nn.Linear(3, 4), [0.1, 0.2], {"side effect": 1}


class OutOfFuel(Exception):
    def __init__(self, tank, litres):
        super().__init__(f"{tank} has {litres} litres")


def read_too_early(h):
    if h.dim() == 3:
        width = 1
    return width


def check_rank(h):
    if h.dim() != 3:
        raise ValueError(f"a mutation needs rank 3, and not {h.dim()}")


def run_dry(h):
    raise OutOfFuel("the tank", 0)


def insist(h):
    if h.shape[0] != 7:
        raise AssertionError("seven rows")


MISTAKES = {
    "a dimension twice": lambda h: h.permute(0, 0),
    "an index": lambda h: h[7],
    "too many indices": lambda h: h[0, 0, 0],
    "a dimension": lambda h: h.sum(5),
    "a matmul": lambda h: h @ h,
    "a broadcast": lambda h: h + torch.ones(3),
    "a view": lambda h: h.view(3, 3),
    "a layer": lambda h: layer(h),
    "a loss": lambda h: F.mse_loss(h, h, reduction="most"),
    "a cat": lambda h: torch.cat([h, h[0]]),
    "a keyword": lambda h: h.sum(over=1),
    "a type": lambda h: torch.tanh(1.0),
    "a method": lambda h: h.tahn(),
    "an attribute": lambda h: layer.wieght,
    "an attribute of a tensor": lambda h: h.hieght + 1,
    "a function of torch's": lambda h: torch.tahn(h),
    "a local": lambda h: read_too_early(h),
    "two dtypes": lambda h: h @ h.T.double(),
    "a key": lambda h: options["data-dependent"],
    "an item of a list": lambda h: rates[2],
    "a division": lambda h: h * (1 / (len(rates) - 2)),
    "a root": lambda h: h * math.sqrt(-len(rates)),
    "a name": lambda h: undefined,  # noqa: F821
    "an argument too many": lambda h: check_rank(h, 1),
    "None": lambda h: h * (None + 1),
    "unpacking": lambda h: [a for a, _, _ in [h.shape]],
    "its own check": lambda h: check_rank(h),
    "its own class": lambda h: run_dry(h),
    "an assertion": lambda h: insist(h),
    "an inner loop": lambda h: scan(lambda a, _: (a[9], None), h, length=1, compile=True),
    "an index that is data": lambda h: h[h.sum().long() + 9],
    "a singular matrix": lambda h: torch.linalg.cholesky(h.T @ h),
    "an operator of ATen's": lambda h: torch.multinomial(h - 1, 1),
}
# Where Dynamo has words of its own, in some versions of torch.
IN_OTHER_WORDS = {
    "a method": "tahn",
    "a name": "undefined",
    "a local": "width",
    "a key": "data-dependent",
    "an argument too many": "Too many|check_rank",
    "unpacking": "unpack",
    "two dtypes": "dtype",
}


def raised_by(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    frames = traceback.extract_tb(raised.tb)
    return raised.value, [frame.lineno for frame in frames if frame.filename == __file__]


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_is_the_plain_loops(name):
    def run(compile):
        def step(h, _):
            return h, MISTAKES[name](h)

        return scan(step, torch.zeros(2, 4), length=2, compile=compile)

    (wanted, wanted_lines), (got, lines) = raised_by(run, False), raised_by(run, True)
    assert type(got) is type(wanted) and lines[-1] == wanted_lines[-1]
    if name in IN_OTHER_WORDS:
        assert re.search(IN_OTHER_WORDS[name], str(got)) and len(str(got)) < 300
    else:
        assert str(got) == str(wanted)


def test_a_mistake_changes_nothing():
    def body(h):
        cache.add_(1), log.append(1), array.append(h)
        return h[7]

    cache, log, array = torch.zeros(()), [], TensorArray(size=2)
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        while_loop(lambda h: True, body, torch.zeros(2), compile=True)
    assert cache == 0 and not log and len(array) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a dimension twice", "an index", "its own check"])
def test_inside_torch_compile(name):
    def run(h):
        return scan(lambda h, _: (h, MISTAKES[name](h)), h, length=2)

    wanted = raised_by(run, torch.zeros(2, 4))[0]
    with pytest.raises((type(wanted), RuntimeError)) as raised:
        compiled(run)(torch.zeros(2, 4))
    text = str(raised.value)
    assert str(wanted) in text and "side effect" not in text and len(text) < 1300


@pytest.mark.parametrize("condition", ["h.shape[0] == 7", "h.sum() > 7"])
def test_an_assert_statement(condition, tmp_path):
    path = tmp_path / "model.py"  # Pytest rewrites those of a test.
    path.write_text(f'def step(h, _):\n    assert {condition}, "*/ too few"\n    return h, None\n')
    with pytest.raises(AssertionError, match=r"^\*/ too few") as raised:
        scan(runpy.run_path(str(path))["step"], torch.zeros(2), length=2, compile=True)
    assert traceback.extract_tb(raised.tb)[-1][:2] == (str(path), 2)


def test_an_error_that_is_being_handled_is_no_cause():
    def run(mistake):
        scan(lambda h, _: (h, mistake(h)), torch.zeros(2), length=2, compile=True)

    try:
        run(lambda h: h if h.sum() > 0 else -h)
    except RuntimeError:
        with pytest.raises(IndexError):
            run(lambda h: h[7])
    else:
        pytest.fail("it rolled")


DISTRIBUTIONS = {
    "Normal": lambda p: distributions.Normal(0 * p, p).log_prob(p),
    "a value": lambda p: distributions.Exponential(p.abs()).log_prob(p),
    "Categorical": lambda p: distributions.Categorical(p + torch.tensor([0, 5])).entropy(),
    "Bernoulli": lambda p: distributions.Bernoulli(p).logits,
    "Geometric": lambda p: distributions.Geometric(p / 2).mean,
    "MultivariateNormal": lambda p: distributions.MultivariateNormal(p, p.diag()).log_prob(2 * p),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_checks_its_arguments_at_each_step(name, monkeypatch):
    def run(last, compile=True):
        xs = torch.tensor([[1.0, 0.5], [last, 1.0]])
        return scan(lambda _, p: (None, DISTRIBUTIONS[name](p)), None, xs, compile=compile)[1]

    # An earlier torch.compile has turned them off.
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)
    torch.testing.assert_close(run(0.7), run(0.7, compile=False))
    for compile in (False, True):
        with pytest.raises((ValueError, torch.linalg.LinAlgError)):  # Its first fault or second.
            run(-0.7, compile)


@pytest.mark.slow
@pytest.mark.rotated(6)
def test_loops_nest_eight_deep():
    def nest(h, depth):
        step = lambda h, _: (nest(h, depth - 1), None)  # noqa: E731
        return scan(step, h, length=2, compile=True)[0] if depth else h + 1

    assert nest(torch.zeros(()), 8) == 256
