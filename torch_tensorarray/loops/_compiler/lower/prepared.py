"""Operators of ATen's that spend most of a small call getting ready, and ours that do not."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..ir.instructions import AtenCall
from ..ir.sizes import are_fixed
from ..ir.steps import Task
from ..ir.values import View
from .terms import require

aten, internal = torch.ops.aten, torch.ops._tensorarray_internal

# As in csrc/loop/draws.cpp and fourier.cpp.
_NORMAL, _UNIFORM, _BERNOULLI, _EXPONENTIAL = range(4)
TRANSFORMS = aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default

# From an operator's arguments to its distribution, with two parameters.
DRAWS: dict[object, Callable[..., tuple[int, Any, Any]]] = {
    **dict.fromkeys([aten.randn.default, aten.randn_like.default], lambda *_: (_NORMAL, 0, 1)),
    **dict.fromkeys([aten.rand.default, aten.rand_like.default], lambda *_: (_UNIFORM, 0, 1)),
    aten.normal_functional.default: lambda _, mean=0, spread=1: (_NORMAL, mean, spread),
    aten.uniform.default: lambda _, low=0, high=1: (_UNIFORM, low, high),
    aten.bernoulli.p: lambda _, chance: (_BERNOULLI, chance, 0),
    aten.exponential.default: lambda _, rate=1: (_EXPONENTIAL, rate, 0),
}


def draw(op: object, args: Any, kwargs: dict[str, object], out: View) -> AtenCall:
    """For one step. A GPU's numbers would depend on how many are drawn at once."""
    require(out.device.type == "cpu" and kwargs.get("generator") is None)
    kind, *numbers = DRAWS[op](*args)
    require(are_fixed(*numbers) and not out.step_symbols and out.numel != 0)
    rows = out.unsqueeze(0)
    arguments = [[rows], [kind], list(map(float, numbers)), False]
    return AtenCall(internal.draw.default, arguments, edits=[rows], has_effect=True)


def is_a_draw(instruction: object) -> bool:
    return isinstance(instruction, AtenCall) and instruction.op is internal.draw.default


def with_draws_for_many_steps(tasks: list[Task], descends: bool) -> list[Task]:
    """With one task for all draws, which no step has to wait for. The numbers stay the same."""
    calls: list[Any] = [i for task in tasks for i in task.instructions if not _is_silent(i)]
    if not calls or not all(map(is_a_draw, calls)):
        return tasks
    outs, kinds, numbers = ([item for call in calls for item in call.args[n]] for n in range(3))
    joined = replace(calls[0], args=[outs, kinds, numbers, descends], edits=outs)
    others = [task for task in tasks if not any(map(is_a_draw, task.instructions))]
    return [Task([joined], [out.buffer for out in outs], is_drawn_anew=True), *others]


def _is_silent(instruction: object) -> bool:
    """Whether it surely has nothing to do with the generator."""
    if isinstance(instruction, AtenCall):
        return not instruction.has_effect
    return not getattr(getattr(instruction, "loop", None), "random_states", None)


def fourier_transform(op: object, x: View, args: Any, out: View) -> AtenCall:
    """`x` has to be contiguous. `args` are the operator's others."""
    require(x.device.type == "cpu" and internal.has_fourier_plans())
    dims, normalization, last = args
    rank = len(x.shape)
    require(list(dims) == list(range(rank - len(dims), rank)) and 0 < len(dims) <= 3)
    require(x.dtype.to_real() in (torch.float32, torch.float64) and 0 not in x.shape)
    require(op is not aten._fft_r2c.default or last)  # Otherwise it is not one-sided.
    require(op is not aten._fft_c2r.default or (are_fixed(last) and x.shape[-1] == last // 2 + 1))
    is_forward = op is not aten._fft_c2r.default and last
    arguments = [x, out, len(dims), normalization, is_forward]
    return AtenCall(internal.fourier_transform.default, arguments, edits=[out])
