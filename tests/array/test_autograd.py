"""Derivatives through the default storage, and gradient arrays."""

import gc
import warnings
import weakref

import pytest
import torch
import torchscript
from modes import assert_same, compiled, raises
from torch import Tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_tensorarray import TensorArray


def through_arrays(x: Tensor, contiguous: bool = False) -> Tensor:
    inputs = TensorArray(size=4, contiguous=contiguous).unstack(x)
    states = TensorArray(size=4, clear_after_read=False, contiguous=contiguous)
    states.write(0, inputs.read(0).sin())
    for t in range(1, 4):
        states.write(t, (inputs.read(t) * states[t - 1]).tanh())
    pieces = TensorArray(size=2, contiguous=contiguous).split(states.stack(), [2, 2])
    return pieces.concat() * states.gather([3, 1, 1, 0]) + states.stack(1).t()


def through_lists(x, *_):
    states = [x[0].sin()]
    for t in range(1, 4):
        states.append((x[t] * states[-1]).tanh())
    stacked = torch.stack(states)
    return stacked * stacked[[3, 1, 1, 0]] + stacked


@pytest.fixture
def x(device):
    return torch.randn(4, 2, dtype=torch.float64, device=device, requires_grad=True)


def test_gradcheck(mode, x, contiguous):
    assert torch.autograd.gradcheck(mode(through_arrays), (x, contiguous))


def test_complex_gradients(x, contiguous):
    assert_same(through_arrays, through_lists, x * (0.5 + 0.3j), contiguous)


def test_forward_mode_and_batched_gradients(x):
    assert torch.autograd.gradcheck(
        through_arrays, x, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(through_arrays, x, check_fwd_over_rev=True)


def test_double_backward_in_torchscript(x):
    assert torch.autograd.gradgradcheck(torchscript.script(through_arrays), x)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        torch.func.functionalize,
        lambda f: lambda x: torch.vmap(f)(torch.stack([x, 2 * x])),
    ],
)
def test_torch_func(transform, x):
    assert_close(transform(through_arrays)(x.detach()), transform(through_lists)(x.detach()))


def test_tensor_indices_under_torch_func(x):
    def picked(x):
        return TensorArray(size=4).unstack(x).gather(torch.arange(1, 3).int()).sum()

    assert_close(torch.func.grad(picked)(x), torch.func.grad(lambda x: x[1:3].sum())(x))


def test_repeated_backward(x, contiguous):
    loss = through_arrays(x, contiguous).sum()
    (wanted,) = torch.autograd.grad(through_lists(x).sum(), x)
    for passes in (1, 2, 3):
        loss.backward(retain_graph=True)
        assert_close(x.grad, passes * wanted)


def test_backward_reaches_only_the_slots_that_were_read(device, contiguous):
    a, b = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    ta = TensorArray(size=2, contiguous=contiguous).write(0, a.exp()).write(1, b.sqrt())
    ta.read(0).sum().backward()
    assert a.grad.tolist() == [1, 1] and b.grad is None
    ta.read(1).sum().backward()  # The first pass must not have freed this slot's graph.
    assert a.grad.tolist() == [1, 1] and b.grad.isinf().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(x, contiguous, reentrant):
    checkpoint(through_arrays, x, contiguous, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(through_lists(x).sum(), x)[0])


class ElementCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not function.is_view:
            self.count += result.numel()
        return result


def test_backward_is_linear_in_the_number_of_steps(mode, contiguous):
    def recurrence(x: Tensor, contiguous: bool):
        inputs = TensorArray(size=x.size(0), contiguous=contiguous).unstack(x)
        states = TensorArray(dynamic_size=True, contiguous=contiguous).append(inputs.read(0))
        for t in range(1, x.size(0)):
            states.append((inputs.read(t) + states[-1]).tanh())
        return states.stack().sum()

    def backward_work(steps):
        loss = mode(recurrence)(torch.randn(steps, 8, requires_grad=True), contiguous)
        with ElementCounter() as counter:
            loss.backward()
        return counter.count

    assert 0 < backward_work(40) <= 11 * backward_work(4) * 1.3


@pytest.mark.parametrize("key", [1, 3, slice(1, 3)])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2)])
def test_a_sparse_gradient_reaches_the_slots_that_were_read(key, shape, device, contiguous):
    values = [torch.ones(shape, device=device, requires_grad=True) for _ in range(4)]
    ta = TensorArray(size=4, contiguous=contiguous)
    for value in values:
        ta.append(value)
    wanted = torch.zeros(4, *shape, device=device)
    wanted[key] = torch.rand_like(wanted[key]) + 1
    got = torch.autograd.grad(ta[key], values, wanted[key].to_sparse(), materialize_grads=True)
    assert_close(torch.stack([gradient.to_dense() for gradient in got]), wanted)


def test_a_value_may_outlive_its_transforms(device, contiguous):
    kept = []

    def keeping(x):
        kept.append(2 * x)
        return x.square().sum()

    x = torch.ones(1, device=device, requires_grad=True)
    torch.func.grad(lambda x: torch.func.grad(keeping)(x).sum())(x)
    ta = TensorArray(size=2, contiguous=contiguous).write(0, kept[0]).scatter([1], kept[0][None])
    assert ta[:].tolist() == [[2], [2]]
    assert torch.autograd.grad(ta[:].sum(), x)[0] == 4


