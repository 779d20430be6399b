"""Writes one CUDA kernel for a run of calls, from the parts in csrc/cuda/fused.cuh.

The kernel is a loop over steps. A step is a series of stages with barriers between them: a matmul,
a reduction, or elementwise calls of one width, which pass their results on in registers.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ..._native.nvrtc import KERNEL_NAME
from .cuda_launch import Launch
from .tasks import REDUCTIONS, Call, Ref, Value

# As on the CPU, a bool is 0 or 1 in a float.
EXPRESSIONS = {
    **{
        name: f"{name}f({{0}})"
        for name in "sqrt rsqrt exp expm1 log log1p tanh erf sin cos".split()
    },
    "copy": "{0}",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "tanh_backward": "{0} * fmaf(-{1}, {1}, 1)",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "accumulate": "{0} + {1}",
}
_C_TYPES = {
    torch.float32: "float",
    torch.bool: "bool",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}


class Home(NamedTuple):
    """Where a value lives."""

    buffer: Hashable
    step_stride: int
    uses: int  # How many references to it the pass has, or 0 if a caller sees it.


class Kernel(NamedTuple):
    source: str
    arguments: list[Ref]  # After the first step and the number of steps.
    has_independent_steps: bool


def _literal(number: float) -> str:
    bits = torch.tensor(number, dtype=torch.float32, device="cpu").view(torch.int32).item()
    return f"__int_as_float({bits})"


def _inputs(call: Call) -> list[Ref]:
    return list(call.args if call.kernel == "accumulate" else call.args[1:])


def _joins(stage: list[Call], call: Call) -> bool:
    """Whether each thread would touch, of what the stage writes, only its own elements."""
    result = call.args[0]
    if not (stage[0].is_elementwise and call.is_elementwise):
        return False
    if result.shape != stage[0].args[0].shape:
        return False
    written = [other.args[0] for other in stage]
    values = {ref.value for ref in written}
    return all(ref in written or ref.value not in values for ref in _inputs(call)) and all(
        ref.value is not result.value
        or ref == result
        or abs(ref.offset - result.offset) >= result.shape[1]
        for ref in written
    )


def _stages(run: list[Call]) -> list[list[Call]]:
    stages: list[list[Call]] = []
    for call in run:
        if stages and _joins(stages[-1], call):
            stages[-1].append(call)
        else:
            stages.append([call])
    return stages


class _Writer:
    def __init__(self, run: list[Call], launch: Launch, home_of: Callable[[Value], Home]) -> None:
        self.launch, self.home_of = launch, home_of
        self.written = {home_of(call.args[0].value).buffer for call in run}
        self.pointers: dict[Value, tuple[str, Ref]] = {}
        self.before_steps: list[str] = []

    def _is_read_only(self, ref: Ref) -> bool:
        return not ref.is_any_size and self.home_of(ref.value).buffer not in self.written

    def _pointer(self, ref: Ref) -> str:
        return self.pointers.setdefault(ref.value, (f"p{len(self.pointers)}", ref))[0]

    def _matrix(self, ref: Ref, step: str = "step") -> str:
        stride = self.home_of(ref.value).step_stride
        start = f"{self._pointer(ref)} + {ref.offset}" + (f" + {step} * {stride}" if stride else "")
        return f"{{{start}, {ref.strides[0]}, {ref.strides[1]}}}"

    def _element(self, ref: Ref, step: str = "step") -> str:
        qualifier = "const " if self._is_read_only(ref) else ""
        return f"Matrix<{qualifier}{_C_TYPES[ref.type.dtype]}>{self._matrix(ref, step)}(r, c)"

    def _array_access(self, call: Call, inputs: list[str]) -> tuple[list[str], str | None]:
        """Statements, and the result of a read. array_calls.py has the operands."""
        is_read = call.kernel == "read_cells"
        block = call.args[1 if is_read else 0]
        data, slot, *mask = inputs
        fields = [self._pointer(block), f"{self._pointer(block)}_size", *map(str, block.shape)]
        fields += [self._pointer(ref) for ref in call.kwargs.get("books", ())]
        array, place = f"Array{{{', '.join(fields)}}}", f"{slot}, r, c"
        lines = []
        if "books" in call.kwargs:
            lines.append(f"{array}.check(Access({call.kwargs['access']}), {place});")
        if is_read:
            return lines, f"{array}.read({place})"
        if call.kernel == "add_cells":
            data = f"{array}.read({place}) + {data}"
        lines.append(f"{array}.write({place}, {data});")
        return [f"if ({mask[0]}) {line}" if mask else line for line in lines], None

    def elementwise(self, stage: list[Call]) -> list[str]:
        uses = Counter(ref.value for call in stage for ref in call.args)
        names: dict[Ref, str] = {}
        loads: list[str] = []
        work: list[str] = []

        def name_of(ref: Ref) -> str:
            if ref.is_any_size:
                return ""
            if (number := ref.value.number) is not None:
                return _literal(number)
            if ref not in names:
                names[ref] = f"in{len(loads)}"
                type = "int64_t" if ref.type.dtype == torch.int64 else "float"
                loads.append(f"const {type} {names[ref]} = {self._element(ref)};")
                if self._is_read_only(ref) and self.home_of(ref.value).step_stride:
                    loads.append(f"prefetch(&{self._element(ref, 'soon')});")
            return names[ref]

        for position, call in enumerate(stage):
            result, inputs = call.args[0], list(map(name_of, _inputs(call)))
            if call.kernel in EXPRESSIONS:
                expression: str | None = EXPRESSIONS[call.kernel].format(*inputs)
            else:
                statements, expression = self._array_access(call, inputs)
                work += statements
            if expression is not None:
                names[result] = f"v{position}"
                work.append(f"const float {names[result]} = {expression};")
                if self.home_of(result.value).uses != uses[result.value]:
                    work.append(f"{self._element(result)} = {names[result]};")
        return [
            f"This::for_each_element<{stage[0].args[0].shape[1]}>([&](int r, int c) {{",
            *(f"  {line}" for line in loads),
            "  return [=] {",
            *(f"    {line}" for line in work),
            "  };",
            "});",
        ]

    def reduction(self, call: Call) -> list[str]:
        combine, start = REDUCTIONS[call.kernel]
        operands = ", ".join([*map(self._matrix, call.args), _literal(start)])
        return [f"This::reduce<{call.args[1].shape[1]}, {combine}>({operands});"]

    def matmul(self, call: Call) -> list[str]:
        result, a, b, *addend = call.args
        shares = self.launch.shares
        number, weights = list(shares).index(call), [share.weights for share in shares.values()]
        self.before_steps.append(
            f"const This::Matmul<{', '.join(map(str, shares[call]))}> m{number}"
            f"{{shared + {sum(weights[:number])}, shared + {sum(weights)}}};"
        )
        lines: list[str] = []
        is_fixed = self.home_of(b.value).step_stride == 0
        (self.before_steps if is_fixed else lines).append(
            f"m{number}.load_weights({self._matrix(b)});"
        )
        operands = ", ".join([*map(self._matrix, [result, a, *addend]), "{}"][:3])
        return [*lines, f"m{number}.multiply<{len(addend)}>({operands});"]

    def step(self, stages: list[list[Call]]) -> list[str]:
        lines = []
        for position, stage in enumerate(stages):
            call, following = stage[0], stages[(position + 1) % len(stages)][0]
            if call.is_elementwise:
                lines += self.elementwise(stage)
            else:
                lines += self.matmul(call) if call.is_matmul else self.reduction(call)
            if position == len(stages) - 1:
                lines.append("if (left <= gridDim.y) break;")
            needs_team = self.launch.team > 1 and (call.is_matmul or following.is_matmul)
            lines.append("wait_for_team();" if needs_team else "__syncthreads();")
        return lines

    def parameters(self) -> list[str]:
        parameters = ["int64_t first", "int64_t count"]
        for name, ref in self.pointers.values():
            type = _C_TYPES[ref.type.dtype]
            if self._is_read_only(ref):
                parameters.append(f"const {type}* __restrict__ {name}")
            else:
                parameters += [f"{type}* {name}", *[f"int64_t {name}_size"] * ref.is_any_size]
        return parameters


_TEMPLATE = """#include "cuda/fused.cuh"
using namespace tensorarray;
using namespace tensorarray::cuda;
using This = Block<{launch.rows}, {launch.tile}, {launch.team}, {launch.threads}>;

