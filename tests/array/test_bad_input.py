"""Bad input gets its error, and leaves the array as it was."""

import numpy as np
import pytest
import torch
import torchscript
from modes import raises
from torch import Tensor
from torch.testing import assert_close

from torch_tensorarray import TensorArray

HUGE = 2**63 - 1


def snapshot(ta):
    return [x.tolist() if isinstance(x, Tensor) else x for x in ta.__getstate__()]


# Slot 0 is written, slot 1 is cleared, slots 2 and 3 are empty. `x` is four good elements.
BAD_CALLS = [
    ("ta.write(2, x[0].double())", TypeError, "dtype mismatch"),
    ("ta.write(2, 1j)", TypeError, "dtype mismatch"),
    ("ta.write(2, x[0, :1])", ValueError, "shape mismatch"),
    ("ta.write(2, x[0].to('meta'))", ValueError, "device mismatch"),
    ("ta.write(2, x[0].to_sparse())", TypeError, "invalid argument"),
    ("ta.write(2, None)", TypeError, "invalid argument"),
    ("ta.write(2, 'text')", TypeError, "invalid argument"),
    ("ta.write(2, [[1], [2, 3]])", TypeError, "invalid argument"),
    ("ta.write(2, list(x[0]))", TypeError, "invalid argument"),
    ("ta.write(2.0, x[0])", TypeError, "invalid argument"),
    ("ta.write(True, x[0])", TypeError, "invalid argument"),
    ("ta.write(np.True_, x[0])", TypeError, "invalid argument"),
    ("ta.write(np.float32(2), x[0])", TypeError, "invalid argument"),
    ("ta.write(torch.tensor(2.0), x[0])", TypeError, "invalid argument"),
    ("ta.write(torch.tensor(True), x[0])", TypeError, "invalid argument"),
    ("ta.write(torch.tensor([2, 3]), x[0])", TypeError, "invalid argument"),
    ("ta.write(HUGE, x[0])", IndexError, "too large"),
    ("ta.write(2**26, x[0].double())", IndexError, "too large"),
    ("ta.write(2**80, x[0])", IndexError, "too large"),
    ("ta.write(-(2**80), x[0])", IndexError, "out of range"),
    ("ta.write(4, x[0])", IndexError, "out of range"),
    ("ta.write(0, x[0])", RuntimeError, "already written"),
    ("ta.write(1, x[0])", RuntimeError, "already read"),
    ("ta.read(HUGE)", IndexError, "too large"),
    ("ta.read(torch.tensor(2**63, dtype=torch.uint64))", IndexError, "too large"),
    ("ta.read(None)", TypeError, "invalid argument"),
    ("ta[-3]", IndexError, "out of range"),
    ("ta[-HUGE - 1]", IndexError, "out of range"),
    ("ta[0, 1]", TypeError, "invalid argument"),
    ("ta[::2]", ValueError, "invalid argument"),
    ("ta[0.5:]", TypeError, "invalid argument"),
    ("ta.__setitem__(slice(2, 4), x[:2])", TypeError, "invalid argument"),
    ("ta.gather([0, 2, 1])", RuntimeError, "cleared"),
    ("ta.gather([0, 2, 0])", RuntimeError, "cleared"),
    ("ta.gather([0, 4])", IndexError, "out of range"),
    ("ta.gather([4, HUGE])", IndexError, "too large"),
    ("ta.gather(range(HUGE))", IndexError, "too large"),
    ("ta.gather([0, 1.0])", TypeError, "invalid argument"),
    ("ta.gather(np.array([True]))", TypeError, "invalid argument"),
    ("ta.gather(torch.zeros(1, 1, dtype=torch.long))", TypeError, "invalid argument"),
    ("ta.gather(0)", TypeError, "invalid argument"),
    ("ta.gather('0')", TypeError, "invalid argument"),
    ("ta.scatter([2, 3, 0], x[:3])", RuntimeError, "already written"),
    ("ta.scatter([2, 3, 2], x[:3])", RuntimeError, "already written"),
    ("ta.scatter([2, -1], x[:2])", IndexError, "out of range"),
    ("ta.scatter([2], x[:2])", ValueError, "length mismatch"),
    ("ta.unstack(x, 2)", IndexError, "out of range"),
    ("ta.unstack(x, 0.0)", TypeError, "invalid argument"),
    ("ta.unstack(x[:1].expand(2**40, 2))", ValueError, "too large"),
    ("ta.split(x, [5, -1, 0, 0])", ValueError, "invalid argument"),
    ("ta.split(x, [HUGE, HUGE, 3, 3])", ValueError, "length mismatch"),
    ("ta.stack()", RuntimeError, "cleared"),
    ("ta.concat()", RuntimeError, "cleared"),
    ("ta.grad(3)", TypeError, "invalid argument"),
    ("ta.grad_with_shape('a', [-2])", ValueError, "invalid argument"),
    ("ta.grad_with_shape('a', [HUGE])", ValueError, "too large"),
    ("ta.to('nowhere')", ValueError, "invalid argument"),
]


