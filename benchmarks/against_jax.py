"""The loops of applications.py: rolled, as a list, and under jax.jit."""

import argparse
import functools
import importlib.util
import os
import statistics

import numpy as np
import torch
from applications import APPLICATIONS, FOR_A_GPU
from measure import check_agreement, median_seconds, report, seconds, setup

import torch_tensorarray


class Arrays:
    """Both frameworks get the same numbers."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def normal(self, *shape, dtype="float64", scale=1.0):
        return self.given(scale * self.generator.standard_normal(shape), dtype)

    def weights(self, *shape, dtype="float64"):
        return self.normal(*shape, dtype=dtype, scale=0.7 / shape[0] ** 0.5)

    def symbols(self, count, *shape):
        return self.given(self.generator.integers(count, size=shape), "int64")


def with_functions(m, owner, names):
    vars(m).update({name: getattr(owner, name) for name in names.split()})


COMMON = "abs amax argmax concatenate diag einsum exp linalg log roll stack tanh"


def torch_functions(device, compile):
    m = Arrays()
    with_functions(m, torch, f"{COMMON} logsumexp sigmoid softmax")
    m.softplus, m.split = torch.nn.functional.softplus, lambda x, parts: x.chunk(parts, -1)
    m.given = lambda values, dtype="float64": torch.tensor(np.array(values, dtype), device=device)
    m.scan = functools.partial(torch_tensorarray.scan, compile=compile)
    m.while_loop = functools.partial(torch_tensorarray.while_loop, compile=compile)
    return m


def in_torch(application, device, compile):
    objective, parameters, data = application(torch_functions(device, compile))
    parameters = [parameter.requires_grad_() for parameter in parameters]

    def run():
        value = objective(*parameters, *data)
        return value.detach(), *(torch.autograd.grad(value, parameters) if parameters else ())

    return run


def jax_functions(device):
    os.environ.setdefault("JAX_PLATFORMS", device.type)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    m = Arrays()
    with_functions(m, jax.numpy, COMMON)
    with_functions(m, jax.nn, "logsumexp sigmoid softmax softplus")
    with_functions(m, jax.lax, "scan while_loop")
    m.split = lambda x, parts: jax.numpy.split(x, parts, -1)
    m.given = lambda values, dtype="float64": jax.numpy.asarray(np.array(values, dtype))
    return m


def in_jax(application, device):
    objective, parameters, data = application(jax_functions(device))
    import jax

    @jax.jit
    def outcome(*arguments):
        if not parameters:
            return (objective(*arguments),)
        value, gradients = jax.value_and_grad(objective, range(len(parameters)))(*arguments)
        return value, *gradients

    return lambda: jax.block_until_ready(outcome(*parameters, *data))


def main() -> None:
    parser = argparse.ArgumentParser()
    everything = FOR_A_GPU | APPLICATIONS
    parser.add_argument("--only", nargs="+", choices=everything)
    args = setup(__doc__, parser)
    if args.device.type == "cpu":  # The one way to give both frameworks the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    has_jax, ratios = importlib.util.find_spec("jax") is not None, []
    print("| Loop | List, ms | Rolled, ms | JAX, ms | Rolled / JAX |\n|---|---|---|---|---|")
    for name in args.only or (APPLICATIONS if args.device.type == "cpu" else everything):
        runs = {"rolled": in_torch(everything[name], args.device, compile=True)}
        if has_jax:
            runs["JAX"] = in_jax(everything[name], args.device)
        check_agreement(runs, tolerance=2e-3)
        times = median_seconds(runs, rounds=11, warmups=1)
        # One call, since it takes up to half a minute.
        row = [seconds(in_torch(everything[name], args.device, compile=False)), *times.values()]
        ratios += [times["rolled"] / times["JAX"]] if has_jax else []
        cells = [f"{row[0] * 1e3:,.0f}", *(f"{time * 1e3:.1f}" for time in row[1:])]
        print("|", " | ".join([name, *cells, *(f"{r:.2f}" for r in ratios[-1:])]), "|", flush=True)
        if name in FOR_A_GPU and args.device.type == "cuda":
            report(f"{name}, speed-up over the list", row[0] / times["rolled"], at_least=20)
            if has_jax:
                report(f"{name}, time / JAX", ratios[-1], at_most=1)
    if has_jax and args.device.type == "cpu":
        print()
        report("Time / JAX, geometric mean", statistics.geometric_mean(ratios), at_most=0.6)
        report("Time / JAX, the worst", max(ratios), at_most=1.25)


if __name__ == "__main__":
    main()
