"""The cases recorded from TensorFlow, in each mode."""

import functools

import pytest
import torchscript
from conformance.replay import (
    Operators,
    TensorIndices,
    built_inside,
    load_cases,
    passed_in,
    replay,
    uses_gradient_array,
)
from modes import compiled, eager

pytestmark = pytest.mark.filterwarnings("ignore:.*backward will not fill")

RUNNERS = {
    "eager": built_inside(eager),
    "script": built_inside(torchscript.script),
    "script-passed-in": passed_in(torchscript.script),
    "operators": built_inside(eager, Operators),
    "script-operators": built_inside(torchscript.script, Operators),
}


def has_one_element_shape(options):
    shape = options["element_shape"]
    return options["identical_element_shapes"] or (shape is not None and -1 not in shape)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = load_cases(metafunc.config.getoption("--cases"))
        if metafunc.definition.get_closest_marker("uniform"):
            cases = [case for case in cases if has_one_element_shape(case["options"])]
        metafunc.parametrize("case", cases, ids=[case["id"] for case in cases])


def test_the_recording_is_whole():
    assert len(load_cases()) == 644


@pytest.mark.parametrize("runner", RUNNERS)
def test_recorded_case(case, runner, device):
    replay(case, RUNNERS[runner], device)


def compiler_for(case, backend):
    return functools.partial(compiled, backend=backend, fullgraph=not uses_gradient_array(case))


@pytest.mark.slow
@pytest.mark.rotated(64)
@pytest.mark.parametrize("placement", [built_inside, passed_in])
def test_compiled_case(case, placement, device):
    replay(case, placement(compiler_for(case, "aot_eager")), device)


@pytest.mark.slow
@pytest.mark.rotated(128)
def test_case_with_inductor(case, device):
    replay(case, built_inside(compiler_for(case, "inductor")), device)


@pytest.mark.slow
@pytest.mark.rotated(80)
def test_compiled_case_with_tensor_indices(case, device):
    if (
        device.type == "cuda"
    ):  # There the error is a device assertion, which ends the process's GPU.
        case = {**case, "steps": [step for step in case["steps"] if "error" not in step]}
    compiler = functools.partial(compiled, fullgraph=False)
    replay(case, built_inside(compiler, TensorIndices), device)


@pytest.mark.uniform
@pytest.mark.parametrize("runner", ["eager", "script"])
def test_contiguous_case(case, runner, device):
    replay(case, RUNNERS[runner], device, contiguous=True)


@pytest.mark.slow
@pytest.mark.uniform
@pytest.mark.rotated(80)
@pytest.mark.parametrize("placement", [built_inside, passed_in])
def test_compiled_contiguous_case(case, placement, device):
    replay(case, placement(compiler_for(case, "aot_eager")), device, contiguous=True)
