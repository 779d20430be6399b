import argparse
import os
import sys
import time
from pathlib import Path

import torch

import gpu_check

from .parts import run_command, run_tests

ROOT = Path(__file__).parents[3]
# The share of the time limit at which the tests stop. The benchmarks then have the device alone.
TESTS_END = 0.65
# Each with its arguments, and its weight in sharing the time that is left.
BENCHMARKS = {
    "stack": ([], 1),
    "against_list": ([], 2),
    "contiguous": ([], 2),
    "loops": (["--no-plot", "--peers", "JAX", "JAX unroll 8", "cuDNN"], 5),
    "against_jax": ([], 4),
    "arrays_in_loops": ([], 2),
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m gpu_check", description=gpu_check.__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; to try this, pass --device cpu")
    if args.minutes <= 0 or args.workers < 1:
        parser.error("--minutes and --workers must be positive")
    return args


def write_report(path, outcomes):
    rows = [f"| {name} | {o.summary} | {seconds:.0f} |" for name, (o, seconds) in outcomes.items()]
    sections = [f"\n## {name}\n\n```\n{o.text.strip()}\n```" for name, (o, _) in outcomes.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "\n".join(["| Part | Outcome | Seconds |", "|---|---|---|", *rows, *sections, ""])
    )


def main():
    args, start, outcomes = parse_arguments(), time.monotonic(), {}
    limit, report = 60 * args.minutes, args.report.resolve()
    os.chdir(ROOT)
    search_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    os.environ.update(PYTHONPATH=search_path, PYTHONUNBUFFERED="1")
    if args.device == "cuda":  # Code for this GPU alone compiles soonest.
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", capability)

    def part(name, run, *arguments):
        began = time.monotonic()
        outcome = run(*arguments)
        outcomes[name] = outcome, time.monotonic() - began
        print(f"{name}: {outcome.summary}", flush=True)
        write_report(report, outcomes)  # After each part, in case this process is stopped.
        return outcome.is_good

    python, end, tests_end = sys.executable, start + limit, start + TESTS_END * limit
    if part("Build", run_command, [python, "-c", "import torch_tensorarray"], end):
        self_check_end = min(time.monotonic() + 60, end)
        part("Self-check", run_command, [python, "-m", "torch_tensorarray"], self_check_end)
        part("Tests", run_tests, "tests", args.device, args.workers, tests_end)
        weight_left = sum(weight for _, weight in BENCHMARKS.values())
        for name, (options, weight) in BENCHMARKS.items():
            command = [python, f"benchmarks/{name}.py", "--device", args.device, *options]
            now = time.monotonic()
            part(
                f"Benchmark {name}", run_command, command, now + (end - now) * weight / weight_left
            )
            weight_left -= weight
    print(f"The report is {report}")
    return 0 if all(outcome.is_good for outcome, _ in outcomes.values()) else 1


sys.exit(main())
