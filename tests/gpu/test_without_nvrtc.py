"""Without a working NVRTC, rolled loops fall back to ATen."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from torch_tensorarray._native import binding
from torch_tensorarray.loops._compiler.targets import cuda


def failing_with(error):
    return SimpleNamespace(nvrtcGetSupportedArchs=mock.Mock(side_effect=error))


@pytest.mark.parametrize(
    ("bindings", "phrase"),
    [
        (None, "could not be called"),
        (failing_with(RuntimeError("no libnvrtc.so")), "no libnvrtc.so"),
        (failing_with(Exception("no such function")), "no such function"),
        (SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, [75, 80])), "architecture sm_90"),
    ],
    ids=["no bindings", "no library", "an old library", "a new GPU"],
)
def test_it_falls_back(monkeypatch, bindings, phrase):
    monkeypatch.setattr(binding, "can_load_kernels", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(major=9, minor=0))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", bindings)
    with pytest.warns(UserWarning, match=f"call ATen.*{phrase}") as seen:
        assert cuda.find.__wrapped__(torch.device("cpu")) is None
    assert len(seen) == 1


@pytest.mark.filterwarnings("error")
def test_a_build_without_cuda_falls_back_in_silence(monkeypatch):
    monkeypatch.setattr(binding, "can_load_kernels", False)
    assert cuda.find.__wrapped__(torch.device("cpu")) is None
