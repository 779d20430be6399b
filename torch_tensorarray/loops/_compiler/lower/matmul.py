"""Lowers `result = a @ b + addend` to elementwise work, the target's own matmul, or ATen's."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import targets
from ..ir.instructions import Body, Map, Matmul
from ..ir.operators import REGISTER_DTYPES, Op
from ..ir.sizes import are_fixed, step_symbols_in, typical
from ..ir.steps import Task
from ..ir.values import View
from .terms import Builder, NotCompiled, Term, copy_instruction, require

# Up to this many multiply-adds, a matmul is best fused with its neighbours.
_MOST_FOR_ELEMENTWISE = 256
_MOST_IN_ONE_NEST = 2**19
_MOST_COMPLEX = 2**12
_MOST_IN_A_SMALL_SYSTEM = 36


class Product(NamedTuple):
    """Each view is a batch of matrices."""

    result: View
    a: View
    b: View
    addend: View | None
    is_fixed: tuple[bool, bool]  # Whether `a` and `b` are the same at every step.

    @staticmethod
    def of(
        result: View, a: View, b: View, addend: View | None, is_fixed: tuple[bool, bool]
    ) -> "Product":
        views = [result, a, b, addend and addend.expand(result.shape)]
        if len(result.shape) == 2:
            views = [view and view.unsqueeze(0) for view in views]
        return Product(*views, is_fixed)  # type: ignore[arg-type, call-arg]

    def transposed(self) -> "Product":
        result, a, b = (view.transposed() for view in self[:3])
        return Product(result, b, a, self.addend and self.addend.transposed(), self.is_fixed[::-1])

    @property
    def reuses_b(self) -> bool:
        return self.is_fixed == (False, True)

    def is_compiled(self) -> bool:
        shape = targets.ProductShape._make((*self.a.shape, self.b.shape[2]))
        if step_symbols_in(*shape):  # Ours needs at least one term for each sum.
            return False
        return targets.find(self.a.device).multiplies(shape, self.a.dtype, self.reuses_b)

    def is_of_small_systems(self) -> bool:
        """Whether one size is a wide batch and the others are tiny, so vectors go along that."""
        *small, wide = sorted(map(typical, (*self.a.shape[1:], self.b.shape[2])))
        target = targets.find(self.a.device)
        is_tiny = math.prod(small) <= _MOST_IN_A_SMALL_SYSTEM
        return is_tiny and target.wants_rows_innermost(wide, small[1], self.a.dtype)

    def with_long_rows(self) -> "Product":
        """A matmul is fast along its result's rows, so a column is computed as a row."""
        (_, rows, columns), is_cheap = self.result.shape, self.is_fixed[0] or self.a.strides[1] == 1
        return self.transposed() if columns == 1 != rows and is_cheap else self


