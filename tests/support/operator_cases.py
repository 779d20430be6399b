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
DTYPES = [*FLOATS, *INTEGERS, torch.bool]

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
    x.repeat(2, 1, 1) @ y.T.repeat(2, 1, 1); linalg.cross(x[:, :3], y[:, :3]); x[:, :3].trace()
"""
WIDE_REALS = """
    x.detach() // 0.3; x.div(0.3, rounding_mode='trunc'); F.embedding(i, x); x.index_add(1, i, y)
    x.scatter_add(0, i[None], y[:1]); x.index_put((i,), y[0], accumulate=True)
    linalg.solve(square(x), y); linalg.solve(square(x).T, y[:, 0])
    linalg.solve(square(x), y.T, left=False); linalg.inv(square(x)); linalg.slogdet(square(x))
    linalg.det(square(x).T); linalg.cholesky(positive(x)); positive(x).logdet()
    linalg.cholesky(positive(x), upper=True); y.cholesky_solve(positive(x).tril())
    linalg.solve_triangular(square(x), y, upper=True)
    linalg.inv(torch.stack([square(x), square(y)]))
    linalg.solve_triangular(square(x), y.T, upper=False, left=False, unitriangular=True)
"""


def square(x):
    """It is far from singular, and has to be pivoted."""
    return x[:, :3] + 4 * torch.eye(3, dtype=x.dtype, device=x.device).roll(1, 0) + 1


def positive(x):
    return x @ x.T + torch.eye(3, dtype=x.dtype, device=x.device)


def cases_for(dtype):
    groups = [ANY, *[NUMBERS] * (dtype != torch.bool), *[REALS] * (dtype in FLOATS)]
    groups += [BITS] * (dtype not in FLOATS) + [INTEGERS_ONLY] * (dtype in INTEGERS)
    groups += [WIDE_REALS] * (dtype in FLOATS and dtype not in HALVES)
    lines = "\n".join(groups).replace(";", "\n").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _operand(dtype, device):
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
        cotangents = [torch.randn(y.shape).to(y) for y in outputs]
        found = torch.autograd.grad(
            outputs, tree_leaves(inputs), cotangents, materialize_grads=True
        )
        return {case: [ys[n], found[2 * n : 2 * n + 2]] for n, case in enumerate(cases)}

    tolerance = {torch.float64: 1e-10, torch.float16: 1e-2, torch.bfloat16: 8e-2}.get(dtype, 2e-5)
    assert_close(outcomes(True), outcomes(False), rtol=tolerance, atol=tolerance)
    return left_to_aten(programs)
