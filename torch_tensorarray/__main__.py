"""Builds the library if need be, describes it, and checks its kernels against ATen."""

import argparse
import platform
import sys

import torch

from . import _self_check, library_path
from ._native import binding
from ._torch.script import has_public_torchscript
from ._version import __version__
from .loops._compiler.targets import cpu, cuda


def _devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def _describe_cpu() -> str:
    target = cpu.find(torch.device("cpu"))
    return f"compiled, for {target.instruction_set.name}" if target else "through ATen"


def _describe_gpu(device: torch.device) -> str:
    fusing = "fused" if cuda.find(device) else "not fused"
    return f"{torch.cuda.get_device_name(device)}; rolled loops are {fusing}"


def _facts() -> dict[str, str]:
    return {
        "torch_tensorarray": __version__,
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "Library": library_path(),
        "Compiler": binding.compiler,
        "Rolled loops": _describe_cpu(),
        "CUDA kernels": "yes" if binding.has_cuda else "no",
        "TorchScript": "yes" if has_public_torchscript() else "not public in this torch",
        **{str(device): _describe_gpu(device) for device in _devices()[1:]},
    }


def _check(family: _self_check.Family, device: torch.device) -> bool:
    """Prints the outcome, and returns whether nothing is wrong."""
    print(f"{device!s:8}{family.name:32}", end="", flush=True)
    if family.needs_cuda_kernels and device.type == "cuda" and not binding.has_cuda:
        print("skipped: this build has no CUDA kernels")
        return True
    try:
        family.check(device)
    except Exception as error:  # The other families still get their turn.
        print(f"FAILED: {error}")
        return False
    print("agrees with ATen")
    return True


def main() -> int:
    argparse.ArgumentParser("python -m torch_tensorarray", description=__doc__).parse_args()
    for name, value in _facts().items():
        print(f"{name:19}{value}")
    print()
    outcomes = [_check(family, device) for device in _devices() for family in _self_check.FAMILIES]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
