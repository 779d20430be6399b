"""Generated code against the plain loop. Each test also checks that it was generated code."""

import itertools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from conformance.replay import define
from loop_helpers import assert_like_plain, left_to_aten, rnn, rolled
from modes import run_python
from operator_cases import DTYPES, FLOATS, HALVES, INTEGERS, cases_for, check_cases
from random_steps import random_step
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler import targets
from torch_tensorarray.loops._compiler.targets import cuda

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)
WIDE = [torch.float32, torch.float64]


def _on(device, dtype):
    """The emulator shares its formulas with the CPU, so it gets fewer turns."""
    marks = {
        "cpu": [pytest.mark.rotated(10)],
        "cuda": [pytest.mark.cuda],
        "emulated": [pytest.mark.slow, pytest.mark.rotated(20)],
    }[device]
    return pytest.param(dtype, device, marks=marks, id=f"{dtype}-{device}")


@pytest.mark.parametrize(
    ("dtype", "device"),
    [_on(device, dtype) for dtype in DTYPES for device in ("cpu", "cuda", "emulated")],
    indirect=["device"],
)
def test_each_operator_in_each_dtype(dtype, device, programs):
    cases = cases_for(dtype)
    if device.type == "cuda" and dtype in INTEGERS:  # There, ATen multiplies no integer matrices.
        cases = [case for case in cases if "@" not in case]
    left = check_cases(cases, dtype, device, programs)
    if isinstance(targets.find(device), cuda.Cuda):  # There threads would race, or could not raise.
        left -= {
            "index_put",
            "index_add",
            "scatter_add",
            "embedding_dense_backward",
            "_linalg_check_errors",
            "topk",
            "max_pool2d_with_indices_backward",
            "max_pool3d_with_indices_backward",
        }
        left -= {"mm"} if dtype is torch.float64 else set()  # It is cuBLAS's.
        left -= {"sort"} if device.type == "cuda" else set()  # Unless it is stable.
    if dtype in HALVES:  # In these, ATen rounds on the way.
        left -= {"index_put", "index_add", "scatter_add", "div"}
    assert not left


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_STEPS", 22))))
@pytest.mark.rotated(8)
def test_a_random_step(seed, device, monkeypatch, programs):
    dtypes = [*WIDE, *FLOATS, *INTEGERS]
    rng, dtype = random.Random(seed), dtypes[seed % len(dtypes)]
    if rng.random() < 0.5:  # Several chunks.
        monkeypatch.setattr(targets.find(device), "chunk_bytes", 1)
    source = random_step(rng, dtype)
    steps, batch, width = rng.choice([1, 2, 6]), rng.choice([1, 3, 8]), rng.choice([1, 5, 16, 19])
    if seed % 2 and dtype not in HALVES and targets.find(device).tile_bytes:  # Many small systems.
        batch, width = rng.choice([128, 150]), rng.choice([2, 3, 5])
        monkeypatch.setattr(targets.find(device), "tile_bytes", 256)
    shapes = [(batch, width), (batch, width), (steps, batch, width), (width, width), (width,), ()]
    arguments = [
        (0.4 * torch.randn(shape)).to(device, dtype).requires_grad_(rng.random() < 0.7)
        if dtype in FLOATS
        else torch.randint(100, shape).to(device, dtype)
        for shape in shapes
    ]
    print(source)
    tolerance = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.2}.get(dtype, 1e-9)
    atol = tolerance if dtype in HALVES else tolerance / 10
    assert_like_plain(rolled, define(source), *arguments, rtol=tolerance, atol=atol)
    left = left_to_aten(programs)
    if isinstance(targets.find(device), cuda.Cuda):  # There threads would race.
        left -= {"max_pool2d_with_indices_backward"}
    large = {"mm", "bmm", "addmm", "addmm_", "gelu", "gelu_backward"}  # ATen is faster at those.
    assert left <= {"scatter_add", *large}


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
UNARY |= {"sin": torch.sin, "cos": torch.cos, "atan": torch.atan, "sgn": lambda x: (3 * x).sgn()}
UNARY |= {name: getattr(torch, name) for name in ("floor", "ceil", "round", "trunc")}
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum]
COMPARISONS = [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]


