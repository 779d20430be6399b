"""ATen's operators in terms of our kernels, which csrc/cpu/kernel_table.inc.h lists.

A rule takes the operator's arguments, with a `Term` for each tensor. It raises `NoKernel` for what
it cannot do, and the operator then goes through ATen.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .terms import NoKernel, Term, kernel, require

aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {}


def rule(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def _named(name: str, result: torch.dtype = torch.float32, swapped: bool = False) -> Any:
    return lambda *operands: kernel(name, *(operands[::-1] if swapped else operands), result=result)


exp, expm1, log, log1p, erf = map(_named, ["exp", "expm1", "log", "log1p", "erf"])
tanh, sigmoid, sqrt, rsqrt = map(_named, ["tanh", "sigmoid", "sqrt", "rsqrt"])
maximum, minimum, where = map(_named, ["maximum", "minimum", "where"])
less, at_most = _named("lt", torch.bool), _named("le", torch.bool)

for _name in "neg abs sign sqrt rsqrt exp expm1 log log1p tanh sigmoid erf maximum minimum".split():
    rule(getattr(aten, _name).default)(_named(_name))
for _name in ("sin", "cos", "tanh_backward", "sigmoid_backward", "threshold_backward"):
    rule(getattr(aten, _name).default)(_named(_name))
for _name in ("mul", "div"):
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_named(_name))
for _name, _mirror in {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}.items():
    rule(getattr(aten, _mirror).Tensor, getattr(aten, _mirror).Scalar)(
        _named(_name, torch.bool, True)
    )
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_named(_name, torch.bool))
rule(aten.sgn.default)(_named("sign"))
rule(aten.where.self)(where)
rule(aten.logical_and.default, aten.bitwise_and.Tensor)(_named("minimum", torch.bool))
rule(aten.logical_or.default, aten.bitwise_or.Tensor)(_named("maximum", torch.bool))
rule(aten.reciprocal.default)(lambda x: 1 / x)
rule(aten.relu.default)(lambda x: maximum(x, 0))
rule(aten.clamp_min.default)(maximum)
rule(aten.clamp_max.default)(minimum)
rule(aten.masked_fill.Scalar)(lambda x, mask, value: where(mask, value, x))
rule(aten.addcmul.default)(lambda x, a, b, value=1: x + _scaled(a, value) * b)
rule(aten.addcdiv.default)(lambda x, a, b, value=1: x + _scaled(a, value) / b)
rule(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=1: a + _scaled(b, alpha))
rule(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=1: a - _scaled(b, alpha))
rule(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha=1: b - _scaled(a, alpha))
rule(aten.native_dropout_backward.default)(lambda gradient, mask, scale: gradient * mask * scale)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@rule(aten.pow.Tensor_Scalar)
def _pow(x: Term, exponent: float) -> Term:
    forms = {
        1: lambda: kernel("copy", x),
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: sqrt(x),
        -0.5: lambda: rsqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if exponent not in forms:
        raise NoKernel
    return forms[exponent]()


@rule(aten.clamp.default)
def _clamp(x: Term, low: Any = None, high: Any = None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


rule(aten.hardtanh.default)(lambda x, low=-1, high=1: _clamp(x, low, high))


@rule(aten.lerp.Tensor)
def _lerp(start: Term, end: Term, weight: Term) -> Term:
    is_near_start = less(kernel("abs", weight), 0.5)
    return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (
        end - start
    )


@rule(aten.leaky_relu.default)
def _leaky_relu(x: Term, slope: float = 0.01) -> Term:
    return where(less(0, x), x, x * slope)


@rule(aten.leaky_relu_backward.default)
def _leaky_relu_backward(gradient: Term, x: Term, slope: float, is_result: bool) -> Term:
    require(not is_result or slope >= 0)
    return where(less(0, x), gradient, gradient * slope)


@rule(aten.elu.default)
def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return where(
        less(0, x), _scaled(x, scale), _scaled(expm1(_scaled(x, input_scale)), alpha * scale)
    )


@rule(aten.elu_backward.default)
def _elu_backward(
    gradient: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term
) -> Term:
    require(not is_result)
    slope = _scaled(exp(_scaled(x, input_scale)), alpha * scale * input_scale)
    return where(less(0, x), _scaled(gradient, scale), gradient * slope)


@rule(aten.softplus.default)
def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    z = _scaled(x, beta)
    return where(less(threshold, z), x, log1p(exp(z)) / beta)


@rule(aten.softplus_backward.default)
def _softplus_backward(gradient: Term, x: Term, beta: float, threshold: float) -> Term:
    z = _scaled(x, beta)
    e = exp(z)
    return where(less(threshold, z), gradient, gradient * e / (e + 1))


rule(aten.silu.default)(lambda x: x * sigmoid(x))


@rule(aten.silu_backward.default)
def _silu_backward(gradient: Term, x: Term) -> Term:
    s = sigmoid(x)
    return gradient * s * (1 + x * (1 - s))


@rule(aten.gelu.default)
def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@rule(aten.gelu_backward.default)
def _gelu_backward(gradient: Term, x: Term, approximate: str = "none") -> Term:
    require(approximate == "none")
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return gradient * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


@rule(aten.sum.dim_IntList)
def _sum(x: Term, dims: Any, keepdim: bool = False, dtype: Any = None) -> Term:
    rank = len(x.shape)
    if (
        rank > 1
        and dims is not None
        and sorted(dim % rank for dim in dims) == list(range(rank - 1))
    ):
        return x.sum_of_rows()
    return x.reduced("sum", dims)


@rule(aten.mean.dim)
def _mean(x: Term, dims: Any, keepdim: bool = False, dtype: Any = None) -> Term:
    return x.reduced("sum", dims) / x.shape[dims[0]]


@rule(aten.amax.default)
def _amax(x: Term, dims: Any = None, keepdim: bool = False) -> Term:
    return x.reduced("amax", dims)


@rule(aten._softmax.default)
def _softmax(x: Term, dim: int, half_to_float: bool) -> Term:
    e = exp(x - _amax(x, [dim]))
    return e / e.reduced("sum", [dim])


@rule(aten._log_softmax.default)
def _log_softmax(x: Term, dim: int, half_to_float: bool) -> Term:
    shifted = x - _amax(x, [dim])
    return shifted - log(exp(shifted).reduced("sum", [dim]))


@rule(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Term, y: Term, dim: int, dtype: Any) -> Term:
    return y * (gradient - (gradient * y).reduced("sum", [dim]))


@rule(aten._log_softmax_backward_data.default)
def _log_softmax_backward(gradient: Term, y: Term, dim: int, dtype: Any) -> Term:
    return gradient - exp(y) * gradient.reduced("sum", [dim])


@rule(aten.native_layer_norm.default)
def _layer_norm(x: Term, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Term, Term, Term]:
    require(len(shape) == 1)
    mean = _mean(x, [-1])
    centered = x - mean
    scale = rsqrt(_mean(centered * centered, [-1]) + eps)
    y = centered * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    gradient: Term,
    x: Term,
    shape: Any,
    mean: Term,
    scale: Term,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> tuple[Term | None, ...]:
    require(len(shape) == 1 and not any(wanted[1:]))  # decompositions.py takes those out.
    normalized = (x - mean) * scale
    g = gradient if weight is None else gradient * weight
    return (g - _mean(g, [-1]) - normalized * _mean(g * normalized, [-1])) * scale, None, None
