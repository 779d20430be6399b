"""A small program for each family of kernels, which must give what ATen gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .loops import scan
from .tensor_array import TensorArray

# No vector's width divides these. The larger weights are enough for the CPU's panels.
_STEPS, _ROWS, _WIDTH, _WIDER = 6, 5, 19, 131

# Takes whether to use our kernels or only ATen's, and then its inputs.
Program = Callable[..., Tensor]


class Family(NamedTuple):
    name: str
    program: Program
    shapes: list[tuple[int, ...]]
    needs_cuda_kernels: bool = False  # The others fall back to ATen.

    def check(self, device: torch.device) -> None:
        """Raises unless the values and the gradients agree."""
        generator = torch.Generator().manual_seed(0)
        inputs = [
            (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device).requires_grad_()
            for shape in self.shapes
        ]

        def outcome(ours: bool) -> dict[str, Any]:
            value = self.program(ours, *inputs)
            return {"value": value, "gradients": torch.autograd.grad(value.sin().sum(), inputs)}

        torch.testing.assert_close(outcome(True), outcome(False), rtol=1e-3, atol=1e-4)


def _join(ours: bool, x: Tensor) -> Tensor:
    elements = [row[:, 1:] for row in x]
    if not ours:
        return torch.stack(elements, 1).flatten() + torch.cat(elements).flatten()
    array = TensorArray(dynamic_size=True, clear_after_read=False)
    for element in elements:
        array.append(element)
    return array.stack(1).flatten() + array.concat().flatten()


def _transfer(ours: bool, x: Tensor) -> Tensor:
    rows = torch.arange(_ROWS, device=x.device)
    order, slots = torch.arange(_STEPS, device=x.device).flip(0), rows * 2 % _STEPS
    if not ours:
        return x[order] * x[order][slots, rows]
    array = TensorArray(size=_STEPS, contiguous=True).scatter(order, x)
    return array[:] * array.read_rows(slots)


def _loop(cell: Callable[..., Tensor]) -> Program:
    def program(ours: bool, xs: Tensor, *weights: Tensor) -> Tensor:
        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            h = cell(h, x, *weights)
            return h, h

        return scan(step, xs[0], xs, compile=ours)[1]

    return program


def _elementwise(h: Tensor, x: Tensor) -> Tensor:
    gate = torch.where(x > 0, x.sigmoid(), x.cos())
    return (gate * F.gelu(h) + F.softplus(x).log() / (1 + h.exp()).sqrt()).tanh()


def _reductions(h: Tensor, x: Tensor) -> Tensor:
    return F.layer_norm(h + x, x.shape[1:]).softmax(1) + x.amax(1, keepdim=True) - h.mean(0)


def _matmuls(h: Tensor, x: Tensor, square: Tensor, wide: Tensor) -> Tensor:
    return (x + ((h @ square).repeat(1, 7)[:, :_WIDER] @ wide)[:, :_WIDTH]).tanh()


def _other_dtypes_and_regions(ours: bool, xs: Tensor) -> Tensor:
    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = scan(lambda t, row: (t / 2 + row, t.exp()), x[0], x + h, compile=ours)[1]
        square = rows[:, :_ROWS] + 30 * torch.eye(_ROWS, dtype=x.dtype, device=x.device)
        h = torch.linalg.solve(square, rows[x.argmax(0)[:_ROWS] % 3])
        return h, h + x.detach().bfloat16() * 3 + x.detach().half()

    return scan(step, xs[0].double(), xs.double(), compile=ours)[1]


def _array_in_a_loop(ours: bool, xs: Tensor) -> Tensor:
    def step(states: Any, inputs: tuple[Tensor, Tensor]) -> tuple[Any, None]:
        t, x = inputs
        states[t + 1] = (x + states[t // 2]).tanh()
        return states, None

    states: Any = TensorArray(size=_STEPS + 1, contiguous=True) if ours else [None] * (_STEPS + 1)
    states[0] = xs[0]
    scan(step, states, (torch.arange(_STEPS, device=xs.device), xs), compile=ours)
    return states.stack() if ours else torch.stack(states)


_SEQUENCE = (_STEPS, _ROWS, _WIDTH)
FAMILIES = [
    Family("stack and concat", _join, [_SEQUENCE]),
    Family("contiguous arrays", _transfer, [_SEQUENCE], needs_cuda_kernels=True),
    Family("rolled elementwise operators", _loop(_elementwise), [_SEQUENCE]),
    Family("rolled reductions", _loop(_reductions), [_SEQUENCE]),
    Family("rolled matmuls", _loop(_matmuls), [_SEQUENCE, (_WIDTH, _WIDTH), (_WIDER, _WIDER)]),
    Family("other dtypes and inner loops", _other_dtypes_and_regions, [_SEQUENCE]),
    Family("arrays in rolled loops", _array_in_a_loop, [_SEQUENCE], needs_cuda_kernels=True),
]
