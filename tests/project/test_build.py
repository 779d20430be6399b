"""The first import's build, and installation."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from torch_tensorarray import library_path
from torch_tensorarray._native import recipe

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
IMPORT = [
    sys.executable,
    "-c",
    "from torch_tensorarray import *; print(TensorArray(size=7).size())",
]

# Stands in for the compiler, and "links" by copying the libraries that are already built.
COMPILER = """#!/bin/sh
for argument; do [ "$previous" = -o ] && output=$argument; previous=$argument; done
[ -z "$output" ] && exec c++ "$@"
echo "$output" >> {log}
case $output in
  *.so) cp {built}/$(basename "$output") "$output" ;;
  *) sleep "${{COMPILE_SECONDS:-0}}"
     [ -z "$COMPILE_ERROR" ] || {{ echo "error: $COMPILE_ERROR"; exit 1; }}
     touch "$output" ;;
esac
"""


@pytest.fixture
def env(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(COMPILER.format(log=tmp_path / "log", built=Path(library_path()).parent))
    compiler.chmod(0o755)
    return {
        **os.environ,
        "CXX": str(compiler),
        "PYTHONPATH": str(ROOT),
        "TORCH_TENSORARRAY_CUDA": "0",
        "XDG_CACHE_HOME": str(tmp_path),
    }


def start_import(env, **options):
    return subprocess.Popen(
        IMPORT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process):
    return process.communicate(timeout=200)[0]


def test_eight_first_imports_after_a_killed_build(env, tmp_path):
    killed, log = (
        start_import({**env, "COMPILE_SECONDS": "100"}, start_new_session=True),
        tmp_path / "log",
    )
    while not log.exists():
        assert killed.poll() is None, finish(killed)
        time.sleep(0.1)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()

    outputs = [finish(process) for process in [start_import(env) for _ in range(8)]]
    assert all(output.endswith("7\n") for output in outputs), outputs
    assert log.read_text().count("libtensorarray.so") == 1
    assert not list(tmp_path.glob("torch_tensorarray/*.partial.*"))


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"CXX": "absent++"}, "'absent++' was not found"),
        ({"COMPILE_ERROR": "no Python.h"}, "no Python.h"),
    ],
)
def test_a_failed_build_says_what_to_install(env, change, phrase):
    output = finish(start_import({**env, **change}))
    assert phrase in output and "apt install g++" in output


@pytest.mark.parametrize("source", ["folder", "git", "wheel"])
def test_installed_from(source, request, tmp_path):
    if not request.config.getoption("--install"):
        pytest.skip("compiles for minutes; pass --install")

    def run(*command, **options):
        return subprocess.check_output(
            command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT, **options
        )

    run("git", "clone", ROOT, "clone")
    pip, target = [sys.executable, "-m", "pip"], tmp_path / "site"
    requirement = f"git+file://{tmp_path}/clone" if source == "git" else "./clone"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", requirement)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", target, requirement)
    env = {
        **os.environ,
        "PYTHONPATH": str(target),
        "XDG_CACHE_HOME": str(tmp_path),
        "CXX": "absent++",
    }
    assert "It writes" in run(
        sys.executable, "clone/examples/char_lstm.py", "--steps", "2", env=env
    )
    assert list(target.glob("torch_tensorarray/csrc/cuda/*.cu"))


@pytest.mark.skipif(not recipe.cuda_toolkit(), reason="needs the CUDA toolkit")
def test_the_default_architectures_are_torchs_as_far_as_the_toolkit_knows_them(monkeypatch):
    flags = "sm_100 sm_90a sm_86 sm_90 sm_999 compute_100"
    monkeypatch.setattr(torch.cuda, "get_arch_list", flags.split)
    assert recipe.default_architectures(recipe.cuda_toolkit()) == "8.6;9.0;10.0+PTX"
