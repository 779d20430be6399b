"""The ways to run a function, and checks that hold in all of them."""

import contextlib
import subprocess
import sys
import textwrap

import pytest
import torch
import torchscript
from torch.testing import assert_close


def eager(function):
    return function


def compiled(function, **options):
    """All of torch.compile but Inductor's code generation, which test_compile.py covers."""
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


MODES = {"eager": eager, "script": torchscript.script, "compile": compiled}


@contextlib.contextmanager
def raises(phrase, kind=Exception):
    """Expects `phrase` in one of our own messages, not in source that a traceback quotes."""
    with pytest.raises(kind, match=rf"TensorArray[.:][^\n]*{phrase}") as caught:
        yield caught


def gradients(output, inputs):
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype, device=output.device)
    return torch.autograd.grad(
        output, inputs, weights.view(output.shape), allow_unused=True, materialize_grads=True
    )


def assert_same(function, reference, *arguments, **tolerances):
    """Compares the values, and the gradients of every argument that has one."""
    inputs = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    got, wanted = function(*arguments), reference(*arguments)
    assert_close(got, wanted, **tolerances)
    if wanted.requires_grad:
        assert_close(gradients(got, inputs), gradients(wanted, inputs), **tolerances)


def run_python(source, *arguments, timeout=300, **options):
    """Runs `source` in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout + run.stderr


def device_assertion(statements):
    """What `statements` print as they fail on the GPU, in a process of their own."""
    source = """
        import os, sys, torch
        from torch_tensorarray import TensorArray, scan
        try:
            exec(sys.argv[1])
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    """
    return run_python(source, textwrap.dedent(statements))
