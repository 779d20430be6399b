"""Calls a loop in every way. That needs a process that has not compiled anything yet.

Torch's state has to be the same before each call, after it, and for another thread during it.
"""

import contextlib
import random
import signal
import sys
import threading
import types
import warnings

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_tensorarray import TensorArray, roll, scan, while_loop

W, XS = torch.randn(3, 3, requires_grad=True), torch.randn(4, 2, 3)


def seen_by_all_threads():
    return {
        "checks of distributions": torch.distributions.Distribution._validate_args,
        "anomaly detection": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "default dtype": torch.get_default_dtype(),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "matmul precision": torch.get_float32_matmul_precision(),
        "methods of modules": [nn.Module.__call__, nn.Module.__getattr__, nn.Module.__init__],
        "optimizers": [torch.optim.Adam.step, torch.optim.SGD.step],
        "tracers": [torch.jit.trace, torch.fx.Tracer.trace],
        "is tracing": torch.fx._symbolic_trace._is_fx_tracing_flag,
        "is compiling": torch.compiler.is_compiling(),
        "seeding": torch.manual_seed,
        "recursion limit": sys.getrecursionlimit(),
        "python's numbers": random.getstate(),
    }


def seen_by_this_thread():
    return {
        **seen_by_all_threads(),
        "threads": torch.get_num_threads(),
        "settings": [c.get_config_copy() for c in (torch._dynamo.config, torch._functorch.config)],
        "grad mode": (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()),
        "dual level": torch.autograd.forward_ad._current_level,
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "dispatch keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "transforms": torch._C._functorch.maybe_current_level(),
        "hooks": torch._C._autograd._saved_tensors_hooks_is_enabled(),
        "handlers": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGALRM)],
        "warnings": list(warnings.filters),
        "fake cache": "kept" in FakeTensorMode.cache,
    }


def rnn(w=W, after=lambda h: h, xs=XS, **options):
    step = lambda h, x: (after((h @ w + x).tanh()), h)  # noqa: E731
    return scan(step, XS[0], xs, compile=True, **options)[1].sum()


def doubling():
    def body(carry):
        return carry[0] * 2, carry[1].append(carry[0] @ W)

    init = torch.ones(3), TensorArray(dynamic_size=True)
    return while_loop(lambda c: c[0].sum() < 99, body, init, compile=True)[1].stack().sum()


@roll(strict=True)
def as_a_for_loop(xs=XS):
    box = types.SimpleNamespace(h=xs[0])
    for x in xs.repeat(3, 1, 1):
        box.h = (box.h @ W + x).tanh() if x.sum() > 0 else box.h
    return box.h.sum()


def under(context, run):
    with context:
        run()


CALLS = {
    "forward": rnn,
    "backward": lambda: rnn().backward(),
    "another size": lambda: rnn(xs=XS[:, :1]),
    "a checkpoint": lambda: rnn(checkpoint=2).backward(),
    "a while_loop": lambda: doubling().backward(),
    "a for loop": lambda: as_a_for_loop().backward(),
    "no steps": lambda: scan(lambda h, x: (h, x), None, XS[:0]),
    "a second derivative": lambda: torch.func.jacfwd(torch.func.grad(rnn))(W),
    "a batch": lambda: torch.vmap(rnn)(XS[:3, 0].expand(2, 3, 3)),
    "no_grad": lambda: under(torch.no_grad(), rnn),
    "inference_mode": lambda: under(torch.inference_mode(), rnn),
    "autocast": lambda: under(torch.autocast("cpu"), lambda: rnn(after=torch.Tensor.float)),
}
FAILURES = {
    "a mistake": lambda: rnn(after=lambda h: h @ h),
    "a refusal": lambda: rnn(after=lambda h: h if h.sum() > 0 else -h),
    "a refusal of the planner": lambda: rnn(after=lambda h: h + h[h > 0].sum()),
    "a bad index": lambda: rnn(after=lambda h: h + h[h.sum().long() + 99]),
}
DRAWING = {
    "dropout": lambda: rnn(after=F.dropout).backward(),
    "dropout with a checkpoint": lambda: rnn(after=F.dropout, checkpoint=2).backward(),
}


def differences(before, after):
    return {name for name in before if before[name] != after[name]}


@contextlib.contextmanager
def watching():
    before, found, is_done = seen_by_all_threads(), set(), threading.Event()

    def watch():
        while not is_done.wait(1e-3):
            found.update(differences(before, seen_by_all_threads()))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        is_done.set()
        watcher.join()


def main():
    FakeTensorMode.cache["kept"] = None
    torch.autograd.set_detect_anomaly(True)
    for name, call in (CALLS | FAILURES | DRAWING).items():
        before, numbers, has_failed = seen_by_this_thread(), torch.get_rng_state(), False
        with watching() as during:
            try:
                call()
            except (IndexError, RuntimeError):
                has_failed = True
                if name not in FAILURES:
                    raise
        assert has_failed == (name in FAILURES), name
        assert not during, (name, during)
        assert not (changed := differences(before, seen_by_this_thread())), (name, changed)
        assert numbers.equal(torch.get_rng_state()) == (name not in DRAWING), name
