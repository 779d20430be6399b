"""The runner behind `make gpu-check`, on tests and commands that misbehave."""

import sys
import time

import pytest
from gpu_check.parts import OUT_OF_TIME, Outcome, run_command, run_tests
from gpu_check.report import Report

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
    outcome = run_tests(tmp_path, "cpu", 1, time.monotonic() + 200, tmp_path / "claims")
    assert outcome.summary == "1 crashed or cut off, 2 failed, 5 passed, 1 skipped"
    assert "test_crashes[cpu]" in outcome.text and not outcome.is_good
    assert "the expected one" in outcome.text and "absent_module" in outcome.text


def test_a_second_run_adds_to_the_first_ones_report(tmp_path):
    path, failed, passed = (
        tmp_path / "report.md",
        Outcome("bad", "", False),
        Outcome("ok", "", True),
    )
    first = Report(path, goes_on=False)
    first.add("Tests", failed, 1)
    first.add("Self-check", passed, 2)
    assert not first.is_good()
    second = Report(path, goes_on=True)
    second.add("Tests", passed, 3)
    assert second.is_good() and "| Tests | ok | 4 |\n| Self-check | ok | 2 |" in path.read_text()
    Report(path, goes_on=False).add("Build", passed, 1)
    assert "Tests" not in path.read_text()


def test_no_test_is_no_success(tmp_path):
    outcome = run_tests(tmp_path, "cpu", 1, time.monotonic(), tmp_path / "claims")
    assert (outcome.summary, outcome.is_good) == ("no test ran", False)


def test_a_command_that_hangs_keeps_its_output():
    source = "import time; print('so far', flush=True); time.sleep(1000)"
    outcome = run_command([sys.executable, "-c", source], time.monotonic() + 3)
    assert outcome == (OUT_OF_TIME, "so far\n", False)