extern "C" __global__ void {cluster} __launch_bounds__({launch.threads})
{name}({parameters}) {{
  extern __shared__ __align__(16) float shared[];
  {before_steps}
  for (int64_t left = count - blockIdx.y;; left -= gridDim.y) {{
    const int64_t step = first + ({step});
    const int64_t soon = step {direction} (left > 2 ? 2 : 0);
    {body}
  }}
}}
"""


def write_kernel(
    run: list[Call], launch: Launch, home_of: Callable[[Value], Home], descends: bool
) -> Kernel:
    writer = _Writer(run, launch, home_of)
    body = writer.step(_stages(run))
    source = _TEMPLATE.format(
        launch=launch,
        cluster=f"__cluster_dims__({launch.team}, 1, 1)" if launch.team > 1 else "",
        name=KERNEL_NAME,
        parameters=", ".join(writer.parameters()),
        before_steps="\n  ".join(writer.before_steps),
        step="left - 1" if descends else "count - left",
        direction="-" if descends else "+",
        body="\n    ".join(body),
    )
    refs = [ref for _, ref in writer.pointers.values()]
    changed = [home_of(r.value) for r in refs if home_of(r.value).buffer in writer.written]
    has_independent_steps = (
        not launch.shares  # Each step would load the weights again.
        and not any(ref.is_any_size for ref in refs)
        and all(home.step_stride for home in changed)
        and len({home.buffer for home in changed}) == len(changed)  # No carry is read and written.
    )
    wholes = [Ref(ref.value, (ref.value.numel,), (1,), is_any_size=ref.is_any_size) for ref in refs]
    return Kernel(source, wholes, has_independent_steps)
