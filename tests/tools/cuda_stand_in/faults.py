"""Plants faults in copies of csrc's files, one at a time, and fails unless a test catches each."""

import argparse
import hashlib
import sys
from typing import NamedTuple

from torch_tensorarray._native import loader

from . import build
from .running import run_pytest


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str
    message: str  # What the failure has to say, so that no other cause counts.
    sanitizer: str = "address"


_ARRAYS, _LOADING = "tests/gpu/test_array_kernels.py", "tests/gpu/test_loading.py"
FAULTS = {
    "missing-barrier": Fault(
        "prelude/cuda_block.cuh",
        "__syncthreads();\n        spread<",
        "spread<",
        f"{_LOADING}::test_a_loop_runs_on_the_current_stream",
        "ThreadSanitizer: data race",
        "thread",
    ),
    "signed-overflow": Fault(
        "prelude/operators.h",
        "wrapping(a) * wrapping(b)",
        "a * b",
        "tests/loops/compiler/test_loop_launches.py::test_signed_integers_wrap_around",
        "runtime error: signed integer overflow",
    ),
    "one-too-far": Fault(
        "cuda/join.cu",
        "k * kThreads < count",
        "k * kThreads <= count",
        f"{_ARRAYS}::test_sizes_at_the_edges_of_a_block_and_a_tile",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "misaligned-word": Fault(
        "cuda/transfer.cu",
        "reinterpret_cast<uintptr_t>(plan.dense) | ",
        "",
        f"{_ARRAYS}::test_each_dtype_aligned_or_not",
        "misaligned address",
    ),
    "32-bit-offset": Fault(
        "cuda/transfer.cu",
        "(slot * plan.columns + column) * words_per_cell",
        "unsigned((slot * plan.columns + column) * plan.cell_bytes) / sizeof(Word)",
        f"{_ARRAYS}::test_offsets_beyond_32_bits",
        "assert (False)",
    ),
    "wrong-stream": Fault(
        "cuda/launchers.cpp",
        "launch_transfer(plan, c10::cuda::getCurrentCUDAStream())",
        "launch_transfer(plan, nullptr)",
        f"{_ARRAYS}::test_the_arrays_calls_reach_the_kernels",
        "it launches on a stream that has none of torch's work",
    ),
    "wrong-device": Fault(
        "cuda/streams.cpp",
        "const c10::cuda::CUDAGuard guard(device);\n  return",
        "return",
        f"{_ARRAYS}::test_a_capture_is_seen_on_the_tensors_gpu",
        "makes a context on a GPU that has no tensors",
    ),
    "no-shared-memory": Fault(
        "cuda/loading.cpp",
        "launch.shared_bytes, c10::cuda::current_device()",
        "48 * 1024, c10::cuda::current_device()",
        f"{_LOADING}::test_each_gpu_gets_launches_that_it_takes",
        "too much shared memory",
    ),
}


def is_caught(fault: Fault) -> bool:
    text = (loader.sources() / fault.file).read_text()
    assert fault.right in text, f"{fault.file} no longer has {fault.right!r}"
    text = text.replace(fault.right, fault.wrong)
    # The cache of kernels knows the copy only by its path.
    folder = build.FOLDER / "faults" / hashlib.sha256(text.encode()).hexdigest()[:12]
    (folder / fault.file).parent.mkdir(parents=True, exist_ok=True)
    (folder / fault.file).write_text(text)
    sanitizer = build.SANITIZERS[fault.sanitizer]._replace(first_includes=(f"-I{folder}",))
    _, preload = build.build(sanitizer)
    run = run_pytest(sanitizer, preload, ["-x", "--tb=short", fault.test], captures=True)
    if run.returncode and fault.message in run.stdout + run.stderr:
        return True
    print(run.stdout, run.stderr)
    return False


def main() -> int:
    parser = argparse.ArgumentParser("python -m cuda_stand_in.faults", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    outcomes = []
    for name in parser.parse_args().only:
        outcomes.append(is_caught(FAULTS[name]))
        print(f"{name}: {'caught' if outcomes[-1] else 'NOT CAUGHT'}", flush=True)
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
