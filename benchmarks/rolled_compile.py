"""How long a rolled loop takes to compile: in new processes, and for ever longer steps."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from against_jax import in_torch
from against_list import operands
from applications import APPLICATIONS
from measure import report, seconds, setup, training

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler.targets import cache


def rnn(x: torch.Tensor, w: torch.Tensor, layers: int = 1, compile: bool = True) -> torch.Tensor:
    def step(h, row):
        for _ in range(layers):
            h = torch.tanh(row + h @ w)
        return h, h

    return scan(step, x.new_zeros(x.shape[1:]), x, compile=compile)[1]


def first_call_extra(run) -> float:
    return seconds(run) - seconds(run)


def prepare(kernels: str | None) -> None:
    """With a folder for the cache of kernels, it also gets Dynamo's import out of the way."""
    torch.set_num_threads(1)
    empty = tempfile.TemporaryDirectory()
    cache.folder = lambda: Path(kernels or empty.name)
    if kernels:
        scan(lambda h, x: (h + x, None), torch.zeros(()), torch.ones(2), compile=True)


def in_new_process(kernels: str | None, device: torch.device, expression: str) -> list[float]:
    source = (
        f"from rolled_compile import *; prepare({kernels!r}); device = torch.device('{device}')"
    )
    output = subprocess.run(
        [sys.executable, "-c", f"{source}; print(*{expression})"],
        cwd=Path(__file__).parent,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return list(map(float, output.stdout.split()))


def first_calls_of_applications(device: torch.device) -> list[float]:
    return [first_call_extra(in_torch(each, device, True)) for each in APPLICATIONS.values()]


def first_calls_at_lengths(device: torch.device, lengths: list[int]) -> list[float]:
    return [first_call_extra(training(rnn, *operands(steps, device))) for steps in lengths]


def main() -> None:
    device = setup(__doc__).device
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as kernels:
        measure = "first_calls_of_applications(device)"
        empty, full = (in_new_process(kernels, device, measure) for _ in range(2))
        print("| First call, s | Empty cache | Full cache |\n|---|---|---|")
        for name, *times in zip(APPLICATIONS, empty, full):
            print(f"| {name} | {times[0]:.2f} | {times[1]:.2f} |")
        report(
            "The most seconds for the compiler", max(map(float.__sub__, empty, full)), at_most=1.5
        )

        def from_nothing(steps):
            measure = f"first_calls_at_lengths(device, [{steps}, {steps + 7}])"
            return in_new_process(None, device, measure)

        rounds = [[from_nothing(steps) for steps in (10, 10_000)] for _ in range(3)]
        short, long = ([statistics.median(part) for part in zip(*runs)] for runs in zip(*rounds))
        report("T=10,000 / T=10", long[0] / short[0], at_most=1.2)
        report("seconds cold, with Dynamo's import", max(short[0], long[0]), at_most=20)
        report("seconds for a new length", max(short[1], long[1]), at_most=0.2)

        prepare(kernels)
        x, w = operands(2, device)
        deep = {n: first_call_extra(training(rnn, x, w, n // 3)) for n in (120, 1200)}
        plain = seconds(training(rnn, x, w, 400, False))
        print(f"Steps of 120 and 1,200 operators: {deep[120]:.1f} and {deep[1200]:.1f} s")
        print(f"Two such steps as a list: {plain:.2f} s")
        report("Ten times the operators, compile time", deep[1200] / deep[120], at_most=12)


if __name__ == "__main__":
    main()
