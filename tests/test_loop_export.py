"""Loops under torch.export, and in ONNX."""

import pytest
import torch
from modes import run_python
from torch import nn
from torch.testing import assert_close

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
    length = torch.export.Dim("length", min=2, max=1000)
    return torch.export.export(
        module, (torch.randn(5, 3),), dynamic_shapes=({0: length},), strict=strict
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("model", [Scanning, Halving, Recording])
def test_another_length(model, strict):
    module, x = model(), torch.randn(9, 3)
    program = export(module, strict)
    assert "tensorarray" not in program.graph_module.code
    assert_close(program.module()(x), module(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_example_of_no_steps_is_refused(strict):
    with pytest.raises(RuntimeError, match="at least one step"):
        torch.export.export(Scanning(), (torch.ones(0, 3),), strict=strict)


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
        with pytest.raises(RuntimeError, match="not implemented"):
            output.sum().backward()


@pytest.mark.parametrize("model", [Scanning, Halving])
def test_onnx(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, x = model().eval().requires_grad_(False), torch.randn(9, 3)
    torch.onnx.export(export(module, strict=False), f=tmp_path / "loop.onnx", verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "loop.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(output), module(x))
