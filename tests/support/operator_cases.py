"""A use of each operator that the compiler has a rule for, and its comparison with ATen.

A case takes `x` and `y` of shape [3, 4] in the dtype under test, and `i`, 4 indices below 3.
"""

import torch
import torch.nn.functional as F
from loop_helpers import left_to_aten
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torch_tensorarray import scan

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32, torch.float64, *HALVES]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, *COMPLEX]

ANY = """
    x + y; x * y; x < y; x <= y; x > 0; x >= y; x == y; x != 1; x.maximum(y); x.minimum(y)
    x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.logical_not(); x.isnan(); x.isinf()
    torch.where(x > 0, x, y); x.masked_fill(y > 0, 1); x.float(); x.double(); x.bool(); x.half()
    x.bfloat16(); x.long(); x.abs().to(torch.uint8) if x.dtype != torch.bool else x.byte(); x + i
    x.sum(); x.sum(0); x.sum(1, keepdim=True); x.amax(0); x.amin(1); x.max(); x.min(); x.any(0)
    x.all(); x.max(0); x.min(1); x.cumsum(1); x.cumprod(0); x[:2, :2].prod(0); torch.cat([x, y], 1)
    torch.cat([x.T, y.T]); torch.stack([x, y], -1); x.roll(1, 0); x.roll(-5); x.roll((1, 2), (0, 1))
    x.flip(0, 1); x.repeat(2, 1, 2); x.tril(); x.triu(1); F.pad(x, (1, 2)); x[0].diag()
    x.diagonal() * 1; x[1] * 1; x[:, 1::2] * 1; torch.zeros_like(x); x.new_ones(2)
    torch.full_like(x, 1); torch.eye(3, dtype=x.dtype, device=x.device); x.T.contiguous(); x[i]
    x[:, i - 3]; x[i, i]; x[i[0]]; x.index_select(1, i); x.gather(0, i[None]); x[i[:, None], i]
    x.scatter(0, i[None], y[:1]); x.scatter(0, i[None], 1); x.index_put((i[:1],), y[:1])
    x.index_copy(1, i[:1], y[:, :1]); x.select_scatter(y[0], 0, 1); x.index_fill(0, i - 3, 1)
"""
NUMBERS = """
    x - y; -x; x.abs(); x.sign(); 3 - x; x.add(y, alpha=2); x ** 2; x ** 3; x / (y.abs() + 1)
    x.clamp(0, 1); x.clamp(min=y); x.clamp_max(1); x.relu(); x.floor(); x.ceil(); x.round()
    x.trunc(); x.argmax(); x.argmin(0); x.argmax(1, keepdim=True); x.addcmul(x, y); x.fmod(2); x % 3
    x % (y.abs() + 1); x * torch.arange(1, 9, 2, device=x.device); x @ y.T; x @ y[0]; x[0] @ y[0]
    x.sort(0, descending=True); x.sort(stable=True); x.topk(2); x.topk(1, 0, largest=False)
    torch.searchsorted(x.detach().sort()[0], y.detach(), right=True); x.repeat(1, 12).cumsum(1)
    torch.bucketize(y.detach().repeat(1, 3), x.detach()[0].sort()[0], out_int32=True)
"""
BITS = "x & y; x | y; x ^ y; ~x; x & True"
INTEGERS_ONLY = """
    x << 2; x >> 1; x // 3; x // (y.abs() + 1); x.div(2, rounding_mode='trunc'); x * 100 * 100
    7 // (y.abs() + 1); torch.div(7, y.abs() + 1, rounding_mode='trunc'); torch.sub(7, x)
"""
REALS = """
    x.exp(); x.expm1(); x.exp2(); x.abs().add(0.1).log(); x.abs().log1p(); x.abs().add(1).log2()
    x.abs().add(1).log10(); x.abs().add(1).sqrt(); x.abs().add(1).rsqrt()
    (x.abs() + 1).reciprocal(); x.sin(); x.cos(); (x / 4).tan(); x.tanh(); x.sinh(); x.cosh()
    (x / 4).asin(); (x / 4).acos(); x.atan(); x.asinh(); (x.abs() + 2).acosh(); (x / 4).atanh()
    x.atan2(y); x.hypot(y); x.erf(); x.erfc(); x.detach().abs().add(1).lgamma(); x.sigmoid()
    x.copysign(y); x.frac(); x.fmax(y); x.fmin(y); (x.abs() + 1) ** 1.7; (x.abs() + 1) ** y; 2 ** x
    (x.abs() + 1) ** -2; x.logaddexp(y); x.xlogy(y.abs() + 1); x.lerp(y, 0.3)
    x.lerp(y, y.sigmoid()); x.addcdiv(x, y.abs() + 1); x.nan_to_num(); F.softplus(x); F.silu(x)
    F.gelu(x); F.gelu(x, approximate='tanh'); F.elu(x); F.leaky_relu(x); F.hardtanh(x); F.mish(x)
    F.logsigmoid(x); F.hardsigmoid(x); F.threshold(x, 0.5, 1); F.hardswish(x.detach())
    F.mse_loss(x, y); F.cross_entropy(x.T, i); F.nll_loss(x.T, i, reduction='none'); x.mean()
    x.mean(0); x.var(1); x.std(0); torch.var_mean(x); x.norm(); x.norm(1, 0); x.logsumexp(0)
    x.softmax(0); x.softmax(1); x.log_softmax(1); F.layer_norm(x, [4], y[0], y[1])
    F.layer_norm(x, [3, 4]); F.linear(x, y, y[:, 0]); x.repeat(4, 5) @ y.repeat(7, 5)[:20]
    x.repeat(2, 1, 1) @ y.T.repeat(2, 1, 1); linalg.cross(x[:, :3], y[:, :3])
"""
WIDE_REALS = """
    x.detach() // 0.3; x.div(0.3, rounding_mode='trunc'); F.embedding(i, x); x.index_add(1, i, y)
    x.scatter_add(0, i[None], y[:1]); x.index_put((i,), y[0], accumulate=True)
    linalg.solve(square(x), y); linalg.solve(square(x).T, y[:, 0])
    linalg.solve(square(x), y.T, left=False); linalg.inv(square(x)); linalg.slogdet(square(x))
    linalg.det(square(x).T); linalg.cholesky(positive(x)); positive(x).logdet()
    linalg.cholesky(positive(x), upper=True); y.cholesky_solve(positive(x).tril())
    linalg.solve_triangular(square(x), y, upper=True); x[:, :3].trace()
    linalg.inv(torch.stack([square(x), square(y)]))
    linalg.solve_triangular(square(x), y.T, upper=False, left=False, unitriangular=True)
"""
# `x[None]` is one image of one channel, or three signals.
WINDOWS = """
    F.conv1d(x[None], y.view(2, 3, 2), y[0, :2], padding=1); F.conv1d(x, y[:, None, :2], groups=3)
    F.conv2d(x[None], y[None, None, :2, :2], stride=2, padding=(2, 1), dilation=(1, 2))
    F.conv3d(x.view(1, 3, 2, 2), y.view(3, 1, 2, 1, 2), padding=1, stride=(1, 2, 1))
    F.conv_transpose1d(x[None], y.view(3, 2, 2), y[1, :2], stride=3, padding=1, output_padding=2)
    F.conv_transpose2d(x.view(2, 2, 3), y.view(2, 1, 3, 2), dilation=2, groups=2)
    F.conv1d(x.repeat(1, 9), y.repeat(1, 8)[None]); F.pad(x, (2, 1), 'circular')
    F.pad(x[None], (3, 0, 1, 2), 'reflect'); F.pad(x[None, None], (1, 5, 0, 2, 1, 1), 'replicate')
    F.avg_pool1d(x, 3, 2, 1, ceil_mode=True); F.avg_pool2d(x[None], 2, divisor_override=3)
    F.avg_pool2d(x[None], 3, 2, 1, count_include_pad=False); F.adaptive_avg_pool1d(x, 2)
    F.max_pool1d(x, 2, 1, dilation=2, return_indices=True)
    F.max_pool2d(x[None].relu(), 2, 2, 1, ceil_mode=True, return_indices=True)
    F.max_pool3d(x.view(1, 3, 2, 2), (2, 1, 2), 1)
"""
COMPLEX_ONLY = """
    x + y; x - 2j * y; x * y; x / (y + 3); 1j / (x + 3); x / 2j; -x; x.add(y, alpha=1j); x ** 3
    (x + 3) ** -2; x * y.real; x.imag * 1; x.conj() * y; x.conj_physical(); x.mH[1:] * 1; x.abs()
    x.angle(); x.sgn(); x.exp(); (x + 3).log(); x.sqrt(); torch.polar(x.real.abs(), y.imag)
    torch.complex(x.imag, y.real); torch.view_as_real(x) * 1; x.to(torch.complex64); x.bool()
    torch.view_as_complex(x.real.reshape(3, 2, 2).contiguous()); x == y; x != 0; x.sum(); x.mean(0)
    x.cumsum(1); x @ y.mH; x @ y[0]; x[0].vdot(y[0]); x[0] @ y[0]; x[:, :3].trace(); x.norm()
    torch.where(x.real > 0, x, y); x.addcmul(x, y, value=2j); x.addcdiv(x, y + 3); x.roll(1, 1)
    torch.cat([x, y.conj()]); x.flip(1); x[i]; x[:, ::2] * y[:, 1::2]; F.pad(x, (1, 2)); x.tril()
    x.repeat(1, 9)[:, 1:] * 1j; x.repeat(1, 9).sum(1); x[0].diag(); torch.full_like(x, 1 + 2j)
"""


