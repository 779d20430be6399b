"""What a call of a rolled loop costs, and what the dtype does to a small cell."""

import torch
from measure import median_seconds, report, setup
from peers import PEERS
from workloads import WORKLOADS

from torch_tensorarray import scan

BATCH, HIDDEN = 16, 32


def training(peer, name, steps, device, dtype=torch.float32):
    workload = WORKLOADS[name]
    x = torch.randn(steps, BATCH, HIDDEN, device=device, dtype=dtype, requires_grad=True)
    parameters = [
        (torch.randn(shape, device=device, dtype=dtype) * 0.7 / HIDDEN**0.5).requires_grad_()
        for shape in workload.parameters(HIDDEN)
    ]
    return PEERS[peer](workload, x, None, parameters)


def one_step(device, compile):
    w, h, xs = (
        torch.randn(s, device=device)
        for s in [(HIDDEN, HIDDEN), (BATCH, HIDDEN), (1, BATCH, HIDDEN)]
    )

    def step(h, x):
        h = torch.tanh(x + h @ w)
        return h, h

    def with_a_list():
        state, ys = h, []
        for x in xs:
            state, y = step(state, x)
            ys.append(y)
        return state, torch.stack(ys)

    return with_a_list if compile is None else lambda: scan(step, h, xs, compile=compile)


def main() -> None:
    device, peers = setup(__doc__).device, ["eager list", "rolled"]
    ways = {"the list": None, "plain": False, "rolled": True}
    times = median_seconds({name: one_step(device, way) for name, way in ways.items()}, rounds=5001)
    print("One step, forward:", ", ".join(f"{name} {t * 1e6:.0f} µs" for name, t in times.items()))
    report("Its time / the plain loop's", times["rolled"] / times["plain"], at_most=2)
    for steps in (1, 10):
        runs = {peer: training(peer, "rnn", steps, device) for peer in peers}
        plain, rolled = median_seconds(runs, rounds=501).values()
        print(f"RNN, {steps} steps: the list {plain * 1e3:.2f} ms, rolled {rolled * 1e3:.2f} ms")
    report("Ten steps, time / list", rolled / plain, at_most=0.6)

    limits = {torch.float32: None, torch.bfloat16: 1.5, torch.float64: 2.5}
    runs = {(peer, d): training(peer, "lstm", 1000, device, d) for peer in peers for d in limits}
    times = median_seconds(runs, rounds=11)
    for dtype, limit in limits.items():
        plain, rolled = (times[peer, dtype] for peer in peers)
        print(f"LSTM in {dtype}: the list {plain * 1e3:.0f} ms, rolled {rolled * 1e3:.1f} ms")
        if limit:
            report("Its time / float32's", rolled / times["rolled", torch.float32], at_most=limit)


if __name__ == "__main__":
    main()
