"""Rules for the checks that stand in for an error of Python's, or of an array's."""

import torch

from ...._torch.names import member
from ..._step import checks as _checks
from ..ir.instructions import Fault
from .terms import Builder, Term, require, rule


@rule(_checks.check)
def _check(builder: Builder, is_fine: Term, error: str, message: str) -> list[Term]:
    # A GPU can only assert, and after that it runs nothing, not even the plain loop.
    require(not (builder.target.is_asynchronous and _checks.is_only_about_rolling(error, message)))
    fault = Fault(
        "a check in the step of a rolled loop failed",
        lambda *_: _checks.raise_error(error, message),
    )
    builder.check(is_fine, fault, builder.number(0, torch.int64))
    return []


@rule(member(torch.ops.aten, "_assert_async").msg)
def _assert(builder: Builder, value: Term, message: str) -> list[Term]:
    require(value.view.numel == 1 and message)
    return _check(builder, value.to(torch.bool), "RuntimeError", message)