def square(x):
    """It is far from singular, and has to be pivoted."""
    return x[:, :3] + 4 * torch.eye(3, dtype=x.dtype, device=x.device).roll(1, 0) + 1


def positive(x):
    return x @ x.T + torch.eye(3, dtype=x.dtype, device=x.device)


def cases_for(dtype):
    groups = [ANY, *[NUMBERS] * (dtype != torch.bool), *[REALS, WINDOWS] * (dtype in FLOATS)]
    groups += [BITS] * (dtype not in FLOATS) + [INTEGERS_ONLY] * (dtype in INTEGERS)
    groups += [WIDE_REALS] * (dtype in FLOATS and dtype not in HALVES)
    lines = (
        "\n".join([COMPLEX_ONLY] if dtype in COMPLEX else groups).replace(";", "\n").splitlines()
    )
    return [line.strip() for line in lines if line.strip()]


def _operand(dtype, device):
    if dtype in COMPLEX:
        return (0.7 * torch.randn(2, 3, 4, dtype=dtype)).to(device).requires_grad_()
    if dtype in FLOATS:
        return torch.randn(2, 3, 4).clamp(-2, 2).to(device, dtype).requires_grad_()
    low = -9 if dtype.is_signed else 0
    return torch.randint(low, 2 if dtype == torch.bool else 10, (2, 3, 4)).to(device, dtype)


