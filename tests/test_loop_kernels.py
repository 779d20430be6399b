"""Random steps, and each kernel, against the plain loop."""

import itertools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from conformance.replay import define
from loop_helpers import assert_like_plain, rnn, rolled
from modes import run_python
from torch.testing import assert_close

from torch_tensorarray import scan
from torch_tensorarray._native import binding
from torch_tensorarray.loops._planning import assembly, fusion

# Each keeps the shape [batch, width], and values of moderate size.
EXPRESSIONS = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "torch.sub({a}, {b}, alpha=0.5)",
    "{a} / (1 + {b}.square())",
    "{a}.sigmoid() * v",
    "{a}.sin() + s",
    "({a} @ w).tanh()",
    "F.linear({a}, w, v)",
    "{a} @ (w * v).t() * 0.5",
    "{a} @ {b}.t().tanh() @ {a} / 9",
    "torch.cat([{a}, {b}], 1)[:, 1::2]",
    "torch.stack([{a}, {b}]).mean(0)",
    "torch.cat([{a}, {b}], 1).chunk(2, 1)[1] - {a}[:1]",
    "{a}.t().contiguous().t() + {b}[:, -1:]",
    "{a}.softmax(1) + {b}.softmax(0)",
    "{a} - {b}.mean(1, keepdim=True) + {b}.sum(0) / 9",
    "F.layer_norm({a} + v, v.shape, v, v, eps=0.1)",
    "torch.where({a} > 0.1, {b}, {a}.detach())",
    "F.gelu({a}) + F.silu({b})",
    "torch.lerp({a}, {b}, v.sigmoid())",
    "{a}.clone().mul_(0.5).add_({b})",
    "{a}.double().cos().float() + torch.tensor(0.25)",
    "v.exp().expand_as({a})",
    "({a}[:, :, None] + w).logsumexp(1) / 3",
    "({a}[:, None] * {b}[:, :, None]).tanh().mean(1)",
    "({a}[:, :, None].softmax(1) * ({b}[:, None] + w).sigmoid()).sum(1)",
]


def random_step(rng):
    names, lines = ["h", "c", "x"], []
    for n in range(rng.randint(2, 7)):
        expression = rng.choice(EXPRESSIONS).format(a=rng.choice(names[-3:]), b=rng.choice(names))
        lines.append(f"t{n} = {expression}")
        names.append(f"t{n}")
    h, c, y = names[-1], rng.choice(names), rng.choice(names)
    body = "".join(f"        {line}\n" for line in ["h, c = carry", *lines])
    return (
        "from torch_tensorarray import scan\n"
        "def program(h, c, xs, w, v, s, compile):\n    F = torch.nn.functional\n"
        "    def step(carry, x):\n"
        f"{body}        return ({h}.tanh(), {c}), {y}\n"
        f"    return scan(step, (h, c), xs, reverse={rng.random() < 0.2}, compile=compile)\n"
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_STEPS", 20))))
def test_a_random_step(seed, device, monkeypatch):
    if seed % 2:  # Several tiles and chunks.
        monkeypatch.setattr(fusion, "_TILE_BYTES", 1)
        for limits in ("_CPU_CHUNK", "_GPU_CHUNK", "_GRAPH_CHUNK"):
            monkeypatch.setattr(assembly, limits, (1, 1))
    rng = random.Random(seed)
    source = random_step(rng)
    steps, batch, width = rng.choice([1, 2, 6]), rng.choice([1, 3, 8]), rng.choice([1, 5, 16, 19])
    shapes = [(batch, width), (batch, width), (steps, batch, width), (width, width), (width,), ()]
    arguments = [
        (0.4 * torch.randn(shape, device=device)).requires_grad_(rng.random() < 0.7)
        for shape in shapes
    ]
    print(source)
    assert_like_plain(rolled, define(source), *arguments, rtol=1e-3, atol=1e-4)


SPECIAL = [
    0.0,
    1e-42,
    1e-30,
    1e-8,
    1e-3,
    0.5,
    1.0,
    9.0,
    20.0,
    88.0,
    89.0,
    104.0,
    1e9,
    3e38,
    math.inf,
]
UNARY = {
    name: getattr(torch, name)
    for name in "neg abs sqrt rsqrt reciprocal exp expm1 log log1p tanh sigmoid erf square".split()
} | {name: getattr(F, name) for name in "relu leaky_relu elu softplus silu gelu hardtanh".split()}
UNARY |= {"sin": torch.sin, "cos": torch.cos, "sgn": lambda x: (3 * x).sgn()}
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum]
COMPARISONS = [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]


def one_step(function, *operands):
    return scan(
        lambda _, xs: (None, function(*xs)), None, [x[None] for x in operands], compile=True
    )[1][0]


def hard_numbers(device):
    special = torch.tensor([*SPECIAL, math.nan], device=device)
    return torch.cat([special, -special])


@pytest.mark.parametrize("name", UNARY)
def test_unary_kernels_and_their_derivatives(name, device):
    x = torch.cat(
        [hard_numbers("cpu"), torch.linspace(-30, 30, 6001), torch.logspace(-37, 38, 999)]
    )
    if name == "gelu":  # At the largest inputs, ATen's own paths disagree with each other.
        x = x[~(x.abs() > 1e38)]
    x = x.to(device)[:, None].repeat(1, 9).requires_grad_()  # A GPU kernel takes no wide rows.
    got, wanted = one_step(UNARY[name], x), UNARY[name](x)
    assert_close(got, wanted, equal_nan=True)
    got, wanted = (torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in (got, wanted))
    is_number = ~x.isnan()  # At NaN, so do its derivatives.
    assert_close(got[is_number], wanted[is_number], equal_nan=True)


