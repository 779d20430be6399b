"""The calls by which a step's graph records its branches. A predicate is a 0-d bool, or None."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..._step import Purpose, purpose
from ..._step.ancestry import choices_keep_history, noted_as_a_choice


@torch.fx.node.has_side_effect
@torch.compiler.allow_in_graph
def under(predicate: Tensor | None) -> None:
    """It holds for the calls that follow."""


@torch.compiler.allow_in_graph
def narrowed(predicate: Tensor | None, condition: Tensor, truth: bool) -> Tensor:
    """The predicate of one side of a branch."""
    flag = condition.reshape(()).bool()
    flag = flag.clone() if truth else ~flag
    return flag if predicate is None else predicate & flag


@torch.compiler.allow_in_graph
def either(first: Tensor, second: Tensor) -> Tensor:
    return first | second


def _keeping_history() -> AbstractContextManager[object]:
    """The plain loop only gives a tensor another name, so under no_grad that keeps its history."""
    is_needless = torch.is_grad_enabled() or purpose() is Purpose.EXPORT
    is_on = not is_needless and choices_keep_history.get()
    return torch.enable_grad() if is_on else contextlib.nullcontext()


def where(flag: Tensor, if_true: Tensor, if_false: Tensor | int) -> Tensor:
    return noted_as_a_choice(torch.where(flag.to(if_true.device), if_true, if_false), flag)


@torch.compiler.allow_in_graph
def select(first: Tensor, second: Tensor | None, if_first: Tensor, if_second: Tensor) -> Tensor:
    """Where two paths meet, with their predicates. In the plain loop it is one of the two."""
    with _keeping_history():
        return where(first, if_first, if_second)


@torch.compiler.allow_in_graph
def choose(index: Tensor, *items: Tensor) -> Tensor:
    """`items[index]`, which in the plain loop is no copy either."""
    index = index.reshape(1).clone()
    with _keeping_history():
        return noted_as_a_choice(torch.stack(items), index)[index][0]


@torch.compiler.allow_in_graph
def perhaps(result: Tensor) -> Tensor:
    """For one of the step's results that later code may drop."""
    return result.view_as(result)
