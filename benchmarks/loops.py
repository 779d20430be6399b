"""Rolled loops beside their peers: forward and backward, as a table and a plot."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch
from measure import check_agreement, median_seconds, peak_bytes, report, setup
from peers import OTHER_FRAMEWORKS, PEERS
from workloads import WORKLOADS

IN_BFLOAT16 = ("lstm", 64, 1024)
# (workload, batch, hidden): the speed-ups wanted over the eager list and over JAX.
CASES = {
    "cpu": {
        ("rnn", 16, 32): (8, 1),
        ("lstm", 16, 32): (8, 1),
        ("gru", 15, 37): (3, None),
        ("elementwise", 15, 37): (3, None),
        ("oscillator", 15, 37): (3, None),
        ("crf", 15, 37): (3, None),
        ("random-access", 16, 32): (None, None),
        ("rnn", 64, 256): (1.3, 1),
    },
    "cuda": {
        ("rnn", 64, 256): (15, 1),
        ("lstm", 64, 256): (20, 1),
        ("gru", 64, 256): (20, 1),
        ("elementwise", 64, 256): (None, None),
        ("random-access", 64, 256): (7, 1),
        IN_BFLOAT16: (5, None),
    },
}
PLOTTED_LENGTHS = (100, 1000, 10000)


def measure(case, steps, device, peers):
    """Seconds and peak bytes for each peer that applies."""
    name, batch, hidden = case
    workload = WORKLOADS[name]
    dtype = torch.bfloat16 if case == IN_BFLOAT16 else torch.float32
    peers = [peer for peer in peers if dtype is torch.float32 or peer not in OTHER_FRAMEWORKS]
    x = torch.randn(steps, batch, hidden, device=device, dtype=dtype, requires_grad=True)
    parents = (torch.rand(steps, batch) * torch.arange(1, steps + 1)[:, None]).long().to(device)
    parameters = [
        (torch.randn(shape, device=device, dtype=dtype) * 0.7 / hidden**0.5).requires_grad_()
        for shape in workload.parameters(hidden)
    ]
    runs = {peer: run for peer in peers if (run := PEERS[peer](workload, x, parents, parameters))}
    # The list sums its weights' gradients in bfloat16, which loses most of a long loop's terms.
    checked = {p: run for p, run in runs.items() if dtype is torch.float32 or p != "eager list"}
    check_agreement(checked, tolerance=1e-3 if dtype is torch.float32 else 0.1)
    times = median_seconds(runs, rounds=11 if x.numel() < 2**20 else 7, warmups=2)
    return times, {
        p: peak_bytes(run, device) for p, run in runs.items() if p not in OTHER_FRAMEWORKS
    }


def check_targets(case, times, peaks, device):
    label = "{} {}x{}".format(*case)
    over_list, over_jax = CASES[device.type][case]
    if over_list:
        report(
            f"{label}, speed-up over the list",
            times["eager list"] / times["rolled"],
            at_least=over_list,
        )
    if over_jax and "JAX" in times:
        jax = min(times["JAX"], times.get("JAX unroll 8", 1e9))
        report(f"{label}, speed-up over JAX", jax / times["rolled"], at_least=over_jax)
    if case == IN_BFLOAT16 and "cuDNN" in times:
        report(f"{label}, time / cuDNN", times["rolled"] / times["cuDNN"], at_most=1.5)
    most = 3 if WORKLOADS[case[0]].reads_earlier_rows else 2
    report(f"{label}, memory / list", peaks["rolled"] / peaks["eager list"], at_most=most)


def table(results):
    peers = [peer for peer in PEERS if any(peer in times for times, _ in results.values())]
    rows = [["Workload", "Batch, hidden", *peers], ["---"] * (2 + len(peers))]
    for (name, batch, hidden), (times, _) in results.items():
        rows.append(
            [
                name,
                f"{batch}, {hidden}",
                *(f"{times[p] * 1e3:.1f}" if p in times else "" for p in peers),
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(case, by_length, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    figure.suptitle("{}, batch {}, hidden {}: forward and backward".format(*case))
    panels = [("time (ms)", 1e3), ("peak tensor memory (MiB)", 2**-20)]
    for kind, (axes, (label, scale)) in enumerate(zip(figure.subplots(1, 2), panels)):
        for color, peer in enumerate(PEERS):
            points = {
                steps: r[kind][peer] * scale for steps, r in by_length.items() if peer in r[kind]
            }
            if points:
                width = 3 if peer == "rolled" else 1.2
                axes.loglog(
                    *zip(*points.items()),
                    "o-",
                    label=peer,
                    color=f"C{color}",
                    linewidth=width,
                    markersize=4,
                )
        axes.set(xlabel="steps", ylabel=label)
        axes.legend(fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--peers", nargs="*", choices=list(PEERS)[2:], default=list(PEERS)[2:])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--no-plot", action="store_true")
    args = setup(__doc__, parser)
    if args.device.type == "cpu":  # The one way to give every framework the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    torch.backends.cudnn.allow_tf32 = False
    peers = ["eager list", "rolled", *args.peers]

    results = {}
    for case in CASES[args.device.type]:
        if case[0] in args.workloads:
            results[case] = measure(case, 1000, args.device, peers)
            check_targets(case, *results[case], args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "loops.md").write_text(table(results))
    print(f"\nMilliseconds for 1,000 steps:\n\n{table(results)}")
    if not args.no_plot and importlib.util.find_spec("matplotlib"):
        case = next(iter(results))
        by_length = {
            n: results[case] if n == 1000 else measure(case, n, args.device, peers)
            for n in PLOTTED_LENGTHS
        }
        plot(case, by_length, args.out / "loops.png")
    print(f"The results are in {args.out}.")


if __name__ == "__main__":
    main()