@pytest.fixture
def one_step(programs):
    """Applies a function in a rolled loop. All of it must be generated code, backward too."""

    def apply(function, *operands, but=()):
        allowed.update(but)
        xs = [x[None] for x in operands]
        ys = scan(lambda _, xs: (None, function(*xs)), None, xs, compile=True)[1]
        return tree_map(lambda y: y[0], ys)

    allowed = set()
    torch.compiler.reset()  # Another test's shapes would make the sizes symbols.
    yield apply
    assert left_to_aten(programs) <= allowed


def hard_numbers(device, dtype=torch.float32):
    wider = [5e-324, 1e-310, 709.7, 709.8, 745.0, 746.0, 2.0**52 - 0.5, 1.7e308] * (
        dtype.itemsize > 4
    )
    special = torch.tensor([*SPECIAL, *wider, math.nan], dtype=torch.float64).to(device, dtype)
    return torch.cat([special, -special])


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_unary_operators_and_their_derivatives(dtype, device, one_step):
    ranges = [torch.linspace(-30, 30, 6001), torch.logspace(-37, 38, 999)]
    x = torch.cat([hard_numbers("cpu", dtype), *ranges]).to(device)
    names = [name for name in UNARY if dtype is torch.float32 or name not in ("erf", "gelu")]
    # At the largest inputs, ATen's own paths for gelu disagree with each other.
    xs = [(x[~(x.abs() > 1e38)] if n == "gelu" else x.clone()).requires_grad_() for n in names]

    def each(*xs):
        return [UNARY[name](x) for name, x in zip(names, xs)]

    def with_derivatives(ys):
        found = torch.autograd.grad(ys, xs, list(map(torch.ones_like, ys)))
        # At NaN, ATen's paths for the derivatives disagree too.
        return {name: (y, g[~x.isnan()]) for name, x, y, g in zip(names, xs, ys, found)}

    got, wanted = with_derivatives(one_step(each, *xs)), with_derivatives(each(*xs))
    tolerances = {"rtol": 1e-14, "atol": 1e-15} if dtype is torch.float64 else {}
    assert_close(got, wanted, equal_nan=True, **tolerances)
    for name in ("sin", "tanh", "expm1", "log1p", "atan", "ceil", "round", "trunc", "neg", "sqrt"):
        is_zero = (wanted[name][0] == 0) & ((x == 0) | (x.abs() > 1e-3))
        assert got[name][0][is_zero].signbit().equal(wanted[name][0][is_zero].signbit()), name


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-15)])
def test_relative_accuracy_of_small_results(dtype, error, device, one_step):
    def each(x):
        results = [x.tanh(), x.sigmoid(), x.expm1(), x.exp(), x.atan(), x.abs().log1p()]
        return [*results, (1 + x).abs().log(), *([x.erf()] if dtype is torch.float32 else [])]

    x = torch.logspace(-30, 1.9, 2000, dtype=dtype, device=device)
    x = torch.cat([x, -x])
    wanted = [y.to(dtype) for y in each(x.double())]
    wanted[6] = (1 + x).double().abs().log().to(dtype)
    assert_close(one_step(each, x), wanted, rtol=error, atol=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-7), (torch.float64, 4e-16)])
def test_sine_and_cosine_over_many_turns(dtype, error, device, one_step):
    quarter_turns = torch.arange(-6000, 6000, dtype=dtype, device=device) * (math.pi / 2)
    scattered = 2e4 * torch.randn_like(quarter_turns)
    x = torch.stack([quarter_turns, quarter_turns + 0.785, scattered, 99 * scattered], 1)
    got = one_step(lambda x: torch.stack([x.sin(), x.cos()]), x)
    assert_close(
        got.double(), torch.stack([x.double().sin(), x.double().cos()]), rtol=0, atol=error
    )
    assert got.abs().max() == 1


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_scalar_gets_the_bits_of_a_lane(dtype, one_step):
    """Backward compares what it computes again with what forward has saved."""

    def each(x):
        return torch.stack([x.exp(), x.tanh(), x.sigmoid(), x.abs().log(), x.sin(), x * x + x])

    x = 3 * torch.randn(64, dtype=dtype)
    step = lambda t, x: (each(x + 0 * t[0]), t)  # noqa: E731
    assert scan(step, each(x[0]), x, compile=True)[1][2:].equal(one_step(each, x).T[1:-1])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_number_in_half_precision_converts_exactly(dtype, device, one_step):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    wide = every.float()
    between = torch.cat([wide + (wide.roll(-1) - wide) * share for share in (0.49, 0.5, 0.51)])
    between = torch.cat(
        [between, hard_numbers(device), torch.tensor([65519.0, 65520], device=device)]
    )
    got = one_step(lambda a, b: (a.float(), b.to(dtype)), every, between)
    assert_close(got, (wide, between.to(dtype)), rtol=0, atol=0, equal_nan=True)