class Matmuls:
    """Adds the tasks for a step's matmuls. They share their copies of the factors."""

    def __init__(self, add_task: Callable[[Task], None]) -> None:
        self.add_task = add_task
        self.copies: dict[tuple[View, torch.dtype], View] = {}

    def lower(self, product: Product) -> None:
        product = product.with_long_rows()
        with contextlib.suppress(NotCompiled):
            return self._elementwise(product)
        self.multiply(product)

    def _elementwise(self, product: Product) -> None:
        result, a, b, addend, _ = product
        batch, rows, depth, columns = map(typical, (*a.shape, b.shape[2]))
        work = rows * depth * columns
        reads_b_once = rows < 4 and b.strides[2] != 1 and not product.reuses_b
        has_no_matmul = (
            work <= _MOST_COMPLEX if a.dtype.is_complex else not a.dtype.is_floating_point
        )
        is_thin = depth == 1 or columns == 1 or reads_b_once or has_no_matmul
        if step_symbols_in(*a.shape, *b.shape):  # Nothing could be hoisted, and a GPU would wait.
            require(1 in (*a.shape[1:], b.shape[2]))
        elif work > _MOST_FOR_ELEMENTWISE and not product.is_of_small_systems():
            require(is_thin and batch * work <= _MOST_IN_ONE_NEST)
        builder = Builder(result.device)
        if depth > 1 and a.dtype is result.dtype and a.dtype in (torch.float32, torch.float64):
            total = Term(result, builder) if addend is None else builder.new(result.shape, a.dtype)
            sums = total.view.unsqueeze(2, a.shape[2])
            factors = a.unsqueeze(3).expand(sums.shape), b.unsqueeze(1).expand(sums.shape)
            builder.add(Map(Op.MUL, sums, factors, Op.ADD))
        else:
            terms = Term(a.unsqueeze(3), builder) * Term(b.unsqueeze(1), builder)
            total = terms.sum([2]).reshape(result.shape)
        if total.view is not result:
            builder.assign(result, total if addend is None else total + Term(addend, builder))
        self.add_task(Task(builder.instructions, [*builder.made, result.buffer]))

    def multiply(self, product: Product) -> None:
        """Half precision is multiplied as float32, which the result may be too if it is a sum."""
        result, a, b, addend, _ = product
        if not product.is_compiled():
            return self.add_task(Task([Matmul(result, a, b, addend, False)], [result.buffer]))
        dtype = REGISTER_DTYPES[a.dtype]
        if a.dtype is not dtype:  # In its own layout, which decides whether steps can be joined.
            is_transposed = a.strides[1] == 1 and a.strides[2] not in (0, 1)
            a = (
                self._copy(a.transposed(), dtype).transposed()
                if is_transposed
                else self._copy(a, dtype)
            )
        if addend is not None and (addend.dtype is not dtype or not _has_dense_rows(addend)):
            addend = self._copy(addend, dtype)
        wide = result if result.dtype is dtype else View.new(result.type._replace(dtype=dtype))
        instructions: Body = []
        for start, panels in self._panels(b, dtype, product.reuses_b):
            # Each panel is one matrix of a batch that shares `a`.
            views = [view and _columns(view, start, panels) for view in (wide, addend)]
            factor = a.expand((panels.shape[0], *a.shape[1:]))
            instructions.append(Matmul(views[0], factor, panels, views[1], True))  # type: ignore[arg-type]
        if wide is not result:
            instructions.append(copy_instruction(result, wide))
        self.add_task(Task(instructions, list(dict.fromkeys([wide.buffer, result.buffer]))))

    def _panels(self, b: View, dtype: torch.dtype, is_reused: bool) -> list[tuple[int, View]]:
        """`b` as the matmul reads it fastest, in parts that each start at a column."""
        (batch, depth, columns), width = b.shape, targets.find(b.device).panel_width(dtype)
        if not (is_reused and batch == 1 and are_fixed(columns) and 0 < width < columns):
            return [(0, b if b.dtype is dtype and _has_dense_rows(b) else self._copy(b, dtype))]
        whole, left = divmod(columns, width)
        strides = (width * b.strides[2], *b.strides[1:])
        parts = [(0, replace(b, shape=(whole, depth, width), strides=strides))]
        if left:
            parts.append((columns - left, b.narrow(2, columns - left, left)))
        return [(start, self._copy(part, dtype)) for start, part in parts]

    def _copy(self, source: View, dtype: torch.dtype) -> View:
        """Its rows are dense. Rows or matrices that repeat are copied once."""
        sizes = zip(source.shape[:2], source.strides)
        distinct = replace(source, shape=(*(n if s else 1 for n, s in sizes), source.shape[2]))
        if (distinct, dtype) not in self.copies:
            copy = self.copies[distinct, dtype] = View.new(distinct.type._replace(dtype=dtype))
            self.add_task(Task([copy_instruction(copy, distinct)], [copy.buffer]))
        return self.copies[distinct, dtype].expand(source.shape)


def _has_dense_rows(view: View) -> bool:
    return view.is_in_memory and (view.strides[2] == 1 or view.shape[2] == 1)


def _columns(view: View, start: int, panels: View) -> View:
    """Those of a result that the panels give."""
    count, _, width = panels.shape
    strides = view.strides if view.shape[0] != 1 else (width, *view.strides[1:])
    return View(view.buffer, (count, view.shape[1], width), strides, view.offset + start)
