"""Finds the build that fits this torch, and compiles it once if there is none."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch

from . import recipe

_PACKAGE = Path(__file__).parents[1]
_INSTALLED_BUILDS = _PACKAGE / "_native" / "lib"


def sources() -> Path:
    installed = _PACKAGE / "csrc"
    return installed if installed.is_dir() else _PACKAGE.parent / "csrc"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_tensorarray"


def _installed_build(name: str) -> Path | None:
    # A wheel's CUDA kernels run without the toolkit that compiled them.
    pattern = name if recipe.cuda_toolkit() else f"{name.rpartition('-')[0]}-*"
    return max(_INSTALLED_BUILDS.glob(pattern), default=None)


def _compile_into_cache(name: str) -> None:
    import filelock
    import ninja

    recipe.check_compiler()
    cache_folder().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_folder() / f"{name}.lock"):
        if (cache_folder() / name).is_dir():
            return
        for abandoned in cache_folder().glob(f"{name}.partial.*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        print(
            f"torch_tensorarray: compiling for torch {torch.__version__}. "
            "This happens once, and takes a few minutes.",
            file=sys.stderr,
        )
        run = subprocess.run(
            [sys.executable, recipe.__file__, sources(), cache_folder()],
            env={
                **os.environ,
                "PATH": os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()]),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if not (cache_folder() / name).is_dir():
            log = cache_folder() / f"{name}.log"
            log.write_text(run.stdout)
            errors = [line for line in run.stdout.splitlines() if "error" in line.lower()]
            raise recipe.BuildError(
                f"torch_tensorarray did not compile for torch {torch.__version__}. It needs "
                f"{recipe.COMPILERS}, and Python's headers (on Debian and Ubuntu: apt install g++ "
                "python3-dev). "
                f"To leave out the CUDA kernels, set TORCH_TENSORARRAY_CUDA=0. From {log}:\n"
                + "\n".join(line[:300] for line in errors[:10])
            )


def find_or_build() -> Path:
    name = recipe.build_name(sources())
    if installed := _installed_build(name):
        return installed
    if not (cache_folder() / name).is_dir():
        _compile_into_cache(name)
    return cache_folder() / name


def load_binding(directory: Path) -> ModuleType:
    if not recipe.IS_LINUX:
        ctypes.CDLL(str(directory / recipe.CORE_LIBRARY), ctypes.RTLD_GLOBAL)
    spec = importlib.util.spec_from_file_location(f"{__package__}._C", directory / recipe.BINDING)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    return module
