"""Writes a kernel for the CPU, from the parts in csrc/prelude."""

import itertools
import math
from dataclasses import replace

from ..ir.instructions import (
    Body,
    Fault,
    Kernel,
    Loop,
    Map,
    Matmul,
    Nest,
    Region,
    Tiles,
    While,
    walk,
)
from ..ir.operators import Op, identity
from ..ir.sizes import Size, are_fixed, most, typical
from ..ir.values import Buffer, View
from .cpu_vectors import choose_traversal, work_per_element
from .source import Functions, KernelWriter, Lines, block, parameters_of
from .statements import (
    C_TYPES,
    Dialect,
    Statements,
    Traversal,
    is_reduced_in_a_register,
    merged,
    write_statements,
)
from .toolchain import InstructionSet

# A private buffer up to this size is a local variable, which the compiler may keep in registers.
MOST_LOCAL_BYTES = 512
_MOST_STACK_BYTES = 2**16
_MOST_ELEMENTS_TO_CACHE = 16  # Of a carry or a sum, which a loop then works on a local copy of.
# A nest of up to this many turns is unrolled into its caller.
_MOST_TURNS_TO_INLINE = 4
_MOST_LINES_TO_UNROLL = 16  # For an inner loop of as few turns.
# The time to optimize a function grows faster than its length. A longer kernel only makes calls.
_MOST_INSTRUCTIONS_TO_OPTIMIZE, _MOST_MAPS_TO_INLINE = 200, 600
_MOST_LINES_TO_REPEAT = 48  # In a longer nest, arithmetic hides the cost of masks.
_WORK_FOR_A_THREAD = 2**18  # In simple instructions on single elements.
_MULTIPLY_ADDS_FOR_A_THREAD = 2**18
# The processor foresees reads of long rows, and those of short ones that ascend.
_ROW_BYTES_TO_PREFETCH = range(64, 2**14 + 1)
_MOST_BYTES_IN_THE_CACHE = 2**17


def tile_vectors(instruction_set: InstructionSet) -> int:
    """How many vectors wide a matmul's tile is. Six rows of them fill most of the registers."""
    return instruction_set.registers // 8


