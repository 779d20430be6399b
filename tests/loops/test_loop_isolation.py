"""A rolled loop is felt neither after its call nor in other threads, and Ctrl-C always arrives."""

import contextlib
import os
import signal
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from modes import run_python
from torch._dynamo.convert_frame import compile_lock
from torch.testing import assert_close

from torch_tensorarray import scan, while_loop

SEARCH_PATH = os.pathsep.join(sys.path)
# Torch's threads do not survive a fork.
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": SEARCH_PATH}


def rnn(w, xs):
    return scan(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs, compile=True)[1].sum()


@contextlib.contextmanager
def in_another_thread(work):
    """Calls `work` again and again."""
    is_done = threading.Event()

    def repeat():
        while not is_done.wait(1e-5):
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


@pytest.mark.slow
def test_no_way_of_calling_changes_torchs_state():
    source = "import process_state; process_state.main()"
    run_python(source, env=ONE_THREAD)


@pytest.mark.slow
def test_nor_does_an_export():
    run_python("""
        import torch
        from torch_tensorarray import scan

        class Total(torch.nn.Module):
            def forward(self, x):
                return scan(lambda h, x: (h + x, None), x[0], x)[0]

        torch.export.export(Total(), (torch.ones(3),))
        assert torch.distributions.Distribution._validate_args
    """)


def test_a_warm_loop_runs_while_another_thread_compiles():
    w, xs = torch.randn(3, 3, requires_grad=True), torch.randn(4, 2, 3)
    rnn(w, xs).backward()
    thread = threading.Thread(target=lambda: rnn(w, xs).backward())
    with compile_lock:
        thread.start()
        thread.join(60)
        assert not thread.is_alive()


def noisy(h, w):
    return F.dropout(h * w, 0.5) + torch.rand_like(h) * w + torch.randn(h.shape)


def scanned(w, **options):
    return scan(lambda h, _: (noisy(h, w) / 4, None), w * 0, length=300, compile=True, **options)[0]


def stopped(w):
    return while_loop(lambda h: True, lambda h: noisy(h, w) / 4, w * 0, 300, compile=True)


@pytest.mark.parametrize("loop", [lambda w: scanned(w, checkpoint=7), stopped])
def test_other_threads_draw_no_number_twice(loop):
    w, drawn = torch.ones(50, requires_grad=True), []
    with in_another_thread(lambda: drawn.append(int(torch.randint(2**62, ())))):
        for _ in range(10):
            loop(w).sum().backward()
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("options", [{"checkpoint": 5}, {}])
@pytest.mark.parametrize("stops", [False, True])
def test_backward_sees_its_numbers_though_other_threads_draw(stops, options):
    w = torch.ones(50, requires_grad=True)

    def add_noise(h):
        return h + torch.rand(50) * w

    with in_another_thread(lambda: torch.rand(3)):
        for _ in range(10):
            if stops:
                total = while_loop(lambda h: True, add_noise, w * 0, 200, True, **options)
            else:
                step = lambda h, _: (add_noise(h), None)  # noqa: E731
                total = scan(step, w * 0, length=200, compile=True, **options)[0]
            assert_close(torch.autograd.grad(total.sum(), w)[0], total.detach())


@pytest.mark.slow
def test_a_child_forked_beside_a_serving_thread_runs():
    source = """
        import os, signal, threading, torch
        from torch_tensorarray import scan

        def serve(size=2):
            step = lambda h, x: (h + x, None)
            return scan(step, torch.zeros(size), torch.ones(3), compile=True)[0]

        def keep_serving():
            while True:
                serve()

        serve()
        threading.Thread(target=keep_serving, daemon=True).start()
        for attempt in range(40):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(int(serve(2 if attempt else (2, 2)).min() != 3))
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """
    run_python(source, env=ONE_THREAD)


def count_lost_interrupts(work, delays):
    fired, lost = [], 0

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in delays:
            fired.clear()
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not fired:
                    work()
                lost += 1
        assert signal.getsignal(signal.SIGALRM) is interrupt
    finally:
        signal.signal(signal.SIGALRM, earlier)
    return lost


# In processes of their own, since pytest's workers run tests outside the main thread.
INTERRUPTED = """
    import torch
    from test_loop_isolation import count_lost_interrupts, rnn, scan
    w, xs = torch.randn(3, 3, requires_grad=True), torch.randn(4, 2, 3)
"""


@pytest.mark.slow
def test_no_interrupt_of_a_warm_call_is_lost():
    source = """
    rnn(w, xs).backward()
    delays = [1e-3 + n * 7e-6 for n in range(300)]
    assert count_lost_interrupts(lambda: rnn(w, xs).backward(), delays) == 0
    assert torch.is_grad_enabled()
    """
    run_python(INTERRUPTED + source, env=ONE_THREAD)


@pytest.mark.slow
def test_nor_of_a_first_call():
    source = """
    def first_call():
        torch.compiler.reset()
        return rnn(w, xs)

    wanted = first_call()
    assert count_lost_interrupts(first_call, [0.03 * n for n in range(1, 16)]) == 0
    assert rnn(w, xs) == wanted and torch.is_grad_enabled()
    """
    run_python(INTERRUPTED + source, env=ONE_THREAD)


@pytest.mark.slow
def test_nor_of_a_step_that_is_traced_for_ever():
    source = """
    def endless(h, x):
        while h.dim() > 0:
            pass

    rnn(w, xs)
    assert count_lost_interrupts(lambda: scan(endless, w, xs, compile=True), [0.5]) == 0
    """
    run_python(INTERRUPTED + source, env=ONE_THREAD)
