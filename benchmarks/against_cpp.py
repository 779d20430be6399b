"""Five loops of fields.py, forward only: as a list, rolled, in plain C++, and on two threads."""

import ctypes
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from against_jax import in_torch, torch_functions
from fields import FIELDS
from measure import check_agreement, median_seconds, report, seconds, setup

CPU = torch.device("cpu")


def build(source: Path, *flags: str) -> ctypes.CDLL:
    """It is linked apart, since -ffast-math would make the library flush subnormals for all."""
    with tempfile.TemporaryDirectory() as folder:
        compile = ["c++", "-O3", "-march=native", "-fPIC", *flags, "-c", source, "-o", "loops.o"]
        for command in compile, ["c++", "-shared", "loops.o", "-lm", "-o", "loops.so"]:
            subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/loops.so")


def forward(name: str, compile: bool):
    objective, parameters, data = FIELDS[name](torch_functions(CPU, compile))
    return lambda: [objective(*parameters, *data)]


def by_hand(function, name: str):
    _, parameters, data = FIELDS[name](torch_functions(CPU, False))
    function.restype = ctypes.c_double
    return lambda: [function(*(ctypes.c_void_p(t.data_ptr()) for t in (*parameters, *data)))]


def on_threads(count: int, run):
    return lambda: (torch.set_num_threads(count), run())


def main() -> None:
    setup(__doc__)
    library, ratios = build(Path(__file__).with_name("fields.cpp").resolve(), "-ffast-math"), []
    print("| Loop | List, ms | Rolled, ms | C++, ms | Rolled / C++ |\n|---|---|---|---|---|")
    for name in "burgers", "qubits", "fdtd", "orbits", "trackers":
        runs = {"rolled": forward(name, True), "C++": by_hand(getattr(library, name), name)}
        check_agreement(runs)
        plain, (rolled, limit) = seconds(forward(name, False)), median_seconds(runs).values()
        ratios.append(rolled / limit)
        times = " | ".join(f"{time * 1e3:.2f}" for time in (plain, rolled, limit))
        print(f"| {name} | {times} | {ratios[-1]:.2f} |", flush=True)
    print()
    report("Time / C++, geometric mean", statistics.geometric_mean(ratios), at_most=1.5)
    both = in_torch(FIELDS["orbits"], CPU, True)
    for label, run in ("forward", forward("orbits", True)), ("with backward", both):
        one, two = median_seconds({str(n): on_threads(n, run) for n in (1, 2)}).values()
        report(f"orbits, {label}, speed-up on two threads", one / two, at_least=1.6)


if __name__ == "__main__":
    main()
