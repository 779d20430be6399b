"""Keeps the refusals of an export short, though torch adds its own account to each."""

from typing import Any, NoReturn

import torch
from torch.fx import Node

from .._capture.refusals import Account, short_errors
from .._compiler.autodiff.functional import edits_a_list
from .._errors import CANNOT_ROLL, users_lines

_WAY_OUT = "With compile=False, export unrolls the loop, which allows more."
_NO_DERIVATIVES = (
    "export cannot keep torch.autograd.grad or torch.func's transforms in a step; write the "
    "derivative out"
)


class ExportRefusal(RuntimeError):
    """FX appends its node and a whole stack to the `args` of an error, so this one ignores them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text

    def __str__(self) -> str:
        return self.text


def refuse(cause: str, node: Node) -> NoReturn:
    """Names the user's line of that node, or of the next one that has a line."""
    stacks = [n.stack_trace for n in node.graph.nodes if n >= node and n.stack_trace]
    account = Account(cause, users_lines(next(iter(stacks), None)), None)
    raise ExportRefusal(account.text(CANNOT_ROLL, _WAY_OUT))


def check_call(node: Node) -> None:
    """Refuses the calls of Dynamo's graph that export would get wrong."""
    name = getattr(node.target, "__name__", "")
    # Export loses track of these gradients, and stores fake tensors in their place.
    if name.endswith("_increment_nesting") or node.target is torch.autograd.grad:
        refuse(_NO_DERIVATIVES, node)
    if edits_a_list(name):
        refuse("export cannot keep one edit of a list of tensors; edit them one by one", node)


def short_export_errors(frame: Any) -> Any:
    return short_errors(frame, _WAY_OUT, {"using `torch.autograd.grad`": _NO_DERIVATIVES})
