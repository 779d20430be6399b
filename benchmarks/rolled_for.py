"""`roll` beside the plain loop and a hand-written `scan`, forward and backward."""

import argparse
import functools
import itertools
import warnings

import torch
from library_loops import LIBRARIES, Ways, with_gradients
from measure import check_agreement, median_seconds, report, seconds, setup

from torch_tensorarray import roll, scan

STEPS = 1000


def cell_of_its_own(cell, parameters, states=1):
    def plain(x):
        state, ys = (x.new_zeros(16, 32),) * states, []
        for t in range(x.size(1)):
            state = cell(x[:, t], state)
            ys.append(state[0])
        return torch.stack(ys, 1)

    def step(state, x):
        state = cell(x, state)
        return state, state[0]

    def by_hand(x):
        first = (x.new_zeros(16, 32),) * states
        return scan(step, first, x.transpose(0, 1), compile=True)[1].transpose(0, 1).contiguous()

    def inputs(steps):
        return (torch.randn(16, steps, 32, requires_grad=True),)

    return Ways(inputs, plain, roll(plain, strict=True), by_hand, parameters)


def rnn():
    w = (torch.randn(32, 32) / 8).requires_grad_()
    return cell_of_its_own(lambda x, state: (torch.tanh(x + state[0] @ w),), [w])


def lstm():
    cell = torch.nn.LSTMCell(32, 32)
    return cell_of_its_own(cell, list(cell.parameters()), states=2)


def compare(name, ways, limit):
    inputs = ways.inputs(STEPS)
    kinds = {"plain": ways.plain, "rolled": ways.rolled, "by hand": ways.by_hand}
    runs = {
        k: functools.partial(with_gradients, way, inputs, ways.parameters)
        for k, way in kinds.items()
    }
    first = seconds(runs["rolled"])
    check_agreement(runs, tolerance=1e-2)
    plain = median_seconds({"plain": runs.pop("plain")}, rounds=3, warmups=0)["plain"]
    rolled, by_hand = median_seconds(runs).values()
    print(
        f"{name}: plain {plain * 1e3:.0f} ms, rolled {rolled * 1e3:.1f} ms, which is "
        f"{plain / rolled:.1f} times as fast, by hand {by_hand * 1e3:.1f} ms, "
        f"first call {first:.1f} s"
    )
    report("  Its time / the hand-written scan's", rolled / by_hand, at_most=limit)


def short(x, w):
    h, ys = x[0], []
    for t in range(len(x)):
        h = torch.tanh(x[t] + h @ w)
        ys.append(h)
    return torch.stack(ys)


def stopping_early(x, w):
    h, count = x[0], 0
    while count < len(x) and h.abs().max() < 9:
        h, count = torch.tanh(h @ w), count + 1
    return h


def unable_to_roll(x, w):
    h = x[0]
    for row in x:
        h = torch.tanh(h @ w) + row.numpy().tobytes()[0]
    return h


def with_other_shapes(x, w):
    h = x[0]
    for row in x:
        h = torch.tanh(h @ w) + row[::2].sum(0)
    return h


def never_slower():
    w = torch.randn(32, 32) / 8
    cases = [(short, n) for n in (2, 5, 10, 20, 50)] + [(stopping_early, n) for n in (2, 5, 20)]
    for function, steps in [*cases, (unable_to_roll, 20), (with_other_shapes, 100)]:
        sizes = range(4, 200) if function is with_other_shapes else [16]
        inputs = [torch.randn(steps, size, 32) for size in sizes]
        supplies = {own: itertools.cycle(inputs) for own in (function, roll(function))}
        runs = {own: lambda own=own, xs=xs: own(next(xs), w) for own, xs in supplies.items()}
        plain, rolled = median_seconds(runs, rounds=151, warmups=20).values()
        report(f"{function.__name__}, {steps} steps, time / plain", rolled / plain, at_most=1.1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="", help="a part of the names to run")
    arguments = setup(__doc__, parser)
    if arguments.device.type != "cpu":
        torch.set_default_device(arguments.device)
    scan(lambda h, _: (h, None), torch.ones(1), length=1, compile=True)  # Imports Dynamo.
    for name, make in {"RNN": rnn, "LSTM": lstm, **LIBRARIES}.items():
        if arguments.only in name:
            compare(name, make(), 1.5 if name in LIBRARIES else 1.15)
    if arguments.only in "never slower" and arguments.device.type == "cpu":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*runs plain")
            never_slower()


if __name__ == "__main__":
    main()
