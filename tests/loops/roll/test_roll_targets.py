"""What `roll` takes, and what it leaves as it was."""

import copy
import functools
import inspect
import linecache
import logging
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torchscript
from modes import run_python
from rolling import lines_run, rolls, weights
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from torch_tensorarray import roll

X = torch.linspace(-1, 1, 400 * 12).view(400, 3, 4)


def smoothed(x, rate: float = 0.5):
    """Its docstring."""
    h = x[0]
    for t in range(x.size(0)):
        h = torch.lerp(h, x[t], rate)
    return h


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return smoothed(self.layer(x))


class Model(Base):
    @logged
    def forward(self, x):
        return super().forward(x) * 2


def is_rolled(function):
    function(X)
    return lines_run(function, X) - lines_run(function, X[:200]) < 100


def test_a_function_keeps_its_looks():
    rolled = roll(smoothed)
    assert rolled is not smoothed and (rolled.__name__, rolled.__doc__) == (
        "smoothed",
        "Its docstring.",
    )
    assert inspect.signature(rolled) == inspect.signature(smoothed)
    assert inspect.getsource(rolled) == inspect.getsource(smoothed)
    assert rolled(X[:3], rate=0.1).equal(smoothed(X[:3], 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("way", [roll, roll(strict=True), lambda f: roll(roll(logged(f)))])
def test_a_function_rolls(way):
    assert is_rolled(way(smoothed)) and not is_rolled(smoothed)


@pytest.mark.slow
def test_a_class_with_private_names_and_super():
    def make():
        class Own(Base):
            __rate = 0.5

            def forward(self, x):
                h: torch.Tensor = x[0]
                for row in x:
                    __new: torch.Tensor = super().get_submodule("layer")(h)
                    h = self.__rate * __new.tanh() + self.half_of(row)
                return h

            @staticmethod
            def half_of(x):
                return x / 2

        return Own

    plain, kind = make()(), make()
    assert roll(kind, strict=True) is kind
    rolled = kind()
    rolled.layer = plain.layer
    rolls(plain, *plain.parameters(), rolled=rolled)


@pytest.mark.slow
def test_a_bound_method():
    model = Model()
    assert is_rolled(roll(model.forward)) and not is_rolled(model)


@pytest.mark.slow
def test_a_module_and_its_copies():
    model, calls = nn.Sequential(Model(), nn.Tanh()), []
    wanted, keys = model(X), list(model.state_dict())
    assert roll(model, strict=True) is model and list(model.state_dict()) == keys
    assert isinstance(model[0], Model) and repr(model).count("Model(") == 1
    assert type(model[1]) is nn.Tanh and not is_rolled(Model())
    for own in (model, copy.deepcopy(model), copy.copy(model), pickle.loads(pickle.dumps(model))):
        assert is_rolled(own)
        assert_close(own(X), wanted)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert is_rolled(model) and len(calls) == 3


class Registered(Base):
    def __init_subclass__(cls, scale=1):
        cls.scale = scale


class Tripled(Registered, scale=3):
    def __getnewargs__(self):
        return ()


def test_its_class_is_no_new_subclass_and_follows_earlier_patches(monkeypatch):
    assert copy.deepcopy(roll(Tripled())).scale == 3
    monkeypatch.setattr(Tripled, "forward", lambda self, x: "patched", raising=False)
    assert roll(Tripled())(X) == "patched"


def test_super_of_its_own_class_is_refused():
    class Fragile(Base):
        def forward(self, x):
            return smoothed(super(type(self), self).forward(x)[None])

    with pytest.warns(UserWarning, match="roll the class"):
        assert roll(Fragile())(X[:2]).shape == (3, 4)


def test_a_stored_module_of_version_1():
    model = torch.load(Path(__file__).parents[2] / "data/rolled_module_v1.pt", weights_only=False)
    assert isinstance(model, Model) and type(model) is type(roll(Model(), strict=True))
    assert model.layer.bias.tolist() == [0, 1, 2, 3]


def test_a_parametrization_can_still_be_removed():
    model = Model()
    model.weight = nn.Parameter(torch.eye(2))
    roll(parametrizations.orthogonal(model))
    parametrize.remove_parametrizations(model, "weight")
    assert type(model) is type(roll(Model()))


@pytest.mark.slow
def test_torchscript_sees_the_original():
    assert_close(torchscript.script(roll(smoothed))(X), smoothed(X))
    model = roll(Base())
    assert_close(torchscript.script(model)(X[:3]), model(X[:3]))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (len, {}, "takes a Python function.*builtin_function"),
        (functools.partial(smoothed), {}, "got a partial"),
        (smoothed, {"strict": 1}, "strict must be"),
        (smoothed, {"checkpoint": "yes"}, "checkpoint must be an integer"),
    ],
)
def test_bad_arguments(target, options, message):
    with pytest.raises(TypeError, match=message):
        roll(target, **options)


