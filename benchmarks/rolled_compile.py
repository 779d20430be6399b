"""How long a rolled loop takes to compile, each length in a new process."""

import statistics
import subprocess
import sys

import torch
from against_list import operands
from measure import report, seconds, setup, training

from torch_tensorarray import scan


def rnn(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    def step(h, row):
        h = torch.tanh(row + h @ w)
        return h, h

    return scan(step, x.new_zeros(x.shape[1:]), x, compile=True)[1]


def first_call_extra(steps: int, device: torch.device) -> float:
    run = training(rnn, *operands(steps, device))
    return seconds(run) - seconds(run)


def in_new_process(steps: int, device: torch.device) -> tuple[float, float]:
    source = (
        "from rolled_compile import *; torch.set_num_threads(1)\n"
        f"device = torch.device('{device}')\n"
        f"print(first_call_extra({steps}, device), first_call_extra({steps} + 7, device))"
    )
    output = subprocess.check_output([sys.executable, "-c", source], cwd=sys.path[0], text=True)
    cold, new_length = map(float, output.split())
    print(f"T={steps}: {cold:.2f} s cold, and {new_length:.3f} s more for a new length")
    return cold, new_length


def main() -> None:
    device = setup(__doc__).device
    rounds = [[in_new_process(steps, device) for steps in (10, 10_000)] for _ in range(3)]
    short, long = ([statistics.median(part) for part in zip(*runs)] for runs in zip(*rounds))
    report("T=10,000 / T=10", long[0] / short[0], at_most=1.2)
    report("seconds cold", max(short[0], long[0]), at_most=20)
    report("seconds for a new length", max(short[1], long[1]), at_most=0.2)


if __name__ == "__main__":
    main()
