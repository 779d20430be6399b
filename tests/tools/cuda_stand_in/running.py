"""Starts pytest in a process that has the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

from .build import Sanitizer

# Python itself leaks at exit. Torch is not instrumented, so its locks are not all seen.
_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0",
    "TSAN_OPTIONS": "halt_on_error=1:detect_deadlocks=0:ignore_noninstrumented_modules=1",
}


def run_pytest(
    sanitizer: Sanitizer, preload: list[Path], arguments: list[str], captures: bool = False
) -> subprocess.CompletedProcess[str]:
    env = os.environ | {
        "LD_PRELOAD": " ".join(map(str, preload)),
        "EMULATED_GPU_FLAGS": " ".join([*sanitizer.flags, *sanitizer.first_includes]),
        "OMP_NUM_THREADS": "1",
    }
    env |= {name: f"{options}:{env.get(name, '')}" for name, options in _OPTIONS.items()}
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--emulate-gpu", *arguments]
    return subprocess.run(command, env=env, capture_output=captures, text=True)
