"""The runner behind `make gpu-check`, on tests and commands that misbehave."""

import sys
import time

import pytest
from gpu_check.parts import OUT_OF_TIME, run_command, run_tests

pytestmark = pytest.mark.slow

TESTS = """
import os, pytest

pytestmark = pytest.mark.parametrize("device", ["cpu", "other"])

@pytest.mark.parametrize("number", range(5))
def test_passes(device, number): pass
def test_fails(device): assert device == "the expected one"
def test_crashes(device): os.abort()
def test_skips(device): pytest.skip()
"""


def test_one_bad_test_hides_no_other(tmp_path):
    (tmp_path / "test_mixed.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import absent_module")
    outcome = run_tests(tmp_path, "cpu", 1, time.monotonic() + 200)
    assert outcome.summary == "1 crashed or cut off, 2 failed, 5 passed, 1 skipped"
    assert "test_crashes[cpu]" in outcome.text and not outcome.is_good
    assert "the expected one" in outcome.text and "absent_module" in outcome.text


def test_no_test_is_no_success(tmp_path):
    outcome = run_tests(tmp_path, "cpu", 1, time.monotonic())
    assert (outcome.summary, outcome.is_good) == ("no test ran", False)


def test_a_command_that_hangs_keeps_its_output():
    source = "import time; print('so far', flush=True); time.sleep(1000)"
    outcome = run_command([sys.executable, "-c", source], time.monotonic() + 3)
    assert outcome == (OUT_OF_TIME, "so far\n", False)
