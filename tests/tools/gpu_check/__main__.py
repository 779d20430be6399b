import argparse
import functools
import os
import shutil
import sys
import time
from pathlib import Path

import torch

import gpu_check

from .parts import Outcome, run_command, run_tests
from .report import Report

ROOT = Path(__file__).parents[3]
SELF_CHECK = [sys.executable, "-m", "torch_tensorarray"]
PEERS = ["--no-plot", "--peers", "JAX", "JAX unroll 8", "cuDNN"]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m gpu_check", description=gpu_check.__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--run", type=int, choices=[1, 2], help="only that run; by default both")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit of each run")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; to try this, pass --device cpu")
    if args.minutes <= 0 or args.workers < 1:
        parser.error("--minutes and --workers must be positive")
    return args


def sanitized(tool, deadline):
    """The self-check, since it is short and launches each kind of kernel."""
    folders = [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        return Outcome("skipped: no compute-sanitizer", "", True)
    command = [program, "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "kns=tensorarray", "--kernel-name", "kns=fused_steps"]
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return run_command([*command, *SELF_CHECK], deadline, env)


def parts_of(run, args, report):
    """In the order of their worth: a name, a weight in sharing the time, and what to call."""

    def benchmark(name, *options):
        command = [sys.executable, f"benchmarks/{name}.py", "--device", args.device, *options]
        return functools.partial(run_command, command)

    def tests(deadline):
        return run_tests("tests", args.device, args.workers, deadline, report.folder / "claims")

    if run == 1:
        return [
            ("Self-check", 3, functools.partial(run_command, SELF_CHECK)),
            ("Tests", 9, tests),
            ("RNN and LSTM", 4, benchmark("loops", *PEERS, "--workloads", "rnn", "lstm")),
        ]
    others = "gru", "elementwise", "random-access"
    return [
        ("memcheck", 3, functools.partial(sanitized, "memcheck")),
        ("racecheck", 3, functools.partial(sanitized, "racecheck")),
        ("roll on libraries' shapes", 4, benchmark("library_shapes")),
        ("Other cells", 3, benchmark("loops", *PEERS, "--workloads", *others)),
        ("against_jax", 2, benchmark("against_jax")),
        *(
            (name, 1, benchmark(name))
            for name in ("stack", "against_list", "contiguous", "arrays_in_loops")
        ),
        ("Tests", 3, tests),  # Those that the first run had no time for.
    ]


def carry_out(run, args, report):
    end = time.monotonic() + 60 * args.minutes

    def part(name, call, deadline):
        began, outcome = time.monotonic(), call(deadline)
        print(f"{name}: {outcome.summary}", flush=True)
        report.add(name, outcome, time.monotonic() - began)
        return outcome.is_good

    build = functools.partial(run_command, [sys.executable, "-c", "import torch_tensorarray"])
    parts = parts_of(run, args, report) if part("Build", build, end) else []
    for number, (name, weight, call) in enumerate(parts):
        share, now = weight / sum(weight for _, weight, _ in parts[number:]), time.monotonic()
        part(name, call, now + (end - now) * share)


def main():
    args = parse_arguments()
    report = Report(args.report.resolve(), goes_on=args.run == 2)
    os.chdir(ROOT)
    search_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    os.environ.update(PYTHONPATH=search_path, PYTHONUNBUFFERED="1")
    if args.device == "cuda":  # Code for this GPU alone compiles soonest.
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", capability)
    for run in [args.run] if args.run else [1, 2]:
        carry_out(run, args, report)
    print(f"The report is {report.path}")
    return 0 if report.is_good() else 1


sys.exit(main())
