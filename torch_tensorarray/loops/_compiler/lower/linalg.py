"""Rules for small factorizations and solves, by the functions of csrc/prelude/linalg.h."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...._torch.dispatch import OpOverload
from ..ir.instructions import Algorithm, Linalg
from ..ir.operators import Op
from ..ir.sizes import are_fixed
from ..ir.values import CPU, Shape
from .terms import Builder, Term, broadcast, log, require, rule, where

aten = torch.ops.aten


def _run(
    algorithm: Algorithm,
    parameters: tuple[int, ...],
    batch: Shape,
    results: list[Term],
    operands: list[Term],
) -> None:
    def flat(term: Term) -> Any:
        shape = term.shape[len(batch) :]
        return term.contiguous().view.reshape((math.prod(batch), math.prod(shape)))

    require(results[0].view.dtype in (torch.float32, torch.float64) and results[0].view.numel)
    require(are_fixed(*parameters))
    views = tuple(map(flat, results)), tuple(map(flat, operands))
    results[0].builder.add(Linalg(algorithm, parameters, *views))


def _transposed(x: Term) -> Term:
    return x.viewed(x.view.transposed())


def _for_batch(x: Term, batch: Shape, rank: int = 2) -> Term:
    return x.viewed(x.view.expand(batch + x.shape[len(x.shape) - rank :]))


def _factor(a: Term) -> tuple[Term, Term, Term]:
    """The LU factors in one matrix, the pivots, and `info`."""
    *batch, rows, size = a.shape
    require(rows == size)
    builder = a.builder
    lu = builder.new(a.shape, a.view.dtype)
    pivots, info = builder.new(a.shape[:-1], torch.int32), builder.new(batch, torch.int32)
    _run(Algorithm.LU_FACTOR, (size,), tuple(batch), [lu, pivots, info], [a])
    return lu, pivots, info


@functools.cache
def _factors_the_transpose(op: OpOverload, is_contiguous: bool) -> bool:
    """Some operators do that to save a copy, and their derivatives rely on it."""
    a = torch.tensor([[4.0, 2.0], [1.0, 3.0]], dtype=torch.float32, device=CPU)
    a = a if is_contiguous else a.T.contiguous().T
    results = op(a, a)[1:] if op is aten._linalg_solve_ex.default else op(a)
    return next(result for result in results if result.dim() == 2)[0, 1].item() == 1


def _factor_as_aten(a: Term) -> tuple[Term, Term, Term, bool]:
    builder = a.builder
    assert builder.call is not None
    transposes = _factors_the_transpose(builder.call.op, builder.traced[0].is_contiguous())
    return *_factor(_transposed(a) if transposes else a), transposes


def _solve(
    algorithm: Algorithm, options: tuple[bool, ...], known: list[Term], b: Term, left: bool = True
) -> Term:
    """From the right, it solves the transposed problem, which `options` must describe."""
    b = b if left else _transposed(b)
    batch = broadcast([known[0].shape[:-2], b.shape[:-2]])
    x = b.builder.new(batch + b.shape[-2:], b.view.dtype)
    operands = [_for_batch(term, batch, rank) for term, rank in zip(known, (2, 1))]
    _run(algorithm, (*b.shape[-2:], *options), batch, [x], [*operands, _for_batch(b, batch)])
    return x if left else _transposed(x)


@rule(aten.linalg_lu_factor_ex.default)
def _lu_factor(
    builder: Builder, a: Term, pivot: bool = True, check_errors: bool = False
) -> Sequence[Term | None]:
    require(pivot and not check_errors)
    return _factor(a)


@rule(aten.linalg_lu_solve.default)
def _lu_solve(
    builder: Builder, lu: Term, pivots: Term, b: Term, left: bool = True, adjoint: bool = False
) -> Term:
    is_fine = (pivots >= 1) & (pivots <= lu.shape[-1])
    pivots = builder.check_argument(is_fine, pivots, "a pivot is out of range").to(torch.int32)
    return _solve(Algorithm.LU_SOLVE, (adjoint == left,), [lu, pivots], b, left)


@rule(aten._linalg_solve_ex.default)
def _solve_ex(
    builder: Builder, a: Term, b: Term, left: bool = True, check_errors: bool = False
) -> Sequence[Term | None]:
    require(not check_errors)
    lu, pivots, info, transposes = _factor_as_aten(a)
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:  # A vector, or a batch of them.
        require(left)
        b = b.viewed(b.view.unsqueeze(len(b.shape)))
    return (
        _solve(Algorithm.LU_SOLVE, (transposes == left,), [lu, pivots], b, left),
        lu,
        pivots,
        info,
    )


@rule(aten.linalg_inv_ex.default)
def _inverse(builder: Builder, a: Term, check_errors: bool = False) -> tuple[Term, Term]:
    require(not check_errors)
    lu, pivots, info = _factor(a)
    is_diagonal = builder.positions(a.shape, -1).equals(builder.positions(a.shape, -2))
    return _solve(Algorithm.LU_SOLVE, (False,), [lu, pivots], is_diagonal.to(a.dtype)), info


def _determinants_factors(a: Term) -> tuple[Term, Term, Term]:
    """The diagonal of U, with a change of sign for each exchange of rows, and the factorization."""
    lu, pivots, _, _ = _factor_as_aten(a)
    diagonal = lu.viewed(lu.view.diagonal())
    stays = pivots.to(torch.int64).equals(a.builder.positions(pivots.shape, -1) + 1)
    return where(stays, diagonal, -diagonal), lu, pivots


@rule(aten._linalg_det.default)
def _det(builder: Builder, a: Term) -> Sequence[Term | None]:
    factors, lu, pivots = _determinants_factors(a)
    return factors.reduce(Op.MUL, [-1]), lu, pivots


@rule(aten._linalg_slogdet.default)
def _slogdet(builder: Builder, a: Term) -> Sequence[Term | None]:
    factors, lu, pivots = _determinants_factors(a)
    signs = (factors > 0).to(a.dtype) - (factors < 0).to(a.dtype)
    return signs.reduce(Op.MUL, [-1]), log(abs(factors)).sum([-1]), lu, pivots


@rule(aten.linalg_cholesky_ex.default)
def _cholesky(
    builder: Builder, a: Term, upper: bool = False, check_errors: bool = False
) -> Sequence[Term | None]:
    require(not check_errors)
    batch = a.shape[:-2]
    factor, info = builder.new(a.shape, a.view.dtype), builder.new(batch, torch.int32)
    _run(Algorithm.CHOLESKY, a.shape[-1:], batch, [factor, info], [_transposed(a) if upper else a])
    return _transposed(factor) if upper else factor, info


@rule(aten.linalg_solve_triangular.default)
def _solve_triangular(
    builder: Builder, a: Term, b: Term, upper: bool, left: bool = True, unitriangular: bool = False
) -> Term:
    options = upper == left, unitriangular, not left
    return _solve(Algorithm.SOLVE_TRIANGULAR, options, [a], b, left)


@rule(aten.cholesky_solve.default)
def _cholesky_solve(builder: Builder, b: Term, factor: Term, upper: bool = False) -> Term:
    halfway = _solve(Algorithm.SOLVE_TRIANGULAR, (False, False, upper), [factor], b)
    return _solve(Algorithm.SOLVE_TRIANGULAR, (True, False, not upper), [factor], halfway)


@rule(aten._linalg_check_errors.default)
def _check_errors(builder: Builder, info: Term, name: str, is_matrix: bool) -> list[Term]:
    require(builder.device.type == "cpu")  # On a GPU, ATen waits and raises, and we could not.
    builder.check_argument(info.equals(0), info, "a factorization failed")
    return []


@rule(aten.linalg_cross.default)
def _cross(builder: Builder, a: Term, b: Term, dim: int = -1) -> Term:
    result = builder.new(builder.result.shape, builder.result.dtype)
    for n in range(3):
        (a1, a2), (b1, b2) = (
            [x.viewed(x.view.select(dim, (n + k) % 3)) for k in (1, 2)] for x in (a, b)
        )
        builder.assign(result.view.select(dim, n), a1 * b2 - a2 * b1)
    return result
