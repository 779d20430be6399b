"""Makes the last carries share memory as in the plain loop, so that an edit of one reaches as far.

A step may return a tensor that it was given, one tensor twice, or a view of either. The compiled
loop gives each carry memory of its own, so those are replaced after it has run.
"""

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...._native import binding
from ...._torch.dispatch import view_base
from ..._step import Groups, Steps, Tensors
from ..dynamo.graphs import Inputs, example, name_of, storages_of, value_of
from .layouts import COPY_OR_VIEW

_DETACHING = "detach", "_get_data_attr"
_VIEWS = {
    *_DETACHING,
    *COPY_OR_VIEW,
    *"""chunk diagonal expand getattr getitem movedim mT narrow numpy_T permute select
    split squeeze swapaxes t transpose unbind unflatten unsqueeze view""".split(),
}


class _From(enum.Enum):
    CARRY = enum.auto()  # One that the step was given.
    INPUT = enum.auto()
    CLOSURE = enum.auto()
    RESULT = enum.auto()  # Another carry that it returns.
    NOWHERE = enum.auto()


class _Origin(NamedTuple):
    kind: _From
    place: int
    views: tuple[Node, ...] = ()  # What leads from there to the new carry, in order.

    def keeps_its_shape(self) -> bool:
        pairs = [(example(view), example(view.all_input_nodes[0])) for view in self.views]
        return all(_place_of(view) == _place_of(base) for view, base in pairs)


def _place_of(fake: object) -> str | None:
    """As text, since comparing symbols would make that a condition of the trace."""
    return (
        str((fake.shape, fake.stride(), fake.storage_offset()))
        if isinstance(fake, Tensor)
        else None
    )


def _is_a_view(node: Node) -> bool:
    """Whether taking it again from the real tensor gives all that the step has made of it."""
    if name_of(node) not in _VIEWS or not storages_of(node) & storages_of(node.args[0]):
        return False
    numbers, own, base = node.all_input_nodes[1:], example(node), example(node.args[0])  # type: ignore[arg-type]
    if isinstance(own, Tensor) and isinstance(base, Tensor) and name_of(node) not in _DETACHING:
        has_a_history = own.grad_fn is not None or own is base
        if own.dtype != base.dtype or (
            torch.is_grad_enabled() and base.requires_grad and not has_a_history
        ):
            return False
    return all(isinstance(example(n), torch.SymInt) and example(n).node.has_hint() for n in numbers)


def _is_special(node: Node) -> bool:
    """A number is never edited, and these calls change what a gradient of a tensor does."""
    names = {name_of(user) for user in node.users}
    return "stands_for_a_number" in node.meta or bool(
        names & {"register_hook", "_require_gradient"}
    )


def _is_a_new_leaf(node: Node) -> bool:
    fake = example(node)
    return (
        node.op != "placeholder" and fake.requires_grad and fake.is_leaf and view_base(fake) is fake
    )


def _origin(node: Node, given: dict[int, _Origin], results: list[Node], place: int) -> _Origin:
    views: tuple[Node, ...] = ()
    while not _is_special(node):
        fake = example(node)
        if (known := given.get(id(fake))) is not None:
            return known._replace(views=views)
        first = next((n for n, other in enumerate(results) if example(other) is fake), place)
        if first != place:
            return _Origin(_From.RESULT, first, views)
        if not _is_a_view(node):
            break
        node, views = node.args[0], (node, *views)  # type: ignore[assignment]
    return _Origin(_From.NOWHERE, place)


def _viewed(tensor: Tensor, views: Sequence[Node], inputs: Inputs) -> Tensor:
    inputs = list(inputs) if views else []
    for view in views:
        others: Any = view.args[1:], view.kwargs
        args, kwargs = torch.fx.map_arg(others, lambda node: value_of(example(node), inputs))
        if view.target == "view":  # A result is contiguous, where the step's may not have been.
            tensor = tensor.reshape(*args, *kwargs.values())
        elif isinstance(view.target, str):
            tensor = operator.methodcaller(view.target, *args, **kwargs)(tensor)
        else:
            tensor = view.target(tensor, *args, **kwargs)
    return tensor


