"""A pytest plugin by which several processes share one device's tests, through files in a folder.

A process claims a test by creating its file, and later writes the outcome into it. So a file that
stays empty names the test in which a process died.
"""

import json
import os
import random
from pathlib import Path

import pytest
import torch

ALL_TESTS = "tests.json"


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
        listing = self.folder / f"{os.getpid()}.listing"
        listing.write_text(json.dumps([item.nodeid for item in items]))
        listing.replace(self.folder / ALL_TESTS)
        for number, item in enumerate(items):
            try:
                claim = (self.folder / str(number)).open("x")
            except FileExistsError:
                continue
            with claim:
                self.reports = []
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                worst = next((r for r in self.reports if not r.passed), self.reports[0])
                if not worst.failed:
                    self._end_if_the_gpu_is_lost()  # An assertion that came late is this test's.
                json.dump([worst.outcome, worst.longreprtext], claim)
            self._end_if_the_gpu_is_lost()
        return True
