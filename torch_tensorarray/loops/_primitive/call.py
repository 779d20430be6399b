"""Sorts the operands of a call into the inputs and the signature of a plan."""

import enum
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.dispatch import is_traceable_wrapper_subclass
from .._compiler.ir.interface import Inputs, Signature
from .._compiler.ir.sizes import LARGEST_SIZE
from .._compiler.ir.values import CPU, Type
from .._errors import CANNOT_ROLL
from .._step import Groups, Purpose, Step, Tensors, purpose
from .._step.ancestry import Ancestry
from .._step.numbers import Float, SizeNames, fixed_value, present_value

SIZE_DTYPE = torch.bool  # Of the tensors of shape [size, 0] that bring a plan its sizes.


class Role(enum.Enum):
    """Of an item of the closure. An integer that varies has a name instead, and others a value."""

    TENSOR = enum.auto()
    MUTATED = enum.auto()
    FLOAT = enum.auto()


class Call(NamedTuple):
    """All calls that have one plan's signature.

    A tensor of the closure that the step mutates joins the plan's carries, and after those comes
    the ancestry. The plan's closure has the other tensors, then one for each float that varies, and
    then one for each size that does.
    """

    signature: Signature
    roles: tuple[Role | str | float, ...]
    device: torch.device
    ancestry: Ancestry | None
    is_as_given: bool  # Whether the plan takes just the step's own operands.

    def items(self, closure: Sequence[object], role: Role) -> list[Any]:
        return [item for item, own in zip(closure, self.roles) if own is role]

    def tensors(self, given: Inputs) -> Inputs:
        """The plan's inputs, without those for numbers."""
        carries = [*given.carries, *self.items(given.closure, Role.MUTATED)]
        if self.ancestry is not None:
            carries.append(torch.zeros(self.ancestry.shape, dtype=torch.int64, device=self.device))
        return given._replace(carries=carries, closure=self.items(given.closure, Role.TENSOR))

    def inputs(self, given: Inputs, sizes: Sequence[int]) -> Inputs:
        if self.is_as_given:
            return given
        own = self.tensors(given)
        closure = list(own.closure)
        for number in self.items(given.closure, Role.FLOAT):
            if isinstance(number, Float):
                closure.append(number.tensor.to(self.device))
            else:  # An outer graph keeps a float symbolic only in arithmetic.
                closure.append(torch.ones((), dtype=torch.float64, device=self.device) * number)
        closure += [torch.empty(size, 0, dtype=SIZE_DTYPE, device=CPU) for size in sizes]
        return own._replace(closure=closure)


def _check_plain(tensors: Tensors) -> None:
    for tensor in tensors:
        is_wrapper = type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)
        if is_wrapper or tensor.layout != torch.strided:
            raise RuntimeError(
                f"{CANNOT_ROLL}it takes only plain, dense tensors; use compile=False"
            )


def _can_give_none(step: Step) -> bool:
    """A graph's backward cannot give None for some values, and a tensor for others."""
    is_real = purpose() is Purpose.NONE and not binding.has_dispatch_mode()
    return not step.is_pure and (is_real or purpose() is Purpose.PLAN)


