"""Tensors with a size that varies from step to step, as that of `ta[:t]` does."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._torch.dynamo import Frame, VariableTracker, fake_of
from ...._torch.sizes import free_unbacked_symbols
from ...._tracing.tracer import for_real
from ..._step.array_markers import length_marker


@torch.compiler.allow_in_graph
def stretch(tensor: Tensor, dim: int, start: Tensor, count: Tensor) -> Tensor:
    """`narrow` at tensors, as a copy."""
    start, blank = length_marker(start, count, tensor.shape[dim])
    return tensor.index_select(dim, start + torch.arange(blank.shape[0], device=start.device))


def _has_a_steps_size(_: Frame, tensor: VariableTracker) -> bool:
    return bool(free_unbacked_symbols(tuple(fake_of(tensor).shape)))


def has_a_steps_size(value: object) -> bool:
    return (
        isinstance(value, Tensor) and is_dynamo_compiling() and for_real(_has_a_steps_size, value)
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A matmul may copy a whole prefix to fold its batch, which one row would not repay."""
    if has_a_steps_size(a[..., :0]) or a.shape[-2] != 1 or torch.is_autocast_enabled(a.device.type):
        return a @ b
    return (a.transpose(-2, -1) * b).sum(-2, keepdim=True)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, whose choice of a kernel would ask for the sizes."""
    dtype, is_autocast = query.dtype, torch.is_autocast_enabled(query.device.type)
    if attn_mask is not None and not (
        attn_mask.is_floating_point() or attn_mask.dtype == torch.bool
    ):
        raise RuntimeError("Expected attn_mask dtype to be bool or float")
    if query.shape[-1] != key.shape[-1]:
        raise RuntimeError("Expected query and key to have the same last size")
    if not is_autocast:
        if key.dtype != dtype or value.dtype != dtype:
            raise RuntimeError("Expected query, key, and value to have the same dtype")
        wide = torch.promote_types(dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = _product(query * scale, key.transpose(-2, -1))
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        is_flag = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_flag else scores + attn_mask
        sees_nothing = (scores != -math.inf).sum(-1, keepdim=True) == 0
        weights = torch.where(sees_nothing, 0, torch.where(sees_nothing, 0, scores).softmax(-1))
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    result = _product(weights, value)
    return result if is_autocast else result.to(dtype)
