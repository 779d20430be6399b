"""Long runs and hard failures, each in a process of its own with a cap on time and memory."""

import textwrap

import pytest
from modes import run_python

pytestmark = pytest.mark.slow

PRELUDE = """
import gc, os, resource, signal, threading, time, torch
from torch_tensorarray import TensorArray, scan, while_loop

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def assert_flat(work, rounds):
    for _ in range(rounds // 10):
        work()
    gc.collect()
    gc.disable()
    before = resident()
    for _ in range(rounds):
        work()
    assert resident() - before < 2**23, resident() - before

torch.set_num_threads(1)
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 6 * 2**30,) * 2)
"""


def stress(source):
    assert "survived" in run_python(f"{PRELUDE}{textwrap.dedent(source)}\nprint('survived')")


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.rotated(2)
def test_a_million_writes_backward_and_free(contiguous):
    stress(f"""
        x = torch.ones(1, requires_grad=True)
        ta = TensorArray(dynamic_size=True, contiguous={contiguous}).append(x)
        for t in range(1, 10**6):
            ta.append(ta[-1] + 0 if t % 100 == 0 else x)
        loss = ta.stack().sum()
        loss.backward()
        assert x.grad == 10**6
        del ta, loss
    """)


def test_a_long_chain_of_row_writes_is_freed():
    stress("""
        x, ta = torch.ones(1, requires_grad=True), TensorArray(size=200_000, contiguous=True)
        for t in range(200_000):
            ta.write_rows([t], x)
        assert torch.autograd.grad(ta.stack().sum(), x)[0] == 200_000
        del ta
    """)


def test_many_arrays_leave_nothing():
    stress("""
        x = torch.ones(4, requires_grad=True)
        def work():
            for contiguous in (False, True):
                ta = TensorArray(size=2, contiguous=contiguous)
                ta.retain_grad()
                ta.write(0, x).write(1, ta[0]).stack()
                TensorArray.from_handle(ta.handle).grad()
        assert_flat(work, 50_000)
    """)


def test_many_rolled_training_steps_leave_nothing():
    stress("""
        cell, x = torch.nn.Linear(32, 32), torch.randn(20, 16, 32)
        def work():
            def step(carry, x):
                t, states = carry
                return (t + 1, states.write(t + 1, torch.tanh(x + cell(states[t])))), None
            states = TensorArray(size=21, contiguous=True).write(0, x[0])
            scan(step, (torch.tensor(0), states), x, compile=True)
            states.stack().sum().backward()
        assert_flat(work, 1000)
    """)


def test_failed_allocations_change_nothing():
    stress("""
        def fails(work):
            try:
                work()
            except (RuntimeError, MemoryError):
                return True

        huge, x = torch.ones(1).expand(2**33), torch.ones(2**10)
        slots = TensorArray(size=2).write(0, huge).write(1, huge)
        assert fails(slots.stack) and slots.read(1) is huge
        block = TensorArray(dynamic_size=True, contiguous=True)
        assert fails(lambda: block.append(huge)) and block.element_shape is None
        assert fails(lambda: block.append(x).write(2**25, x)) and block.size() == 1
        assert block.append(x).stack().sum() == 2**11
        double = lambda steps: scan(lambda h, _: (h, 2 * h), x, length=steps, compile=True)[1]
        assert fails(lambda: double(2**30)) and double(3).sum() == 6 * 2**10
    """)


def test_a_signal_handler_inside_a_loop_has_autograd():
    stress("""
        edited = torch.ones(1)

        def handler(*_):
            edited.add_(1)
            raise StopIteration

        loop = lambda steps: while_loop(lambda h: h > 0, torch.abs, torch.ones(()), steps, True)
        loop(1)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            loop(2**62)
        except StopIteration:
            pass
        assert edited._version == 1
    """)


def test_ctrl_c_ends_a_long_or_endless_loop():
    stress("""
        x = torch.ones(4, requires_grad=True)
        step = lambda h, _: (h.abs(), None)
        loops = [
            lambda steps: while_loop(lambda h: h[0] > 0, torch.abs, x, steps, compile=True),
            lambda steps: scan(step, x.detach(), length=steps or 2**40, compile=True)[0],
            lambda steps: scan(lambda h, _: (loops[0](steps), None), x, length=1, compile=True)[0],
            lambda steps: scan(lambda h, _: (loops[1](steps), None), x, length=1, compile=True)[0],
        ]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from unittest import mock
        from torch_tensorarray.loops._runtime.loading import Executable

        def run_and_press_ctrl_c(*arguments, run=Executable.run):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            run(*arguments)

        for loop in loops:
            try:
                with mock.patch.object(Executable, "run", run_and_press_ctrl_c):
                    loop(None)
                raise SystemExit("it ended by itself")
            except KeyboardInterrupt:
                assert loop(5).equal(x)
    """)
