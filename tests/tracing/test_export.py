"""torch.export and torch.jit.trace."""

import warnings

import pytest
import torch
import torchscript
from modes import assert_same, raises, run_python
from test_autograd import through_arrays, through_lists
from test_torchscript import History, reloaded
from torch import nn

from torch_tensorarray import TensorArray

pytestmark = pytest.mark.slow


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(strict):
    def export(module, arguments):
        torch.compiler.reset()
        program = torch.export.export(module, arguments, strict=strict)
        assert "tensorarray" not in program.graph_module.code
        return program.module()

    return export


def traced(module, arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        return reloaded(torchscript.trace(module, arguments))


@pytest.fixture(params=[exported(True), exported(False), traced], ids=["strict", "loose", "trace"])
def capture(request):
    return request.param


def test_int_indices(capture, device, contiguous):
    x = torch.randn(4, 2, device=device)
    module = capture(Wrapped(lambda x: through_arrays(x, contiguous)), (x,))
    assert_same(module, through_lists, torch.randn_like(x).requires_grad_())


def test_tensor_indices_stay_inputs_and_stay_checked(capture, contiguous):
    def permute(x, order):
        ta = TensorArray(size=x.shape[0], element_shape=x.shape[1:], contiguous=contiguous)
        return ta.write(order[0], x[0]).scatter(order[1:], x[1:]).stack()

    x = torch.randn(3, 2, requires_grad=True)
    module = capture(Wrapped(permute), (x, torch.tensor([0, 1, 2])))
    assert_same(module, lambda x, order: x[order.argsort()], x, torch.tensor([2, 0, 1]))
    for order, phrase in [([0, 1, 0], "already written"), ([0, 1, 3], "out of range")]:
        with raises(phrase):
            module(x, torch.tensor(order))


@pytest.mark.parametrize(
    "read",
    [
        lambda ta, order: ta.stack(),
        lambda ta, order: ta.concat(),
        lambda ta, order: ta.read(0) * ta[1] + ta[1:],
        lambda ta, order: ta.read(order[0]) + ta.gather(order[1:]),
        lambda ta, order: ta.to("cpu").stack() * ta.detach().stack(),
    ],
)
def test_a_trace_of_inputs_that_need_gradients(read, contiguous):
    weight, order = torch.randn(2, requires_grad=True), torch.tensor([2, 0, 1])

    def function(x, weight, order):
        ta = TensorArray(size=3, contiguous=contiguous).write(0, x[0]).scatter([1], x[1:2])
        return read(ta.write(2, x[2] * weight), order)

    arguments = torch.randn(3, 2, requires_grad=True), weight, order
    assert_same(traced(Wrapped(function), arguments), function, *arguments)


def test_an_array_from_outside_is_refused(capture):
    module = History()
    with raises("build a TensorArray inside the model"):
        capture(module, (torch.ones(2),))
    assert len(module.seen) == 0


def test_errors_while_tracing(capture):
    with raises("out of range"):
        capture(Wrapped(lambda x: TensorArray(size=1).write(1, x).stack()), (torch.ones(2),))
    with raises("cannot be in a graph"):
        capture(Wrapped(lambda x: TensorArray(size=1).grad().stack()), (torch.ones(2),))


def test_a_trace_refuses_another_size():
    copied = Wrapped(lambda x: TensorArray(size=x.shape[0]).write(0, x[0]).read(0))
    with raises("length mismatch"):
        traced(copied, (torch.ones(2, 3),))(torch.ones(4, 3))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_without_this_package(strict, tmp_path):
    def doubled(x):
        return TensorArray(size=2, element_shape=x.shape).write(1, 2 * x).concat()

    shapes = (({0: torch.export.Dim("batch", min=2)},),)
    program = torch.export.export(
        Wrapped(doubled), (torch.ones(2),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, tmp_path / "program.pt2")
    source = """
        import sys, torch
        module = torch.export.load(sys.argv[1]).module()
        print(module(torch.ones(3)).tolist(), "torch_tensorarray" in sys.modules)
    """
    assert "[0.0, 0.0, 0.0, 2.0, 2.0, 2.0] False" in run_python(source, tmp_path / "program.pt2")
