"""Writes a kernel for a GPU, from the parts in csrc/prelude.

Its stages are nests, matmuls and linear algebra, with a barrier after each.
"""

from ..ir.instructions import Kernel, Map, Matmul, Nest
from ..ir.sizes import Size, most, terms_of
from ..ir.values import Buffer, Shape, View
from .cuda_launch import WARP, Launch, items_of, reduced_dims, threads_per_item
from .source import Functions, KernelWriter, Lines, block, indented, parameters_of
from .statements import C_TYPES, Dialect, Traversal, elements, merged, write_statements

_BLOCK_BARRIER, _TEAM_BARRIER = "__syncthreads();", "wait_for_team();"


def _check(map: Map, operands: list[str]) -> str:
    assert map.fault is not None
    return f'assert({operands[0]} && "{map.fault.text}");'


def _counters(flat: str, shape: Shape, dims: list[int]) -> Lines:
    """Takes apart a number that counts through these dimensions."""
    lines = []
    for n, dim in enumerate(dims):
        within = f" % {shape[dim]}" if n else ""
        lines.append(f"const int64_t i{dim} = {flat} / {elements(shape, dims[n + 1 :])}{within};")
    return lines


class CudaWriter(KernelWriter):
    def __init__(self, functions: Functions, kernel: Kernel, launch: Launch) -> None:
        super().__init__(functions)
        self.kernel, self.launch = kernel, launch
        self.written: set[Buffer] = {view.buffer for view in kernel.writes()}
        self.before_steps: Lines = []

    def _prefetch_distance(self, view: View) -> int:
        return 0 if view.buffer in self.written else 2 * self.next_step(view)

    def _for_each(self, items: Size, most_items: int, group: int, counter: str, call: str) -> Lines:
        per_row = most_items // self.launch.rows
        work = f"[&](unsigned {counter}) {{ {call} }}"
        return [f"This::for_each<{per_row}, {group}>({self.size(items)}, {work});", _BLOCK_BARRIER]

    def nest(self, nest: Nest) -> Lines:
        group, most_items = threads_per_item(nest), items_of(nest)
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
            turns = f"for (unsigned turn = threadIdx.x % {group}; turn < turns; turn += {group})"
            inner = block(turns, [*_counters("turn", nest.shape, reduced), *inner])
        name = self.functions.add(
            "INLINE",
            ["unsigned item", "unsigned turns", *parameters_of(statements)],
            [*_counters("item", nest.shape, kept), *before, *inner, *after],
        )
        arguments = [
            self.size(elements(nest.shape, reduced)),
            *map(self.address, statements.parameters.values()),
        ]
        call = f"{name}(item, {', '.join(arguments)});"
        return self._for_each(elements(nest.shape, kept), most_items, group, "item", call)

    def for_each_matrix(self, count: Size, call: str) -> Lines:
        return self._for_each(count, most(count), 1, "matrix", call)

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
        moves = any(symbol in self.own_symbols for symbol, _ in terms_of(matmul.b.offset))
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
        return [
            f'extern "C" __global__ void {cluster}__launch_bounds__({launch.threads})',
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
