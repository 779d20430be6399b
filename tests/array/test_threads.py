"""One array, used from several threads."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchscript
from modes import raises, run_python
from torch import Tensor

from torch_tensorarray import TensorArray


def in_threads(function, count=4):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_appends_never_collide(device, contiguous):
    ta = TensorArray(dynamic_size=True, contiguous=contiguous)

    def append_many(thread):
        for n in range(300):
            ta.append(torch.tensor(300 * thread + n, device=device))
            ta[-3:]

    in_threads(append_many)
    assert sorted(ta.stack().tolist()) == list(range(1200))


def test_each_slot_is_taken_once(contiguous):
    ta = TensorArray(size=500, contiguous=contiguous).unstack(torch.arange(500))

    def take_all(_):
        taken = []
        for index in range(500):
            with contextlib.suppress(RuntimeError):
                taken += ta.gather([index]).tolist()
        return taken

    assert sorted(n for taken in in_threads(take_all) for n in taken) == list(range(500))


def test_close_races_with_use(contiguous):
    for _ in range(20):
        ta = TensorArray(dynamic_size=True, contiguous=contiguous)

        def use(thread, ta=ta):
            with raises("closed"):
                for n in range(10**6):
                    assert ta.append(torch.ones(64))[-8:].eq(1).all()
                    if thread == 0 and n == 20:
                        ta.close()

        in_threads(use)


def fill(ta: TensorArray, x: Tensor, first: int) -> int:
    for index in range(first, x.size(0), 4):
        ta.write(index, x[index] * 2)
    return first


def test_forked_writers(contiguous):
    @torchscript.script
    def doubled(x: Tensor, contiguous: bool):
        ta = TensorArray(size=x.size(0), contiguous=contiguous)
        for future in [torchscript.fork(fill, ta, x, first) for first in range(4)]:
            torchscript.wait(future)
        return ta.stack()

    x = torch.randn(400, 3, requires_grad=True)
    result = doubled(x, contiguous)
    assert result.equal(2 * x) and torch.autograd.grad(result.sum(), x)[0].eq(2).all()


def test_a_finalizer_that_uses_the_array_does_not_hang():
    ta, outcomes = TensorArray(size=1).write(0, torch.ones(1)), []

    def use_array():
        with raises("invalid state") as caught:
            ta.size()
        outcomes.append(caught.type)

    weakref.finalize(ta[0], use_array)
    ta.stack()
    assert outcomes == [RuntimeError]


@pytest.mark.slow
def test_python_code_under_the_lock_does_not_deadlock():
    source = """
        import threading, time, torch
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch_tensorarray import TensorArray

        class Slow(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                time.sleep(0.002)
                return function(*args, **(kwargs or {}))

        ta = TensorArray(size=2, element_shape=[2], clear_after_read=False)
        def stack_slowly():
            with Slow():
                for _ in range(50):
                    ta.stack()
        thread = threading.Thread(target=stack_slowly)
        thread.start()
        while thread.is_alive():
            ta.read(0)
        print("finished")
    """
    assert "finished" in run_python(source, timeout=60)