def test_no_reference_cycles(contiguous):
    gc.collect()
    gc.disable()
    try:
        x = torch.randn(2, requires_grad=True)
        alive = weakref.ref(x)
        ta = TensorArray(size=2, clear_after_read=False, contiguous=contiguous)
        ta.retain_grad()
        ta.write(0, x * 2).write(1, ta.read(0).sin())
        torch.autograd.grad(ta.stack().square().sum(), x, create_graph=not contiguous)
        ta.grad().write(0, ta.read(1))
        del x, ta
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("release", [TensorArray.close, TensorArray.stack, lambda ta: ta.read(0)])
def test_close_and_clearing_drop_the_element(release):
    value = torch.ones(2)
    alive = weakref.ref(value)
    ta = TensorArray(size=1).write(0, value)
    del value
    release(ta)
    assert alive() is None


def test_retain_grad_gives_the_gradient_of_reads_alone(mode, device, contiguous):
    def loss_and_array(x: Tensor, contiguous: bool):
        ta = TensorArray(dynamic_size=True, contiguous=contiguous)
        ta.retain_grad()
        h = x
        for _ in range(4):
            h = h * 2
            ta.append(h)
        return ta.slice(0, 2).sum() + 10 * ta[1].sum() + 100 * ta.gather([2]).sum() + h.sum(), ta

    function = (
        compiled(loss_and_array, fullgraph=False) if mode is compiled else mode(loss_and_array)
    )
    loss, ta = function(torch.ones(2, device=device, requires_grad=True), contiguous)
    wanted = torch.tensor([[1.0, 1], [11, 11], [100, 100], [0, 0]], device=device)
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert_close(ta.grad().stack(), 2 * wanted)
    loss.backward()
    assert_close(ta.grad().stack(), wanted)


def test_retained_gradients_of_ragged_elements(device):
    x = torch.randn(3, 2, device=device, requires_grad=True)
    ta = TensorArray(size=2)
    ta.retain_grad()
    gradients = ta.grad()
    joined = ta.split(x, [1, 2]).concat()
    ta.close()
    joined.backward(x)
    assert_close(list(gradients), [x[:1], x[1:]])


def test_retained_gradient_survives_an_edit_of_the_read(contiguous):
    ta = TensorArray(size=1, contiguous=contiguous).write(0, torch.ones(2, requires_grad=True) * 1)
    ta.retain_grad()
    ta.read(0).mul_(3).sum().backward()
    assert ta.grad().read(0).tolist() == [3, 3]


@pytest.mark.parametrize(
    "read",
    [
        lambda ta: ta.read(0),
        lambda ta: ta.read(torch.tensor(0, device=ta.device)),
        lambda ta: ta[:],
        lambda ta: ta.stack(1),
        lambda ta: ta.concat(),
        lambda ta: ta.gather([0]),
    ],
)
@pytest.mark.parametrize("stops_at_the_read", [False, True])
def test_a_retained_gradient_follows_the_reads_hooks(read, stops_at_the_read, device, contiguous):
    x = torch.ones(2, device=device, requires_grad=True)
    ta = TensorArray(size=1, contiguous=contiguous).write(0, x)
    ta.retain_grad()
    result = read(ta)
    result.retain_grad()
    result.register_hook(lambda gradient: -2 * gradient)
    (wanted,) = torch.autograd.grad(result.sum(), result if stops_at_the_read else x)
    for got in (ta.grad().read(0), result.grad, wanted):
        assert got.flatten().tolist() == [-2, -2]


def test_a_hook_survives_an_edit_of_the_read(device, contiguous):
    x = torch.ones(2, device=device, requires_grad=True)
    for index in (0, torch.tensor(0, device=device)):
        result = TensorArray(size=1, contiguous=contiguous).write(index, x * 1).read(index)
        result.register_hook(lambda gradient: -2 * gradient)
        assert torch.autograd.grad(result.mul_(3).sum(), x)[0].tolist() == [-6, -6]


def test_another_source_redirects_later_passes():
    ta = TensorArray(size=1).write(0, torch.ones(2, requires_grad=True))
    ta.retain_grad("first")
    loss = ta.read(0).sum()
    loss.backward(retain_graph=True)
    ta.retain_grad("second")
    (5 * loss).backward()
    assert [ta.grad(source).read(0).tolist() for source in ("first", "second")] == [[1, 1], [5, 5]]


def test_backward_survives_a_closed_gradient_array():
    x = torch.ones(2, requires_grad=True)
    ta = TensorArray(size=2)
    ta.retain_grad()
    ta.grad().close()
    ta.write(0, x).read(0).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_grad_warns_only_if_no_read_was_retained():
    ta = TensorArray(size=1).write(0, torch.ones(2, requires_grad=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ta.grad()
    ta[0]
    with pytest.warns(UserWarning, match="retain_grad"):
        ta.grad()
    ta.retain_grad()
    ta[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ta.grad()


def test_what_gradient_arrays_refuse():
    ta = TensorArray(torch.bool, 1)
    with raises("invalid argument"):
        ta.grad().grad()
    with raises("booleans"):
        ta.grad().scatter([0, 0], [True, True])
    ta.grad_with_shape("wide", [2])
    with raises("shape mismatch"):
        ta.retain_grad("wide")
