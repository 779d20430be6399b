"""Side-by-side measurement, shared by the benchmarks."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

Run = Callable[[], object]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # Up to torch 2.15.


def setup(
    description: str | None, parser: argparse.ArgumentParser | None = None
) -> argparse.Namespace:
    """Parses the options that all benchmarks take, and prints what is being measured on."""
    parser = parser or argparse.ArgumentParser()
    parser.description = description
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*torch.jit.* is deprecated")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    on_gpu = args.device.type == "cuda"
    hardware = (
        torch.cuda.get_device_name(args.device) if on_gpu else f"{args.threads} CPU thread(s)"
    )
    print(f"torch {torch.__version__}, {hardware}\n")
    return args


def seconds(run: Run) -> float:
    """The time of one call, with the GPU's work included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def median_seconds(runs: dict[str, Run], rounds: int = 21, warmups: int = 3) -> dict[str, float]:
    """The runs take turns, so that a busy machine slows them all alike."""
    samples = [{name: seconds(run) for name, run in runs.items()} for _ in range(warmups + rounds)]
    return {name: statistics.median(row[name] for row in samples[warmups:]) for name in runs}


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most tensor memory that `run` holds at once, beyond what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def training(forward: Callable[..., torch.Tensor], *arguments: object) -> Run:
    """One forward and backward pass, which returns the output and the gradients."""
    inputs = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]

    def run() -> object:
        output = forward(*arguments)
        return output.detach(), *torch.autograd.grad(output.sum(), inputs)

    return run


def check_agreement(runs: dict[str, Run], tolerance: float = 1e-3) -> None:
    """Each run's tensors must match the first run's, relative to their largest entry."""
    (_, reference), *others = ((name, run()) for name, run in runs.items())
    for name, results in others:
        for got, wanted in zip(results, reference, strict=True):
            if not isinstance(got, torch.Tensor):
                got = torch.tensor(np.asarray(got), device=wanted.device)
            error = (got - wanted).abs().max() / wanted.abs().max()
            assert error <= tolerance, f"{name} is off by {error:.1e}"


def report(
    label: str, ratio: float, at_most: float | None = None, at_least: float | None = None
) -> None:
    met = ratio <= at_most if at_most else ratio >= at_least
    target = f"at most {at_most}" if at_most else f"at least {at_least}"
    print(f"{label}: {ratio:.2f} (target: {target}; {'met' if met else 'MISSED'})")
