"""The cases recorded from TensorFlow, in each mode."""

import pytest
import torch
from conformance.replay import Operators, built_inside, load_cases, passed_in, replay
from modes import eager

pytestmark = pytest.mark.filterwarnings("ignore:.*backward will not fill")

RUNNERS = {
    "eager": built_inside(eager),
    "script": built_inside(torch.jit.script),
    "script-passed-in": passed_in(torch.jit.script),
    "operators": built_inside(eager, Operators),
    "script-operators": built_inside(torch.jit.script, Operators),
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = load_cases(metafunc.config.getoption("--cases"))
        metafunc.parametrize("case", cases, ids=[case["id"] for case in cases])


def test_the_recording_is_whole():
    assert len(load_cases()) == 644


@pytest.mark.parametrize("runner", RUNNERS)
def test_recorded_case(case, runner, device):
    replay(case, RUNNERS[runner], device)
