"""The additions to TensorFlow's operations, in each mode and storage."""

import re

import numpy as np
import pytest
import torch
from modes import assert_same, raises
from torch import Tensor
from torch.testing import assert_close

from torch_tensorarray import TensorArray

# Not the quantized ones, nor the placeholders such as uint3, which torch cannot even copy.
DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not re.search(r"\.q|int[1-7]$", str(dtype))
    },
    key=str,
)


def filled(x: Tensor, contiguous: bool) -> TensorArray:
    return TensorArray(size=x.size(0) + 2, contiguous=contiguous).unstack(x)


def test_append_and_index_like_a_list(mode, device, contiguous):
    def with_array(x: Tensor, contiguous: bool):
        ta = TensorArray(dynamic_size=True, contiguous=contiguous).append(x[0])
        for t in range(1, x.size(0)):
            ta[t] = (ta[-1] * x[t]).sin() + ta[0]
        return ta.stack() * len(ta)

    def with_list(x, _):
        items = [x[0]]
        for t in range(1, len(x)):
            items.append((items[-1] * x[t]).sin() + items[0])
        return torch.stack(items) * len(items)

    x = torch.randn(4, 3, device=device, requires_grad=True)
    assert_same(mode(with_array), with_list, x, contiguous)


def test_a_false_mask_writes_nothing_and_checks_no_index(mode, device, contiguous):
    def with_array(x: Tensor, masks: Tensor, contiguous: bool):
        ta = TensorArray(size=4, identical_element_shapes=True, contiguous=contiguous)
        ta.write(99, x[0], False).append(x[1] * x[0], mask=True).write(0, x[2], masks[0])
        ta.append(x[2].sin(), masks[1:2]).append(x[3], masks[2]).write(-1, x[3], masks[0])
        return ta.write(masks.sum() + 2, x[3], masks[1]).stack()

    def with_list(x, *_):
        return torch.stack([x[1] * x[0], x[2].sin(), x[0] * 0, x[3]])

    x = torch.randn(4, 3, device=device, requires_grad=True)
    masks = torch.tensor([False, True, False], device=device)
    assert_same(mode(with_array), with_list, x, masks, contiguous)


@pytest.mark.parametrize("mask", [torch.tensor(1), torch.tensor([True, True])])
def test_a_mask_is_one_bool(mode, mask):
    def append(mask: Tensor):
        return TensorArray(size=1).append(torch.ones(2), mask).stack()

    with raises("invalid argument: mask"):
        mode(append)(mask)


def test_a_masked_write_checks_its_value_and_takes_numpys_bools():
    ta = TensorArray(dynamic_size=True).append([1], np.False_).append([2], np.True_)
    with raises("dtype mismatch"):
        ta.append(torch.ones(1), False)
    with raises("invalid argument: mask"):
        ta.append([3], 1)
    assert ta.stack().tolist() == [[2]]


@pytest.mark.parametrize("bounds", [(0, 4), (1, 3), (-3, -1), (-9, 9), (2, 2**63 - 1)])
def test_slices_clamp_and_do_not_clear(mode, device, contiguous, bounds):
    def twice(x: Tensor, start: int, stop: int, contiguous: bool):
        ta = TensorArray(size=6, identical_element_shapes=True, contiguous=contiguous).unstack(x)
        return ta.slice(start, stop) + ta.slice(start, stop)

    x = torch.randn(4, 3, device=device, requires_grad=True)
    assert_same(mode(twice), lambda x, a, b, _: 2 * x[a:b], x, *bounds, contiguous)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_stack_and_unstack_along_a_dimension(mode, device, contiguous, dim):
    def doubled(x: Tensor, dim: int, contiguous: bool):
        inputs = TensorArray(size=x.size(dim), contiguous=contiguous).unstack(x, dim)
        outputs = TensorArray(size=inputs.size(), contiguous=contiguous)
        for t in range(inputs.size()):
            outputs.write(t, inputs.read(t) * 2)
        return outputs.stack(dim)

    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    assert_same(mode(doubled), lambda x, *_: x * 2, x, dim, contiguous)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32, torch.uint8])
def test_tensor_indices(mode, device, contiguous, index_dtype):
    def permute(x: Tensor, order: Tensor, contiguous: bool):
        ta = TensorArray(size=4, clear_after_read=False, contiguous=contiguous)
        ta.write(order[0], x[0]).write(order[1:2], x[1]).scatter(order[2:], x[2:])
        return ta.stack() * ta.read(order[1]) + ta.gather(order) + ta[order[3]]

    def reference(x, order, _):
        return x[order.argsort()] * x[1] + x + x[3]

    x = torch.randn(4, 3, device=device, requires_grad=True)
    order = torch.tensor([2, 0, 3, 1], dtype=index_dtype, device=device)
    assert_same(mode(permute), reference, x, order, contiguous)


