"""Training through a loop that writes one row of a buffer at each step, and through a ring."""

import functools
import itertools

import torch
from measure import Run, check_agreement, median_seconds, report, setup, training
from torch import Tensor

from torch_tensorarray import scan

BATCH, WIDTH = 16, 32


def with_list(xs: Tensor, w: Tensor) -> Tensor:
    h, states = torch.zeros_like(xs[0]), []
    for x in xs.unbind():
        h = (h @ w + x).tanh()
        states.append(h)
    return torch.stack(states, 1).square()


def with_ys(xs: Tensor, w: Tensor) -> Tensor:
    def step(carry, x):
        t, h = carry
        h = (h @ w + x).tanh()
        return (t + 1, h), h

    return scan(step, (0, torch.zeros_like(xs[0])), xs, compile=True)[1].transpose(0, 1).square()


def with_row_writes(xs: Tensor, w: Tensor) -> Tensor:
    out = xs.new_zeros(BATCH, len(xs), WIDTH)

    def step(carry, x):
        t, h = carry
        out[:, t] = h = (h @ w + x).tanh()
        return (t + 1, h), None

    scan(step, (0, torch.zeros_like(xs[0])), xs, compile=True)
    return out.square()


def echo_with_list(size: int, xs: Tensor, gain: Tensor) -> Tensor:
    ring, ys = [xs.new_zeros(())] * size, []
    for t, x in enumerate(xs.unbind()):
        ring[t % size] = x + gain * ring[t % size]
        ys.append(ring[t % size])
    return torch.stack(ys)


def echo_with_ring(size: int, xs: Tensor, gain: Tensor) -> Tensor:
    def step(carry, x):
        t, ring = carry
        ring[t % size] = y = x + gain * ring[t % size].clone()
        return (t + 1, ring), y

    return scan(step, (0, xs.new_zeros(size)), xs, compile=True)[1]


def timed(title: str, runs: dict[str, Run], rounds: int) -> dict[str, float]:
    check_agreement(runs)
    times = median_seconds(runs, rounds, warmups=2)
    print(title, *(f"  {name}: {time * 1e3:,.2f} ms" for name, time in times.items()), sep="\n")
    return times


def rows(device: torch.device, lengths: tuple[int, ...] = (100, 1000, 10_000)) -> None:
    w = (torch.randn(WIDTH, WIDTH, device=device) / 8).requires_grad_()
    forms = {"list": with_list, "ys": with_ys, "row writes": with_row_writes}
    times = {}
    for length in lengths:
        xs = torch.randn(length, BATCH, WIDTH, device=device)
        runs = {name: training(form, xs, w) for name, form in forms.items()}
        row = timed(f"An RNN of {length:,} steps, forward and backward", runs, rounds=21)
        report("row writes / ys", row["row writes"] / row["ys"], at_most=1.5)
        print(f"speed-up over the list: {row['list'] / row['row writes']:.1f}")
        times[length] = row["row writes"]
    for short, long in itertools.pairwise(lengths):
        report(f"row writes, {long:,} / {short:,} steps", times[long] / times[short], at_most=13)


def ring(device: torch.device, steps: int = 20_000) -> None:
    xs, gain = torch.randn(steps, device=device), torch.tensor(0.5, device=device).requires_grad_()
    times = {}
    for size in (400, 8000):
        forms = {"list": echo_with_list, "ring": echo_with_ring}
        runs = {n: training(functools.partial(form, size), xs, gain) for n, form in forms.items()}
        title = f"An echo after {size:,} of {steps:,} steps, forward and backward"
        times[size] = timed(title, runs, rounds=7)["ring"]
    report("ring, twenty times the size", times[8000] / times[400], at_most=1.2)


def main() -> None:
    device = setup(__doc__).device
    rows(device)
    print()
    ring(device)


if __name__ == "__main__":
    main()
