"""Compares a function under `roll` with itself."""

import gc
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from torch_tensorarray import roll


def weights(*shape):
    return (0.5 * torch.randn(shape)).requires_grad_()


def outcome(function, x, parameters=()):
    """Its results and their gradients, and then their types. Or else its error."""
    try:
        results = function(x.clone())
    except Exception as error:
        if "cannot be rolled" in str(error):
            raise
        return None, (type(error), str(error))
    leaves, structure = pytree.tree_flatten(results)
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    tensors = tensors if torch.is_grad_enabled() else []
    loss = sum((t * torch.linspace(1, 2, t.numel()).view(t.shape).to(t)).sum() for t in tensors)
    sources = [x, *parameters]
    gradients = torch.autograd.grad(loss, sources, allow_unused=True) if tensors else None
    numbers = [leaf for leaf in leaves if torch.is_tensor(leaf) or isinstance(leaf, float)]
    others = [type(leaf) if any(leaf is n for n in numbers) else repr(leaf) for leaf in leaves]
    return (numbers, gradients or [None] * len(sources)), (structure, others)


def assert_agrees(function, rolled, x, parameters=()):
    wanted, wanted_types = outcome(function, x, parameters)
    got, types = outcome(rolled, x, parameters)
    assert types == wanted_types
    assert_close(got, wanted, rtol=1e-4, atol=1e-5, equal_nan=True)


def lines_run(function, *arguments):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    gc.disable()  # The finalizers of earlier tests have lines too.
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(None)
        gc.enable()
    return count


def assert_takes_no_python_for_a_step(rolled, short, long):
    """`long` has a hundred more steps."""
    for arguments in (short, long) * 2:  # A new trace may push out what the next call looks up.
        rolled(*arguments)
    assert lines_run(rolled, *long) - lines_run(rolled, *short) < 100


def rolls(function, *parameters, rolled=None, device="cpu", may_take_python=False):
    """For a function of `x`, whose shape is [steps, 3, 4]."""
    rolled = rolled or roll(function, strict=True)
    inputs = [weights(steps, 3, 4).to(device) for steps in (9, 1, 14, 114)]
    for x in inputs[:3]:
        assert_agrees(function, rolled, x, parameters)
    if not may_take_python:
        assert_takes_no_python_for_a_step(lambda x: rolled(x.clone()), inputs[2:3], inputs[3:])


def agrees(function, *parameters):
    """Whether or not it rolls, with enough steps to be worth that. Returns the warnings."""
    rolled = roll(function)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for steps in (150, 2, 150):
            assert_agrees(function, rolled, weights(steps, 3, 4), parameters)
    return [str(warning.message) for warning in seen if "runs plain" in str(warning.message)]
