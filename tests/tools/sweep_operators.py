"""Rolls each operator of torch's own test database, and compares it with the plain loop.

A refusal is printed. A wrong value or gradient also fails the run.
"""

import argparse
import contextlib
import itertools
import operator
import random
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler.lower.complex import COMPLEX_RULES
from torch_tensorarray.loops._compiler.lower.copies import CONSTANTS
from torch_tensorarray.loops._compiler.lower.graph import MATMULS
from torch_tensorarray.loops._compiler.lower.prepared import TRANSFORMS
from torch_tensorarray.loops._compiler.lower.terms import RULES

# Each keeps the values. The trace gives its result other strides than the loop's buffer has.
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: (t.mT.contiguous() * 1).mT.mul(1),
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1).mul(1),
    "with gaps": lambda t: torch.stack([t, t], -1).transpose(0, 1).mul(1).transpose(0, 1)[..., 1],
}
# These read outside their input, have no one right result, or are of no use in a step.
LEFT_OUT = ("as_strided", "empty", "jiterator", "sparse", "_scaled_mm")
TOLERANCES = {
    torch.complex128: 1e-7,
    torch.float64: 1e-7,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
}
CASES_IN_A_LOOP = 16


def laid_out(tree, layout):
    def change(t):
        return LAYOUTS[layout](t) if t.dim() > 1 and t.dtype != torch.bool else t

    return pytree.tree_map_only(Tensor, change, tree)


class Case(NamedTuple):
    name: str
    function: Any
    sample: Any
    layout: str


def results(cases, compile, dynamic=False):
    """Of three steps. In the contiguous layout, an operator does not wait for the carry."""

    def step(scale, xs):
        ys = []
        for case, x, (_, args, kwargs) in zip(cases, xs, inputs):
            x = x if case.layout == "contiguous" else x * scale
            arguments, options = laid_out(([x, *args], kwargs), case.layout)
            leaves = pytree.tree_leaves(case.function(*arguments, **options))
            ys.append(laid_out(leaves, case.layout))
        return scale * scale, ys

    inputs = pytree.tree_map_only(
        Tensor,
        lambda t: t.detach().contiguous().requires_grad_(t.requires_grad),
        [(case.sample.input, list(case.sample.args), case.sample.kwargs) for case in cases],
    )
    xs = [
        torch.stack([x, 0.99 * x, 0.98 * x] if x.is_floating_point() else [x] * 3)
        for x, _, _ in inputs
    ]
    for tensor in pytree.tree_leaves((inputs, xs)) if dynamic else ():
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
    torch.manual_seed(0)
    ys = scan(step, xs[0].new_ones(()), xs, compile=compile)[1]
    outputs = [y for y in pytree.tree_leaves(ys) if y is not None and y.requires_grad]
    leaves = [
        [t for t in pytree.tree_leaves(own) if getattr(t, "requires_grad", 0)] for own in inputs
    ]
    if not outputs:
        return ys
    cotangents = [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    flat = pytree.tree_leaves(leaves)
    found = iter(torch.autograd.grad(outputs, flat, cotangents, materialize_grads=True))
    return [(y, [next(found) for _ in own]) for y, own in zip(ys, leaves)]


def samples_of(info, device, dtype, count):
    """One with the most dimensions, in which layouts differ the most, and others at random."""
    if dtype not in info.supported_dtypes(device):
        return []
    needs_grad = dtype in info.supported_backward_dtypes(device)
    usable = [
        s
        for s in itertools.islice(info.sample_inputs(device, dtype, requires_grad=needs_grad), 200)
        if isinstance(s.input, Tensor) and s.input.dtype == dtype and s.input.numel() < 5000
    ]
    usable.sort(key=lambda s: -sum(size > 1 for size in s.input.shape))
    first, others = usable[:1], usable[1:]
    return first + random.Random(0).sample(others, min(count - 1, len(others)))


def function_of(info):
    """Dynamo does not trace the database's own wrappers."""
    code = getattr(info.op, "__code__", None)
    if code and "wrapper_set_seed" in code.co_names:
        owner = torch if hasattr(torch, info.name.partition(".")[0]) else Tensor
        return operator.attrgetter(info.name)(owner)
    return torch.compiler.allow_in_graph(info.op) if code else info.op


def runs_plain(case):
    """An operator itself may not take a layout."""
    try:
        results([case], compile=False)
    except Exception:
        return False
    return True


def largest_in(tree):
    """In half precision, the plain loop's sums over steps lose digits of their largest term."""
    tensors = [t for t in pytree.tree_leaves(tree) if t is not None and t.numel()]
    floats = [t.detach().nan_to_num(0, 0, 0) for t in tensors if t.is_floating_point()]
    return max([1, *(t.abs().max().item() for t in floats)])


def count_wrong(cases, tolerance, dynamic):
    """Cases share a loop, since each loop costs two runs of the compiler."""
    torch.compiler.reset()
    try:
        got = results(cases, True, dynamic)
    except Exception as error:
        by_name = [list(group) for _, group in itertools.groupby(cases, lambda case: case.name)]
        if len(by_name) == 1:
            print(f"refused {cases[0].name}: {error!s:.100}".replace("\n", " "), flush=True)
            return 0
        halves = by_name[: len(by_name) // 2], by_name[len(by_name) // 2 :]
        return sum(count_wrong(list(itertools.chain(*half)), tolerance, dynamic) for half in halves)
    wrong = 0
    for case, *pair in zip(cases, got, results(cases, compile=False)):
        scale = largest_in(pair[1]) if case.sample.input.dtype.itemsize == 2 else 1
        try:
            assert_close(*pair, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        except AssertionError as error:
            print(
                f"WRONG {case.name}, {case.layout}: {error!s:.250}".replace("\n", " "), flush=True
            )
            wrong += 1
    return wrong


class FindsRules(TorchDispatchMode):
    """Notes whether the compiler has a rule for each operator that is called."""

    has_all = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.has_all &= op.is_view or any(
            op in known for known in (RULES, COMPLEX_RULES, TRANSFORMS, MATMULS, CONSTANTS)
        )
        return op(*args, **(kwargs or {}))


def has_rules(info, sample):
    with contextlib.suppress(Exception), FindsRules() as mode:
        info.op(sample.input, *sample.args, **sample.kwargs)
        return mode.has_all
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all operators")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default="float32")
    parser.add_argument("--samples", type=int, default=1, help="for each operator")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rules", action="store_true", help="only what the compiler has rules for")
    parser.add_argument("--dynamic", action="store_true", help="with run-time sizes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cases = [
        Case(info.full_name, function_of(info), sample, layout)
        for info in op_db
        if (not options.names or info.name in options.names)
        and not any(word in info.name for word in LEFT_OUT)
        for sample in samples_of(info, options.device, options.dtype, options.samples)
        if not options.rules or has_rules(info, sample)
        for layout in options.layouts[: None if sample.input.dim() > 1 else 2]
    ]
    cases = list(filter(runs_plain, cases))
    tolerance = TOLERANCES.get(options.dtype, 1e-3)
    wrong = sum(
        count_wrong(cases[at : at + CASES_IN_A_LOOP], tolerance, options.dynamic)
        for at in range(0, len(cases), CASES_IN_A_LOOP)
    )
    print(f"{wrong} of {len(cases)} cases are wrong")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
