"""Tensors on caller-owned memory."""

import mmap
import threading

import numpy as np
import pytest
import torch
import torchscript
from modes import run_python

from torch_tensorarray import TensorArray
from torch_tensorarray.memory import allocate_tensor, new_tensor


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_allocate(shape, device):
    calls = []
    with allocate_tensor(torch.int16, shape, device).with_deallocator(lambda: calls.append(1)) as m:
        assert (m.tensor.shape, m.tensor.dtype, m.tensor.device) == (shape, torch.int16, device)
        assert m.tensor.data_ptr() % 64 == 0 and m.tensor.fill_(3).eq(3).all() and not calls
    m.delete()
    assert calls == [1]
    for use in (lambda: m.tensor, lambda: m.with_deallocator(print)):
        with pytest.raises(RuntimeError, match="deleted"):
            use()


def test_a_buffer_is_shared_and_pinned():
    buffer = bytearray(8)
    with new_tensor(torch.uint8, [2, 3], buffer) as managed:
        managed.tensor[1] = 7
        with pytest.raises(BufferError):
            buffer.append(0)
    buffer.append(1)
    assert list(buffer) == [0, 0, 0, 7, 7, 7, 0, 0, 1]
    array = np.zeros(2, np.complex64)
    new_tensor(torch.float32, [4], array).tensor[1] = 1
    assert array[0] == 1j


def test_an_address(device):
    owner = torch.arange(4.0, device=device)
    managed = new_tensor(torch.float32, [2], owner.data_ptr() + 8, 8, device=device)
    managed.tensor.neg_()
    assert owner.tolist() == [0, 1, -2, -3]


def test_a_deallocator_can_close_its_buffer():
    mapping = mmap.mmap(-1, 64)
    new_tensor(torch.float32, [16], mapping, deallocator=mapping.close)
    assert mapping.closed


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor[1:],
        lambda tensor: TensorArray(size=1).write(0, tensor),
        lambda tensor: torch.ones((), requires_grad=True) * tensor,
    ],
    ids=["view", "slot", "saved"],
)
def test_deallocators_wait_for_the_last_user_and_run_in_reverse(hold, device):
    calls = []
    managed = allocate_tensor(torch.float32, [2], device)
    managed.with_deallocator(lambda: calls.append("first")).with_deallocator(
        lambda: calls.append("last")
    )
    user = hold(managed.tensor)
    managed.delete()
    assert calls == []
    del user
    assert calls == ["last", "first"]


def test_a_deallocator_that_raises_is_reported_and_the_rest_run(monkeypatch):
    calls, reports = [], []
    monkeypatch.setattr("sys.unraisablehook", lambda report: reports.append(report.exc_type))
    managed = new_tensor(torch.uint8, [1], bytearray(1), deallocator=lambda: calls.append(1))
    managed.with_deallocator(lambda: 1 / 0).delete()
    assert (calls, reports) == ([1], [ZeroDivisionError])


def test_a_deallocator_on_a_thread_that_python_did_not_start():
    @torchscript.script
    def close_elsewhere(ta: TensorArray) -> None:
        torchscript.wait(torchscript.fork(close, ta))

    threads = []
    managed = allocate_tensor(torch.float32, [1])
    ta = TensorArray(size=1).write(0, managed.tensor)
    managed.with_deallocator(lambda: threads.append((threading.get_ident(), ta.closed))).delete()
    close_elsewhere(ta)
    assert len(threads) == 1 and threads[0][0] != threading.get_ident() and threads[0][1]


def close(ta: TensorArray) -> int:
    ta.close()
    return 0


@pytest.mark.parametrize(
    ("change", "kind", "phrase"),
    [
        ({"shape": [5]}, ValueError, "length mismatch"),
        ({"nbytes": 8}, ValueError, "length mismatch"),
        ({"nbytes": 17}, ValueError, "length mismatch"),
        ({"shape": [2**62, 4]}, ValueError, "too large"),
        ({"shape": [-1]}, ValueError, "invalid argument"),
        ({"shape": [2.0]}, TypeError, "invalid argument"),
        ({"dtype": np.float32}, TypeError, "invalid argument"),
        ({"data": memoryview(bytearray(20))[1:]}, ValueError, "misaligned"),
        ({"data": bytes(16)}, ValueError, "writable"),
        ({"data": np.zeros(8)[::2]}, ValueError, "contiguous"),
        ({"data": np.array([None] * 4)}, ValueError, "plain numbers"),
        ({"data": [0] * 16}, TypeError, "invalid argument"),
        ({"data": 4096}, ValueError, "nbytes"),
        ({"data": 0, "nbytes": 16}, ValueError, "null"),
        ({"device": "meta"}, ValueError, "invalid argument"),
    ],
)
def test_a_refused_buffer_stays_the_callers(change, kind, phrase):
    calls, buffer = [], bytearray(16)
    good = {"dtype": torch.float32, "shape": [4], "data": buffer}
    with pytest.raises(kind, match=phrase) as caught:
        new_tensor(**{**good, **change}, deallocator=lambda: calls.append(1))
    buffer.append(0)
    del caught
    assert calls == []


@pytest.mark.cuda
def test_record_stream_keeps_allocated_memory_from_being_reused():
    tensor = allocate_tensor(torch.float32, [2**22], "cuda").tensor.fill_(1)
    copy, side = torch.empty_like(tensor), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        copy.copy_(tensor)
    tensor.record_stream(side)
    del tensor
    others = [torch.full_like(copy, 2) for _ in range(4)]
    torch.cuda.synchronize()
    assert copy.eq(1).all() and all(other.eq(2).all() for other in others)


@pytest.mark.slow
def test_exit_with_deallocators_pending_and_firing():
    source = """
        import functools, os, threading, time, torch
        from torch_tensorarray.memory import allocate_tensor

        def announcing(text):
            announce = functools.partial(os.write, 1, text)
            return allocate_tensor(torch.uint8, [8]).with_deallocator(announce)

        pending = announcing(b"released")
        slow = announcing(b"late ").with_deallocator(functools.partial(time.sleep, 0.5))
        threading.Thread(target=slow.delete, daemon=True).start()
        time.sleep(0.1)
    """
    assert run_python(source, timeout=60) == "late released"
