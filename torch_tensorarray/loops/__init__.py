"""`scan` and `while_loop`. This file checks the arguments and chooses how to run.

A rolled loop goes through `_capture`, which makes a `Step` of the user's function, and
`_primitive`, which has `_compiler` turn that into programs and `_runtime` run them.
"""

import functools
import importlib
import logging
import operator
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch.dynamo import never_compile_as_frame
from . import _plain
from ._plain import Body, Condition, ScanStep
from ._trees import Tree, flatten

__all__ = ["scan", "while_loop"]

_log = logging.getLogger("torch_tensorarray")
_ROLLED = f"{__name__}._rolled"
_MOST_STEPS = 2**56  # Two years, at a step each nanosecond.


def scan(
    step: ScanStep,
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    compile: bool | None = None,
    checkpoint: bool | int = False,
) -> tuple[Tree, Tree]:
    """Runs `carry, y = step(carry, x)` for each `x` along the first dimension of `xs`.

    Args:
        step: It may close over modules and tensors, which get gradients.
        init: The first carry: a pytree of tensors, None, Python numbers and TensorArrays.
        xs: A pytree of tensors that have one length, or None.
        length: The number of steps. Needed when `xs` has no tensors.
        reverse: Whether to go from the last step to the first. `ys[t]` still belongs to `xs[t]`.
        compile: True rolls the loop or raises: the step is traced once for all lengths, and runs
            without Python. False is a plain Python loop. The default is plain in eager mode, and
            rolled inside `torch.compile`.
        checkpoint: An int saves only the carry, once in so many steps, and backward takes the steps
            between again. True chooses about the square root of the length.

    Returns:
        The last carry, and the `y`s stacked.

    Example:
        >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.arange(4))
        (tensor(6), tensor([0, 0, 1, 3]))
    """
    length, checkpoint = _length(xs, length), checked_checkpoint("scan", checkpoint)
    strategy = _strategy("scan", init, compile)
    if strategy is _plain and length == 0:
        if not is_dynamo_compiling():
            import_whole(_ROLLED)
        from . import _empty

        return init, _empty.outputs(step, init, xs)
    return strategy.scan(step, init, xs, length, reverse, checkpoint)


def while_loop(
    cond: Condition,
    body: Body,
    init: Tree,
    max_steps: int | None = None,
    compile: bool | None = None,
    checkpoint: bool | int = False,
) -> Tree:
    """Runs `carry = body(carry)` while `cond(carry)`, at most `max_steps` times.

    The other arguments are as in `scan`. Gradients cover the steps that were taken.

    Example:
        >>> while_loop(lambda x: x < 100, lambda x: x * 3, torch.tensor(1))
        tensor(243)
    """
    if max_steps is not None:
        max_steps = _count("while_loop", "max_steps", max_steps)
    strategy = _strategy("while_loop", init, compile)
    if strategy is not _plain and isinstance(max_steps, int) and max_steps > sys.maxsize:
        if compile:
            raise ValueError(f"while_loop: max_steps {max_steps} is too large; pass None instead")
        max_steps = None  # No loop gets that far.
    return strategy.while_loop(
        cond, body, init, max_steps, checked_checkpoint("while_loop", checkpoint)
    )


def _count(call: str, what: str, value: object) -> Any:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{call}: invalid argument: {what} must be an integer, got {value!r}")
    if not isinstance(value, (int, torch.SymInt)):
        value = operator.index(value)
    if value < 0:
        raise ValueError(f"{call}: invalid argument: {what} is negative: {value}")
    return value


def checked_checkpoint(call: str, value: int) -> int:
    if isinstance(value, bool):
        return value
    if (steps := _count(call, "checkpoint", value)) == 0:
        raise ValueError(f"{call}: invalid argument: a checkpoint needs at least one step")
    return min(operator.index(steps), _MOST_STEPS)


def _is_too_long(steps: int) -> bool:
    if not is_dynamo_compiling():
        return steps > _MOST_STEPS
    from .._torch.sizes import statically_known_true

    return statically_known_true(steps > _MOST_STEPS)  # Export would refuse a bound on the length.


def _length(xs: Tree, length: int | None) -> int:
    lengths = [] if length is None else [_count("scan", "length", length)]
    for x in [xs] if type(xs) is Tensor else flatten(xs)[0]:
        if isinstance(x, Tensor) and len(shape := x.shape) > 0:
            lengths.append(shape[0])
        elif isinstance(x, Tensor):
            raise ValueError("scan: xs holds a scalar, which has no steps; close over it instead")
        elif x is not None:
            raise TypeError(f"scan: invalid argument: xs holds a {type(x).__name__}, not a tensor")
    if not lengths:
        raise ValueError("scan: invalid argument: pass xs or length")
    if isinstance(lengths[0], int) and _is_too_long(lengths[0]):
        raise ValueError(f"scan: length {lengths[0]} is too large; the limit is {_MOST_STEPS}")
    if len(lengths) > 1 and any(other != lengths[0] for other in lengths[1:]):
        raise ValueError(f"scan: length mismatch: length and the tensors of xs give {lengths}")
    return lengths[0]


@functools.cache
def import_whole(module: str) -> ModuleType:
    """For one that imports Dynamo. That registers operators, so Ctrl-C must not cut it short."""
    return binding.call_holding_signals(importlib.import_module, module)


def _strategy(call: str, init: Tree, compile: bool | None) -> ModuleType:
    """The module that runs this loop. `_rolled` imports Dynamo, so it loads on demand."""
    if not (compile is None or isinstance(compile, bool)):
        raise TypeError(f"{call}: invalid argument: compile must be True, False or None")
    if compile is False:
        return _plain
    if not (compile or is_dynamo_compiling() or binding.is_tracing()):
        _log.info("%s runs plain, because torch.compile is not tracing it; pass compile=True", call)
        return _plain
    if not is_dynamo_compiling():
        rolled = import_whole(_ROLLED)
        if compile:
            return rolled
    from .._tracing import tracer
    from . import _carry, _rolled

    if not compile and not (is_dynamo_compiling() or _rolled.is_exporting()):
        return _plain
    compile = compile or _rolled.is_freezing()  # That has no use for a plain loop's derivatives.
    if not compile and (obstacle := _carry.obstacle(init)) is not None:
        tracer.log(f"{call} runs plain, because {obstacle}")
        return _plain
    if not compile and is_dynamo_compiling():
        # A transform's loops are traced after Dynamo, when a refusal could no longer run plain.
        if tracer.is_in_a_transform() and not tracer.wants_one_graph():
            _carry.cannot_roll("under torch.func it rolls only with compile=True or fullgraph=True")
        tracer.warn_before_giving_up(f"its {call} will run plain and slowly; pass compile=True")
    return _rolled


# If Dynamo gives up on a loop, it must run whole in eager mode, and not piece by piece.
never_compile_as_frame(scan)
never_compile_as_frame(while_loop)
