"""`roll` on loops with the shapes of those in library_loops.py, for a machine with only torch."""

import argparse
import functools
from collections.abc import Callable

import torch
from library_loops import with_gradients
from measure import Run, check_agreement, median_seconds, seconds, setup
from torch import Tensor

from torch_tensorarray import roll


def crf(emissions: Tensor, transitions: Tensor) -> Tensor:
    score = emissions[0]
    for t in range(1, len(emissions)):
        new = (score[:, :, None] + transitions + emissions[t][:, None]).logsumexp(1)
        score = torch.where(emissions[t, :, :1] > -1, new, score)
    return score.logsumexp(1)


def viterbi(emissions: Tensor, transitions: Tensor) -> Tensor:
    score, history = emissions[0].detach(), []
    for row in emissions.detach():
        score, best = (score[:, :, None] + transitions.detach() + row[:, None]).max(1)
        history.append(best)
    return torch.stack(history)


def liquid_network(xs: Tensor, weights: Tensor, reversal: Tensor) -> Tensor:
    v, states = torch.zeros_like(xs[0]), []
    for x in xs:
        for _ in range(6):
            conductance = weights.abs() * (v[:, :, None] - reversal).sigmoid()
            v = (v + x + (conductance * reversal).sum(1)) / (2 + conductance.sum(1))
        states.append(v)
    return torch.stack(states)


def selective_scan(decays: Tensor, inputs: Tensor, readouts: Tensor) -> Tensor:
    state, ys = torch.zeros_like(inputs[0]), []
    for t in range(len(inputs)):
        state = decays[t].sigmoid() * state + inputs[t]
        ys.append((state @ readouts[t][..., None])[..., 0])
    return torch.stack(ys, -1)


def linear_attention(keys: Tensor, values: Tensor, decay: Tensor) -> Tensor:
    above, below, most = torch.zeros_like(keys[0]), torch.zeros_like(keys[0]), keys[0] - 30
    ys = torch.zeros_like(keys)
    for t in range(len(keys)):
        faded = most - decay.exp()
        most = torch.maximum(faded, keys[t])
        old, new = (faded - most).exp(), (keys[t] - most).exp()
        above, below = old * above + new * values[t], old * below + new
        ys[t] = above / below
    return ys


def advantages(deltas: Tensor, ends: Tensor) -> Tensor:
    advantage, ys = torch.zeros_like(deltas[0]), torch.empty_like(deltas)
    for t in reversed(range(len(deltas))):
        advantage = deltas[t] + 0.94 * (ends.detach()[t] < 0.8) * advantage
        ys[t] = advantage
    return ys * ends


def recurrent_policy(xs: Tensor, w_ih: Tensor, w_hh: Tensor) -> Tensor:
    h = c = xs.new_zeros(xs.shape[1], w_hh.shape[1])
    ys = []
    for x in xs:
        goes_on = x[:, :1] < 0.5
        h, c = torch.lstm_cell(x, (goes_on * h, goes_on * c), w_ih, w_hh)
        ys.append(h)
    return torch.stack(ys)


def spiking_network(xs: Tensor, first: Tensor, second: Tensor) -> Tensor:
    hidden, last, spikes = torch.zeros_like(xs[0] @ first), xs.new_zeros(xs.shape[1], 4), []
    for x in xs:
        hidden = 0.9 * hidden + x @ first - 0.3 * hidden.sigmoid()
        last = 0.9 * last + hidden.sigmoid() @ second - 0.3 * last.sigmoid()
        spikes.append(last.sigmoid())
    return torch.stack(spikes)


def runge_kutta(steps: Tensor, y: Tensor, up: Tensor, down: Tensor) -> Tensor:
    def slope(y: Tensor) -> Tensor:
        return (y @ up).tanh() @ down - y

    ys = []
    for dt in steps.abs() / 200:
        a = slope(y)
        b = slope(y + dt / 2 * a)
        c = slope(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + slope(y + dt * c))
        ys.append(y)
    return torch.stack(ys)


STEPS = -1
SHAPES = {
    crf: [(STEPS, 8, 9), (9, 9)],
    viterbi: [(STEPS, 8, 9), (9, 9)],
    liquid_network: [(STEPS, 8, 8), (8, 8), (8, 8)],
    selective_scan: [(STEPS, 2, 32, 8), (STEPS, 2, 32, 8), (STEPS, 2, 8)],
    linear_attention: [(STEPS, 2, 16), (STEPS, 2, 16), (16,)],
    advantages: [(STEPS, 16, 1), (STEPS, 16, 1)],
    recurrent_policy: [(STEPS, 4, 8), (64, 8), (64, 16)],
    spiking_network: [(STEPS, 8, 8), (8, 16), (16, 4)],
    runge_kutta: [(STEPS,), (8, 4), (4, 16), (16, 4)],
}


def plain_and_rolled(
    loop: Callable[..., Tensor], steps: int, device: torch.device | str
) -> dict[str, Run]:
    shapes = [[steps if size == STEPS else size for size in shape] for shape in SHAPES[loop]]
    inputs = [(0.5 * torch.randn(shape, device=device)).requires_grad_() for shape in shapes]
    ways = {"plain": loop, "rolled": roll(loop, strict=True)}
    return {name: functools.partial(with_gradients, way, inputs, []) for name, way in ways.items()}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    args = setup(__doc__, parser)
    for loop in SHAPES:
        runs = plain_and_rolled(loop, args.steps, args.device)
        first = seconds(runs["rolled"])
        check_agreement(runs, tolerance=1e-2)
        plain, rolled = median_seconds(runs, rounds=3, warmups=0).values()
        print(
            f"{loop.__name__}: plain {plain * 1e3:.0f} ms, rolled {rolled * 1e3:.1f} ms, which is "
            f"{plain / rolled:.1f} times as fast, first call {first:.1f} s"
        )


if __name__ == "__main__":
    main()
