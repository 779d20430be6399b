"""`python -m torch_tensorarray`."""

import pytest
import torch
from modes import run_python

from torch_tensorarray import __main__, _self_check, library_path

pytestmark = pytest.mark.slow


def test_it_describes_the_build_and_checks_each_family():
    output = run_python("import runpy; runpy.run_module('torch_tensorarray', run_name='__main__')")
    assert torch.__version__ in output and library_path() in output
    assert output.count("agrees with ATen") >= len(_self_check.FAMILIES)


@pytest.mark.parametrize(
    "spoil", [lambda x: x + 0.01, lambda x: 2 * x - x.detach()], ids=["value", "gradient"]
)
def test_a_difference_fails_it_and_hides_no_other_family(spoil, monkeypatch, capsys):
    wrong = _self_check.Family("wrong", lambda ours, x: spoil(x) if ours else x, [(3,)])
    monkeypatch.setattr(_self_check, "FAMILIES", [wrong, _self_check.FAMILIES[0]])
    monkeypatch.setattr("sys.argv", ["torch_tensorarray"])
    assert __main__.main() == 1
    assert "agrees with ATen" in capsys.readouterr().out.partition("FAILED")[2]
