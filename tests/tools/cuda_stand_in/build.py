"""Compiles the stand-in."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from torch_tensorarray import library_path
from torch_tensorarray._native import loader, recipe

HERE = Path(__file__).parent
FOLDER = HERE.parents[2] / "build" / "cuda-stand-in"
TORCH = Path(torch.__file__).parent
# The stand-in has declared what csrc/cuda needs of these, so they are empty.
HEADERS = """
    cuda_runtime.h cuda_runtime_api.h cuda_bf16.h cuda_fp16.h c10/cuda/CUDACachingAllocator.h
    c10/cuda/CUDAException.h c10/cuda/CUDAGraphsC10Utils.h c10/cuda/CUDAGuard.h
    c10/cuda/CUDAStream.h
""".split()
FLAGS = [
    *"-std=c++20 -fPIC -fvisibility-inlines-hidden -DAT_PER_OPERATOR_HEADERS".split(),
    *"-DTENSORARRAY_WITH_CUDA -DTORCHS_CUDART_VERSION=12080".split(),
]


class Sanitizer(NamedTuple):
    runtime: str
    flags: list[str]  # For all that runs as device code.
    for_csrc: list[str]
    for_the_host: list[str]
    for_the_scheduler: list[str]
    first_includes: tuple[str, ...] = ()  # Flags for folders whose files displace those of csrc.


_ADDRESS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
SANITIZERS = {
    "address": Sanitizer("libasan.so", _ADDRESS, ["--coverage"], _ADDRESS, []),
    "thread": Sanitizer("libtsan.so", ["-fsanitize=thread"], [], [], ["-DWATCHES_FOR_RACES"]),
}


def _compiler(*arguments: str | Path) -> bytes:
    command = [*recipe.compiler_command(), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _made_once(name: str, key: object, *arguments: str | Path) -> Path:
    path = FOLDER / name.format(hashlib.sha256(repr(key).encode()).hexdigest()[:12])
    done = path.with_suffix(".done")
    if not done.exists():
        _compiler(*arguments, "-o", path)
        done.touch()
    return path


def _object(source: Path, flags: list[str], first_includes: tuple[str, ...]) -> Path:
    folders = FOLDER / "include", HERE.parent, loader.sources(), TORCH / "include"
    arguments = [*FLAGS, *flags, *first_includes, *(f"-I{folder}" for folder in folders), source]
    key = FLAGS, flags, _compiler("-E", *arguments)
    return _made_once(f"{source.stem}-{{}}.o", key, "-c", *arguments)


def build(sanitizer: Sanitizer) -> tuple[list[Path], list[Path]]:
    """Returns the objects, and the libraries that a process has to load first."""
    for header in HEADERS:
        (FOLDER / "include" / header).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / "include" / header).touch()
    units = {
        HERE / "host_side.cpp": [*sanitizer.for_the_host, *sanitizer.for_csrc],
        HERE / "device_side.cpp": ["-Og", "-g1", *sanitizer.flags, *sanitizer.for_csrc],
        HERE / "runtime.cpp": [],
        HERE.parent / "emulated_gpu" / "scheduler.cpp": ["-O1", *sanitizer.for_the_scheduler],
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(
            pool.map(lambda unit: _object(*unit, sanitizer.first_includes), units.items())
        )
    libraries = [Path(library_path()), TORCH / "lib/libtorch_cpu.so", TORCH / "lib/libc10.so"]
    linking = [*sanitizer.flags, *sanitizer.for_csrc, "-shared", *objects, *libraries]
    linking += [f"-Wl,-rpath,{path.parent}" for path in libraries]
    # libstdc++ must load right after a sanitizer, or a thrown exception aborts.
    first = [_compiler(f"-print-file-name={name}") for name in (sanitizer.runtime, "libstdc++.so")]
    stand_in = _made_once("stand_in-{}.so", linking, *linking)
    return objects, [*(Path(path.decode().strip()) for path in first), stand_in]
