"""Checkpoints, the memory of a scan over layers, and torch.func over rolled loops."""

import functools
import importlib.util
import os

import torch
from against_jax import jax_functions, torch_functions
from applications import APPLICATIONS
from measure import (
    Run,
    check_agreement,
    median_seconds,
    peak_bytes,
    report,
    seconds,
    setup,
    training,
)
from peers import TorchMath
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import lstm

from torch_tensorarray import scan


def show_memory(title: str, runs: dict[str, Run], device: torch.device) -> tuple[dict, dict]:
    check_agreement(runs)
    times = median_seconds(runs, rounds=5, warmups=1)
    peaks = {name: peak_bytes(run, device) for name, run in runs.items()}
    print(title)
    for name in runs:
        print(f"  {name}: {times[name] * 1e3:,.1f} ms, {peaks[name] / 2**20:,.1f} MiB")
    return times, peaks


def long_lstm(device: torch.device, steps: int = 10_000, batch: int = 16, hidden: int = 32) -> None:
    x = torch.randn(steps, batch, hidden, device=device)
    shapes = [(hidden, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)]
    parameters = [(torch.randn(s, device=device) / hidden**0.5).requires_grad_() for s in shapes]

    def last_state(options, *parameters):
        def step(states, row):
            return lstm(TorchMath, states, row, *parameters), None

        return scan(step, (torch.zeros_like(x[0]),) * 2, x, **options)[0][0]

    forms = {"list": {}, "rolled": {"compile": True}}
    forms["checkpoint"] = {"compile": True, "checkpoint": True}
    runs = {name: training(last_state, options, *parameters) for name, options in forms.items()}
    times, peaks = show_memory(f"An LSTM of {steps:,} steps", runs, device)
    report("less memory with a checkpoint by", peaks["rolled"] / peaks["checkpoint"], at_least=30)
    report("time with a checkpoint / without", times["checkpoint"] / times["rolled"], at_most=1.5)


def layers(device: torch.device, count: int = 24, width: int = 128) -> None:
    make = functools.partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, device=device)
    template = make()
    weights = torch.func.stack_module_state([make() for _ in range(count)])[0]
    x = torch.randn(64, 8, width, device=device)

    def layer(h, own):
        return torch.func.functional_call(template, own, (h,))

    def forward(compile, is_checkpointed, *stacked):
        def step(h, own):
            if is_checkpointed:
                return checkpoint(layer, h, own, use_reentrant=False), None
            return layer(h, own), None

        return scan(step, x, dict(zip(weights, stacked)), compile=compile)[0] * x

    for is_checkpointed in (False, True):
        runs = {
            name: training(forward, name == "rolled", is_checkpointed, *weights.values())
            for name in ("list", "rolled")
        }
        title = f"{count} {'checkpointed ' * is_checkpointed}transformer layers"
        peaks = show_memory(title, runs, device)[1]
        if is_checkpointed:
            report("memory / the list's", peaks["rolled"] / peaks["list"], at_most=1.2)


def kalman_hessian(m):
    objective, (dynamics, *others), data = APPLICATIONS["kalman"](m)
    return m.hessian(objective), [dynamics, *others, *data]


def _rnn_loss(m, w, x):
    return (m.scan(lambda h, row: (m.tanh(row + h @ w),) * 2, 0 * x[0], x)[1] ** 2).sum()


def per_sample_gradients(m):
    w, x = m.weights(32, 32, dtype="float32"), m.normal(1000, 16, 32, dtype="float32")
    return m.vmap(m.grad(functools.partial(_rnn_loss, m)), (None, 1)), [w, x]


def gradient_penalty(m):
    def penalty(w, x):
        return (m.grad(functools.partial(_rnn_loss, m), 1)(w, x) ** 2).sum()

    w, x = m.weights(32, 32, dtype="float32"), m.normal(1000, 16, 32, dtype="float32")
    return m.grad(penalty), [w, x]


def transformed(job, device: torch.device) -> None:
    def in_torch(compile):
        m = torch_functions(device, compile)
        m.grad, m.hessian, m.vmap = torch.func.grad, torch.func.hessian, torch.vmap
        function, arguments = job(m)
        return lambda: [function(*arguments)]

    runs, plain = {"rolled": in_torch(True)}, in_torch(False)
    if importlib.util.find_spec("jax"):
        m = jax_functions(device)
        import jax

        m.grad, m.hessian, m.vmap = jax.grad, jax.hessian, jax.vmap
        function, arguments = job(m)
        compiled = jax.jit(function)
        runs["JAX"] = lambda: [jax.block_until_ready(compiled(*arguments))]
    check_agreement({"list": plain, **runs}, tolerance=2e-3)
    times = {"list": seconds(plain), **median_seconds(runs, rounds=11, warmups=1)}
    print(
        job.__name__, *(f"  {name}: {time * 1e3:,.1f} ms" for name, time in times.items()), sep="\n"
    )
    report("speed-up over the list", times["list"] / times["rolled"], at_least=10)
    if "JAX" in times:
        report("time / JAX", times["rolled"] / times["JAX"], at_most=1.25)


def main() -> None:
    args = setup(__doc__)
    if args.device.type == "cpu":  # The one way to give both frameworks the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    long_lstm(args.device)
    layers(args.device)
    for job in (kalman_hessian, per_sample_gradients, gradient_penalty):
        transformed(job, args.device)


if __name__ == "__main__":
    main()
