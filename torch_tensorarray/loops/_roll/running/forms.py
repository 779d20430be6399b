"""Turns the values of a loop's state into tensors, and back.

A value's *form* is its tree, with the kind of each leaf in that leaf's place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.names import member
from ..._capture.branches.present import is_in_a_step
from ..._capture.python.numbers import as_number, is_number, like_a_number, tensor_for
from ..._trees import Tree, flatten, unflatten

TENSOR, CONSTANT = "tensor", "constant"
_SYMBOLS = {torch.SymInt: "int", torch.SymFloat: "float"}


def kind_of(leaf: object) -> str | None:
    if isinstance(leaf, Tensor):
        return type(like_a_number(leaf)).__name__ if is_number(leaf) else TENSOR
    if type(leaf) in (bool, int, float):
        return type(leaf).__name__
    return None if leaf is None else _SYMBOLS.get(type(leaf), CONSTANT)


def take_apart(value: Tree) -> tuple[Tree, list[Any], list[Any]]:
    """Its form, its tensors and numbers, and its constants."""
    if (kind := kind_of(value)) != CONSTANT:
        return kind, [] if kind is None else [value], []
    leaves, structure = flatten(value)
    kinds = [kind_of(leaf) for leaf in leaves]
    varying = [leaf for leaf, kind in zip(leaves, kinds) if kind is not None and kind != CONSTANT]
    constants = [leaf for leaf, kind in zip(leaves, kinds) if kind == CONSTANT]
    return unflatten(kinds, structure), varying, constants


def are_same_forms(a: Tree, b: Tree) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return isinstance(a, str) and isinstance(b, str) and a == b
    (kinds, structure), (other_kinds, other_structure) = flatten(a), flatten(b)
    return kinds == other_kinds and structure == other_structure


def put_together(form: Tree, tensors: Sequence[Tensor], constants: Sequence[Any] = ()) -> Tree:
    if isinstance(form, str) and form == TENSOR:
        return tensors[0]
    kinds, structure = flatten(form) if not isinstance(form, str) else ([form], None)
    leaves, varying, fixed = [], list(tensors[::-1]), list(constants[::-1])
    for kind in kinds:
        leaf = None if kind is None else (fixed if kind == CONSTANT else varying).pop()
        if kind in ("bool", "int", "float"):
            leaf = as_number(leaf) if is_dynamo_compiling() and is_in_a_step() else leaf.item()  # type: ignore[arg-type, union-attr]
        leaves.append(leaf)
    return leaves[0] if structure is None else unflatten(leaves, structure)


def as_tensor(leaf: Any, device: torch.device) -> Tensor:
    """A loop keeps all its numbers on one device."""
    return leaf if kind_of(leaf) == TENSOR else tensor_for(leaf, device).to(device)


def described(value: Tree) -> str:
    """For a message."""
    if kind_of(value) == TENSOR:
        return f"a tensor of {value.dtype} and shape {list(value.shape)}"
    return (
        "None"
        if value is None
        else f"a {kind_of(value) if is_number(value) else type(value).__name__}"
    )


class Block:
    """Elements of one form, each of whose leaves is stacked in one tensor."""

    def __init__(self, form: Tree, tensors: list[Tensor], is_a_prefix: bool = False) -> None:
        self.form, self.stacked = form, tensors
        self.is_a_prefix = is_a_prefix  # Whether its length varies from step to step.
        self.is_fresh = False  # Whether no other tensor has its memory.
        # The last element's tensors that the function still has, with their places and versions.
        self.shared: list[tuple[int, Tensor, int]] = []

    def tensors(self) -> list[Tensor]:
        for place, last, version in self.shared:
            if member(last, "_version") != version:
                self.stacked[place] = torch.cat([self.stacked[place][:-1], last[None]])
        return self.stacked

    def only_tensor(self) -> Tensor | None:
        return self.tensors()[0] if isinstance(self.form, str) and self.form == TENSOR else None

    def length(self) -> int:
        return self.stacked[0].shape[0]

    def element(self, index: Any) -> Tree:
        return put_together(self.form, [tensor[index] for tensor in self.tensors()])

    def elements(self, are_copies: bool = False) -> list[Tree]:
        """Their tensors are views, unless they have to outlast the block."""
        kinds = self.form if type(self.form) is tuple else (self.form,)
        if not is_dynamo_compiling() and all(isinstance(kind, str) for kind in kinds):
            unbind = torch.ops.aten.unbind_copy if are_copies else torch.unbind
            pairs = zip(kinds, self.tensors())
            columns = [
                unbind(tensor) if kind == TENSOR else tensor.tolist() for kind, tensor in pairs
            ]
            return list(zip(*columns) if kinds is self.form else columns[0])
        return [self.element(index) for index in range(self.length())]

    def part(self, key: slice) -> "Block":
        return Block(self.form, [tensor[key] for tensor in self.tensors()])

    def reversed(self) -> "Block":
        return Block(self.form, [tensor.flip(0) for tensor in self.tensors()])
