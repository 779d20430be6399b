"""One class on both sides of TorchScript's boundary, and the operators."""

import io
import os

import numpy as np
import pytest
import torch
import torchscript
from modes import assert_same, raises, run_python
from torch import Tensor, nn
from torch.testing import assert_close

from torch_tensorarray import TensorArray, library_path

ops = torch.ops.tensorarray


class History(nn.Module):
    def __init__(self, contiguous=False):
        super().__init__()
        self.seen = TensorArray(dynamic_size=True, name="seen", contiguous=contiguous)

    def forward(self, x: Tensor) -> Tensor:
        return self.seen.append(x * 2).slice(0, len(self.seen))

    @torch.jit.export
    def merged(self, other: TensorArray) -> TensorArray:
        for i in range(len(self.seen)):
            other.append(self.seen[i])
        return other


def reloaded(module):
    buffer = io.BytesIO()
    torchscript.save(module, buffer)
    return torchscript.load(io.BytesIO(buffer.getvalue()))


def test_arrays_cross_in_containers():
    @torchscript.script
    def pick(arrays: list[TensorArray], extra: TensorArray | None) -> dict[str, TensorArray]:
        assert extra is not None
        extra.write(0, arrays[1].read(0))
        return {"extra": extra, "new": TensorArray(size=7)}

    first, second, extra = (TensorArray(size=1) for _ in range(3))
    picked = pick([first, second.write(0, 5)], extra)
    assert type(picked["new"]) is TensorArray and picked["new"].size() == 7
    assert extra[0] == picked["extra"].read(0) == 5
    with raises("cleared"):
        extra.read(0)


@pytest.mark.parametrize("prepare", [lambda m: m, reloaded, torchscript.freeze])
def test_module_attribute(prepare, device, contiguous):
    module = prepare(torchscript.script(History(contiguous).eval()))
    x = torch.randn(5, 2, device=device, requires_grad=True)
    for t in range(4):  # Past the runs after which TorchScript optimizes.
        assert_close(module(x[t]), 2 * x[: t + 1])
    assert_same(lambda x: module(x[4]), lambda x: 2 * x, x)


def test_a_loaded_model_takes_and_returns_arrays(contiguous):
    module = torchscript.script(History(contiguous))
    module(torch.ones(2))
    mine = TensorArray(dynamic_size=True)
    merged = reloaded(module).merged(mine)
    assert type(merged) is TensorArray
    assert merged[:].tolist() == mine[:].tolist() == [[2, 2]]


def test_handle_shares_the_state():
    ta = TensorArray(size=2)
    ta.handle.write(0, torch.ones(2))
    TensorArray.from_handle(ta.handle).write(1, torch.zeros(2))
    assert ta.stack().tolist() == [[1, 1], [0, 0]]
    assert TensorArray.from_handle(torch.classes.tensorarray.TensorArray()).size() == 0


def test_operators_keep_their_order_when_flow_is_ignored():
    @torchscript.script
    def careless(x: Tensor) -> Tensor:
        handle, flow = torch.ops.tensorarray.create(1, x.dtype, True)
        for i in range(3):
            torch.ops.tensorarray.write(
                handle, torch.ops.tensorarray.size(handle, flow), x[i], flow
            )
        return torch.ops.tensorarray.gather(handle, [1, 2, 3], flow)

    for _ in range(4):
        assert_same(careless, lambda x: x, torch.randn(3, 2, requires_grad=True))


def test_operators_take_ints_and_tensors():
    x = torch.randn(4, 2)
    handle, flow = ops.create(torch.tensor(2), torch.float32, clear_after_read=False)
    assert flow.shape == () and flow.dtype == torch.float32
    flow = ops.split(handle, x, torch.tensor([1, 3]), flow)
    assert_close(ops.read(handle, torch.tensor([1]), flow, torch.float32), x[1:])
    for indices in ([0], (0,), range(1), np.array([0]), torch.tensor([0])):
        assert_close(ops.gather(handle, indices, flow), x[None, :1])
    with raises("dtype mismatch"):
        ops.read(handle, 0, flow, torch.int32)
    for index in (0.0, True):
        with raises("invalid argument"):
            ops.read(handle, index, flow)
        with raises("invalid argument"):
            ops.gather(handle, [index], flow)
    with raises("invalid argument: flow"):
        ops.size(handle, x)


@pytest.mark.slow
def test_the_library_alone_runs_a_saved_model(tmp_path):
    torchscript.script(History()).save(tmp_path / "model.pt")
    source = """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        model = torch.jit._serialization.load(sys.argv[2])
        print(model(torch.ones(1)).tolist(), "torch_tensorarray" in sys.modules)
    """
    assert "[[2.0]] False" in run_python(source, library_path(), tmp_path / "model.pt")


@pytest.mark.slow
@pytest.mark.parametrize("jit", ["0", "1"])
def test_import_is_quiet_and_works_without_torchscript(jit):
    source = """
        import copy, torch, warnings
        warnings.simplefilter("error")
        from torch_tensorarray import TensorArray
        print(copy.deepcopy(TensorArray(size=1).write(0, 3)).stack().tolist())
    """
    assert run_python(source, env={**os.environ, "PYTORCH_JIT": jit}) == "[3]\n"


def test_the_optimizer_keeps_the_order_of_calls_on_one_state():
    def through_an_alias(x: Tensor) -> Tensor:
        ta = TensorArray(size=x.size(0) + 1).write(0, x[0])
        alias = TensorArray.from_handle(ta.handle)
        for t in range(x.size(0)):
            ta.write(t + 1, (alias.read(t) * x[t] + 1).tanh())
        return ta.read(x.size(0))

    def through_gradient_arrays(x: Tensor) -> Tensor:
        ta = TensorArray(size=x.size(0) + 1)
        first, second = ta.grad().write(0, x[0]), ta.grad()
        for t in range(x.size(0)):
            first.write(t + 1, (second.read(t) * x[t] + 1).tanh())
        return first.read(x.size(0))

    x = torch.randn(20, 2, requires_grad=True)
    for function in (through_an_alias, through_gradient_arrays):
        for _ in range(4):
            assert_same(torchscript.script(function), function, x)


def test_the_optimizer_keeps_a_call_whose_only_effect_is_its_error():
    @torchscript.script
    def unused(x: Tensor, index: int) -> Tensor:
        TensorArray(size=1).write(index, x)
        return x

    for _ in range(4):
        unused(torch.ones(1), 0)
    with raises("out of range"):
        unused(torch.ones(1), 1)
