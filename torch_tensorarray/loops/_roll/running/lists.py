"""Readies the lists of a loop for its step, and afterwards gives them what the steps have added."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.names import member
from ....tensor_array import TensorArray
from ..site import ListUse
from .forms import TENSOR, Block, take_apart
from .in_step import ListInStep
from .memory import Obstacle
from .rows import Rows
from .stacking import block_of
from .step import Added


def _array(first: Tensor | None, room: int) -> TensorArray:
    size = room + (0 if first is None else len(first))
    array = TensorArray(size=size, dynamic_size=True, clear_after_read=False, contiguous=True)
    return array if first is None else array.scatter(torch.arange(len(first), device="cpu"), first)


def stand_in(
    rows: Rows, use: ListUse, can_stop: bool, is_eager: bool, room: int
) -> ListInStep | Obstacle:
    """`room` is for the elements to come. An array that outgrows it repeats some steps."""
    name, length = use.name, rows.length()
    is_read = use.reads_any or use.window > 0
    if rows.is_released:
        return Obstacle(f"other code can reach the list `{name}`", may_settle=False)
    if rows.in_step is not None and (can_stop or not rows.in_step.is_only_filled()):
        return Obstacle(
            f"`{name}` is read, or grows for an unknown time, in two loops", may_settle=False
        )
    found = ListInStep(use, TENSOR, length if rows.in_step is None else 0)
    if use.growth and is_read and length == 0:
        return Obstacle(f"it reads `{name}`, which is still empty")
    needs_all = use.reads_any or (use.window > 0 and use.window > length)
    whole = block_of(rows) if needs_all else None
    if needs_all and whole is None and length != 0:
        return Obstacle(
            f"it reads `{name}`, whose elements differ in type or shape", may_settle=False
        )
    if not use.growth:
        found.table = whole
    elif needs_all or can_stop:
        if not is_eager:
            return Obstacle(f"a graph cannot hold `{name}`, whose length varies", may_settle=False)
        if whole is not None:
            whole = whole if use.growth > 0 else whole.reversed()
            found.form, found.arrays = (
                whole.form,
                [_array(first, room) for first in whole.tensors()],
            )
        else:
            found.form, leaves, _ = (
                take_apart(rows[-1 if use.growth > 0 else 0]) if length else (TENSOR, [0], [])
            )
            found.arrays = [_array(None, room) for _ in leaves]
    if use.growth and use.window and not needs_all:
        found.newest = tuple(
            [rows[-age if use.growth > 0 else age - 1] for age in range(use.window, 0, -1)]
        )
    return found


def _joined(pieces: list[Tensor]) -> Tensor:
    """Each has the steps, and then the elements that one entry adds in a step."""
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).flatten(0, 1)


def from_ys(ys: list[Tensor], added: Added, carry: list[Tensor]) -> Block | None:
    """Takes one list's tensors off the front of `ys`."""
    entries = [
        ([ys.pop(0) for _ in range(added.size)], ys.pop(0) if flag else None)
        for flag in added.are_masked
    ]
    if not entries:
        return None
    if added.are_masked == added.are_blocks == (False,):
        block = Block(added.form, entries[0][0])
        block.is_fresh = True
    else:
        pairs = zip(entries, added.are_blocks)
        groups = [[t if is_block else t[:, None] for t in own] for (own, _), is_block in pairs]
        block = Block(added.form, [_joined(list(pieces)) for pieces in zip(*groups)])
    if any(added.are_masked):
        always = torch.ones((), dtype=torch.bool, device=block.stacked[0].device)
        masks = [always if mask is None else mask[:, None].to(always) for _, mask in entries]
        kept = _joined([mask.expand(own[0].shape[:2]) for mask, own in zip(masks, groups)])
        block = Block(added.form, [tensor[kept.to(tensor.device)] for tensor in block.stacked])
        return block if block.length() else None
    if not is_dynamo_compiling() and not torch.is_inference_mode_enabled():
        lasts = [
            (leaf, carry[place]) for leaf, place in enumerate(added.carries) if place is not None
        ]
        block.shared = [(leaf, last, member(last, "_version")) for leaf, last in lasts]
    return block


def from_arrays(found: ListInStep, skipped: int) -> Block | None:
    """`skipped` is how many elements the arrays had before the loop."""
    arrays: Any = found.arrays
    return (
        Block(found.form, [array[skipped:] for array in arrays])
        if len(arrays[0]) > skipped
        else None
    )
