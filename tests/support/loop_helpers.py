"""The ways to roll a loop, its comparison with the plain loop, and two loops to try."""

import functools

import torch
from modes import compiled, gradients
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from torch_tensorarray import TensorArray, scan
from torch_tensorarray.loops._compiler.ir.instructions import AtenCall, walk


def rolled(function):
    return functools.partial(function, compile=True)


def in_a_graph(function, **options):
    return functools.partial(compiled(function, **options), compile=None)


def results_of(function, arguments, parameters=()):
    torch.manual_seed(1)
    outputs = pytree.tree_map_only(TensorArray, TensorArray.stack, function(*arguments))
    inputs = [
        t
        for t in pytree.tree_leaves((arguments, list(parameters)))
        if getattr(t, "requires_grad", False)
    ]
    joined = torch.cat([t.flatten().cpu() for t in pytree.tree_leaves(outputs) if t is not None])
    if not joined.requires_grad:
        return outputs, [torch.zeros_like(t) for t in inputs]
    return outputs, gradients(joined, inputs)


def assert_like_plain(roll, function, *arguments, parameters=(), **tolerances):
    """`function` takes `compile` last."""
    parameters = list(parameters)
    got = results_of(roll(function), arguments, parameters)
    wanted = results_of(functools.partial(function, compile=False), arguments, parameters)
    assert_close(got, wanted, **(tolerances or {"rtol": 1e-4, "atol": 1e-5}))


def left_to_aten(programs):
    """The names of the operators that those programs call."""
    assert programs, "no loop was rolled"
    calls = [i for program in programs for i in walk(program.body) if isinstance(i, AtenCall)]
    return {call.op.overloadpacket.__name__ for call in calls}


def rnn(x, w, compile, reverse=False):
    def step(h, x):
        h = torch.tanh(x + h @ w)
        return h, h

    return scan(step, x.new_zeros(x.shape[1:]), x, reverse=reverse, compile=compile)


def tree(x, w, parents, compile, **options):
    def step(carry, inputs):
        (t, states), (x, parent) = carry, inputs
        h = torch.tanh(x + states.read_rows(parent) @ w + states[t - 1])
        return (t + 1, states.write(t, h)), h.sum()

    states = TensorArray(size=x.shape[0], contiguous=True, **options).write(0, x[0])
    (_, states), ys = scan(step, (torch.tensor(1), states), (x[1:], parents[1:]), compile=compile)
    return states[2] * 3, states.stack(), ys


def tree_arguments(random, steps):
    x = random(steps, 3, 4)
    return (
        x,
        random(4, 4),
        (torch.rand(steps, 3) * torch.arange(steps)[:, None]).long().to(x.device),
    )
