"""Spells out the operators whose form in ATen would hide work or memory from the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._torch.dispatch import OpOverload, OpOverloadPacket, dispatch_has_kernel_for_dispatch_key
from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ..._errors import CANNOT_ROLL
from .functional import OWN_NAMESPACES, copy_quietly, edits_a_list
from .inner_gradients import note_gradient

aten = torch.ops.aten


def lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    from_x, from_h = F.linear(x, w_ih, b_ih).chunk(3, 1), F.linear(h, w_hh, b_hh).chunk(3, 1)
    reset, update = (from_x[0] + from_h[0]).sigmoid(), (from_x[1] + from_h[1]).sigmoid()
    new = (from_x[2] + reset * from_h[2]).tanh()
    return new + update * (h - new)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """ATen's updates the running statistics without saying so."""
    if not training or running_mean is None or running_var is None or input.numel() == 0:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    with torch.no_grad():
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        statistics = torch.var_mean(wide, [0, *range(2, input.dim())])
        for running, new in zip((running_var, running_mean), statistics):
            copy_quietly(running, momentum * new + (1 - momentum) * running)
    return F.batch_norm(input, None, None, weight, bias, True, momentum, eps)


def _padded(x: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """As copies of its edges. ATen's circular padding copies the whole tensor for each edge."""

    def edge(dim: int, width: int, is_first: bool) -> Tensor:
        size = x.shape[dim]
        if mode == "circular":
            return x.narrow(dim, size - width if is_first else 0, width)
        if mode == "reflect":
            return x.narrow(dim, 1 if is_first else size - 1 - width, width).flip(dim)
        sizes = [width if other == dim else -1 for other in range(-x.dim(), 0)]
        return x.narrow(dim, 0 if is_first else size - 1, 1).expand(sizes)

    for dim, before, after in zip(range(-1, -len(widths), -1), widths[::2], widths[1::2]):
        first, last = [edge(dim, before, True)] if before else [], []
        last += [edge(dim, after, False)] if after else []
        x = torch.cat([*first, x, *last], dim)
    return x.contiguous()


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    result = F.pad(input, pad, mode, value)  # For its errors and its type. Nothing else uses it.
    is_plain = mode != "constant" and result.dtype == input.dtype and result.is_contiguous()
    has_widths = all(isinstance(width, int) and width >= 0 for width in pad)
    return _padded(input, pad, mode) if is_plain and has_widths and input.numel() else result


def _check_autocast(op: OpOverload, arguments: list[object]) -> None:
    """In the plain loop, autocast reaches into a custom operator that has no rule for it."""
    name = member(getattr(op, "overloadpacket", op), "_qualified_op_name")
    devices = {t.device.type for t in arguments if isinstance(t, Tensor)}
    if name.partition("::")[0] in OWN_NAMESPACES:
        return
    for device in filter(torch.is_autocast_enabled, devices):
        keys = f"Autocast{device.upper()}", "CompositeImplicitAutograd"
        full_name = op.name() if isinstance(op, OpOverload) else name
        if not any(dispatch_has_kernel_for_dispatch_key(full_name, key) for key in keys):
            raise RuntimeError(
                f"{CANNOT_ROLL}the custom operator {name} would not see autocast; give it a rule "
                "with torch.library.register_autocast, or turn autocast off around it"
            )


class SpelledOut(TorchFunctionMode):
    """For the functions that have to be spelled out before autograd sees them."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is F.embedding and (kwargs or {}).get("sparse") and args[1].requires_grad:
            raise RuntimeError(f"{CANNOT_ROLL}the step has a sparse gradient; use a dense one")
        if isinstance(function, (OpOverload, OpOverloadPacket)):
            _check_autocast(function, tree_leaves((args, kwargs)))
        if function is torch.autograd.grad:
            note_gradient(*args)
            # The loop's own backward is traced whether or not it will run, and needs the graph too.
            kwargs = {**kwargs, "retain_graph": True}
        if function is torch.batch_norm and len(args) == 9:
            function, args = F.batch_norm, (args[0], *args[3:5], *args[1:3], *args[5:8])
        if function is F.batch_norm:
            function = _batch_norm
        if getattr(function, "__name__", "") == "pad" and function.__module__.startswith("torch."):
            function = _pad
        # On CUDA, ATen's cells have kernels of their own, which would split the step's launch. On
        # the CPU they edit in place, which would take a second trace to undo.
        plain: Any = {torch.lstm_cell: lstm_cell, torch.gru_cell: gru_cell}.get(function)
        if plain and args and args[0].dtype.itemsize >= 4:
            function = function if torch.is_autocast_enabled(args[0].device.type) else plain
        if edits_a_list(getattr(function, "__name__", "")):
            torch.autograd.graph.increment_version(args[0])  # On fake tensors, they do not.
        return function(*args, **(kwargs or {}))


def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Any:
    """Spells out the parameters' sums over rows, so that they are taken once, after the loop."""
    rows = list(range(x.dim() - len(shape)))
    if not (any(wanted[1:]) and rows and x.dtype.itemsize >= 4):
        return NotImplemented
    of_x = aten.native_layer_norm_backward(
        gradient, x, shape, mean, scale, weight, bias, [True, False, False]
    )[0]
    return (
        of_x if wanted[0] else None,
        (gradient * ((x - mean) * scale)).sum(rows) if wanted[1] else None,
        gradient.sum(rows) if wanted[2] else None,
    )


def _embedding_backward(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, scales_by_frequency: bool
) -> Any:
    """Without a padding index, each step adds its rows to the sum, and makes no whole table."""
    if padding == -1 or scales_by_frequency:
        return NotImplemented
    unpadded = gradient.masked_fill((indices == padding).unsqueeze(-1), 0)
    return aten.embedding_dense_backward(unpadded, indices, rows, -1, False)


def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """As a matmul, so that one set of rules hoists it and sums it."""
    return aten.mm(matrix, vector.unsqueeze(1)).squeeze(1)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """As ATen does it on the CPU, where its own operator takes no generator."""
    if not x.is_cpu or train is False or p == 1:
        return NotImplemented
    mask = aten.bernoulli(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * mask * (1 / (1 - p)), mask


DECOMPOSITIONS: dict[Any, Any] = {
    aten.native_dropout.default: _dropout,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.mv.default: _matrix_times_vector,
    aten._efficientzerotensor.default: aten.zeros.default,  # A trace loses track of its views.
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.as_strided_copy.default: lambda *args, **kwargs: aten.as_strided(*args, **kwargs).clone(
        memory_format=torch.contiguous_format
    ),
}
