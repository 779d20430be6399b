"""The loops of applications.py and fields.py: rolled, as a list, and under jax.jit."""

import argparse
import functools
import importlib.util
import os
import statistics

import numpy as np
import torch
from applications import APPLICATIONS, FOR_A_GPU
from fields import FIELDS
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


COMMON = """
    abs amax argmax clip concatenate cumsum diag einsum exp fft linalg log roll searchsorted sqrt
    stack tanh
"""


def replaced(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def torch_pad(x, width, wraps):
    widths = [width] * 2 * (x.ndim - 2)
    return torch.nn.functional.pad(x, widths, "circular" if wraps else "constant")


def torch_functions(device, compile):
    m = Arrays()
    with_functions(m, torch, f"{COMMON} logsumexp sigmoid softmax")
    m.softplus, m.split = torch.nn.functional.softplus, lambda x, parts: x.chunk(parts, -1)
    m.given = lambda values, dtype="float64": torch.tensor(np.array(values, dtype), device=device)
    m.replaced, m.pad = replaced, torch_pad
    m.correlate = lambda x, kernel: (torch.conv1d, torch.conv2d)[x.ndim - 3](x, kernel)
    m.first_key, m.gaussian = lambda: None, lambda key, like: (key, torch.randn_like(like))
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
    m.replaced = lambda x, index, value: x.at[index].set(value)
    m.correlate = lambda x, kernel: jax.lax.conv(x, kernel, [1] * (x.ndim - 2), "VALID")

    def pad(x, width, wraps):
        widths = [(0, 0)] * 2 + [(width, width)] * (x.ndim - 2)
        return jax.numpy.pad(x, widths, "wrap" if wraps else "constant")

    def gaussian(key, like):
        key, own = jax.random.split(key)
        return key, jax.random.normal(own, like.shape, like.dtype)

    m.pad, m.gaussian, m.first_key = pad, gaussian, lambda: jax.random.key(0)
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


def compare(loops: dict, device: torch.device) -> list[float]:
    """Prints a table. Returns each loop's time over JAX's, if that is installed."""
    has_jax, ratios = importlib.util.find_spec("jax") is not None, []
    print(
        "| Loop | First call, s | List, ms | Rolled, ms | JAX, ms | Rolled / JAX |\n"
        + "|---" * 6
        + "|"
    )
    for name, loop in loops.items():
        runs = {"rolled": in_torch(loop, device, compile=True)}
        first = seconds(runs["rolled"])
        if has_jax:
            runs["JAX"] = in_jax(loop, device)
        check_agreement(runs, tolerance=getattr(loop, "tolerance", 2e-3))
        times = median_seconds(runs, rounds=11, warmups=1)
        # One call, since it takes up to half a minute.
        row = [seconds(in_torch(loop, device, compile=False)), *times.values()]
        ratios += [times["rolled"] / times["JAX"]] if has_jax else []
        cells = [f"{first:.1f}", f"{row[0] * 1e3:,.0f}", *(f"{time * 1e3:.1f}" for time in row[1:])]
        print("|", " | ".join([name, *cells, *(f"{r:.2f}" for r in ratios[-1:])]), "|", flush=True)
        if name in FOR_A_GPU and device.type == "cuda":
            report(f"{name}, speed-up over the list", row[0] / times["rolled"], at_least=20)
            if has_jax:
                report(f"{name}, time / JAX", ratios[-1], at_most=1)
    print()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=FOR_A_GPU | APPLICATIONS | FIELDS)
    args = setup(__doc__, parser)
    is_on_the_cpu = args.device.type == "cpu"
    if is_on_the_cpu:  # The one way to give both frameworks the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    # A process's first loop also loads torch's tracers.
    torch_tensorarray.scan(lambda c, x: (c + x, c), torch.zeros(2), torch.ones(3, 2), compile=True)
    applications = APPLICATIONS if is_on_the_cpu and not args.only else FOR_A_GPU | APPLICATIONS
    for loops, mean, worst in (applications, 0.6, 1.25), (FIELDS, 0.4, 1.2):
        chosen = {name: loop for name, loop in loops.items() if name in (args.only or loops)}
        if chosen and (ratios := compare(chosen, args.device)) and is_on_the_cpu:
            report("Time / JAX, geometric mean", statistics.geometric_mean(ratios), at_most=mean)
            report("Time / JAX, the worst", max(ratios), at_most=worst)
            print()


if __name__ == "__main__":
    main()