def test_a_negative_tensor_index_counts_back(mode, device, contiguous):
    def last(x: Tensor, index: Tensor, contiguous: bool):
        return filled(x, contiguous)[index]

    x = torch.randn(4, 3, device=device, requires_grad=True)
    assert_same(mode(last), lambda x, *_: x[-2], x, torch.tensor(-2, device=device), contiguous)


def test_overwrite_replaces_written_and_read_slots(mode, device):
    def replace(x: Tensor):
        ta = TensorArray(size=2, overwrite=True).write(0, x[0]).write(0, x[1])
        first = ta.read(0)
        return ta.scatter([0, 1, 1], x[2:]).stack() * first

    x = torch.randn(5, 3, device=device, requires_grad=True)
    assert_same(mode(replace), lambda x: x[[2, 4]] * x[1], x)


def test_detach_and_to_make_new_arrays(mode, device, contiguous):
    def copies(x: Tensor, contiguous: bool):
        ta = filled(x, contiguous)
        moved, detached = ta.to(torch.device("cpu")), ta.detach()
        moved.append(x[0].cpu())
        ta.close()
        return moved.slice(0, 9) * detached[1].cpu()

    x = torch.randn(3, 2, device=device, requires_grad=True)
    reference = lambda x, _: (x[[0, 1, 2, 0]] * x[1].detach()).cpu()  # noqa: E731
    assert_same(mode(copies), reference, x, contiguous)


def test_with_closes_and_reads_stay_valid(mode, device, contiguous):
    def scoped(x: Tensor, contiguous: bool):
        with filled(x, contiguous) as ta:
            kept = ta.identity().read(1)
        return kept * 2 if ta.closed else kept

    x = torch.randn(3, 2, device=device, requires_grad=True)
    assert_same(mode(scoped), lambda x, _: x[1] * 2, x, contiguous)


def test_properties(mode, device):
    def describe(x: Tensor):
        ta = TensorArray(size=2, element_shape=[-1, 2], identical_element_shapes=True, name="h")
        before = ta.dtype is None and ta.device is None
        ta.write(1, x)
        return before, ta.device, ta.element_shape, ta.name, ta.closed, len(ta)

    assert mode(describe)(torch.ones(3, 2, device=device)) == (True, device, [3, 2], "h", False, 2)


def test_repr():
    ta = TensorArray(torch.float64, 2, True, element_shape=(None, 3), name="h", device="cpu")
    assert repr(ta) == (
        "TensorArray(name='h', size=2, dtype=torch.float64, element_shape=[-1, 3], "
        "device='cpu', dynamic_size=True)"
    )
    assert ta.dtype is torch.float64
    ta.close()
    assert repr(ta) == "TensorArray(name='h', closed)"


def test_an_empty_slice_has_the_element_shape(contiguous):
    ta = TensorArray(size=2, identical_element_shapes=True, contiguous=contiguous)
    assert ta.unstack(torch.ones(2, 3))[2:1].shape == (0, 3)


def test_python_slices_and_iteration(device, contiguous):
    x = torch.randn(4, 2, device=device)
    ta = filled(x, contiguous)
    assert_close([ta[:], ta[1:], ta[:-1], ta[np.int8(1) : 2**80]], [x, x[1:], x[:-1], x[1:]])
    assert_close(list(ta), list(x))
    assert_close(ta.read(0), x[0])
    for read_again in (lambda: ta[0], lambda: ta[:], lambda: list(ta)):
        with raises("cleared"):
            read_again()


def test_reads_that_do_not_clear_still_seal(device, contiguous):
    ta = TensorArray(size=3, element_shape=[2], device=device, contiguous=contiguous)
    ta[2] = torch.ones(2, device=device)
    assert ta[0].count_nonzero() == 0 and ta[1:].count_nonzero() == 2
    for index in (0, 1):
        with raises("already read"):
            ta[index] = torch.ones(2, device=device)