def _tile_rows(rows: Size, vectors: int, instruction_set: InstructionSet) -> int:
    tallest = min(8, instruction_set.registers * 3 // 4 // vectors)
    if not isinstance(rows, int):
        return tallest
    # The last tile takes as long as the others, and each costs a little more than its rows. Every
    # height that a kernel uses has to be compiled, so there are few to choose from.
    heights = {1, 2, min(4, tallest), tallest}
    return min(sorted(heights), key=lambda n: math.ceil(rows / n) * (max(n, 8 / vectors) + 0.25))


def _work(body: Body) -> int:
    """Roughly, in elements."""
    total = 1
    for instruction in body:
        if isinstance(instruction, Region):
            is_counted = isinstance(instruction, Loop) and instruction.stride == 1
            turns = typical(instruction.total) if is_counted else 1  # type: ignore[attr-defined]
            turns *= (
                typical(instruction.total) // instruction.size
                if isinstance(instruction, Tiles)
                else 1
            )
            total += turns * sum(map(_work, instruction.bodies()))
        else:
            total += max(typical(view.numel) for view in (*instruction.views(), View.of_size(0)))
    return min(total, 2**30)


def _locals(kernel: Kernel, buffers: list[Buffer], private: set[Buffer], room: int) -> set[Buffer]:
    """The small ones that only this kernel uses, and the tiny ones that its loops keep using."""
    has_loop = any(isinstance(i, (Loop, While)) for i in walk(kernel.body))
    moving = {view.buffer for view in kernel.views() if not isinstance(view.offset, int)}
    small = [b for b in buffers if isinstance(b.numel, int) and b.nbytes <= MOST_LOCAL_BYTES]
    chosen = [
        buffer
        for buffer in small
        if buffer in private
        or (has_loop and buffer.numel <= _MOST_ELEMENTS_TO_CACHE and buffer not in moving)
    ]
    totals = itertools.accumulate(max(buffer.nbytes, 64) for buffer in chosen)
    return {buffer for buffer, total in zip(chosen, totals) if total <= room}


def _declaration(buffer: Buffer, variable: str) -> str:
    alignment = min(64, 1 << (buffer.nbytes - 1).bit_length())
    return f"alignas({alignment}) {C_TYPES[buffer.type.dtype]} {variable}[{buffer.numel}];"


class CpuWriter(KernelWriter):
    has_threads = True  # Then a tile's own buffers are on its thread's stack.
    most_stack_bytes = _MOST_STACK_BYTES

    def __init__(
        self, functions: Functions, faults: list[Fault], instruction_set: InstructionSet
    ) -> None:
        super().__init__(functions)
        self.faults, self.instruction_set = faults, instruction_set
        self.may_inline = True
        self.is_in_a_tile = False

    def _check(self, map: Map, operands: list[str]) -> str:
        assert map.fault is not None
        self.faults.append(map.fault)
        arguments = ", ".join(["runtime", str(len(self.faults) - 1), *operands[1:]])
        return f"if (!{operands[0]}) return fail({arguments});"

    def _prefetch_distance(self, view: View) -> Size:
        distance = self.next_step(view)
        bytes = abs(typical(distance)) * view.dtype.itemsize
        return distance if self.is_in_a_tile or bytes in _ROW_BYTES_TO_PREFETCH else 0

    def _next_row(self, map: Map) -> Size:
        """One index for a whole row is likely a counter, which moves with the loop."""
        assert map.indirect is not None
        is_one_row = not any(map.operands[1].strides) and self.loops
        is_large = typical(map.indirect.buffer.nbytes) > _MOST_BYTES_IN_THE_CACHE
        bytes = typical(map.scale) * map.result.dtype.itemsize
        if not (is_one_row and is_large and bytes in _ROW_BYTES_TO_PREFETCH):
            return 0
        return -map.scale if self.loops[-1].descends else map.scale

    def _loops(
        self, nest: Nest, traversal: Traversal, statements: Statements, is_tiny: bool
    ) -> Lines:
        """The outermost goes from `begin` to `end`."""
        lines = [*statements.before[-1], *statements.after[-1]]
        for depth, dim in reversed(list(enumerate(traversal.order))):
            size = statements.size(nest.shape[dim])
            stride = traversal.lanes if dim == traversal.vector_dim else 1
            begin, end = (f"begin * {stride}", f"end * {stride}") if depth == 0 else (0, size)
            is_short = depth > 0 and stride == 1 and most(nest.shape[dim]) <= _MOST_TURNS_TO_INLINE
            is_unrolled = is_tiny or (is_short and len(lines) <= _MOST_LINES_TO_UNROLL)
            unrolling = f"#pragma GCC unroll {_MOST_TURNS_TO_INLINE if is_unrolled else 1}"
            i, onwards = f"i{dim}", f"i{dim} += {stride}"
            opening, whole = f"for (int64_t {i} = {begin}; {i} < {end}; {onwards})", []
            if stride > 1 and traversal.has_tail:
                left = f"{size} - {i} < {stride} ? {size} - {i} : {stride}"
                if are_fixed(nest.shape[dim]) and nest.shape[dim] < stride:
                    left = size
                elif typical(nest.shape[dim]) > 2 * stride and len(lines) <= _MOST_LINES_TO_REPEAT:
                    # Whole vectors get a loop of their own, since a mask slows each access.
                    stop = f"less_or_second<int64_t>({end}, {size} - {stride - 1})"
                    first = f"for (const int64_t stop = {stop}; {i} < stop; {onwards})"
                    whole = block(first, [f"const int lanes_left = {stride};", *lines])
                    whole = [f"int64_t {i} = {begin};", unrolling, *whole]
                    opening, left = f"if ({i} < {end})", f"{size} - {i}"
                lines = [f"const int lanes_left = {left};", *lines]
            loop = [*(whole or [unrolling]), *block(opening, lines)]
            lines = [*statements.before[depth], *loop, *statements.after[depth]]
        return lines

    def _starts(self, nest: Nest, traversal: Traversal) -> Lines:
        """A reduction that goes through memory needs its first value there."""
        lines = []
        for map in nest.maps:
            if (
                map.combine
                and not map.accumulates
                and not is_reduced_in_a_register(map, traversal.order)
            ):
                kept = [dim for dim in range(len(map.shape)) if dim not in map.reduced_dims()]
                result = map.result.permute(kept)
                start = View.filled(result.type, identity(map.combine, result.dtype))
                lines += self.nest(Nest([Map(Op.COPY, result, (start,))]))
        return lines

    def nest(self, nest: Nest) -> Lines:
        nest = merged(nest)
        traversal = choose_traversal(nest, self.instruction_set.vector_bytes)
        dialect = Dialect(
            self._check, self._prefetch_distance, self._next_row, multiply_add="fma({}, {}, {})"
        )
        statements = write_statements(nest, traversal, dialect)
        sizes = [typical(size) for size in nest.shape]
        turns = [
            -(-n // traversal.lanes) if d == traversal.vector_dim else n
            for d, n in enumerate(sizes)
        ]
        is_tiny = (
            self.may_inline and are_fixed(*nest.shape) and math.prod(turns) <= _MOST_TURNS_TO_INLINE
        )
        loops = self._loops(nest, traversal, statements, is_tiny)
        parameters = ["int64_t begin", "int64_t end", "Runtime* runtime"]
        name = self.functions.add(
            "INLINE" if is_tiny else "[[gnu::noinline]] static",
            [*parameters, *parameters_of(statements)],
            loops,
        )
        arguments = ", ".join(["runtime", *self.arguments_of(statements)])
        starts = self._starts(nest, traversal)
        ends = ["if (has_failed(runtime)) return;"] * any(m.op is Op.CHECK for m in nest.maps)
        if not traversal.order:
            return [*starts, f"{name}(0, 1, {arguments});", *ends]
        outer = traversal.order[0]
        stride = traversal.lanes if outer == traversal.vector_dim else 1
        count = f"({self.size(nest.shape[outer])} + {stride - 1}) / {stride}"
        work = math.prod(sizes) * work_per_element(nest)
        is_ordered = any(
            m.op in (Op.CHECK, Op.SCATTER) or outer in m.reduced_dims() for m in nest.maps
        )
        if is_ordered or self.is_in_a_tile or work < 2 * _WORK_FOR_A_THREAD:
            return [*starts, f"{name}(0, {count}, {arguments});", *ends]
        grain = math.ceil(_WORK_FOR_A_THREAD * turns[outer] / work)
        part = f"[&](int64_t begin, int64_t end) {{ {name}(begin, end, {arguments}); }}"
        return [*starts, f"in_parallel(runtime, {count}, {grain}, {part});"]

    def _column_blocks(self, matmul: Matmul, start: str, width: int, columns: str) -> Lines:
        """For that many columns from `start`, in blocks of `width`."""
        dtype, (batch, rows, depth) = matmul.a.dtype, matmul.a.shape
        most_lanes = self.instruction_set.vector_bytes // dtype.itemsize
        lanes = min(most_lanes, max(16 // dtype.itemsize, 1 << (width - 1).bit_length()))
        vectors = math.ceil(width / lanes)
        is_ragged = vectors == 1 and not are_fixed(matmul.b.shape[2])
        last = 0 if is_ragged else width - (vectors - 1) * lanes
        type, tile_rows = C_TYPES[dtype], _tile_rows(rows, vectors, self.instruction_set)
        result, a, b, addend = matmul.result, matmul.a, matmul.b, matmul.addend
        views = [result, a, b, addend or replace(result, strides=(0, 0, 0))]
        product = [f"{self.address(view)} + {start}" for view in views]
        product[1], product[3] = self.address(a), product[3] if addend else "nullptr"
        strides = [result.strides[1], *a.strides[1:], b.strides[1], views[3].strides[1]]
        product += [*map(self.size, (*strides, rows, depth)), columns]
        multiply = f"multiply_tiles<Vector<{type}, {lanes}>, {tile_rows}, {vectors}, {last}>"
        if batch == 1 and columns == str(width) and typical(rows) <= 48 and most(depth) < 256:
            return [f"{multiply}({{{', '.join(product)}}});"]
        steps = ", ".join(self.size(view.strides[0]) for view in views)
        work = min(typical(rows), 48) * typical(depth) * width
        grain = math.ceil(_MULTIPLY_ADDS_FOR_A_THREAD / work)
        fields = f"{multiply}, {{{', '.join(product)}}}, {{{steps}}}, {width}"
        parts = f"{self.size(batch)} * matmul.bands() * matmul.blocks()"
        lines = [f"const Matmul<{type}> matmul{{{fields}}};"]
        return block("", [*lines, f"in_parallel(runtime, {parts}, {grain}, matmul);"])

    def matmul(self, matmul: Matmul) -> Lines:
        lanes = self.instruction_set.vector_bytes // matmul.a.dtype.itemsize
        columns, width = matmul.result.shape[2], lanes * tile_vectors(self.instruction_set)
        if not are_fixed(columns):  # What is left of a run-time size goes one vector at a time.
            whole, left = (
                f"{self.size(columns)} / {width} * {width}",
                f"{self.size(columns)} % {width}",
            )
            lines = self._column_blocks(matmul, "0", width, whole)
            return lines + self._column_blocks(matmul, whole, lanes, left)
        rest = columns % width
        lines = (
            self._column_blocks(matmul, "0", width, str(columns - rest)) if columns > rest else []
        )
        if rest:
            lines += self._column_blocks(matmul, str(columns - rest), rest, str(rest))
        return lines

    def for_each_matrix(self, count: Size, call: str) -> Lines:
        return block(f"for (int64_t matrix = 0; matrix < {self.size(count)}; ++matrix)", [call])

    def _own(self, tiles: Tiles) -> list[Buffer]:
        return tiles.locals if self.has_threads else []

    def tiles(self, tiles: Tiles) -> Lines:
        total, size = self.size(tiles.total), tiles.size
        lines, left = [self._define(tiles.first, f"tile * {size}")], f"{total} - tile * {size}"
        if tiles.count:
            lines.append(self._define(tiles.count, f"{left} < {size} ? {left} : {size}"))
        self.is_in_a_tile = True
        lines += self.body(tiles.body)
        self.is_in_a_tile = False
        own = [_declaration(buffer, self.buffers[buffer]) for buffer in self._own(tiles)]
        grain = math.ceil(_WORK_FOR_A_THREAD / 4 / _work(tiles.body))
        call = f"in_parallel(runtime, ({total} + {size - 1}) / {size}, {grain}, "
        loop = block("for (int64_t tile = begin; tile < end; ++tile)", lines)
        return block(call + "[&](int64_t begin, int64_t end)", [*own, *loop], "});")

    def after_turn(self, region: Loop | While) -> Lines:
        """The innermost loop over a chunk is short, and its caller polls."""
        has_loops = any(isinstance(i, (Loop, While)) for i in walk(region.body))
        is_short = isinstance(region, Loop) and not has_loops
        return [] if is_short else [f"poller.count({_work(region.body)});"]

    def kernel(self, kernel: Kernel, name: str, private: set[Buffer]) -> Lines:
        """Also fills in the kernel's arguments."""
        sizes = [len(i.maps) if isinstance(i, Nest) else 1 for i in walk(kernel.body)]
        is_optimized = len(sizes) <= _MOST_INSTRUCTIONS_TO_OPTIMIZE
        self.may_inline = is_optimized and sum(sizes) <= _MOST_MAPS_TO_INLINE
        body = self.body(kernel.body)
        of_tiles = {b for i in walk(kernel.body) if isinstance(i, Tiles) for b in self._own(i)}
        buffers = {b: variable for b, variable in self.buffers.items() if b not in of_tiles}
        on_the_stack = _locals(kernel, list(buffers), private, self.most_stack_bytes)
        written = {view.buffer for view in kernel.writes()}
        opening, closing = ["Poller poller(runtime);"], []
        for buffer, variable in buffers.items():
            type, word = C_TYPES[buffer.type.dtype], f"intptr_t(words[{len(kernel.buffers)}])"
            if buffer not in on_the_stack:
                opening.append(f"{type}* const {variable} = ({type}*){word};")
            else:
                opening.append(_declaration(buffer, variable))
                if buffer in private:
                    continue
                opening.append(f"__builtin_memcpy({variable}, (void*){word}, {buffer.nbytes});")
                if buffer in written:
                    closing.append(f"__builtin_memcpy((void*){word}, {variable}, {buffer.nbytes});")
            kernel.buffers.append(buffer)
        kernel.symbols = self.given_symbols()
        for position, symbol in enumerate(kernel.symbols, len(kernel.buffers)):
            opening.append(f"const int64_t {self.symbol(symbol)} = words[{position}];")
        attribute = "" if is_optimized else "NOT_OPTIMIZED "
        signature = f"KERNEL {attribute}void {name}(const int64_t* words, Runtime* runtime)"
        return block(signature, [*opening, *body, *closing])
