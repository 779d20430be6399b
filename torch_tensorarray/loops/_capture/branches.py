"""`torch.cond` in a step, as two loops that each take one step or none.

So a branch has a loop's gradients, and the one that is not taken is not run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..._torch_private import free_unbacked_symbols
from .._compiler import Plan, make_plan
from .._compiler.ir.interface import Inputs, Repeat, Signature
from .._compiler.ir.values import Type
from .._errors import CANNOT_ROLL
from .._running import run_loop


def _result_types(examples: Sequence[Any]) -> list[Type]:
    for example in examples:
        if not isinstance(example, Tensor) or free_unbacked_symbols(example):
            raise RuntimeError(
                f"{CANNOT_ROLL}the branches of torch.cond must return tensors of the same shapes"
            )
    return [Type.of(example) for example in examples]


def _plan(branch: Callable[..., Any], operands: Sequence[Any], signature: Signature) -> Plan:
    def step(carries: Any, flows: Any, xs: Any, captured: list[Tensor]) -> Any:
        tensors = iter(captured)
        return (
            list(branch(*(next(tensors) if isinstance(o, Tensor) else o for o in operands))),
            [],
            [],
        )

    return make_plan(step, signature)


def run_cond(
    predicate: Any,
    branches: Sequence[GraphModule],
    call: Callable[..., Any],
    operands: Sequence[Any],
    examples: Sequence[Any],
    plans: dict[Any, Plan],
) -> tuple[Tensor, ...]:
    """`call` runs a branch on operands, and `examples` are the results as Dynamo saw them.

    `plans` has to last until the outer step is lowered, since its graph has only their names.
    """
    if not isinstance(predicate, Tensor):
        return call(branches[0 if predicate else 1], *operands)
    flag = predicate.reshape(()).to(torch.bool)
    captured = [operand for operand in operands if isinstance(operand, Tensor)]
    results: Sequence[Tensor] = [type.empty().zero_() for type in _result_types(examples)]
    for branch, is_taken in zip(branches, (flag, ~flag)):
        carries, closure = (tuple(map(Type.of, tensors)) for tensors in (results, captured))
        signature = Signature(carries, (), closure, (), Repeat.IF, torch.is_grad_enabled())
        if (key := (branch, signature)) not in plans:
            plans[key] = _plan(functools.partial(call, branch), operands, signature)
        results = run_loop(plans[key], Inputs(is_taken, results, [], captured, []))
    return tuple(results)
