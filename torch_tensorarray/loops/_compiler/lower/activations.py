"""Rules for activation functions and elementwise losses, and for their derivatives."""

import math

import torch

from .pointwise import clamp, erf, pointwise, scaled, sigmoid, tanh
from .terms import Term, exp, expm1, log1p, maximum, minimum, require, where

aten = torch.ops.aten

pointwise(aten.tanh_backward.default)(lambda gradient, y: gradient * (1 - y * y))
pointwise(aten.sigmoid_backward.default)(lambda gradient, y: gradient * (1 - y) * y)
pointwise(aten.relu.default)(lambda x: maximum(x, 0))
pointwise(aten.threshold.default)(lambda x, least, value: where(x <= _bound(x, least), value, x))
pointwise(aten.hardtanh.default)(lambda x, low=-1, high=1: clamp(x, low, high))
pointwise(aten.leaky_relu.default)(lambda x, slope=0.01: where(x > 0, x, x * slope))
pointwise(aten.silu.default)(lambda x: x * sigmoid(x))
pointwise(aten.mish.default)(lambda x: x * tanh(log1p(exp(x))))
pointwise(aten.hardsigmoid.default)(lambda x: clamp(x + 3, 0, 6) / 6)
pointwise(aten.hardswish.default)(lambda x: x * clamp(x + 3, 0, 6) / 6)


def _bound(x: Term, number: float) -> float:
    """In half precision, some of ATen's kernels round a bound before they compare, and some not."""
    require(not isinstance(number, Term))
    require(torch.tensor(number).to(x.builder.result.dtype) == number or x.view.dtype is x.dtype)
    return number


@pointwise(aten.threshold_backward.default)
def _threshold_backward(gradient: Term, x: Term, least: float) -> Term:
    return where(x <= _bound(x, least), 0, gradient)


@pointwise(aten.hardtanh_backward.default)
def _hardtanh_backward(gradient: Term, x: Term, low: float, high: float) -> Term:
    return where((x <= _bound(x, low)) | (x >= _bound(x, high)), 0, gradient)


@pointwise(aten.hardsigmoid_backward.default)
def _hardsigmoid_backward(gradient: Term, x: Term) -> Term:
    """ATen's slope is a float32 in every dtype."""
    return where(abs(x) < 3, gradient * torch.tensor(1 / 6, dtype=torch.float32).item(), 0)


@pointwise(aten.leaky_relu_backward.default)
def _leaky_relu_backward(gradient: Term, x: Term, slope: float, is_result: bool) -> Term:
    require(not is_result or slope >= 0)
    return where(x > 0, gradient, gradient * slope)


@pointwise(aten.elu.default)
def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return where(x > 0, scaled(x, scale), scaled(expm1(scaled(x, input_scale)), alpha * scale))


@pointwise(aten.elu_backward.default)
def _elu_backward(
    gradient: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term
) -> Term:
    require(not is_result)
    slope = scaled(exp(scaled(x, input_scale)), alpha * scale * input_scale)
    return where(x > 0, scaled(gradient, scale), gradient * slope)


@pointwise(aten.softplus.default)
def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    z = scaled(x, beta)
    soft = log1p(exp(z))
    return where(z > threshold, x, soft if beta == 1 else soft / beta)


@pointwise(aten.softplus_backward.default)
def _softplus_backward(gradient: Term, x: Term, beta: float, threshold: float) -> Term:
    z = scaled(x, beta)
    e = exp(z)
    return where(z > threshold, gradient, gradient * e / (e + 1))


@pointwise(aten.silu_backward.default)
def _silu_backward(gradient: Term, x: Term) -> Term:
    s = sigmoid(x)
    return gradient * s * (1 + x * (1 - s))


@pointwise(aten.mish_backward.default)
def _mish_backward(gradient: Term, x: Term) -> Term:
    t = tanh(log1p(exp(x)))
    return gradient * (t + x * sigmoid(x) * (1 - t * t))


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Term) -> Term:
    return tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


@pointwise(aten.gelu.default)
def _gelu(x: Term, approximate: str = "none") -> Term:
    return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else erf(x * math.sqrt(0.5))))


@pointwise(aten.gelu_backward.default)
def _gelu_backward(gradient: Term, x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        t, inner_slope = _gelu_tanh(x), _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return gradient * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope)
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return gradient * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


@pointwise(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Term) -> tuple[Term, Term]:
    tail = exp(-abs(x))
    return minimum(x, 0) - log1p(tail), tail


@pointwise(aten.log_sigmoid_backward.default, mask=2)
def _log_sigmoid_backward(gradient: Term, x: Term, tail: object) -> Term:
    return gradient * sigmoid(-x)


# Losses. ATen's numbers for a reduction are 0 for none, 1 for the mean and 2 for the sum.


def _reduced(losses: Term, reduction: int) -> Term:
    dims = range(len(losses.shape))
    return losses if reduction == 0 else losses.mean(dims) if reduction == 1 else losses.sum(dims)


@pointwise(aten.mse_loss.default)
def _mse_loss(x: Term, target: Term, reduction: int = 1) -> Term:
    error = x - target
    return _reduced(error * error, reduction)


@pointwise(aten.mse_loss_backward.default)
def _mse_loss_backward(gradient: Term, x: Term, target: Term, reduction: int) -> Term:
    return (x - target) * 2 / (x.view.numel if reduction == 1 else 1) * gradient
