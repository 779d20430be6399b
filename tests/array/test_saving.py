"""Saved arrays, and the files of each released format."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torchscript
from modes import raises, run_python
from test_array import DTYPES
from test_torchscript import History, reloaded
from torch.testing import assert_close

from torch_tensorarray import TensorArray

DATA = Path(__file__).parents[1] / "data"


def by_torch_save(ta, **options):
    buffer = io.BytesIO()
    torch.save(ta, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def by_jit_save(ta):
    module = History()
    module.seen = ta
    return reloaded(torchscript.script(module)).seen


def by_pickle(ta):
    return pickle.loads(pickle.dumps(ta))


@pytest.fixture(params=[copy.deepcopy, by_pickle, by_torch_save, by_jit_save])
def round_trip(request):
    return request.param


def used_array(contiguous, device="cpu"):
    """Slot 0 is cleared, 1 is written, 2 was read as zeros, 3 is written, 4 is empty."""
    ta = TensorArray(size=5, dynamic_size=True, element_shape=[2], name="é", contiguous=contiguous)
    ta.retain_grad("loss")
    x = torch.arange(6.0, device=device, requires_grad=True).view(3, 2)
    ta.scatter([0, 1, 3], x)
    (3 * ta.read(0) + ta[2]).sum().backward()
    return ta


def check_used_array(ta, device="cpu"):
    ones = torch.ones(2, device=device)
    assert (ta.name, ta.size(), len(ta), ta.element_shape) == ("é", 5, 4, [2])
    assert ta[1:].tolist() == [[2, 3], [0, 0], [4, 5]]
    with raises("cleared"):
        ta.read(0)
    with raises("already read"):
        ta.write(2, ones)
    ta.write(5, ones.requires_grad_()).read(5).sum().backward()
    assert ta.grad("loss").stack()[:, 0].tolist() == [3, 0, 0, 0, 0, 1]


def test_all_state_survives(round_trip, device, contiguous):
    original = used_array(contiguous, device)
    check_used_array(round_trip(original), device)
    check_used_array(original, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(round_trip, dtype):
    raw = torch.randint(0, 2, (2 * dtype.itemsize,), dtype=torch.uint8)
    loaded = round_trip(TensorArray(size=1).write(0, raw.view(dtype))).read(0)
    assert loaded.dtype == dtype and loaded.view(torch.uint8).equal(raw)


def test_empty_ragged_and_closed_arrays(round_trip, contiguous):
    blank = round_trip(TensorArray(size=3, contiguous=contiguous))
    assert (blank.size(), blank.dtype, blank.device) == (3, None, None)
    values = [torch.tensor(1.0), torch.ones(0, 2), torch.randn(2, 3).t()]
    ragged = TensorArray(dynamic_size=True, overwrite=True)
    for value in values:
        ragged.append(value)
    loaded = round_trip(ragged)
    assert_close(list(loaded), values)
    loaded[0].add_(1)
    assert_close(loaded.write(0, values[2])[0], loaded[2])
    blank.close()
    assert round_trip(blank).closed


def test_an_edited_element_is_not_saved():
    value = torch.ones(2)
    ta = TensorArray(size=1).write(0, value)
    value.add_(1)
    with raises("modified in place"):
        pickle.dumps(ta)


@pytest.mark.cuda
def test_map_location(contiguous):
    check_used_array(by_torch_save(used_array(contiguous, "cuda"), map_location="cpu"))


def loaded_from(state):
    ta = object.__new__(TensorArray)
    ta.__setstate__(state)
    return ta


def test_a_newer_format_is_refused():
    _, *rest = TensorArray().__getstate__()
    with raises("invalid state.*upgrade", RuntimeError):
        loaded_from((2, *rest))


def test_damaged_states_are_refused(contiguous):
    state = used_array(contiguous).__getstate__()
    damaged = [None, {}, (*state, 0), *(state[:n] for n in range(len(state)))]
    for n, field in enumerate(state):
        replacements = [-5, 2**70, 1.5, [], torch.ones(2)]
        if isinstance(field, torch.Tensor) and field.numel():
            replacements += [field[:1], torch.full_like(field, 99)[1:]]
        damaged += [(*state[:n], bad, *state[n + 1 :]) for bad in replacements]
    for bad_state in damaged:
        with raises("invalid state", RuntimeError):
            loaded_from(bad_state)


def test_format_1_arrays_load(contiguous):
    check_used_array(torch.load(DATA / "arrays_v1.pt")[contiguous])
    check_used_array(pickle.loads((DATA / "arrays_v1.pickle").read_bytes())[contiguous])


@pytest.mark.slow
@pytest.mark.rotated(1)
def test_format_1_model_loads_in_a_new_process():
    source = """
        import sys, torch
        from torch_tensorarray import TensorArray
        model = torch.jit._serialization.load(sys.argv[1])
        print(model(torch.ones(1)).tolist(), len(model.merged(TensorArray(dynamic_size=True))))
    """
    assert "[[6.0], [2.0]] 2" in run_python(source, DATA / "model_v1.pt")
