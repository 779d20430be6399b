"""Random Python loops under `roll`. `RANDOM_LOOPS=500` tries more."""

import os
import runpy
import warnings

import pytest
import torch
from python_loops import Writer
from rolling import assert_agrees, outcome, weights

from torch_tensorarray import roll

# All that may keep one of these loops plain.
REFUSALS = [
    "edits in place",
    "edited in place",
    "changes in place",
]


class Box:
    pass


def has_a_backward(program, x, w):
    """Some programs edit a tensor that autograd has saved."""
    try:
        outcome(lambda x: program(x, w, Box()), x, [w])
    except RuntimeError as error:
        assert "inplace operation" in str(error)
        return False
    return True


def refusals_of(seed, folder):
    path = folder / f"program{seed}.py"
    path.write_text(Writer(seed).source())
    program = runpy.run_path(str(path))["program"]
    rolled, w = roll(program), weights(4, 4).double()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            x = weights(120, 3, 4).double()
            with torch.set_grad_enabled(has_a_backward(program, x, w)):
                assert_agrees(lambda x: program(x, w, Box()), lambda x: rolled(x, w, Box()), x, [w])
    return [str(own.message) for own in seen if "runs plain" in str(own.message)]


@pytest.mark.slow
@pytest.mark.rotated(20)
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LOOPS", "100"))))
def test_a_random_loop(seed, tmp_path):
    torch.manual_seed(seed)
    for refusal in refusals_of(seed, tmp_path):
        assert any(known in refusal for known in REFUSALS), refusal