def sort_operands(
    step: Step,
    given: Inputs,
    elements: Sequence[Type],
    names: Groups[SizeNames],
    element_names: Sequence[SizeNames],
    mutated: Container[int],
    keeps_history: bool,
) -> tuple[Call, list[int]]:
    """Also returns the sizes that vary. The last two arguments are as in `_Plans`."""
    sizes: dict[str, int] = {}
    is_recording = torch.is_grad_enabled()

    def size_of(size: int, name: str | None) -> int | str:
        """Operators treat sizes of 0 and 1 apart. A huge integer is no size."""
        if not 2 <= present_value(size) <= LARGEST_SIZE or name is None:
            return int(size)
        sizes.setdefault(name, size)
        return name

    def named(type: Type, names: SizeNames, has_history: bool) -> Type:
        shape = tuple(map(size_of, type.shape, names or [None] * len(type.shape)))
        return type._replace(shape=shape, needs_grad=type.needs_grad and has_history)

    def role_of(position: int, item: object, name: SizeNames) -> Role | str | float:
        if isinstance(item, Tensor):
            return Role.MUTATED if len(given.carries) + position in mutated else Role.TENSOR
        value = present_value(item)
        if type(value) is int:
            return size_of(item, name)  # type: ignore[arg-type]
        # Python raises at a division by zero, and a graph's conditions lose the sign of zero.
        is_ordinary = type(value) is float and value != 0 and math.isfinite(value)
        return Role.FLOAT if is_ordinary else fixed_value(item)

    def types(role: Role, tensors: Tensors = (), own: Sequence[SizeNames] = ()) -> list[Type]:
        # Under no_grad, a captured step may turn gradients on.
        triples = zip(given.closure, names.closure, roles)
        pairs = [*zip(tensors, own), *((t, name) for t, name, r in triples if r is role)]
        return [named(Type.of(t), name, is_recording or not step.is_pure) for t, name in pairs]

    roles = tuple(map(role_of, range(len(given.closure)), given.closure, names.closure))
    tensors = [t for t in (*given.carries, *given.xs, *given.closure) if isinstance(t, Tensor)]
    _check_plain(tensors)
    device = tensors[0].device if tensors else CPU
    carries = types(Role.MUTATED, given.carries, names.carries)
    # The plain loop takes a row outside the step, so under no_grad that has no history.
    xs = [named(Type.of(x, skip=1), name, is_recording) for x, name in zip(given.xs, names.xs)]
    closure = types(Role.TENSOR)
    elements = [
        named(element._replace(needs_grad=Type.of(block.values).needs_grad), name, is_recording)
        for element, block, name in zip(elements, given.blocks, element_names)
    ]
    closure += [Type((), torch.float64, device)] * roles.count(Role.FLOAT)
    closure += [Type((name, 0), SIZE_DTYPE, CPU) for name in sizes]
    ancestry = None
    has_history = any(type.needs_grad for type in (*carries, *xs, *closure, *elements))
    if has_history and (is_recording or keeps_history):
        if (ys := step.effects.branching_ys) is not None and _can_give_none(step):
            ancestry = Ancestry(len(carries), len(elements), ys, len(xs) + len(closure))
            carries.append(Type(ancestry.shape, torch.int64, device))
    groups: Any = map(tuple, (carries, xs, closure, elements))
    if step.is_pure:
        is_recording = any(type.needs_grad for type in (*carries, *xs, *closure))
    signature = Signature._make([*groups, step.repeat, is_recording, tuple(sizes), step.descends])
    is_as_given = set(roles) <= {Role.TENSOR} and not sizes and ancestry is None
    return Call(signature, roles, device, ancestry, is_as_given), list(sizes.values())


class SeenSizes:
    """Finds the sizes that vary for a pure step, which Dynamo has not seen.

    Two sizes have one name as long as they have been equal in every call. A size varies once it has
    changed, or while it equals one that the loop under the transform takes at run time.
    """

    def __init__(self) -> None:
        self.first: list[int] = []
        self.classes: list[int] = []
        self.changed: set[int] = set()

    def names(self, given: Inputs) -> Groups[SizeNames]:
        tensors = Groups(given.carries, given.xs, given.closure)
        shapes = [t.shape[n == 1 :] for n, group in enumerate(tensors) for t in group]
        sizes = [size for shape in shapes for size in shape]
        values = list(map(present_value, sizes))
        self.first = self.first or values
        # A tracer's symbols may differ later, though their examples are equal.
        keys = list(zip(self.classes or values, map(str, sizes)))
        self.classes = classes = list(map(keys.index, keys))
        self.changed = self.changed | {
            n for n, s in enumerate(sizes) if str(s) != str(self.first[n])
        }
        varying, supply = {classes[n] for n in self.changed}, iter(classes)
        found = [[next(supply) for _ in shape] for shape in shapes]
        for tensor, own in zip(tensors.flat(), found):
            if tensor.dtype == SIZE_DTYPE and len(own) == 2 and present_value(tensor.shape[1]) == 0:
                varying.add(own[0])
        return tensors.like([tuple(f"<{n}>" if n in varying else None for n in f) for f in found])