SOURCE = "def total(x):\n    h = 0\n    for row in x:\n        h = h + row * 2\n    return h\n"


def test_without_source():
    scope = {}
    exec(SOURCE, scope)
    with pytest.warns(UserWarning, match="source is not available"):
        assert roll(scope["total"])(X).equal(scope["total"](X))
    with pytest.raises(RuntimeError, match="source is not available"):
        roll(scope["total"], strict=True)


def test_a_lambda_is_not_taken_in_silence():
    with pytest.warns(UserWarning, match="roll the function that it calls"):
        assert roll(lambda x: smoothed(x))(X).equal(smoothed(X))


@pytest.mark.parametrize("new", [SOURCE.replace("2", "3"), "\n" + SOURCE, "def"])
def test_a_file_that_has_changed_is_not_believed(new, tmp_path):
    (path := tmp_path / "changed.py").write_text(SOURCE)
    total = runpy.run_path(str(path))["total"]
    path.write_text(new)
    with pytest.warns(UserWarning, match="changed"):
        assert roll(total)(X).equal(total(X))


@pytest.mark.slow
def test_in_a_notebooks_cell(monkeypatch):
    name, scope = "<cell 3>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), scope)
    assert is_rolled(roll(scope["total"], strict=True))


@pytest.mark.slow
def test_the_log_has_a_line_for_each_loop(caplog):
    @roll
    def run(x):
        for scale in (1, 2):
            for row in x:
                x = x * scale if False else x
                scale = (scale + row).tanh()
        for _ in range(2):
            x = x + 1
        return scale

    with caplog.at_level(logging.INFO, "torch_tensorarray"):
        run(X), run(X)
    lines = [
        r.message.partition(":")[2] for r in caplog.records if r.message.startswith("The loop at")
    ]
    first = run.__code__.co_firstlineno
    assert lines == [
        f"{first + 3} is rolled",
        f"{first + 6} runs plain, because it has too few steps to gain",
    ]


def test_a_short_loop_does_not_import_dynamo(tmp_path):
    (path := tmp_path / "short.py").write_text(SOURCE)
    run_python(
        "import runpy, sys, torch, torch_tensorarray\n"
        f"torch_tensorarray.roll(runpy.run_path({str(path)!r})['total'])(torch.ones(3))\n"
        "assert 'torch._dynamo' not in sys.modules"
    )


@pytest.mark.slow
def test_a_loop_that_is_always_traced_again_is_given_up(traces):
    @roll
    def run(x):
        h = x[0, ::2]
        for row in x:
            h = (h + row[::2]).tanh()
        return h

    for size in range(4, 30):
        assert run(weights(100, size)).shape == ((size + 1) // 2,)
    assert len(traces) < 10


def test_a_loop_rolls_in_a_graph_though_its_first_variable_has_no_value_yet():
    def last(x):
        for row in x:
            average = row.mean()
        return average

    torch.compiler.reset()
    compiled = torch.compile(roll(last, strict=True), backend="eager", fullgraph=True, dynamic=True)
    assert_close(compiled(X.clone()), last(X))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(X[:9].clone()), last(X[:9]))
