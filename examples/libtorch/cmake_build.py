"""Builds one of this folder's C++ programs against the torch that is installed."""

import subprocess
from pathlib import Path

import torch


def build_program(name: str, folder: str) -> Path:
    torch_root = f"-DTORCH_ROOT={Path(torch.__file__).parent}"
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, torch_root], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", name], check=True)
    return Path(folder, name)
