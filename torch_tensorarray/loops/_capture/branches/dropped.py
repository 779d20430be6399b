"""Keeps the backward of a call whose result the step has dropped from giving NaN.

Only backward can tell that it was dropped, by a gradient that is all zeros. Then hooks clear the
NaN from its operands' gradients. Under torch.func each level of a tensor has its own backward.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ...._torch.functorch import unwrapped, wrapped_in
from ...._torch.pytree import tree_map_only
from ..._step.groups import tensors_in
from ..._step.lineage import operands_behind

Gradients = tuple[Tensor | None, ...]


def _levels(tensor: Tensor) -> list[tuple[int, Tensor]]:
    """Those that have a backward, counted from the innermost."""
    layers = enumerate(wrapped_in(tensor)[::-1])
    return [(level, layer) for level, layer in layers if layer.requires_grad]


class _Operand:
    def __init__(self, is_of_a_function: bool) -> None:
        self.is_of_a_function = is_of_a_function  # Its backward may make anything of zeros.
        self.are_zeros: dict[int, list[Tensor]] = {}  # By level, for each result.

    def clean(self, level: int, gradient: Tensor | None) -> Tensor | None:
        """A higher level's backward has run by now, as a part of this level's forward."""
        known = [flags for own, flags in self.are_zeros.items() if own >= level]
        if level == 0:  # A plan traces that backward again for each set of gradients.
            self.are_zeros.pop(0, None)
        if gradient is None or not known:
            return None
        is_dropped = torch.stack([torch.stack(flags).all() for flags in known]).any()
        is_wrong = is_dropped if self.is_of_a_function else is_dropped & gradient.isnan()
        return torch.where(is_wrong, 0, gradient)


def _nodes_behind(tree: object) -> Collection[torch.autograd.graph.Node]:
    """Of autograd's graphs at all levels, in an order that is always the same."""
    return operands_behind(layer.grad_fn for t in tensors_in(tree) for _, layer in _levels(t))


def _cleaned(gradients: Gradients, given: Gradients) -> Gradients:
    flags = [unwrapped(gradient.eq(0)).all() for gradient in given if gradient is not None]
    if not flags:
        return gradients
    is_dropped = torch.stack(flags).all()
    return tuple(g if g is None else torch.where(is_dropped & g.isnan(), 0, g) for g in gradients)


def with_hooks_on_its_nodes(
    call: Callable[[object, object], object], args: Any, kwargs: Any
) -> Any:
    """For an edit in place, or a gradient that the step takes. Those need their very operands."""
    earlier, results = _nodes_behind((args, kwargs)), call(args, kwargs)
    for node in _nodes_behind(results):
        if node not in earlier and node.next_functions:
            node.register_hook(_cleaned)
    return results


def without_nans_from_zeros(
    is_a_function: bool, call: Callable[[object, object], object], args: Any, kwargs: Any
) -> Any:
    operands: list[_Operand] = []

    def watched(tensor: Tensor) -> Tensor:
        if _levels(tensor):
            operands.append(_Operand(is_a_function))
            tensor = tensor.view_as(tensor)
            for level, layer in _levels(tensor):
                layer.register_hook(functools.partial(operands[-1].clean, level))
        return tensor

    def judge(level: int, gradient: Tensor | None) -> None:
        for operand in operands if gradient is not None else ():
            is_zero = unwrapped(gradient.eq(0)).all()  # type: ignore[union-attr]
            operand.are_zeros.setdefault(level, []).append(is_zero)

    results = call(*tree_map_only(Tensor, watched, (args, kwargs)))
    for result in tensors_in(results):
        for level, layer in _levels(result):
            layer.register_hook(functools.partial(judge, level))
    return results
