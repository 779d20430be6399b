"""Compiles the library against the torch that is already installed.

A custom class fits one torch version. Where there is no torch yet, or it changes later, the first
import compiles from the sources that the package ships.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent


class BuildLibrary(build_ext):
    def run(self) -> None:
        # pip hides the target environment from a build by these two variables.
        hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        probe = subprocess.run([sys.executable, "-c", "import torch"], env=env, capture_output=True)
        builds = Path(self.build_lib, "torch_tensorarray", "_native", "lib")
        if probe.returncode == 0 and not self.editable_mode:
            shutil.rmtree(builds, ignore_errors=True)
            recipe = ROOT / "torch_tensorarray" / "_native" / "recipe.py"
            subprocess.run([sys.executable, recipe, ROOT / "csrc", builds], env=env, check=True)


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    packages=[*find_packages(include=["torch_tensorarray*"]), "torch_tensorarray.csrc"],
    package_dir={"torch_tensorarray.csrc": "csrc"},
    package_data={"": ["py.typed", "*.pyi"], "torch_tensorarray.csrc": ["**/*"]},
    include_package_data=False,
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildLibrary},
)