def check_cases(cases, dtype, device, programs):
    """They share one step, since each loop costs two runs of the compiler."""
    scope = {"torch": torch, "F": F, "linalg": torch.linalg, "square": square, "positive": positive}
    functions = [eval(f"lambda x, y, i: {case}", scope) for case in cases]
    inputs = [[_operand(dtype, device) for _ in "xy"] for _ in cases]
    indices = torch.tensor([[2, 0, 1, 2], [1, 1, 0, 2]], device=device)

    def step(_, xs):
        return None, [tree_leaves(f(x, y, xs[1])) for f, (x, y) in zip(functions, xs[0])]

    def outcomes(compile):
        ys = scan(step, None, (inputs, indices), compile=compile)[1]
        outputs = [y for y in tree_leaves(ys) if y.requires_grad]
        if not outputs:
            return dict(zip(cases, ys))
        torch.manual_seed(0)
        cotangents = [torch.randn(y.shape, dtype=y.dtype).to(y) for y in outputs]
        found = torch.autograd.grad(
            outputs, tree_leaves(inputs), cotangents, materialize_grads=True
        )
        return {case: [ys[n], found[2 * n : 2 * n + 2]] for n, case in enumerate(cases)}

    tolerance = {torch.float64: 1e-10, torch.float16: 1e-2, torch.bfloat16: 8e-2}.get(dtype, 2e-5)
    assert_close(outcomes(True), outcomes(False), rtol=tolerance, atol=tolerance)
    return left_to_aten(programs)
