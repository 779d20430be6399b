"""The disk cache of kernels, loops without a compiler, and the log."""

import logging
import os
import re
import subprocess

import pytest
import torch
from loop_helpers import (
    assert_like_plain,
    in_a_graph,
    left_to_aten,
    rnn,
    rolled,
    tree,
    tree_arguments,
)
from modes import run_python
from operator_cases import cases_for, check_cases
from test_loop_regions import loops_in_a_while

from torch_tensorarray import scan, while_loop
from torch_tensorarray.loops import _retracing as retracing
from torch_tensorarray.loops._compiler.targets import cache, cpu


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The compiler's runs, with an empty cache."""
    cpu.find(torch.device("cpu"))
    runs, run = [], subprocess.run
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "kernels")
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    return runs


def train_afresh(width=3):
    torch.compiler.reset()
    x, w = (
        torch.randn(4, 2, width, requires_grad=True),
        torch.randn(width, width, requires_grad=True),
    )
    assert_like_plain(rolled, rnn, x, w)


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(compilations):
    train_afresh()
    train_afresh()
    assert len(compilations) == 2
    first, _ = cache.folder().iterdir()
    first.write_bytes(first.read_bytes()[:5000])
    train_afresh()
    assert len(compilations) == 3


def test_a_warm_cache_needs_no_compiler(compilations, monkeypatch, programs):
    train_afresh()
    monkeypatch.setenv("PATH", "")
    train_afresh()
    assert len(compilations) == 2 and not left_to_aten(programs)
    with pytest.warns(UserWarning, match="was not found"):
        train_afresh(width=4)


def give_to_another_user(path):
    if os.geteuid() != 0:
        pytest.skip("only root can")
    os.chown(path, 54321, -1)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda path: path.chmod(0o664),
        lambda path: path.chmod(0o646),
        lambda path: next(p for p in path.parent.iterdir() if p != path).replace(path),
        give_to_another_user,
    ],
)
def test_all_may_read_a_cached_file_and_none_that_others_could_change_is_used(tamper, compilations):
    cache.cached("key", lambda: b"first")
    (path,) = cache.folder().iterdir()
    assert path.stat().st_mode & 0o777 == 0o644 and not cache.folder().stat().st_mode & 0o022
    assert cache.cached("key", lambda: b"again") == b"first"
    cache.cached("other key", lambda: b"other")
    tamper(path)
    assert cache.cached("key", lambda: b"again") == b"again"


def test_other_flags_are_another_kernel(compilations, monkeypatch):
    train_afresh()
    target = cpu.find(torch.device("cpu"))
    monkeypatch.setattr(target, "flags", [*target.flags, "-O1"])
    train_afresh()
    assert len(compilations) == 4


def test_a_cache_that_cannot_be_written_is_done_without(compilations):
    cache.folder().write_text("a file in the folder's place")
    train_afresh()
    assert len(compilations) == 2


def test_the_least_recently_used_files_go_first(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_PRUNINGS", 1)
    built = []
    for key in "abcadab":
        for path in cache.folder().glob("*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache.cached(key, lambda key=key: built.append(key) or bytes(1000))
    assert "".join(built) == "abcdb" and len(list(cache.folder().iterdir())) == 3


LOOP = """
import warnings, torch, torch_tensorarray
from torch_tensorarray.loops._compiler.targets import toolchain
w = torch.full((3,), 0.5, requires_grad=True)
def total(step):
    y = torch_tensorarray.scan(step, torch.ones(3), torch.ones(2, 3), compile=True)[0].sum()
    return [y.item(), torch.autograd.grad(y, w)[0].tolist()]
"""


@pytest.mark.slow
@pytest.mark.rotated(6)
def test_another_process_finds_the_same_kernels():
    check = "assert total(lambda h, x: (h * w + x.roll(1), None)) == [5.25, [2, 2, 2]]"
    run_python(LOOP + check)
    run_python(f"{LOOP}toolchain._run = None\n{check}")


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
@pytest.mark.rotated(8)
def test_without_a_compiler_loops_run_with_one_warning(compiler):
    source = """
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    assert total(lambda h, x: (h * w + x, None)) == [5.25, [2, 2, 2]]
    assert total(lambda h, x: (h + w, None)) == [6, [2, 2, 2]]
assert ["call ATen for every operator" in str(w.message) for w in seen].count(True) == 1
"""
    run_python(LOOP + source, env={**os.environ, "CXX": compiler})


@pytest.mark.slow
@pytest.mark.rotated(6)
def test_all_that_is_generated_can_be_left_to_aten(programs):
    from emulated_gpu import for_the_cpu

    def random(*shape):
        return (0.5 * torch.randn(shape)).requires_grad_()

    with for_the_cpu(None):
        assert_like_plain(rolled, loops_in_a_while, random(3, 3, 4), random(4, 4))
        assert_like_plain(rolled, tree, *tree_arguments(random, 5))
        check_cases(cases_for(torch.float32)[::4], torch.float32, "cpu", programs)
    assert {"copy_", "mm", "tanh", "transfer_cells"} <= left_to_aten(programs)


@pytest.fixture
def log(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.DEBUG, "torch_tensorarray")
    return lambda level: [
        r.message for r in caplog.records if (r.name, r.levelname) == ("torch_tensorarray", level)
    ]


def test_the_log_has_the_plan(log):
    u, w = torch.randn(2, 16, 16, requires_grad=True)
    scan(lambda h, x: ((x @ u + h @ w).tanh(), h.i0()), w[:8], torch.ones(3, 8, 16), compile=True)
    (plan,) = log("DEBUG")
    hoisted, in_the_step = plan.split("for each of count steps:")
    assert "matmul [1, 8 * count, 16]" in hoisted and "matmul [1, 8, 16]" in in_the_step
    assert "fused [8, 16]: add, tanh" in in_the_step
    assert plan.endswith("Left to ATen: aten.i0.out\nSaved for each step: 512 bytes")


def test_the_log_says_why_a_step_is_traced_again(log, monkeypatch):
    def decay(rate, width):
        while_loop(lambda h: h.sum() > 1, lambda h: h * rate, torch.ones(width), compile=True)

    monkeypatch.setattr(retracing, "TRACES_BEFORE_A_WARNING", 4)
    decay(0.5, 2), decay(0.5, 2), decay(0.25, 2), decay(0.25, 3)
    number, shape = log("INFO")
    assert re.search(r"traced again.*no longer holds: rate == 0.5$", number)
    assert re.search(r"traced again.*its carry: size mismatch.*expected 2, actual 3$", shape)
    decay(0.125, 4)
    assert len(log("INFO")) == 2
    with pytest.warns(UserWarning, match=r"traced 4 times.*size"):
        decay(0.125, 1)


@pytest.mark.slow
def test_the_log_says_why_a_default_loop_ran_plain(log):
    def count(x, compile):
        return scan(lambda n, x: (n + 1, x * 2), 0, x, compile=compile)

    count(torch.ones(2), None), count(torch.ones(2), False), in_a_graph(count)(torch.ones(2))
    eager, compiled = log("INFO")
    assert "torch.compile is not tracing it" in eager and "the carry holds a int" in compiled
