"""Makes one `Block` of the elements of a list, if they are alike."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._capture.python.numbers import tensor_for
from ..._plain import NUMBER_DTYPES
from ..._step.groups import Tensors
from .forms import TENSOR, Block, are_same_forms, kind_of
from .rows import Rows

_TYPE = operator.attrgetter("shape", "dtype", "device", "layout")


def _are_alike(tensors: Tensors, skipped: int = 0) -> bool:
    first = tensors[0]
    if not (skipped or is_dynamo_compiling()):  # With no Python for each.
        return len(set(map(_TYPE, tensors))) == 1
    types = [(t.shape[skipped:], t.dtype, t.device) for t in tensors]
    return all(own == (first.shape[skipped:], first.dtype, first.device) for own in types)


def _of_elements(elements: Any) -> Block | None:
    first = elements[0]
    if is_dynamo_compiling():
        kinds = [(type(element), kind_of(element)) for element in elements]
        is_uniform = all(kind == kinds[0] for kind in kinds)
    else:
        is_uniform = len(set(map(type, elements))) == 1
    if not is_uniform:
        return None
    if type(first) is tuple and first and len(set(map(len, elements))) == 1:
        columns: Any = [_of_elements(column) for column in zip(*elements)]
        if any(column is None for column in columns):
            return None
        return Block(tuple([c.form for c in columns]), [t for c in columns for t in c.stacked])
    if type(first) in NUMBER_DTYPES and not is_dynamo_compiling():
        return Block(
            kind_of(first), [torch.tensor(elements, dtype=NUMBER_DTYPES[type(first)], device="cpu")]
        )
    if type(first) in NUMBER_DTYPES:
        return Block(
            kind_of(first), [torch.stack([tensor_for(n, torch.device("cpu")) for n in elements])]
        )
    # Parameters are the things of a model, and no steps.
    if (
        isinstance(first, Tensor)
        and not isinstance(first, torch.nn.Parameter)
        and _are_alike(elements)
    ):
        return Block(kind_of(first), [torch.stack(elements)])
    return None


def block_of(source: object) -> Block | None:
    """For a tensor, a list, a tuple or a `Rows`. None if it is empty."""
    if isinstance(source, Tensor):
        return Block(TENSOR, [source])
    parts = source.parts() if isinstance(source, Rows) else [source] if source else []
    blocks: Any = [part if isinstance(part, Block) else _of_elements(part) for part in parts]
    if not blocks or any(block is None for block in blocks):
        return None
    if not all(are_same_forms(block.form, blocks[0].form) for block in blocks[1:]):
        return None
    columns = list(zip(*[block.tensors() for block in blocks]))
    if len(blocks) == 1:
        return Block(blocks[0].form, list(blocks[0].tensors()))
    if not all(_are_alike(column, skipped=1) for column in columns):
        return None
    return Block(blocks[0].form, [torch.cat(column) for column in columns])