class Sharing:
    """For one step. `carries`, `xs` and `closure` are the examples of what it is given."""

    def __init__(
        self, carries: Tensors, xs: Tensors, closure: Sequence[object], results: list[Node]
    ) -> None:
        groups = {_From.CARRY: carries, _From.INPUT: xs, _From.CLOSURE: closure}
        given = {id(t): _Origin(kind, n) for kind in groups for n, t in enumerate(groups[kind])}
        self.origins = [_origin(node, given, results, n) for n, node in enumerate(results)]
        self.period = 1  # After so many steps, carries that change places are all back.
        for place in range(len(results)):
            cycle = self._cycle(place)
            if all(origin.keeps_its_shape() for origin in cycle):
                self.period = math.lcm(self.period, sum(o.kind is _From.CARRY for o in cycle) or 1)
            else:
                self.origins[place] = _Origin(_From.NOWHERE, place)
        # The leaves that the step makes. A gradient has to end up in their `grad`.
        self.leaves = [n for n, node in enumerate(results) if _is_a_new_leaf(node)]
        self.has_any = bool(self.leaves) or any(o.kind is not _From.NOWHERE for o in self.origins)

    def _cycle(self, start: int) -> list[_Origin]:
        path, place = list[_Origin](), start
        while len(path) < len(self.origins) and self.origins[place].kind in _CARRIES:
            path.append(self.origins[place])
            if (place := path[-1].place) == start:
                return path
        return []

    def _traced_back(self, place: int, steps: int) -> tuple[_Origin, int]:
        """Where that carry comes from after so many steps, and how many steps lie between."""
        views: tuple[Node, ...] = ()
        back = 0
        while back < steps:
            origin = self.origins[place]
            views, place = (*origin.views, *views), origin.place
            if origin.kind not in _CARRIES:
                return origin._replace(views=views), back
            back += origin.kind is _From.CARRY
        return _Origin(_From.CARRY, place, views), back

    def _for_any_count(self, place: int, least: int) -> tuple[_Origin, int] | None:
        count = len(self.origins)
        found = [self._traced_back(place, n) for n in (least, count + 1, count + 2)]
        if all(origin == found[0][0] for origin, _ in found):
            return found[0]
        is_left_alone = self.origins[place] == _Origin(
            _From.CARRY, place, self.origins[place].views
        )
        return self._traced_back(place, 1) if is_left_alone and least else None

    def restore(
        self,
        results: list[Tensor],
        operands: Groups[Any],
        steps: Steps,
        inputs: Inputs,
        reverse: bool,
    ) -> None:
        """Replaces the carries among a loop's `results`."""
        count, limit = steps.exactly, len(self.origins)
        if count is not None and count > limit:
            count = limit + (count - limit) % self.period
        if count and not binding.has_dispatch_mode() and not binding.is_transformed(results):
            for place in self.leaves:
                results[place] = results[place].detach().requires_grad_()
        traced = [
            self._for_any_count(place, steps.least)
            if count is None
            else self._traced_back(place, count)
            for place in range(limit)
        ]
        own: dict[Any, Tensor] = {}  # What a step has made, by its place there and that step.
        for place, found in enumerate(traced):
            if found is not None and not found[0].views:
                own.setdefault((found[0].place, found[1], found[0].kind), results[place])
        for place, found in enumerate(traced):
            if found is None:
                continue
            (kind, source, views), back = found
            if kind is _From.INPUT:
                base = operands.xs[source][back if reverse else -1 - back]
            elif kind is _From.NOWHERE:
                base = own.get((source, back, kind))
            else:
                base = (operands.carries if kind is _From.CARRY else operands.closure)[source]
            if isinstance(base, Tensor):
                results[place] = _viewed(base, views, inputs)


_CARRIES = _From.CARRY, _From.RESULT