def test_to_jagged(device):
    x = torch.randn(5, 2, device=device, requires_grad=True)
    ta = TensorArray(size=4).write(0, x[:2]).write(1, x[:0]).write(2, x[2:])
    jagged = ta.to_jagged()
    assert jagged.layout == torch.jagged
    assert_close(jagged.unbind(), (x[:2], x[:0], x[2:]))
    assert jagged.to_padded_tensor(0.0).shape == (3, 3, 2)
    assert_same(lambda _: ta.to_jagged().sin().values(), torch.sin, x)


@pytest.mark.parametrize(
    "indices",
    [[2, 0], (2, 0), range(2, -1, -2), np.array([2, 0], np.uint8), [np.int32(2), torch.tensor(0)]],
)
def test_kinds_of_index_list(indices):
    x = torch.randn(2, 3)
    assert_close(TensorArray(size=np.int64(3)).scatter(indices, x).gather(indices), x)


@pytest.mark.parametrize(
    ("dtype", "value", "wanted"),
    [
        (None, 1.5, torch.tensor(1.5)),
        (None, [1, 2], torch.tensor([1, 2])),
        (None, np.arange(3.0)[::-1], torch.tensor([2.0, 1.0, 0.0], dtype=torch.float64)),
        (torch.float64, 0.1, torch.tensor(0.1, dtype=torch.float64)),
        (torch.bfloat16, [[1], [2]], torch.tensor([[1], [2]], dtype=torch.bfloat16)),
        (torch.uint8, np.int64(255), torch.tensor(255, dtype=torch.uint8)),
        (torch.int32, [], torch.tensor([], dtype=torch.int32)),
    ],
)
def test_python_values_take_the_arrays_dtype(dtype, value, wanted, device):
    ta = TensorArray(dtype, 1, device=device).write(0, value)
    assert_close(ta.read(0), wanted.to(device), rtol=0, atol=0)


def test_numpy_values_are_copied():
    source = np.ones(2, np.float32)
    ta = TensorArray(size=1).write(0, source)
    source += 1
    assert ta.read(0).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dense_dtype(dtype, device, contiguous):
    raw = torch.randint(0, 2, (3, 40000 * dtype.itemsize), dtype=torch.uint8, device=device)
    ta = TensorArray(dtype, 4, False, False, [40000], contiguous=contiguous).unstack(
        raw.view(dtype)
    )
    padded = torch.cat([raw, torch.zeros_like(raw[:1])])
    assert ta.stack().view(torch.uint8).equal(padded)
    assert ta.concat().view(torch.uint8).equal(padded.flatten())
    assert ta.gather([2, 2]).view(torch.uint8).equal(raw[[2, 2]])


def test_early_zeros_fix_neither_dtype_nor_device(device, contiguous):
    ta = TensorArray(size=3, element_shape=[2], clear_after_read=False, contiguous=contiguous)
    assert_close(ta.read(0), torch.zeros(2))
    with torch.device("meta"):
        assert ta.read(0).is_meta
    assert (ta.dtype, ta.device) == (None, None)
    ones = torch.ones(2, dtype=torch.int16, device=device)
    assert_close(ta.write(1, ones).stack(), torch.stack([ones * 0, ones, ones * 0]))


@pytest.mark.parametrize("identical", [False, True])
def test_zero_rows_fix_the_shape_only_if_identical(mode, identical):
    def shape_after(x: Tensor, identical: bool):
        return TensorArray(identical_element_shapes=identical).unstack(x).element_shape

    assert mode(shape_after)(torch.ones(0, 2), identical) == ([2] if identical else None)
    with raises("shape mismatch"):
        TensorArray(element_shape=[3]).unstack(torch.ones(0, 2))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit_the_read", [False, True])
def test_in_place_edits_never_show(mode, device, contiguous, context, edit_the_read):
    def edit(x: Tensor, edit_the_read: bool, contiguous: bool):
        value = x * 1
        ta = TensorArray(size=1, contiguous=contiguous).write(0, value)
        (ta[0] if edit_the_read else value).add_(1)
        return ta.stack()[0]

    x = torch.ones(2, device=device)
    try:
        with context():
            assert_close(mode(edit)(x, edit_the_read, contiguous), x)
    except RuntimeError as error:
        assert "modified in place" in str(error)


def test_in_place_edits_never_show_under_vmap():
    def edit(x):
        value = x * 1
        ta = TensorArray(size=1).write(0, value)
        value.add_(1)
        ta[0].add_(1)
        return ta.read(0)

    x = torch.randn(3, 2)
    assert_close(torch.vmap(edit)(x), x)
    assert_close(torch.func.grad(lambda x: edit(x).square().sum())(x), 2 * x)
