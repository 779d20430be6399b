"""Compares each kind of generated kernel with ATen on the CPU, before a GPU runs any loop."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...._native import binding
from ..ir.instructions import Algorithm, Body, Kernel, Linalg, Loop, Map, Matmul, Nest
from ..ir.operators import Cost, Op
from ..ir.sizes import Symbol
from ..ir.values import CPU, Buffer, Type, View
from .target import Target

_STEPS, _ROWS = 3, 11
_WIDTHS = 19, 133  # Weights for one block, and for a team.


class _Case:
    """One kernel, with the tensors that it starts from and those that it should end with."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.body: Body = []
        self.first: dict[Buffer, Tensor] = {}
        self.wanted: dict[Buffer, Tensor] = {}

    def given(self, first: Tensor, wanted: Tensor | None = None) -> View:
        view = View.new(Type(tuple(first.shape), first.dtype, self.device))
        self.first[view.buffer] = first
        if wanted is not None:
            self.wanted[view.buffer] = wanted.to(first.dtype)
        return view

    def result(self, wanted: Tensor) -> View:
        return self.given(torch.zeros(wanted.shape, dtype=wanted.dtype, device=CPU), wanted)

    def agrees(self, kernel: Kernel) -> bool:
        assert kernel.code is not None
        tensors = [binding.copied_to(self.first[buffer], self.device) for buffer in kernel.buffers]
        buffers = [
            binding.Buffer(binding.Origin.GIVEN, sizes, tensor.dtype, self.device, None)
            for tensor in tensors
            for sizes in [[binding.Size(size, []) for size in tensor.shape]]
        ]
        launch = binding.device_kernel(kernel.code[0], list(range(len(tensors))), [])
        binding.Program(buffers, 0, 0, [launch]).run(tensors, [])
        got = {buffer: binding.copied_to(t, CPU) for buffer, t in zip(kernel.buffers, tensors)}
        return all(_is_close(got[buffer], wanted) for buffer, wanted in self.wanted.items())


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    if wanted.dtype not in (torch.float32, torch.float64, torch.complex64):
        return got.equal(wanted)
    return got.allclose(wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def _fractions(*shape: int) -> Tensor:
    """Between 0.1 and 0.9, from a generator that no user sees."""
    generator = torch.Generator(CPU).manual_seed(sum(shape))
    return 0.1 + 0.8 * torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU)


def _recurrence(width: int, device: torch.device) -> _Case:
    """Each stage needs what other threads have made in the one before."""
    case = _Case(f"a recurrence of width {width}", device)
    start, weights = _fractions(1, _ROWS, width), (_fractions(1, width, width) - 0.5) / 2
    last = start.double()  # Which neither autocast nor the matmul precision changes.
    for _ in range(_STEPS):
        last = (last @ weights.double() + last).tanh()
        last = last - last.amax(2, keepdim=True)
    h, product = case.given(start, last), case.given(start)
    state, most = h.select(0, 0), case.given(start[0, :, :1].contiguous()).expand(h.shape[1:])
    step: Body = [
        Matmul(product, h, case.given(weights), h, True),
        Nest([Map(Op.TANH, state, (product.select(0, 0),))]),
        Nest([Map(Op.COPY, most, (state,), Op.MAXIMUM)]),
        Nest([Map(Op.SUB, state, (state, most))]),
    ]
    case.body = [Loop(step, Symbol("step"), _STEPS)]
    return case


def _functions(device: torch.device) -> _Case:
    case, x = _Case("the elementary functions", device), _fractions(300)
    operands = {case.given(tensor): tensor for tensor in (x, x.flip(0))}
    maps = []
    for op in Op:
        if op.cost >= Cost.SLOW and (function := getattr(torch, op.name.lower(), None)):
            views = tuple(operands)[: op.code.count("{")]
            maps.append(Map(op, case.result(function(*map(operands.get, views))), views))
    case.body = [Nest(maps)]
    return case


def _other_dtypes(device: torch.device) -> _Case:
    case, x = _Case("integers, narrow floats and indices", device), _fractions(300)
    numbers, order = (x * 2**30).int(), x.argsort()
    floats, integers, index = case.given(x), case.given(numbers), case.given(order)
    square, zero = case.result(numbers * numbers), View.filled(integers.type, 0)
    source = View(floats.buffer, floats.shape, (0,))
    maps = [
        Map(Op.MUL, square, (integers, integers)),
        Map(Op.LT, case.result(numbers * numbers < 0), (square, zero)),
        Map(Op.COPY, case.result(x.half()), (floats,)),
        Map(Op.COPY, case.result(x.bfloat16()), (floats,)),
        Map(Op.GATHER, case.result(x[order]), (source, index)),
    ]
    case.body = [Nest(maps)]
    return case


def _linear_algebra(device: torch.device) -> _Case:
    case, lower = _Case("linear algebra", device), _fractions(_ROWS, 3, 3).double().tril()
    results = case.result(lower), case.result(lower.new_zeros(_ROWS, dtype=torch.int32))
    case.body = [Linalg(Algorithm.CHOLESKY, (3,), results, (case.given(lower @ lower.mT),))]
    return case


def _complex_numbers(device: torch.device) -> _Case:
    case, z = _Case("complex numbers", device), torch.view_as_complex(_fractions(_ROWS, 37, 2))
    factor, square = case.given(z), case.result(z * z)
    total = case.result((z * z).sum(1, keepdim=True)).expand(square.shape)
    case.body = [
        Nest([Map(Op.MUL, square, (factor, factor)), Map(Op.COPY, total, (square,), Op.ADD)])
    ]
    return case


def _sequences(device: torch.device) -> _Case:
    case, x = _Case("running totals, sorting and searching", device), _fractions(_ROWS, 9)
    (values, order), length = x.sort(), x.shape[1]
    rows, edges = case.given(x), case.result(values)
    places = case.result(torch.searchsorted(values, x))
    case.body = [
        Linalg(Algorithm.RUNNING_SUM, (), (case.result(x.cumsum(1)),), (rows,), (length,)),
        Linalg(Algorithm.RUNNING_PRODUCT, (), (case.result(x.cumprod(1)),), (rows,), (length,)),
        Linalg(Algorithm.SORT, (False,), (edges, case.result(order)), (rows,), (length,)),
        Linalg(Algorithm.SEARCH, (False,), (places,), (edges, rows), (length, length)),
    ]
    return case


def _cases(device: torch.device) -> Iterator[_Case]:
    yield from (_recurrence(width, device) for width in _WIDTHS)
    for case in _functions, _other_dtypes, _complex_numbers, _linear_algebra, _sequences:
        yield case(device)


def check_against_aten(target: Target, device: torch.device) -> None:
    """Raises a RuntimeError unless all that the target would launch there agrees."""
    cases = [case for case in _cases(device) if target.can_launch(case.body)]
    kernels = [Kernel(case.body, device) for case in cases]
    target.compile(kernels, set(), [])
    if wrong := [case.name for case, kernel in zip(cases, kernels) if not case.agrees(kernel)]:
        raise RuntimeError(f"on {device}, it disagrees with ATen in {'; '.join(wrong)}")
