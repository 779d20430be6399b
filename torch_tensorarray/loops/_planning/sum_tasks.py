"""Adds a term of a captured tensor's gradient to its sum, if possible without making the term."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..._torch_private import OpOverload
from .matmul_calls import matmul_call
from .tasks import Call, Ref, Task
from .terms import NoKernel, kernel_call

aten = torch.ops.aten

_SCATTERS: dict[Any, OpOverload] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)


def adds_in_place(node: Node) -> bool:
    """Whether a term can go straight into its sum. Otherwise each step makes a whole one."""
    if node.target is aten.mm.default:
        return True
    if node.meta["val"].dtype.itemsize < 4:  # Its sum has another dtype.
        return False
    if node.target is aten.embedding_dense_backward.default:
        return node.args[3:] == (-1, False)  # No padding index, and no scaling by frequency.
    accumulates = node.target is not aten.index_put.default or node.args[3:] == (True,)
    return node.target in _SCATTERS and accumulates and node.all_input_nodes[0].target in _ZEROS


def sum_task(total: Ref, node: Node, ref_of: Callable[[Node], Any]) -> Task:
    if not adds_in_place(node):
        call = Call(aten.add_.Tensor, [total, ref_of(node)])
        with contextlib.suppress(NoKernel):
            call = kernel_call("accumulate", *call.args, column_strides=[1])
        return Task([call], [total.value], "sum")
    if node.target in _SCATTERS:
        operands: Any = map_arg(node.args[1:], ref_of)
        call = Call(_SCATTERS[node.target], [total, *operands], dict(node.kwargs))
        return Task([call], [total.value], "effect")
    first, second = map(ref_of, node.args[:2])  # type: ignore[arg-type]
    if node.target is aten.mm.default:
        return Task([matmul_call(total, first, second, total)], [total.value], "matmul_sum")
    call = Call(aten.index_put_.default, [total, [second], first, True])  # An embedding's.
    return Task([call], [total.value], "effect")
