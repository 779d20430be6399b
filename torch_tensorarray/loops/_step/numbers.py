"""The numbers in a step's closure, and the sizes of its tensors, which may vary between calls."""

from collections.abc import Callable
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor

from ..._torch.sizes import comes_from_item, has_static_value
from .._errors import CANNOT_ROLL

# For an integer, or for each size of a tensor: a name if it may vary, and otherwise None.
SizeNames = str | tuple[str | None, ...] | None


class Float:
    """A Python float that a plan takes at run time, as its step sees it."""

    def __init__(
        self, tensor: Tensor, value: object, on_fixing: list[Callable[[], object]]
    ) -> None:
        self.tensor = tensor  # In float64.
        self.value = value  # In the call that is being planned.
        self.on_fixing = on_fixing  # One for each input of the plan that it follows from.

    def fixed(self) -> Any:
        for notify in self.on_fixing:
            notify()
        return self.value


def name_of_size(size: object) -> str | None:
    return f"<{size}>" if isinstance(size, SymInt) and not has_static_value(size) else None


def names_in(example: object) -> SizeNames:
    if not isinstance(example, Tensor):
        return name_of_size(example)
    names = tuple(map(name_of_size, example.shape))
    return names if any(names) else None


def present_value(number: object) -> Any:
    """Without making it a condition of the graph that is being traced around the loop."""
    if isinstance(number, Float):
        return present_value(number.value)
    if not isinstance(number, (SymInt, SymFloat, SymBool)):
        return number
    if number.node.hint is None or comes_from_item(number):
        raise RuntimeError(
            f"{CANNOT_ROLL}the step uses a number or a size that depends on data, as from item(); "
            "keep it in a tensor of fixed shape, or use compile=False"
        )
    return number.node.hint


def fixed_value(number: Any) -> Any:
    """Its value, which becomes a condition of that graph."""
    number = number.fixed() if isinstance(number, Float) else number
    return type(present_value(number))(number)
