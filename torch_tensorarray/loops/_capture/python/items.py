"""A Python list of like things, at an index that varies from step to step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch.dynamo import Frame, VariableTracker
from ...._tracing import tracer
from ...._tracing.spec import same_shape
from ...._tracing.tracer import for_real
from ..._carry import cannot_roll
from ..._plain import NUMBER_DTYPES
from ..._step.checks import require
from ..branches.markers import choose
from ..dynamo.within import call_within
from .assignments import undone_assignments
from .numbers import as_number, is_number, like_a_number, tensor_for

CONTAINERS = list, tuple, range, nn.ModuleList, nn.Sequential, nn.ParameterList
_UNLIKE = "at an index that varies from step to step, a list has to hold {}"
_KEPT_APART = {"_parameters", "_buffers", "_modules"}


def _attributes(_: Frame, part: VariableTracker) -> tuple[str, ...]:
    return tuple(sorted(vars(part.value).keys() - _KEPT_APART))


def _settings(part: nn.Module) -> list[Any]:
    """All that it has besides tensors and other modules."""
    names = for_real(_attributes, part)  # Dynamo of torch 2.11 cannot go through a `__dict__`.
    return [type(part), names, [getattr(part, name) for name in names]]


def _like_modules(modules: list[nn.Module], index: Tensor) -> Callable[..., object]:
    """Calls the first one with the tensors of the chosen one."""
    states = [{**dict(m.named_parameters()), **dict(m.named_buffers())} for m in modules]
    for module, state in zip(modules[1:], states[1:]):
        settings = [[_settings(part) for part in own.modules()] for own in (modules[0], module)]
        if list(state) != list(states[0]) or settings[0] != settings[1]:
            cannot_roll(_UNLIKE.format("modules that differ only in their weights"))
    chosen = {name: _chosen([state[name] for state in states], index) for name in states[0]}

    def call(args: Any, kwargs: Any) -> Any:
        tensors = dict(chosen)  # It gets what the module assigns.
        result = torch.func.functional_call(modules[0], tensors, args, kwargs)
        if any(tensors[name] is not chosen[name] for name in chosen):
            cannot_roll(_UNLIKE.format("modules that keep no state"))
        return result

    return lambda *args, **kwargs: call_within(_changing_nothing, call, args, kwargs)


def _changing_nothing(frame: Frame) -> AbstractContextManager[object]:
    return undone_assignments(frame)


def _chosen(items: list[Any], index: Tensor) -> Any:
    first = items[0]
    if all(isinstance(item, nn.Module) for item in items):
        return _like_modules(items, index)
    if all(type(item) is tuple and len(item) == len(first) for item in items):
        return tuple([_chosen(list(column), index) for column in zip(*items)])
    kinds = [type(like_a_number(item) if is_number(item) else item) for item in items]
    if kinds[0] in NUMBER_DTYPES and all(kind is kinds[0] for kind in kinds):
        tracer.remember("has_numbers", True)
        return as_number(choose(index, *[tensor_for(item, index.device) for item in items]))
    for item in items:
        if not isinstance(item, Tensor) or is_number(item):
            cannot_roll(_UNLIKE.format("only tensors, numbers of one type, or modules"))
        if not (same_shape(item.shape, first.shape) and item.dtype == first.dtype):
            cannot_roll(_UNLIKE.format("tensors of one shape and dtype"))
    return choose(index, *items)


def item_at(container: Sequence[object], index: Tensor) -> Any:
    items, position = list(container), index.reshape(()).long()
    if not items:
        raise IndexError("list index out of range")
    is_fine = (position >= -len(items)) & (position < len(items))
    require(is_fine, "IndexError", "list index out of range")
    return _chosen(items, position)
