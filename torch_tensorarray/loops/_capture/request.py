"""What a trace needs to know of a loop, besides its step and its tensors."""

from torch import Tensor

from ..._tracing.carried import Description
from .._carry import Layout

# For a loop in a graph: the first fields of the primitive's `Options`.
GraphOptions = tuple[int, bool, int, bool, bool] | tuple[()]


class Request:
    """Dynamo reads it as it traces, and guards on what it has read. Many calls share one."""

    def __init__(
        self,
        carry_layout: Layout,
        x_layout: Layout,
        descriptions: list[Description],
        origin: object,
        *,
        stops: bool = False,
        checks_carry: bool = True,
        may_change_carry: bool = False,
        numbers: tuple[int, ...] = (),
        is_sparing: bool = False,
        has_a_note: bool = False,
        may_return_any_size: bool = False,
    ) -> None:
        self.carry_layout, self.x_layout = carry_layout, x_layout
        self.descriptions = descriptions  # Of the arrays in the carry.
        # What a new closure of the user's step has in common with the last one. None in a graph.
        self.origin = origin
        self.stops = stops  # Whether the first carries are those of `Repeat.WHILE`.
        self.checks_carry = (
            checks_carry  # Otherwise the step is traced only for its outputs' shapes.
        )
        self.may_change_carry = may_change_carry  # Then the caller takes the first step itself.
        self.numbers = numbers  # The places of the carries that were Python numbers.
        self.is_sparing = is_sparing  # Whether it should not pay for slots that it never reaches.
        # Whether the step leaves one: a tuple, whose first item says that it is not to run.
        self.has_a_note = has_a_note
        self.may_return_any_size = may_return_any_size  # If its one `y` is not to be stacked.
        # Outside a graph, the trace gets blanks. The flags answer a step that asks for the truth.
        self.blanks: tuple[Tensor, list[Tensor], list[Tensor], list[list[Tensor]]] | None = None
        self.needs_grad: tuple[bool, ...] | None = None  # For each carry and input.
        self.contiguous_rows: tuple[bool, ...] | None = None  # For each input.
        self.family: object = None  # The key of its traces.

    def takes_part_of(self, array: Description) -> bool:
        """Whether it is given only the first slots of that array, and more when it needs them."""
        is_on_a_gpu = array.device is not None and array.device.type != "cpu"
        return array.grows or (self.is_sparing and not is_on_a_gpu)


def origin_of(step: object) -> object:
    return getattr(step, "__code__", type(step))
