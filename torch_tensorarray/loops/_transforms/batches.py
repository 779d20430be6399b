"""What the rules share in dealing with vmap."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import (
    add_batch_dim,
    is_legacy_batchedtensor,
    older_vmap_level,
    outside_transforms,
    remove_batch_dim,
)
from .steps import Tensors, merged


def new_noise(generators: Sequence[torch.device]) -> Tensor | None:
    """An empty random tensor. A vmap gives it a batch just if its members draw their own numbers.

    So a derivative's loops draw as the loop did, also under another vmap such as that of jacrev.
    """
    return torch.rand(0, device="cpu") if generators else None


def randomness_of(noise_dim: int | None) -> str:
    return "same" if noise_dim is None else "different"


def without_older_vmap(function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """`function(*tensors)`, with torch.func's vmap in place of that of `is_grads_batched`."""
    flags = [t is not None and is_legacy_batchedtensor(t) for t in tensors]
    if not any(flags):
        return function(*tensors)
    level, present = older_vmap_level(), list[bool]()

    def on_members(*members: Tensor) -> Tensors:
        results = function(*merged(tensors, flags, members))
        present.extend(result is not None for result in results)
        return list(compress(results, present))

    batches = [remove_batch_dim(tensor, level, 1, 0) for tensor in compress(tensors, flags)]
    with outside_transforms():
        results = torch.vmap(on_members, randomness="same")(*batches)
    return merged(
        [None] * len(present), present, (add_batch_dim(t.contiguous(), 0, level) for t in results)
    )
