"""Sorts the operands of one call of a loop into the inputs and the signature of a plan."""

import copy as copying
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor

from ..._native import binding
from ..._torch_private import (
    comes_from_item,
    has_static_value,
    is_traceable_wrapper_subclass,
)
from .._compiler.ir.interface import Block, Inputs, Repeat, Signature
from .._compiler.ir.values import CPU, Type
from .._errors import CANNOT_ROLL
from .._running.growing import Part
from .._running.segments import Checkpoint
from .floats import Float

RUN_TIME_FLOAT = "float"


class Operands(NamedTuple):
    """Of a loop. Its closure holds tensors and numbers. `elements` has a type for each block."""

    control: Tensor
    carries: Sequence[Tensor]
    xs: Sequence[Tensor]
    closure: Sequence[Any]
    blocks: Sequence[Block] = ()
    elements: Sequence[Type] = ()
    parts: Sequence[Part] = ()
    checkpoint: Checkpoint = Checkpoint()


def names_in(example: Any) -> Any:
    """For an integer, or for each size of a tensor: a name if it may vary, and otherwise None."""
    if isinstance(example, Tensor):
        names = tuple(map(names_in, example.shape))
        return names if any(names) else None
    return f"<{example}>" if isinstance(example, SymInt) and not has_static_value(example) else None


def present_value(number: Any) -> Any:
    """Without making it a condition of the graph that is being traced around the loop."""
    if isinstance(number, Float):
        return present_value(number.value)
    if not isinstance(number, (SymInt, SymFloat, torch.SymBool)):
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


def _check_plain(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        is_wrapper = type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)
        if is_wrapper or tensor.layout != torch.strided:
            raise RuntimeError(
                f"{CANNOT_ROLL}it takes only plain, dense tensors; use compile=False"
            )


class Call:
    """One call, as a plan sees it.

    A tensor of the closure that the step edits joins the carries. Its other tensors are captured,
    and after them come one for each float and one for each size that the plan takes at run time.
    """

    def __init__(
        self, operands: Operands, repeat: Repeat, names: Sequence[Any], edited: Container[int]
    ) -> None:
        """`names` and `edited` are as `Plans` keeps them."""
        self.operands, self.carry_count = operands, len(operands.carries)
        self.is_real = type(operands.control) is Tensor and not binding.has_dispatch_mode()
        self.sizes: dict[str, Any] = {}
        self.floats: list[Any] = []
        self.carries, self.captured = list(operands.carries), list[Tensor]()
        # For each item of the closure: where a tensor has gone, or what stands for a number.
        self.closure: list[Any] = []
        carry_names, x_names, closure_names, element_names = names
        carry_names, captured_names = list(carry_names), list[Any]()
        for position, value in enumerate(operands.closure):
            if not isinstance(value, Tensor):
                self.closure.append(self._number(value, closure_names[position]))
                continue
            is_edited = self.carry_count + position in edited
            self.closure.append(... if is_edited else None)
            (self.carries if is_edited else self.captured).append(value)
            (carry_names if is_edited else captured_names).append(closure_names[position])
        tensors = [*self.carries, *operands.xs, *self.captured]
        _check_plain(tensors)
        self.device = tensors[0].device if tensors else CPU
        elements = [
            element._replace(needs_grad=_row_type(block.values).needs_grad)
            for element, block in zip(operands.elements, operands.blocks)
        ]
        carries = tuple(map(self._named, map(Type.of, self.carries), carry_names))
        xs = tuple(map(self._named, map(_row_type, operands.xs), x_names))
        captured = list(map(self._named, map(Type.of, self.captured), captured_names))
        element_types = tuple(map(self._named, elements, element_names))
        captured += [Type((), torch.float64, self.device)] * len(self.floats)
        captured += [Type((name, 0), torch.bool, CPU) for name in self.sizes]
        self.signature = Signature(
            carries,
            xs,
            tuple(captured),
            element_types,
            repeat,
            torch.is_grad_enabled(),
            tuple(self.sizes),
        )

    def _size(self, size: Any, name: str | None) -> int | str:
        """Operators treat sizes of 0 and 1 apart. A huge integer is no size."""
        if not 2 <= present_value(size) < 2**31 or name is None:
            return int(size)
        self.sizes.setdefault(name, size)
        return name

    def _named(self, type: Type, names: Any) -> Type:
        if names is None and self.is_real:
            return type
        shape = tuple(map(self._size, type.shape, names or [None] * len(type.shape)))
        return type._replace(shape=shape)

    def _number(self, number: Any, name: str | None) -> Any:
        value = present_value(number)
        if type(value) is int:
            return self._size(number, name)
        # Python raises at a division by zero, and a graph's conditions lose the sign of zero.
        if type(value) is not float or value == 0 or not math.isfinite(value):
            return fixed_value(number)
        self.floats.append(number)
        return RUN_TIME_FLOAT

    def is_transformed(self) -> bool:
        blocks = [block.values for block in self.operands.blocks]
        tensors = [self.operands.control, *self.carries, *self.operands.xs, *self.captured, *blocks]
        return binding.is_transformed(tensors)

    def without_tensors(self) -> "Call":
        """For the plan's step, which outlives this call."""
        bare: Any = copying.copy(self)
        bare.operands, bare.floats, bare.sizes = None, [], dict.fromkeys(self.sizes)
        bare.carries, bare.captured = [None] * len(self.carries), [None] * len(self.captured)
        return bare

    def inputs(self) -> Inputs:
        captured = self.captured
        for number in self.floats:
            if isinstance(number, Float):
                captured.append(number.tensor.to(self.device))
            else:  # An outer graph keeps a float symbolic only in arithmetic.
                captured.append(torch.ones((), dtype=torch.float64, device=self.device) * number)
        captured += [torch.empty(n, 0, dtype=torch.bool, device=CPU) for n in self.sizes.values()]
        control, _, xs, _, blocks, *_ = self.operands
        return Inputs(control, self.carries, xs, captured, blocks)


def _row_type(stacked: Tensor) -> Type:
    """The plain loop takes a row outside the step, so it has no gradient under no_grad."""
    row = Type.of(stacked, skip=1)
    return row if torch.is_grad_enabled() else row._replace(needs_grad=False)
