"""A loop whose generated code fails to build runs through ATen, and says so once."""

import functools
from unittest import mock

import emulated_gpu
import pytest
import torch
from loop_helpers import assert_like_plain, left_to_aten, rnn, rolled, tree, tree_arguments
from operator_cases import cases_for, check_cases

from torch_tensorarray import TensorArray, scan, while_loop
from torch_tensorarray._native import binding, nvrtc
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.targets import cpu, cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*a rolled loop runs through ATen")


def fail(*_):
    raise RuntimeError("out of order")


def after(count, function):
    """It works that often, and then fails."""
    supply = iter([function] * count)
    return lambda *arguments: next(supply, fail)(*arguments)


def leaf(*shape):
    return (0.5 * torch.randn(shape)).requires_grad_()


@pytest.fixture(autouse=True)
def no_plan_is_kept():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setattr(cpu.Cpu, "compile", fail)


def assert_one_warning(roll=rolled):
    with pytest.warns(UserWarning, match="ATen.*out of order") as seen:
        assert_like_plain(roll, rnn, leaf(3, 2, 40), 0.2 * leaf(40, 40))
    assert sum("out of order" in str(warning.message) for warning in seen) == 1


@pytest.mark.parametrize("working", [0, 1])
@pytest.mark.parametrize("stage", [(nvrtc, "compile_source"), (binding, "load_kernels")])
def test_a_gpu_fails_at_the_trial_or_after_it(stage, working, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "find_gpu", lambda device: emulated_gpu.H100)
    monkeypatch.setattr(nvrtc, "version", lambda: (0,))
    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: nvrtc.Compiled(b"", ""))
    monkeypatch.setattr(binding, "load_kernels", lambda *_: [mock.Mock(largest_cluster=lambda: 8)])
    monkeypatch.setattr(cuda, "check_against_aten", lambda *_: None)
    monkeypatch.setattr(*stage, after(working, getattr(*stage)))
    monkeypatch.setitem(targets.FINDERS, "cpu", functools.cache(cuda.find.__wrapped__))
    assert_one_warning()


def test_forward_fails(roll, broken):
    assert_one_warning(roll)


def test_only_backward_fails(monkeypatch):
    monkeypatch.setattr(cpu.Cpu, "compile", after(1, cpu.Cpu.compile))
    assert_one_warning()


def test_an_inner_loop_goes_through_aten_with_the_outer_one(broken):
    def nested(x, w, compile):
        return scan(lambda h, row: (rnn(x + row, w, compile)[0] + h, h), x[0], x, compile=compile)

    assert_like_plain(rolled, nested, leaf(3, 2, 4), leaf(4, 4))


def test_a_backward_that_cannot_run_its_loop_again_names_the_cause(monkeypatch):
    monkeypatch.setattr(cpu.Cpu, "compile", after(1, cpu.Cpu.compile))
    result = tree(*tree_arguments(leaf, 4), True)[0]
    with pytest.raises(RuntimeError, match=r"could not be compiled.*out of order"):
        result.sum().backward()


@pytest.mark.rotated(24)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
def test_each_operator(dtype, broken, programs):
    assert "add" in check_cases(cases_for(dtype), dtype, torch.device("cpu"), programs)


def test_linear_algebra_and_indices(broken, programs):
    def loop(x, compile):
        def step(a, x):
            factor = torch.linalg.cholesky(a @ a.T + torch.eye(3))
            rows = torch.linalg.solve(factor, x).flip(0)[x[0].argmax() // 2]
            return (factor * rows).softmax(1), factor.amax(0)

        return scan(step, x[0], x, compile=compile)

    assert_like_plain(rolled, loop, leaf(2, 3, 3).double())
    assert {"_softmax", "linalg_cholesky_ex"} <= left_to_aten(programs)


def test_arrays_and_slices(broken, programs):
    def averages(x, compile):
        def body(ta):
            return ta.append((ta[:].amax(0) + ta[1:].sum(0) * x[len(ta)]).sin())

        start = TensorArray(dynamic_size=True, element_shape=[2]).append(x[0])
        return while_loop(lambda ta: len(ta) < 4, body, start, compile=compile)

    assert_like_plain(rolled, averages, leaf(4, 2))
    assert_like_plain(rolled, tree, *tree_arguments(leaf, 4))
    assert "sin" in left_to_aten(programs)


def test_a_failed_check_raises_atens_own_error(broken):
    with pytest.raises(IndexError, match="index 3 is out of bounds for dimension 0 with size 3"):
        scan(lambda h, i: (h, h[i]), torch.eye(3), torch.tensor([[0], [3]]), compile=True)