def test_logsumexp_and_extrema_of_hard_numbers(device, one_step):
    def each(x):
        sums = [x.logsumexp(dims, keepdim) for dims in (-1, 0, (0, 2)) for keepdim in (False, True)]
        return [*sums, *x.max(-1), *x.min(-1), x.argmax(), x.argmin(1)]

    numbers = hard_numbers(device)
    x = torch.cartesian_prod(numbers, numbers)[None]
    assert_close(one_step(each, x), each(x), equal_nan=True)


def test_operands_without_elements(device, one_step):
    def each(x, y):
        sums = x.norm(1, 1), x.abs().sum(1), (x * y).prod(1), x.logsumexp(1), x.any(1), x @ x.T
        return *sums, x + y, torch.cat([x, y], 1), y[:, x[0].long()], x.mean(1)

    x, y = torch.ones(5, 0, device=device), torch.randn(5, 1, device=device)
    by_aten = "linalg_vector_norm sum prod logsumexp any mm mean copy_".split()
    assert_close(one_step(each, x, y, but=by_aten), each(x, y), equal_nan=True)


def test_sigmoid_reaches_zero_where_torchs_does(device, one_step):
    x = torch.tensor([-88.3, -88.5, -88.7, -88.8, -math.inf], device=device)
    assert_close(one_step(torch.sigmoid, x).log(), x.sigmoid().log())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_operators_on_hard_numbers(dtype, device, one_step):
    def each(a, b):
        return {function.__name__: function(a, b) for function in BINARY + COMPARISONS}

    x = hard_numbers(device, dtype)
    assert_close(one_step(each, x[:, None], x), each(x[:, None], x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_around_and_round_as_atens(dtype, device, one_step):
    def each(a, b):
        divisor = torch.where((b == 0) | (b + 1 == 0), 3, b)  # ATen traps at the least over -1.
        divisions = (
            a // divisor,
            a % divisor,
            a.fmod(divisor),
            a.div(divisor, rounding_mode="trunc"),
        )
        return [
            a + b,
            a - b,
            a * b,
            -a,
            a.abs(),
            a << 3,
            a >> 3,
            a**3,
            a.to(torch.int8),
            *divisions,
        ]

    info = torch.iinfo(dtype)
    numbers = [info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.max - 1, info.max]
    x = torch.tensor(numbers, device=device).to(dtype)
    assert_close(one_step(each, x[:, None], x), each(x[:, None], x))


def test_the_least_integer_over_minus_one_wraps_around(one_step):
    least = torch.tensor([-(2**63)])
    assert one_step(
        lambda a, b: torch.cat([a // b, a % b]), least, torch.tensor([-1])
    ).tolist() == [-(2**63), 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, -2 - i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.scatter(0, i[None], 1),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.cross_entropy(x[:2], i),
        lambda x, i: i // (i - 3),
        lambda x, i: i % (i - 3),
        lambda x, i: torch.linalg.inv(x * (3 - i)[:, None, None]),
        lambda x, i: torch.linalg.solve(x * (3 - i[1]), x),
        lambda x, i: torch.linalg.cholesky(x * (2 - i[1])),
    ],
)
def test_a_failed_check_raises_atens_own_error(function, programs):
    def loop(indices, compile):
        step = lambda h, i: (h, function(h, i))  # noqa: E731
        return scan(step, torch.eye(3), torch.tensor(indices), compile=compile)

    with pytest.raises((IndexError, RuntimeError)) as wanted:
        loop([[0, 1], [1, 3]], compile=False)
    with pytest.raises(wanted.type) as got:
        loop([[0, 1], [1, 3]], compile=True)
    assert str(got.value) == str(wanted.value) and not left_to_aten(programs)
    assert_like_plain(rolled, loop, [[0, 1], [1, 0]])


@pytest.mark.parametrize("dtype", [*WIDE, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.rotated(4)
def test_rows_that_end_within_a_vector(dtype, device, one_step):
    def function(x, mask, by_row):
        chosen = torch.where(mask & (x < by_row), x, by_row)
        total = (x.amax(1, keepdim=True) + x.sum(1, keepdim=True)).to(dtype)
        return torch.where(by_row > 0, chosen, total), x < by_row

    def each(*arguments):
        return [function(*arguments[at : at + 3]) for at in range(0, len(arguments), 3)]

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, device=device).to(dtype)

    arguments = []
    for width in (1, 3, 7, 15, 17):
        arguments += [integers(-9, 0, 6, width), integers(0, 3, width) > 0, integers(-9, 5, 6, 1)]
    assert_close(one_step(each, *arguments), each(*arguments))


LIBRARY_MATMULS = {"mm", "bmm"}  # On a GPU, cuBLAS does those that no step waits for.


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 7), (7, 300, 17), (30, 9, 140), (13, 33, 24)])
def test_matmul_and_reductions_at_any_width(shape, device, one_step):
    def function(a, b):
        product = a @ b
        return product + product.amax(1, keepdim=True) + product.log_softmax(1) + product.sum(0)

    rows, inner, columns = shape
    a, b = torch.randn(rows, inner), torch.randn(inner, columns) / inner
    a, b = a.to(device), b.to(device)
    assert_close(one_step(function, a, b, but=LIBRARY_MATMULS if a.is_cuda else ()), function(a, b))


@pytest.mark.parametrize("shape", [(3, 5, 1), (1, 4, 7), (4, 256, 16), (2, 3, 5, 37), (2, 300, 9)])
@pytest.mark.rotated(4)
def test_broadcasts_and_reductions_in_any_dimension(shape, device, one_step):
    def function(x):
        results = []
        for dim in range(x.dim()):
            mean = x.mean(dim, keepdim=True)
            results += [x.amax(dim), x.softmax(dim), torch.where(x < mean, mean, x)]
        return torch.cat([result.flatten() for result in results])

    x = torch.randn(shape, device=device)
    x.view(-1)[[1, 6, -1]] = torch.tensor([math.nan, math.inf, -math.inf], device=device)
    assert_close(one_step(function, x), function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_the_cpu_matmul_at_each_edge_of_a_tile(dtype, one_step):
    def each(*factors):
        return [
            torch.baddbmm(a[..., :1], a, b)
            if n % 3
            else a.mT.contiguous().mT @ b.mT.contiguous().mT
            for n, (a, b) in enumerate(zip(factors[::2], factors[1::2]))
        ]

    rows, columns = [4, 5, 7, 9, 13, 49, 97], [2, 3, 7, 8, 15, 17, 31, 33, 48, 63, 65, 129]
    factors = []
    for n, m, inner, batch in zip(
        columns, *map(itertools.cycle, (rows, (37, 7, 7, 261, 2), (1, 2)))
    ):
        factors += [
            torch.randn(batch, m, inner, dtype=dtype),
            torch.randn(batch, inner, n, dtype=dtype) / inner,
        ]
    assert_close(
        one_step(
            each, *factors, but=[] if has_wide_vectors() else ["bmm", "baddbmm", "addmm", "mm"]
        ),
        each(*factors),
    )


def has_wide_vectors():
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(1, 65, 128), (7, 300, 65), (29, 40, 211), (64, 129, 64)]
)
@pytest.mark.rotated(4)
def test_the_cpu_matmul_on_panels_of_weights(rows, inner, columns, two_threads, programs):
    def loop(x, up, down, bias, compile):
        def step(h, x):
            wide = torch.addmm(bias, h, up).tanh() + F.linear(x, down.t(), bias)
            return F.linear(wide, down[:, ::2].repeat(1, 2)[:, :columns]).tanh(), wide

        return scan(step, x[0], x, compile=compile)

    x, bias = torch.randn(5, rows, inner), torch.randn(columns)
    up, down = torch.randn(2, inner, columns) / inner
    arguments = [tensor.requires_grad_() for tensor in (x, up, down, bias)]
    assert_like_plain(rolled, loop, *arguments, rtol=1e-3, atol=1e-4)
    assert not has_wide_vectors() or not left_to_aten(programs[:1])


def test_large_steps_on_threads(two_threads, programs):
    x, w = torch.randn(9, 301, 257, requires_grad=True), torch.randn(257, 257) / 16
    assert_like_plain(rolled, rnn, x, w.requires_grad_(), rtol=1e-3, atol=1e-3)
    assert left_to_aten(programs) == {"mm", "addmm_"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
@pytest.mark.rotated(8)
def test_the_kernels_for_older_processors(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor has no newer kernels")
    source = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    run_python(
        source,
        __file__,
        "-k",
        "not (cuda or emulated) and (unary or edge or lane or within_a_vector or exactly)",
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
    )
