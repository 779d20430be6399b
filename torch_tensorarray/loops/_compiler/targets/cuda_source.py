"""Writes a kernel for a GPU, from the parts in csrc/prelude.

Its stages are nests, matmuls and linear algebra, with a barrier after each.
"""

import math

from ..ir.instructions import Kernel, Map, Matmul, Nest
from ..ir.sizes import Size, most, symbols_in, typical
from ..ir.values import Buffer, Shape, View
from .cuda_launch import WARP, Launch, reduced_dims, threads_per_item
from .source import Functions, KernelWriter, Lines, block, indented, parameters_of
from .statements import C_TYPES, Dialect, Statements, Traversal, elements, merged, write_statements

_BLOCK_BARRIER, _TEAM_BARRIER = "__syncthreads();", "wait_for_team();"


def _check(map: Map, operands: list[str]) -> str:
    assert map.fault is not None
    return f'assert({operands[0]} && "{map.fault.text}");'


def _is_open_ended(size: Size) -> bool:
    """Whether it may exceed what a launch is made for, and even 32 bits."""
    return most(size) > typical(size)


def _counters(flat: str, shape: Shape, dims: list[int], statements: Statements) -> Lines:
    """Takes apart a number that counts through these dimensions."""
    lines = []
    for n, dim in enumerate(dims):
        within = f" % {statements.size(shape[dim])}" if n else ""
        inner = statements.size(elements(shape, dims[n + 1 :]))
        lines.append(f"const int64_t i{dim} = {flat} / {inner}{within};")
    return lines


class CudaWriter(KernelWriter):
    def __init__(self, functions: Functions, kernel: Kernel, launch: Launch) -> None:
        super().__init__(functions)
        self.kernel, self.launch = kernel, launch
        self.written: set[Buffer] = {view.buffer for view in kernel.writes()}
        self.before_steps: Lines = []

    def _prefetch_distance(self, view: View) -> Size:
        return 0 if view.buffer in self.written else 2 * self.next_step(view)

    def _for_each(self, items: Size, group: int, counter: str, call: str) -> Lines:
        function = f"for_each<{typical(items) // self.launch.rows}, {group}>"
        function = f"for_any_count<{group}>" if _is_open_ended(items) else function
        work = f"[&](auto {counter}) {{ {call} }}"
        return [f"This::{function}({self.size(items)}, {work});", _BLOCK_BARRIER]

    def nest(self, nest: Nest) -> Lines:
        group = threads_per_item(nest)
        integer = "int64_t" if _is_open_ended(math.prod(nest.shape)) else "unsigned"
        nest = merged(nest)
        reduced = reduced_dims(nest)
        kept = [dim for dim in range(len(nest.shape)) if dim not in reduced]
        dialect = Dialect(_check, self._prefetch_distance, total="{total}")
        if group == WARP:
            dialect = dialect._replace(
                total="combine_in_warp({total}, {function})",
                store_total=f"if (threadIdx.x % {WARP} == 0) {{store}}",
            )
        statements = write_statements(nest, Traversal(kept + reduced), dialect)
        outer = len(kept) + 1
        before = [line for lines in statements.before[:outer] for line in lines]
        inner = [line for lines in statements.before[outer:] for line in lines]
        after = [line for lines in statements.after for line in lines]
        if reduced:
            turns = f"for ({integer} turn = threadIdx.x % {group}; turn < turns; turn += {group})"
            inner = block(turns, [*_counters("turn", nest.shape, reduced, statements), *inner])
        lines = [*_counters("item", nest.shape, kept, statements), *before, *inner, *after]
        parameters = [f"{integer} item", f"{integer} turns", *parameters_of(statements)]
        name = self.functions.add("INLINE", parameters, lines)
        arguments = [self.size(elements(nest.shape, reduced)), *self.arguments_of(statements)]
        call = f"{name}(item, {', '.join(arguments)});"
        return self._for_each(elements(nest.shape, kept), group, "item", call)

    def for_each_matrix(self, count: Size, call: str) -> Lines:
        return self._for_each(count, 1, "matrix", call)

    def after_scalar_read(self) -> Lines:
        return [_BLOCK_BARRIER]  # Lest a thread that is ahead overwrite it.

    def _matrix(self, view: View) -> str:
        return f"{{{self.address(view)}, {view.strides[1]}, {view.strides[2]}}}"

    def matmul(self, matmul: Matmul) -> Lines:
        shares = self.launch.shares
        number, weights = list(shares).index(matmul), [share.weights for share in shares.values()]
        self.before_steps.append(
            f"const This::Matmul<{', '.join(map(str, shares[matmul]))}> m{number}"
            f"{{shared + {sum(weights[:number])}, shared + {sum(weights)}}};"
        )
        barrier = _TEAM_BARRIER if self.launch.team > 1 else _BLOCK_BARRIER
        lines = [barrier]
        moves = not self.own_symbols.isdisjoint(symbols_in(matmul.b.offset))
        is_fixed = not moves and matmul.b.buffer not in self.written
        (self.before_steps if is_fixed else lines).append(
            f"m{number}.load_weights({self._matrix(matmul.b)});"
        )
        addend = self._matrix(matmul.addend) if matmul.addend else "{}"
        operands = f"{self._matrix(matmul.result)}, {self._matrix(matmul.a)}, {addend}"
        return [*lines, f"m{number}.multiply<{int(bool(matmul.addend))}>({operands});", barrier]

    def write(self, name: str) -> Lines:
        """Also fills in the kernel's arguments."""
        kernel, launch = self.kernel, self.launch
        body = _without_double_barriers(self.body(kernel.body))
        kernel.buffers, kernel.symbols = list(self.buffers), self.given_symbols()
        parameters = [
            f"{C_TYPES[b.type.dtype]}* {variable}" for b, variable in self.buffers.items()
        ]
        parameters += [f"int64_t {self.symbol(symbol)}" for symbol in kernel.symbols]
        cluster = f"__cluster_dims__({launch.team}, 1, 1) " if launch.team > 1 else ""
        # With matmuls, each block has a multiprocessor to itself. Unless it is told so, ptxas
        # spills registers to make room for more blocks.
        bounds = f"{launch.threads}, 1" if launch.shares else launch.threads
        return [
            f'extern "C" __global__ void {cluster}__launch_bounds__({bounds})',
            f"{name}({', '.join(parameters)}) {{",
            f"  using This = Block<{launch.rows}, {launch.tile}, {launch.team}, {launch.threads}>;",
            *indented(["float* const shared = shared_memory();", *self.before_steps, *body]),
            "}",
        ]


def _without_double_barriers(lines: Lines) -> Lines:
    """A team's barrier is its blocks' too."""
    kept: Lines = []
    for line in lines:
        is_barrier = line.strip() in (_BLOCK_BARRIER, _TEAM_BARRIER)
        if is_barrier and kept and kept[-1].strip() in (_BLOCK_BARRIER, line.strip()):
            kept.pop()
        kept.append(line)
    return kept
