"""What the loops refuse, and how they say so."""

from functools import partial

import pytest
import torch
import torchscript
from modes import compiled
from torch import nn
from torch.compiler import set_stance
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from torch_tensorarray import TensorArray, scan, while_loop

log, counter, cuts = [], torch.zeros(()), torch.tensor([1])
table = nn.Embedding(3, 2, sparse=True)
outside = TensorArray(size=3, contiguous=True)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda h, x: (h, log.append(x)), "side effect"),
        (lambda h, x: (h, counter.add_(1)), "side effect"),
        (lambda h, x: (h.add_(x).sin(), None), "side effect"),
        (lambda h, x: (h, x.mul_(2).sum()), "side effect"),
        (lambda h, x: (h, outside.write(0, x).close()), "before or after"),
        (lambda h, x: (h if x.sum() > 0 else -h, None), "branch"),
        (lambda h, x: (h * x.sum().item(), None), "depends on data"),
        (lambda h, x: (h + x[x > 0].sum(), None), "depends on data"),
        (lambda h, x: (h, x.tensor_split(cuts)), "depends on data"),
        (lambda h, x: (torch.cat([h, x]), None), r"shape from \[6, 2\] to \[8, 2\]"),
        (
            lambda h, x: (h.half() if h.dtype == torch.double else h.double(), None),
            "dtype mismatch",
        ),
        (lambda h, x: ((h, h), None), "structure"),
    ],
)
def test_a_step_that_cannot_be_rolled(step, cause):
    init = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match=f"(?s)cannot be rolled.*{cause}"):
        scan(step, init, torch.ones(3, 2, 2), compile=True)
    assert not log and counter == 0 and init.eq(1).all() and len(outside) == 0


@pytest.mark.parametrize(
    ("init", "step", "cause"),
    [
        ((outside, outside), lambda c, x: (c, None), "twice"),
        (outside, lambda ta, x: scan(lambda c, _: (c, None), ta, length=1, compile=True), "inner"),
        (outside, lambda ta, x: (ta, ta.close()), "before or after"),
        ("0", lambda n, x: (n, None), "make it a tensor"),
    ],
)
def test_a_carry_that_cannot_be_rolled(init, step, cause):
    with pytest.raises(RuntimeError, match=f"cannot be rolled.*{cause}"):
        scan(step, init, torch.ones(3), compile=True)


def test_a_loop_is_refused_only_while_dynamo_is_off():
    def double():
        return scan(lambda h, _: (h + h, None), torch.ones(()), length=1, compile=True)[0]

    for context in (lambda: FlopCounterMode(display=False), lambda: set_stance("force_eager")):
        with context(), pytest.raises(RuntimeError, match="Dynamo is disabled"):
            double()
    assert double() == 2


@pytest.mark.parametrize(
    "transform",
    [make_fx, lambda f: partial(torchscript.trace, f)],
    ids=["make_fx", "trace"],
)
def test_a_plain_scan_of_no_steps_says_why_it_traces(transform):
    with pytest.raises(RuntimeError, match="at length 0 the step is traced") as raised:
        transform(lambda x: scan(lambda h, x: (h, x), None, x)[1].sum())(torch.ones(0))
    assert "compile=False" not in str(raised.value)


@pytest.mark.parametrize("compile", [False, True])
def test_bad_arguments(compile):
    def keep(carry, x=None):
        return carry, None

    for arguments, phrase in [
        ({}, "pass xs or length"),
        ({"length": -1}, "negative"),
        ({"length": 1.0}, "integer"),
        ({"xs": torch.ones(())}, "scalar"),
        ({"xs": [1, 2]}, "not a tensor"),
        ({"xs": (torch.ones(2), torch.ones(3))}, "length mismatch"),
        ({"xs": torch.ones(2), "length": 3}, "length mismatch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=phrase):
            scan(keep, None, compile=compile, **arguments)
    with pytest.raises(TypeError, match=r"must return \(carry, y\)"):
        scan(lambda h, _: h, torch.ones(2), length=1, compile=compile)
    with pytest.raises(TypeError, match="cond must return a bool"):
        while_loop(lambda x: x > 0, torch.neg, torch.ones(2), compile=compile)


def _drawing_from(make_iterator, x):
    rates = make_iterator()
    return scan(lambda h, x: (h + next(rates) * x, None), x[0], x)[0]


def _appending(x):
    seen = []
    return scan(lambda h, x: (h + len(seen), seen.append(x)), x[0], x)[0]


def _double(x):
    return scan(lambda h, x: (h * x, None), x[0], x)[0]


@pytest.mark.slow
def test_under_a_transform_a_default_loop_rolls_only_in_one_graph(traces):
    function, x = torch.vmap(_double), torch.randn(3, 2)
    for fullgraph in (False, True):
        assert_close(compiled(function, fullgraph=fullgraph)(x), function(x))
        assert bool(traces) == fullgraph


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: scan(lambda h, x: (h + x[x > 0].sum(), None), x[0], x)[0],
        lambda x: scan(lambda h, x: (h + x.mul_(2), None), x[0], x.clone())[0],
        _appending,
        partial(_drawing_from, lambda: (0.5**n for n in range(9))),
        partial(_drawing_from, lambda: map(sum, zip([1, 2, 3], [4, 5, 6]))),
        lambda x: scan(lambda h, i: (h + table(i), None), x[0], torch.arange(3))[0],
    ],
)
@pytest.mark.rotated(6)
def test_a_default_loop_runs_plain_unless_one_graph_is_wanted(function):
    x = torch.randn(3, 2)
    for dynamic in (False, True):
        assert_close(compiled(function, fullgraph=False, dynamic=dynamic)(x), function(x))
    with pytest.raises(RuntimeError, match="cannot be rolled") as raised:
        compiled(function)(x)
    assert len(str(raised.value)) < 1000 and "torch_tensorarray/" not in str(raised.value)


@pytest.mark.slow
def test_a_warning_before_torch_stops_compiling():
    function = compiled(lambda x, name: _double(x * len(name)), fullgraph=False, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        function(torch.ones(2), "a")
        with pytest.warns(UserWarning, match="compiled 2 times.*scan will run plain"):
            function(torch.ones(2), "ab")


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 0.5])
def test_a_number_from_item_in_the_closure(number):
    def function(tensor):
        k = tensor.item() + 1
        return scan(lambda h, x: (h + k * x, None), torch.zeros(()), torch.ones(3))[0]

    assert compiled(function, fullgraph=False)(torch.tensor(number)) == 3 * (number + 1)
    with pytest.raises(RuntimeError, match=r"cannot be rolled.*item") as raised:
        compiled(function)(torch.tensor(number))
    assert len(str(raised.value)) < 1000
