"""The rule for a check that stands in for an error of Python's."""

import torch

from ..._step import checks as _checks
from ..ir.instructions import Fault
from .terms import Builder, Term, rule


@rule(_checks.check)
def _check(builder: Builder, is_fine: Term, error: str, message: str) -> list[Term]:
    fault = Fault(
        "a check in the step of a rolled loop failed",
        lambda *_: _checks.raise_error(error, message),
    )
    builder.check(is_fine, fault, builder.number(0, torch.int64))
    return []
