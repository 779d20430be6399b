"""The one way to compile the library, for setup.py and for the first import.

As a script, `python recipe.py CSRC PARENT` builds into `PARENT/<build name>`. It imports nothing
from the package, whose own import needs the result.
"""

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

CORE_LIBRARY = "libtensorarray.so"
BINDING = "_C.so"
PRELUDE = "prelude"  # The folder of what generated code includes. It is no part of the library.

# Torch names its architectures only where it sees a GPU. 8.0 also runs on 8.6 and 8.9.
_WITHOUT_A_GPU = ["sm_75", "sm_80", "sm_90"]
COMPILE_FLAGS = [
    "-O2",
    "-g0",
    "-fopenmp-simd",
    "-ffp-contract=fast",
    "-fvisibility-inlines-hidden",
    "-DAT_PER_OPERATOR_HEADERS",
]
COMPILERS = "GCC 11 or newer, or Clang 14 or newer"
# Only there is the binding linked to the core library. Elsewhere the loader loads that first.
IS_LINUX = sys.platform == "linux"


class BuildError(ImportError):
    """The library could not be compiled."""


@functools.cache
def cuda_toolkit() -> Path | None:
    """The CUDA toolkit that matches torch's build, if this machine has one."""
    if torch.version.cuda is None or os.environ.get("TORCH_TENSORARRAY_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    for nvcc in [f"{home}/bin/nvcc"] if home else ["/usr/local/cuda/bin/nvcc", "nvcc"]:
        if found := shutil.which(nvcc):
            banner = subprocess.run([found, "--version"], capture_output=True, text=True).stdout
            if f"release {torch.version.cuda.partition('.')[0]}." in banner:
                return Path(found).parents[1]
    return None


def _chosen_architectures() -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST", "")


def default_architectures(toolkit: Path) -> str:
    """Torch's own, as far as the toolkit knows them. The last one's PTX serves any newer GPU."""
    command = [str(toolkit / "bin" / "nvcc"), "--list-gpu-code"]
    known = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    used = set(re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list() or _WITHOUT_A_GPU)))
    numbers = sorted(int(number) for number in used if f"sm_{number}" in known)
    return ";".join(f"{number // 10}.{number % 10}" for number in numbers) + "+PTX"


def extra_flags() -> list[str]:
    return shlex.split(os.environ.get("TORCH_TENSORARRAY_CXXFLAGS", ""))


def _on_linux(*flags: str) -> tuple[str, ...]:
    return flags if IS_LINUX else ()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def build_name(csrc: Path) -> str:
    """Names all that a binary depends on. The part after the last dash is the CUDA variant."""
    files = [
        Path(__file__),
        *sorted(path for path in csrc.rglob("*.*") if path.parent.name != PRELUDE),
    ]
    sources = _digest(repr(extra_flags()).encode(), *(path.read_bytes() for path in files))
    variant = f"cuda{_digest(_chosen_architectures().encode())}" if cuda_toolkit() else "cpu"
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    return f"torch{torch.__version__}-{python}-{platform.machine()}-{sources}-{variant}"


def _translation_unit(folder: Path, scratch: Path) -> str:
    """One file for a whole folder, because nearly all the time goes to parsing torch's headers."""
    unit = scratch / f"{folder.name}.cpp"
    names = sorted(path.relative_to(folder.parent) for path in folder.glob("*.cpp"))
    unit.write_text("".join(f'#include "{name}"\n' for name in names))
    return str(unit)


def _compile(csrc: Path, scratch: Path, output: Path) -> None:
    toolkit = cuda_toolkit()
    if toolkit:
        architectures = _chosen_architectures() or default_architectures(toolkit)
        os.environ.update(CUDA_HOME=str(toolkit), TORCH_CUDA_ARCH_LIST=architectures)
    # Only now: it reads the environment as it loads.
    import setuptools
    from torch.utils import cpp_extension

    left_out = {"python", PRELUDE} if toolkit else {"python", PRELUDE, "cuda"}
    folders = sorted(path for path in csrc.iterdir() if path.is_dir() and path.name not in left_out)
    sources = [
        str(csrc / "library.cpp"),
        *(_translation_unit(path, scratch) for path in folders),
    ]
    flags = [*COMPILE_FLAGS, *_on_linux("-fno-semantic-interposition"), *extra_flags()]
    if toolkit:
        sources += map(str, sorted(csrc.glob("cuda/*.cu")))
        major, minor = map(int, str(torch.version.cuda).split(".")[:2])
        flags += ["-DTENSORARRAY_WITH_CUDA", f"-DTORCHS_CUDART_VERSION={major * 1000 + minor * 10}"]
    core = (cpp_extension.CUDAExtension if toolkit else cpp_extension.CppExtension)(
        Path(CORE_LIBRARY).stem,
        sources,
        include_dirs=[str(csrc)],
        extra_compile_args={"cxx": flags, "nvcc": ["-O3"]},
        extra_link_args=[*_on_linux(f"-Wl,-soname,{CORE_LIBRARY}"), *extra_flags()],
        py_limited_api=True,  # So that it does not link torch's Python library.
    )
    binding = cpp_extension.CppExtension(
        Path(BINDING).stem,
        [_translation_unit(csrc / "python", scratch)],
        include_dirs=[str(csrc)],
        extra_compile_args=[*flags, "-fvisibility=hidden"],
        extra_link_args=[
            *_on_linux(str(output / CORE_LIBRARY), "-Wl,-rpath,$ORIGIN"),
            *extra_flags(),
        ],
    )
    os.chdir(scratch)  # Away from any project's configuration files.
    setuptools.setup(
        name="torch_tensorarray",
        packages=[],
        ext_modules=[core, binding],
        cmdclass={
            "build_ext": cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True)
        },
        script_args=[
            "build_ext",
            "--build-lib",
            str(output),
            "--build-temp",
            "objects",
        ],
    )


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def check_compiler() -> None:
    compiler = compiler_command()[0]
    if shutil.which(compiler) is None:
        raise BuildError(
            f"torch_tensorarray is compiled for your torch ({torch.__version__}), and the C++ "
            f"compiler '{compiler}' was not found. Install {COMPILERS} (on Debian and Ubuntu: "
            "apt install g++ python3-dev), or name a compiler in CXX."
        )


def build(csrc: Path, parent: Path) -> None:
    check_compiler()
    destination = parent / build_name(csrc)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=f"{destination.name}.partial.") as scratch:
        output = Path(scratch) / "lib"
        _compile(csrc, Path(scratch), output)
        output.rename(destination)  # A killed build leaves nothing that looks finished.


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
    except BuildError as error:
        sys.exit(str(error))
