"""What `frozen.save` writes, built for each platform, against plain PyTorch."""

import copy
import os
import random
import re
import subprocess

import pytest
import torch
from conformance.replay import define
from frozen_models import MODELS
from random_steps import random_step
from saved_libraries import PLATFORMS, Library, compile_for, run_on
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from torch_tensorarray import freeze, roll, scan

pytestmark = pytest.mark.slow
LENGTH = Dim("length")


def frozen_model(name):
    plain, arguments = MODELS[name]()
    example = arguments(9)
    shapes = {0: LENGTH}, *tree_map(lambda _: None, example[1:])
    return plain, arguments, freeze(roll(copy.deepcopy(plain)), example, shapes)


@torch.no_grad()
def assert_ships(plain, frozen, calls, platform, folder, tolerance=1e-4):
    """Each call is its sizes and its arguments."""
    wanted = [plain(*inputs) for _, inputs in calls]
    assert_close([frozen(*inputs) for _, inputs in calls], wanted, rtol=tolerance, atol=tolerance)
    frozen.save(folder)
    got = run_on(platform, folder, [(*call, own) for call, own in zip(calls, wanted)])
    assert_close(got, list(map(tree_leaves, wanted)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.rotated(35)
def test_a_model_on_each_platform(name, platform, tmp_path):
    plain, arguments, frozen = frozen_model(name)
    calls = [([length], arguments(length)) for length in (9, 1, 2, 3, 4, 77, 1100)]
    assert_ships(plain, frozen, calls[: -1 if name == "many_systems" else None], platform, tmp_path)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_STEPS", 21))))
@pytest.mark.rotated(21)
def test_a_random_step_with_sizes_that_vary(seed, tmp_path):
    rng, dtype = random.Random(seed), [torch.float32, torch.float64, torch.int32][seed % 3]
    print(source := random_step(rng, dtype))
    program, width = define(source), rng.choice([1, 5, 16, 19])

    def new(*shape):
        return (0.4 * torch.randn(shape) if seed % 3 < 2 else torch.randint(99, shape)).to(dtype)

    def model(xs, h, c):
        return program(h, c, xs, *weights, None)

    def call(length, batch):
        return [length, batch], (new(length, batch, width), new(batch, width), new(batch, width))

    weights, batch = (new(width, width), new(width), new()), Dim("batch", max=40)
    frozen = freeze(model, call(5, 6)[1], ({0: Dim("length", min=2), 1: batch}, *[{0: batch}] * 2))
    calls = [call(5, 6), call(2, 1), call(3, 2), call(4, 37)]
    assert_ships(model, frozen, calls, list(PLATFORMS)[seed % len(PLATFORMS)], tmp_path, 1e-3)


@pytest.mark.rotated(6)
def test_the_code_is_vectorised_everywhere(tmp_path):
    frozen_model("amplifier")[2].save(tmp_path)
    for name, platform in PLATFORMS.items():
        if platform.vector_multiply:
            assembly = compile_for(name, "-S", tmp_path / "model.cpp", "-o", "-")
            assert len(re.findall(platform.vector_multiply, assembly)) > 20, name


@torch.no_grad()
def test_a_library_is_small_and_streams_in_place(tmp_path):
    plain, arguments, frozen = frozen_model("amplifier")
    library, (audio, h) = Library(frozen, tmp_path), arguments(97)
    wanted = plain(audio, h)
    for part in audio.split(32):
        assert library.run([len(part)], part, h, part, h) == "no error"
    assert_close((audio, h), wanted)
    symbols = subprocess.run(["nm", "-D", library.path], capture_output=True, text=True).stdout
    assert set(re.findall(r" U (\w+)", symbols)) <= {"memcpy", "memset", "memmove"}
    assert re.findall(r" [TWV] (\w+)", symbols) == [
        "model_error",
        "model_run",
        "model_workspace_size",
    ]
    assert library.path.stat().st_size < 100_000
    sizes = [library.workspace_size(length) for length in (1, 2, 64, 65, 10**6)]
    assert sizes == sorted(sizes)


@pytest.mark.rotated(8)
def test_a_result_may_overwrite_an_input_of_another_dtype(tmp_path):
    samples = torch.arange(98, dtype=torch.int32)
    frozen = freeze(lambda x: x.flip(0).float() + x.argmax(), (samples,))
    assert Library(frozen, tmp_path).run([], samples, samples) == "no error"
    assert samples.view(torch.float32).tolist() == list(range(194, 96, -1))


@pytest.mark.rotated(6)
def test_a_failed_call_has_a_code_and_leaves_the_state(tmp_path):
    table = torch.randn(9, 3)

    def model(tokens, h):
        return scan(lambda h, token: (h + table[token], None), h, tokens)[0]

    tokens, h = torch.tensor([1, 2, 9, 3]), torch.ones(3)
    library = Library(freeze(model, (tokens, h), ({0: Dim("n", max=50)}, None)), tmp_path)
    assert re.fullmatch(r"index out of bounds \(test_\w+.py:\d+\)", library.run([4], tokens, h, h))
    assert h.tolist() == [1, 1, 1]
    for length in 0, -1, 51, 2**62:
        assert library.run([length], tokens, h, h) == "a size is out of range"


@pytest.mark.rotated(8)
def test_two_models_with_awkward_names_build_into_one_c_program(tmp_path):
    def first(int, größe, workspace):
        return int * größe["*/ #error\n??/"] + workspace

    x = torch.ones(2)
    freeze(first, (x, {"*/ #error\n??/": x}, x)).save(tmp_path / "models", "first")
    freeze(torch.exp, (x,), [{0: Dim("int64_t")}]).save(tmp_path / "models", "second")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        int main(void) {
          char workspace[4096];
          float x[2] = {1, 2};
          if (first_workspace_size() > 4096 || second_workspace_size(2) > 4096) return 1;
          if (first_run(workspace, x, x, x, x) || second_run(workspace, 1, x, x)) return 2;
          printf("%.2f %.2f", x[0], x[1]);
        }
    """)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(both C CXX)
        add_subdirectory(models)
        add_executable(main main.c)
        target_compile_options(main PRIVATE -std=c99 -pedantic -Wall -Wextra -Werror)
        target_link_libraries(main first second)
    """)
    for command in ["cmake", "-B", "build"], ["cmake", "--build", "build"], ["build/main"]:
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout == "7.39 6.00"
