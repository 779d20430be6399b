"""Takes a loop's pytrees apart into tensors and arrays, and puts them together again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._tracing import carried, tracer
from .._tracing.carried import Description
from .._tracing.spec import same_shape
from ..tensor_array import TensorArray
from ._errors import CANNOT_ROLL
from ._plain import NUMBER_DTYPES
from ._trees import Tree, flatten, map_leaves, unflatten

CHANGES_STRUCTURE = "the step changes the structure of the carry; return it as it came in"
_NOT_ONE_BLOCK = "an array in the carry lacks contiguous=True or a fixed size"


class Layout:
    """Where the tensors, the arrays and the Nones of a pytree go."""

    def __init__(
        self, tree: Tree, allows_constants: bool = False, allows_numbers: bool = False
    ) -> None:
        leaves, self.structure = flatten(tree)
        self.kinds = [_kind(leaf) for leaf in leaves]
        self.constants = [leaf for leaf, kind in zip(leaves, self.kinds) if kind == "constant"]
        for constant in self.constants:
            if not (allows_constants or (allows_numbers and type(constant) in NUMBER_DTYPES)):
                cannot_roll(_holds_a_constant(constant))

    def number_places(self) -> tuple[int, ...]:
        """Among the tensors, once `with_tensors_for_numbers` has added those."""
        kinds = [kind for kind in self.kinds if kind in ("tensor", "constant")]
        return tuple([place for place, kind in enumerate(kinds) if kind == "constant"])

    def fits(self, tree: Tree) -> bool:
        leaves, structure = flatten(tree)
        return structure == self.structure and [_kind(leaf) for leaf in leaves] == self.kinds

    def take_apart(self, tree: Tree) -> tuple[list[Tensor], list[TensorArray]]:
        leaves, structure = flatten(tree)
        if structure != self.structure or [_kind(leaf) for leaf in leaves] != self.kinds:
            cannot_roll(CHANGES_STRUCTURE)
        return (
            [leaf for leaf in leaves if isinstance(leaf, Tensor)],
            [leaf for leaf in leaves if isinstance(leaf, TensorArray)],
        )

    def put_together(self, tensors: Sequence[object], arrays: Sequence[TensorArray]) -> Tree:
        if len(tensors) == len(self.kinds):
            return unflatten(tensors, self.structure)
        supplies = {
            "tensor": iter(tensors),
            "array": iter(arrays),
            "constant": iter(self.constants),
        }
        leaves = [None if kind == "none" else next(supplies[kind]) for kind in self.kinds]
        return unflatten(leaves, self.structure)


def _kind(leaf: object) -> str:
    if leaf is None:
        return "none"
    if not isinstance(leaf, (Tensor, TensorArray)):
        return "constant"
    return "tensor" if isinstance(leaf, Tensor) else "array"


def cannot_roll(cause: str) -> None:
    tracer.refuse(f"{CANNOT_ROLL}{cause}")


def _holds_a_constant(leaf: object) -> str:
    return f"the carry holds a {type(leaf).__name__}; make it a tensor"


def obstacle(init: Tree) -> str | None:
    """Why a loop with this carry rolls only when it is told to, or not at all."""
    for leaf in flatten(init)[0]:
        if _kind(leaf) == "constant":
            return _holds_a_constant(leaf)
        if isinstance(leaf, TensorArray) and not carried.is_one_block(leaf._core):
            return _NOT_ONE_BLOCK
    return None


def check_array(array: Description) -> None:
    if array.serves_gradients:
        cannot_roll("retain_grad does not see reads in a rolled loop")
    if not array.is_uniform:
        cannot_roll("shape mismatch: the elements of a TensorArray differ in shape")


def check_distinct(cores: Sequence[object]) -> None:
    for position, core in enumerate(cores):
        if any(core is other for other in cores[:position]):
            cannot_roll("the loop has one TensorArray twice, in its carry or its closure")


def described(arrays: list[TensorArray]) -> list[Description]:
    """Refuses those that no loop can take."""
    cores = [array._core for array in arrays]
    if any(hasattr(type(core), "flow") for core in cores):
        cannot_roll("an inner loop carries an array of the outer loop; use it in the outer step")
    check_distinct(cores)
    descriptions = [carried.describe(core) for core in cores]
    for description in descriptions:
        check_array(description)
    return descriptions


@torch.compiler.assume_constant_result
def _is_subclass(kind: type) -> bool:
    """Operations on a parameter give plain tensors, so it has nothing to lose."""
    return kind is not Tensor and (
        not issubclass(kind, Parameter)
        or kind.__torch_function__ is not Parameter.__torch_function__
    )


def check_no_subclass(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if _is_subclass(type(tensor)):
            cannot_roll(
                f"it takes only plain tensors, and {type(tensor).__name__} is a subclass; convert "
                "it with as_subclass(torch.Tensor), or use compile=False"
            )


def change_in(before: Sequence[Tensor], after: Sequence[Tensor]) -> str | None:
    """How a step has changed the type of a carry, if it has."""
    for old, new in zip(before, after):
        if not same_shape(old.shape, new.shape):
            return (
                f"shape mismatch: the step changes a carry's shape from {list(old.shape)} to "
                f"{list(new.shape)}; give init its final shape, or carry a TensorArray"
            )
        if old.dtype != new.dtype:
            return (
                f"dtype mismatch: the step changes a carry from {old.dtype} to {new.dtype}; "
                "convert init, or the new carry"
            )
        if old.device != new.device:
            return f"device mismatch: the step moves a carry from {old.device} to {new.device}"
    return None


def check_same_arrays(before: Sequence[TensorArray], after: Sequence[TensorArray]) -> None:
    if any(old._core is not new._core for old, new in zip(before, after)):
        cannot_roll("the step must return each TensorArray of the carry in the same place")


def with_tensors_for_numbers(carry: Tree) -> Tree:
    leaves = flatten(carry)[0]
    if not any(type(leaf) in NUMBER_DTYPES for leaf in leaves):
        return carry
    device: Any = [*[leaf.device for leaf in leaves if isinstance(leaf, Tensor)], "cpu"][0]

    def as_tensor(leaf: Tree) -> Tree:
        dtype = NUMBER_DTYPES.get(type(leaf))
        return leaf if dtype is None else torch.full((), leaf, dtype=dtype, device=device)

    return map_leaves(as_tensor, carry)


def flipped(tree: Tree) -> Tree:
    return map_leaves(lambda x: x.flip(0), tree)


def as_flag(result: Tensor | bool, device: torch.device | None = None) -> Tensor:
    return (
        result
        if isinstance(result, Tensor)
        else torch.full((), result, dtype=torch.bool, device=device)
    )
