"""Loops that have to roll, with the plain loop's values, gradients and types."""

import sys
from pathlib import Path

import pytest
import torch
from plain_loops import LOOPS
from rolling import assert_agrees, assert_takes_no_python_for_a_step, rolls, weights
from torch import nn
from torch.testing import assert_close

from torch_tensorarray import roll
from torch_tensorarray.loops._compiler import targets

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
from library_loops import LIBRARIES, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")

# On a GPU, the host checks at each step that such an array has room.
WITH_GROWING_ARRAYS = """
    with_arrays break_and_else while_with_continue all_earlier_elements growing_by_cat
""".split()


@pytest.mark.slow
@pytest.mark.rotated(6)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_rolls(name, device):
    w, rolled = weights(4, 4), roll(LOOPS[name], strict=True)
    on_the_device = lambda own: lambda x: own(x.to(device), w.to(device))
    waits = name in WITH_GROWING_ARRAYS and targets.find(device).is_asynchronous
    rolls(on_the_device(LOOPS[name]), w, rolled=on_the_device(rolled), may_take_python=waits)


@pytest.mark.slow
@pytest.mark.rotated(18)
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(name, mode):
    w, rolled = weights(4, 4), roll(LOOPS[name], strict=True)
    with mode():
        for x in (torch.randn(9, 3, 4), torch.randn(12, 3, 4)):
            assert_agrees(lambda x: LOOPS[name](x, w), lambda x: rolled(x, w), x)


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("voltage", torch.zeros(0))
        self.calls = 0

    def forward(self, current):
        if self.voltage.shape != current.shape:
            self.voltage = torch.zeros_like(current)
        self.voltage, self.calls = 0.8 * self.voltage + current, self.calls + 1
        self.spike = torch.sigmoid(4 * self.voltage)
        return self.spike


@pytest.mark.slow
def test_state_that_a_module_keeps():
    layers = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), Neuron()) for _ in range(2)])

    def run(x):
        for layer in layers:
            layer[1].voltage, layer[1].calls = torch.zeros(0), 3
        states = [None, None]
        for row in x:
            for n in range(len(layers)):
                row = states[n] = layers[n](row)
        return states, layers[0][1].voltage, layers[1][1].spike, layers[1][1].calls

    rolls(run, *layers.parameters())
    assert "0.1.voltage" in layers.state_dict()


@pytest.mark.slow
@pytest.mark.rotated(9)
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_loop(name):
    ways = LIBRARIES[name]()
    for steps in (9, 14):
        inputs = ways.inputs(steps)
        got, wanted = (
            with_gradients(w, inputs, ways.parameters) for w in (ways.rolled, ways.plain)
        )
        assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    assert_takes_no_python_for_a_step(ways.rolled, ways.inputs(14), ways.inputs(114))