@pytest.mark.parametrize(
    "function", [torch.tanh, torch.sigmoid, torch.expm1, torch.log1p, torch.erf, torch.exp]
)
def test_relative_accuracy_of_small_results(function, device):
    x = torch.logspace(-30, 1.9, 2000, device=device)
    x = x if function is torch.log1p else torch.cat([x, -x])
    assert_close(one_step(function, x), function(x.double()).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sine_and_cosine_over_many_turns(function, device):
    quarter_turns = torch.arange(-6000, 6000, device=device) * (math.pi / 2)
    x = torch.stack(
        [quarter_turns, quarter_turns + 0.785, 2e4 * torch.randn_like(quarter_turns)], 1
    )
    got = one_step(function, x)
    assert_close(got, function(x.double()).float(), rtol=0, atol=2e-7)
    assert got.abs().max() == 1


@pytest.mark.parametrize("dims", [-1, 0, (0, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_logsumexp(dims, keepdim, device):
    numbers = hard_numbers(device)
    x = torch.cartesian_prod(numbers, numbers)[None]
    got = one_step(lambda x: x.logsumexp(dims, keepdim), x)
    assert_close(got, x.logsumexp(dims, keepdim), equal_nan=True)


def test_sigmoid_reaches_zero_where_torchs_does(device):
    x = torch.tensor([-88.3, -88.5, -88.7, -88.8, -math.inf], device=device)
    assert_close(one_step(torch.sigmoid, x).log(), x.sigmoid().log())


@pytest.mark.parametrize("function", BINARY + COMPARISONS)
def test_binary_kernels(function, device):
    x = hard_numbers(device)
    assert_close(one_step(function, x[:, None], x), function(x[:, None], x), equal_nan=True)


@pytest.mark.parametrize("width", [1, 3, 7, 15, 17])
def test_rows_that_end_within_a_vector(width, device):
    def function(x, mask, by_row):
        chosen = torch.where(mask & (x < by_row), x, by_row)
        return torch.where(by_row > 0, chosen, x.amax(1, keepdim=True) + x.sum(1, keepdim=True))

    x, by_row = -torch.rand(6, width, device=device), torch.randn(6, 1, device=device) - 0.3
    arguments = x, torch.rand(width, device=device) < 0.7, by_row
    assert_close(one_step(function, *arguments), function(*arguments))


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (7, 300, 17), (30, 9, 140), (13, 33, 24)])
def test_matmul_and_reductions_at_any_width(shape, device):
    def function(a, b):
        product = a @ b
        return product + product.amax(1, keepdim=True) + product.log_softmax(1) + product.sum(0)

    rows, inner, columns = shape
    a, b = torch.randn(rows, inner), torch.randn(inner, columns) / inner
    a, b = a.to(device), b.to(device)
    assert_close(one_step(function, a, b), function(a, b))


@pytest.mark.parametrize("shape", [(3, 5, 1), (1, 4, 7), (4, 256, 16), (2, 3, 5, 37), (2, 300, 9)])
def test_broadcasts_and_reductions_in_any_dimension(shape, device):
    def function(x):
        results = []
        for dim in range(x.dim()):
            mean = x.mean(dim, keepdim=True)
            results += [x.amax(dim), x.softmax(dim), torch.where(x < mean, mean, x)]
        return torch.cat([result.flatten() for result in results])

    x = torch.randn(shape, device=device)
    x.view(-1)[[1, 6, -1]] = torch.tensor([math.nan, math.inf, -math.inf], device=device)
    assert_close(one_step(function, x), function(x), equal_nan=True)


@pytest.mark.parametrize("inner", [1, 7, 261])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_cpu_matmul_at_each_edge_of_a_tile(inner, transposed):
    def operand(number, matrix):
        return binding.Operand(number, 0, 0, matrix.shape, matrix.stride(), -1, False)

    for rows, columns in itertools.product([*range(1, 19), 25], [*range(1, 68), 129]):
        a, b = torch.randn(inner, rows).t(), torch.randn(inner, columns) / inner
        b = b.t().contiguous().t() if transposed else b
        frame = torch.randn(rows + 1, columns + 1)
        wanted, result = frame.clone(), frame[:rows, :columns]
        wanted[:rows, :columns] += a @ b
        program = binding.Program()
        program.add_phase(False)
        operands = [operand(0, result), operand(1, a), operand(2, b), operand(0, result)]
        program.add_kernels([("matmul:ffff", operands)], rows)
        program.run_once([frame, a.t(), b.t() if transposed else b])
        assert_close(frame, wanted)


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(1, 65, 128), (7, 300, 65), (29, 40, 211), (64, 129, 64)]
)
def test_the_cpu_matmul_on_panels_of_weights(rows, inner, columns, two_threads):
    def loop(x, up, down, bias, compile):
        def step(h, x):
            wide = torch.addmm(bias, h, up).tanh() + F.linear(x, down.t(), bias)
            return F.linear(wide, down[:, ::2].repeat(1, 2)[:, :columns]).tanh(), wide

        return scan(step, x[0], x, compile=compile)

    x, bias = torch.randn(5, rows, inner), torch.randn(columns)
    up, down = torch.randn(2, inner, columns) / inner
    arguments = [tensor.requires_grad_() for tensor in (x, up, down, bias)]
    assert_like_plain(rolled, loop, *arguments, rtol=1e-3, atol=1e-4)


def test_threads_and_tiles(two_threads):
    x, w = torch.randn(9, 301, 257, requires_grad=True), torch.randn(257, 257) / 16
    assert_like_plain(rolled, rnn, x, w.requires_grad_(), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_kernels_for_older_processors(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor has no newer kernels")
    source = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    run_python(
        source,
        __file__,
        "-k",
        "cpu and (unary or matmul or reductions or within_a_vector)",
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
    )
