"""Replaces a graph's edits in place by new tensors that have the same strides."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from ...._torch_private import OpOverload, schema_of, tree_leaves, tree_map_only

aten = torch.ops.aten


def edited_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return []
    parameters = schema_of(op).arguments
    given = dict(zip((p.name for p in parameters), args)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def has_edits(module: GraphModule) -> bool:
    targets = (node.target for node in module.graph.nodes)
    return any(isinstance(op, OpOverload) and schema_of(op).is_mutable for op in targets)


class _EditsByCopy(Interpreter):
    """An operator's functional form picks its own strides, but that of `copy_` keeps them."""

    def call_function(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        twins = {
            tensor: tensor.clone()
            for tensor in edited_tensors(op, args, kwargs)
            if not (
                args and tensor is args[0] and (op is aten.copy_.default or tensor.is_contiguous())
            )
        }
        args, kwargs = tree_map_only(Tensor, lambda t: twins.get(t, t), (args, kwargs))
        results = op(*args, **kwargs)
        originals = {twin: tensor.copy_(twin) for tensor, twin in twins.items()}
        return tree_map_only(Tensor, lambda t: originals.get(t, t), results)


def functionalize(module: GraphModule) -> Any:
    """The first trace has chosen views and formulas for its strides, so those must last."""
    interpreter = _EditsByCopy(module)
    interpreter.extra_traceback = False
    return torch.func.functionalize(interpreter.run)
