"""Calls torch's `scan`, `while_loop` and `cond` operators, within what they get right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter

from ....._torch.control_flow import cond_op, scan_op, while_loop_op
from ....._torch.dispatch import disable_proxy_modes_tracing, no_function_modes
from ....._torch.pytree import tree_map_only
from ....._torch.sizes import assert_async, statically_known_true
from ...._errors import BAD_INPUT
from ...._step import Tensors, split
from ...._step.slopes import is_inexact
from .graphs import AtenStep, fresh, stand_in

# Earlier versions of torch's scan give wrong gradients when the first carry needs none.
_SCAN_HAS_GRADIENTS = torch.__version__ >= "2.13"
_NO_BACKWARD = (
    "This loop has no gradients after export, since torch's own loops would get them wrong; train "
    "the model that it was exported from"
)


def _first_carry(tensor: Tensor) -> Tensor:
    """A tracer remembers the value of `torch.tensor(0)`, and would use it at every step."""
    (tensor,) = fresh([tensor])
    if not statically_known_true(tensor.numel() == 1):
        return tensor
    true = torch.ones((), dtype=torch.bool, device=tensor.device)
    # ONNX Runtime has no `where` of bools.
    return tensor & true if tensor.dtype == torch.bool else torch.where(true, tensor, tensor)


def _apart(operands: Sequence[Any]) -> tuple[Any, ...]:
    """They also refuse inputs that alias each other, and real tensors among the fake ones."""
    storages = [t.untyped_storage() if isinstance(t, Tensor) else object() for t in operands]
    return tuple(
        value.clone()
        if type(value) in (Tensor, Parameter) or storages[n] in storages[:n]
        else value
        for n, value in enumerate(operands)
    )


def while_loop(
    step: Callable[..., Tensors], carries: Tensors, constants: Sequence[object]
) -> list[Tensor]:
    """Goes on while the first carry is true."""
    starts, body = tuple(map(_first_carry, carries)), lambda *operands: tuple(step(*operands))
    return list(while_loop_op(lambda *given: given[0].clone(), body, starts, _apart(constants)))


def branch(step: AtenStep, flag: Tensor, carries: Tensors) -> list[Tensor]:
    def leave_alone(*operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(fresh(operands[: len(carries)]))

    operands = _apart([*carries, *step.constants])
    return list(cond_op(flag, lambda *given: tuple(step(*given)), leave_alone, operands))


def refusing_backward(results: Tensors, operands: Sequence[object]) -> list[Tensor]:
    """Adds a zero whose backward raises. The program may have only torch's own operators.

    The zero passes through a while_loop of no steps, whose step always fails. Torch takes that step
    once in backward. Should it stop doing so, the division before it has no derivative either.
    """

    def fail(never: Tensor, zero: Tensor) -> Tensors:
        assert_async(never, _NO_BACKWARD)
        return fresh([never, zero])

    zeros = [t[None][:0].sum() for t in operands if isinstance(t, Tensor) and is_inexact(t)]
    if not zeros:
        return list(results)
    zero = torch.stack([(z.real if z.is_complex() else z).float().cpu() for z in zeros]).sum() // 1
    zero = while_loop(fail, [zero != 0, zero], [])[1]
    return [t + zero.to(t.dtype) if is_inexact(t) else t for t in results]


def _may_be_short(xs: Tensors, skipped: int) -> bool:
    """Export would rule out the lengths at which the rest of `xs` has one row or none."""
    return skipped > 0 and not statically_known_true(xs[0].shape[0] > skipped + 1)


def has_right_gradients(step: AtenStep, xs: Tensors, skipped: int) -> bool:
    """As a scan of torch's. That traces its backward pass even to run forward, which may fail."""
    modules = [module for module in step.module.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    if (
        not _SCAN_HAS_GRADIENTS
        or _may_be_short(xs, skipped)
        or not all(result.is_floating_point() for result in step.results)
        or any(n.target in (scan_op, while_loop_op, torch.ops.aten.copy_.default) for n in nodes)
        or any(isinstance(v := n.meta.get("val"), Tensor) and v.is_complex() for n in nodes)
    ):
        return False
    with disable_proxy_modes_tracing(), no_function_modes(), torch.enable_grad():
        examples = (node.meta["val"] for node in step.inputs)
        given = [stand_in(e, isinstance(e, Tensor) and e.is_floating_point()) for e in examples]
        try:
            torch.stack([result.sum().float() for result in step(*given)]).sum().backward()
        except BAD_INPUT:  # As for an operator without a derivative.
            return False
    return True


def _scan_by_while_loop(step: AtenStep, carries: Tensors, xs: Tensors, skipped: int) -> Tensors:
    def body(_: Tensor, t: Tensor, *operands: Any) -> Tensors:
        counts = len(carries), len(step.results) - len(carries), len(xs)
        old, buffers, stacked, constants = split(operands, counts)
        rows = [x.index_select(0, t.to(x.device))[0] for x in stacked]
        new, ys = split(step(*old, *rows, *constants), [len(carries)])
        buffers = [b.index_copy(0, t.to(b.device), y[None]) for b, y in zip(buffers, ys)]
        return [t[0] + 1 < stacked[0].shape[0], t + 1, *new, *buffers]

    length, start = xs[0].shape[0], torch.full((1,), skipped, dtype=torch.int64, device="cpu")
    ys = [
        torch.zeros((length, *y.shape), dtype=y.dtype, device=y.device)
        for y in step.results[len(carries) :]
    ]
    starts = [start[0] < length, start, *carries, *ys]
    return while_loop(body, starts, [*xs, *step.constants])[2:]


def scan(
    step: AtenStep, carries: Tensors, xs: Tensors, skipped: int, has_gradients: bool
) -> list[Tensor]:
    """Returns the carries and the `ys`. Those of the skipped steps are zeros.

    Autograd leaves a while_loop alone until backward, but that copies all of `ys` at each step. So
    without right gradients, a scan that is exported for inference is cut off from autograd instead.
    """
    xs, operands = [x.contiguous() for x in xs], [*carries, *xs, *step.constants]
    is_training = torch.is_grad_enabled() and any(getattr(t, "requires_grad", 0) for t in operands)
    has_ys = len(step.results) > len(carries)
    if _may_be_short(xs, skipped) or not (has_gradients or (has_ys and not is_training)):
        return list(_scan_by_while_loop(step, carries, xs, skipped))

    def body(unused: Tensor, *operands: object) -> list[Tensor]:
        return [unused.clone(), *step(*operands)]

    rows = [x[skipped:] if skipped else x for x in xs]
    given = _apart([*map(_first_carry, carries), *rows, *step.constants])
    if not has_gradients:
        given = tree_map_only(Tensor, Tensor.detach, given)
    starts, rows, constants = map(list, split(given, step.counts))
    _, *results = scan_op(
        body, [torch.zeros(()), *starts], rows, tuple(constants)
    )  # It needs a carry.
    state, ys = split(results, [len(carries)])
    return [
        *state,
        *(torch.cat([y.new_zeros((skipped, *y.shape[1:])), y]) if skipped else y for y in ys),
    ]
