"""Rolls each operator of torch's own test database, and compares it with the plain loop.

A refusal is printed. A wrong value or gradient also fails the run.
"""

import argparse
import itertools
import operator
import random
import sys
import warnings

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from torch_tensorarray import scan

# Each keeps the values. The trace gives its result other strides than the loop's buffer has.
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: (t.mT.contiguous() * 1).mT.mul(1),
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1).mul(1),
    "with gaps": lambda t: torch.stack([t, t], -1).transpose(0, 1).mul(1).transpose(0, 1)[..., 1],
}
# These read outside their input, have no one right result, or are of no use in a step.
LEFT_OUT = ("as_strided", "empty", "jiterator", "sparse", "_scaled_mm")


def laid_out(tree, layout):
    def change(t):
        return LAYOUTS[layout](t) if t.dim() > 1 and t.dtype != torch.bool else t

    return pytree.tree_map_only(Tensor, change, tree)


def results(function, sample, layout, compile):
    """Of three steps. In the contiguous case, the operator does not wait for the carry."""

    def step(scale, x):
        x = x if layout == "contiguous" else x * scale
        arguments, options = laid_out(([x, *args], kwargs), layout)
        return scale * 1, laid_out(pytree.tree_leaves(function(*arguments, **options)), layout)

    x, args, kwargs = pytree.tree_map_only(
        Tensor,
        lambda t: t.detach().contiguous().requires_grad_(t.requires_grad),
        (sample.input, list(sample.args), sample.kwargs),
    )
    torch.manual_seed(0)
    ys = scan(step, x.new_ones(()), torch.stack([x, 0.99 * x, 0.98 * x]), compile=compile)[1]
    outputs = [y for y in ys if y is not None and y.requires_grad]
    if not outputs:
        return ys
    inputs = [t for t in pytree.tree_leaves((x, args, kwargs)) if getattr(t, "requires_grad", 0)]
    cotangents = [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    return ys, torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)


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


def is_right(info, sample, layout):
    try:
        wanted = results(function_of(info), sample, layout, compile=False)
    except Exception:  # The operator itself does not take this layout.
        return True
    try:
        got = results(function_of(info), sample, layout, compile=True)
    except Exception as error:
        print(f"refused {info.full_name}, {layout}: {error!s:.100}".replace("\n", " "), flush=True)
        return True
    try:
        assert_close(got, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)
    except AssertionError as error:
        print(f"WRONG {info.full_name}, {layout}: {error!s:.200}".replace("\n", " "), flush=True)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all operators")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default="float32")
    parser.add_argument("--samples", type=int, default=1, help="for each operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts = []
    for info in op_db:
        is_chosen = not options.names or info.name in options.names
        if is_chosen and not any(word in info.name for word in LEFT_OUT):
            torch.compiler.reset()
            samples = samples_of(info, options.device, options.dtype, options.samples)
            verdicts += [
                is_right(info, sample, layout)
                for sample in samples
                for layout in list(LAYOUTS)[: None if sample.input.dim() > 1 else 2]
            ]
    print(f"{verdicts.count(False)} of {len(verdicts)} cases are wrong")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
