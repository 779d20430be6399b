"""A pytest plugin by which several processes share one device's tests, through files in a folder.

A process claims a test by creating its file, and later writes the outcome into it. So a file that
stays empty names the test in which a process died.
"""

import faulthandler
import json
import os
import random
import sys
from pathlib import Path

import pytest
import torch

# The tests of our own kernels and launches come first. The others mostly run ATen's.
_FIRST_FILES = """
    test_array_kernels test_join test_contiguous test_loop_launches test_loop_kernels
    test_loop_aten_results
""".split()
ALL_TESTS = "tests.json"
_SECONDS_FOR_A_TEST = 150  # Then it hangs, and its process ends.


def _write_whole(path, value):
    """By renaming, since others read the file meanwhile."""
    draft = path.with_name(f"{os.getpid()}.draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="the folder that the processes share")
    parser.addoption("--on-device", help="run the tests of this type of device")


def pytest_configure(config):
    config.pluginmanager.register(_Worker(config.option.claims, config.option.on_device))


class _Worker:
    def __init__(self, folder, device):
        self.folder, self.device, self.reports = folder, device, []

    def _is_wanted(self, item):
        if self.device == "cuda":
            return item.get_closest_marker("cuda") is not None
        return hasattr(item, "callspec") and item.callspec.params.get("device") == self.device

    def _end_if_the_gpu_is_lost(self):
        """After a device assertion every CUDA call fails, so a new process has to take over."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def pytest_collectreport(self, report):
        if report.failed:
            (self.folder / f"{report.nodeid.replace('/', '.')}.error").write_text(
                report.longreprtext
            )

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = sorted(filter(self._is_wanted, session.items), key=lambda item: item.nodeid)
        random.Random(0).shuffle(items)  # If time runs out, every file has had its share.
        items.sort(
            key=lambda i: (i.path.stem not in _FIRST_FILES, bool(i.get_closest_marker("slow")))
        )
        _write_whole(self.folder / ALL_TESTS, [item.nodeid for item in items])
        for number, item in enumerate(items):
            claim = self.folder / str(number)
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            self.reports = []
            faulthandler.dump_traceback_later(_SECONDS_FOR_A_TEST, exit=True, file=sys.__stderr__)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            worst = next((r for r in self.reports if not r.passed), self.reports[0])
            if not worst.failed:
                self._end_if_the_gpu_is_lost()  # An assertion that came late is this test's.
            faulthandler.cancel_dump_traceback_later()
            _write_whole(claim, [worst.outcome, worst.longreprtext])
            self._end_if_the_gpu_is_lost()
        return True
