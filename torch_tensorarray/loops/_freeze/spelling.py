"""Other ways to the same results, where torch's own would fix a size or hide its operators."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch.patches import inlining_in_place_of, one_way_to_convolve, shown_to_function_modes
from ..._torch.sizes import has_static_value


def _for_two_dimensions(first: int, option: int | Sequence[int]) -> tuple[int, int]:
    return first, option if isinstance(option, int) else option[0]


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pairs = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation))
    options: Any = [_for_two_dimensions(*pair) for pair in pairs]
    options.append(ceil_mode)
    values, indices = F.max_pool2d_with_indices(input.unsqueeze(-2), *options)
    return (values.squeeze(-2), indices.squeeze(-2)) if return_indices else values.squeeze(-2)


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **more: Any,
) -> Tensor:
    """Torch computes with the sizes as floats, even for a whole factor."""
    is_whole = size is None and isinstance(scale_factor, (int, float)) and scale_factor % 1 == 0
    if not (is_whole and scale_factor >= 1 and mode == "nearest" and input.dim() > 2):
        return F.interpolate(input, size, scale_factor, mode, *rest, **more)
    for dim in range(2, input.dim()):
        input = input.repeat_interleave(int(scale_factor), dim)
    return input


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Tensor:
    if has_static_value(steps) or not (dtype or torch.float32).is_floating_point:
        return torch.linspace(start, end, steps, dtype=dtype, **options)
    fractions = torch.arange(steps, dtype=torch.float64, **options) / (steps - 1)
    return (start * (1 - fractions) + end * fractions).to(dtype or torch.get_default_dtype())


def _adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: Any = False) -> Any:
    if output_size == 1 and not return_indices:
        return input.amax(-1, keepdim=True)
    return F.adaptive_max_pool1d(input, output_size, return_indices)


class _KeepingSizes(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is F.max_pool1d or function is torch.max_pool1d:
            function = _max_pool1d
        if function is F.interpolate:
            function = _interpolate
        if function is torch.linspace:
            function = _linspace
        if function is F.adaptive_max_pool1d:
            function = _adaptive_max_pool1d
        if function is torch.einsum and isinstance(args[0], str) and len(args) > 1:
            # From left to right, since the search for a better order needs each size.
            operands = args[1:] if isinstance(args[1], Tensor) else args[1]
            return torch.ops.aten.einsum.default(args[0], list(operands))
        return function(*args, **(kwargs or {}))


def _no() -> bool:
    return False


def _without_fast_attention(function: FunctionType) -> Any:
    """That path is one operator for a whole layer."""
    return _no if function is torch.backends.mha.get_fastpath_enabled else function


@contextlib.contextmanager
def spelled_out() -> Iterator[None]:
    """Under the compile lock."""
    with _KeepingSizes(), one_way_to_convolve(), inlining_in_place_of(_without_fast_attention):
        with shown_to_function_modes(torch.linspace):
            yield