@pytest.mark.parametrize(("call", "kind", "phrase"), BAD_CALLS, ids=[c[0] for c in BAD_CALLS])
def test_a_bad_call_changes_nothing(call, kind, phrase, device, contiguous):
    x = torch.randn(4, 2, device=device)
    ta = TensorArray(size=4, element_shape=[2], name="mine", contiguous=contiguous).unstack(x[:2])
    ta.read(1)
    before = snapshot(ta)
    with raises(f"'mine'.*{phrase}", kind):
        eval(call, {"ta": ta, "x": x, "torch": torch, "np": np, "HUGE": HUGE})
    assert snapshot(ta) == before


@pytest.mark.parametrize(
    ("options", "kind", "phrase"),
    [
        ({"size": -1}, ValueError, "invalid argument"),
        ({"size": 1.0}, TypeError, "invalid argument"),
        ({"size": HUGE}, ValueError, "too large"),
        ({"size": 2**26 + 1}, ValueError, "too large"),
        ({"dtype": "float32"}, TypeError, "invalid argument"),
        ({"dtype": torch.qint8}, TypeError, "invalid argument"),
        ({"element_shape": [-2]}, ValueError, "invalid argument"),
        ({"element_shape": 3}, TypeError, "invalid argument"),
        ({"element_shape": [2**40, 2**40]}, ValueError, "too large"),
        ({"name": None}, TypeError, "invalid argument"),
        ({"device": "nowhere"}, ValueError, "invalid argument"),
    ],
    ids=str,
)
def test_bad_options(options, kind, phrase):
    with raises(phrase, kind):
        TensorArray(**options)


def test_a_failed_first_write_fixes_nothing(contiguous):
    ta = TensorArray(dynamic_size=True, identical_element_shapes=True, contiguous=contiguous)
    with raises("shape mismatch"):
        ta.split(torch.ones(3, dtype=torch.int8), [1, 2])
    assert (ta.dtype, ta.device, ta.element_shape, ta.size()) == (None, None, None, 0)


def test_a_failed_stack_clears_nothing():
    ta = TensorArray(size=2).write(0, torch.ones(1)).write(1, torch.ones(2))
    with raises("shape mismatch"):
        ta.stack()
    assert_close(ta.concat(), torch.ones(3))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.int64, 1.0), (torch.uint8, np.array([256])), (torch.bool, 1)]
)
def test_python_values_are_never_narrowed(dtype, value):
    with raises("dtype mismatch"):
        TensorArray(dtype, 1).write(0, value)


@pytest.mark.parametrize(
    "call",
    "len(ta) ta[0] ta[:] list(ta) ta.append(1) ta.identity() ta.retain_grad() ta.to('cpu') "
    "ta.detach() ta.to_jagged()".split(),
)
def test_additions_after_close(call, contiguous):
    ta = TensorArray(size=2, contiguous=contiguous).write(0, 1)
    ta.close()
    with raises("closed", RuntimeError):
        eval(call, {"ta": ta})


def test_bad_indices_in_each_mode(mode):
    def by_float(x: Tensor):
        return TensorArray(size=2).write(1.0, x).read(1)

    def by_bool(x: Tensor):
        return TensorArray(size=2).scatter([True], x).read(1)

    def by_float_tensor(x: Tensor):
        return TensorArray(size=2).write(x, x).read(1)

    def too_far(x: Tensor):
        return TensorArray(dynamic_size=True).write(9223372036854775807, x).read(1)

    for function in (by_float, by_bool, by_float_tensor):
        with raises("invalid argument"):
            mode(function)(torch.ones(1))
    with raises("too large"):
        mode(too_far)(torch.ones(1))


def test_a_fake_tensor_is_refused():
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2))
    with raises("fake tensor"):
        TensorArray(size=1).write(0, fake)


def test_an_array_that_was_never_initialized():
    with raises("invalid state"):
        type(TensorArray()._core)().size()
    with raises("invalid argument"):
        TensorArray.from_handle(torchscript.script(torch.nn.ReLU())._c)
