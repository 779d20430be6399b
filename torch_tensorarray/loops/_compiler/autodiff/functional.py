"""Replaces a graph's edits in place by new tensors that have the same strides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ...._torch.dispatch import OpOverload, schema_of, unsafe_preserve_version_counter
from ...._torch.functorch import unwrapped
from ...._torch.pytree import tree_leaves, tree_map_only
from ...._torch.sizes import statically_known_true
from ..._errors import CANNOT_ROLL, note_lines

aten = torch.ops.aten
OWN_NAMESPACES = "aten", "prims", "_tensorarray_internal"  # Any other operator is a custom one.


def copy_quietly(tensor: Tensor, value: Tensor) -> None:
    """As batch norm updates its statistics: a backward pass that has saved them does not mind."""
    with torch.no_grad(), unsafe_preserve_version_counter(tensor):
        tensor.copy_(value)
    vars(unwrapped(tensor).untyped_storage())["quiet_edits"] = quiet_edits(tensor) + 1


def quiet_edits(tensor: Tensor) -> int:
    is_dense = tensor.layout == torch.strided
    return vars(unwrapped(tensor).untyped_storage()).get("quiet_edits", 0) if is_dense else 0


def take_quiet_edit(tensor: Tensor) -> bool:
    """Whether it has had one since the last time of asking."""
    return vars(tensor.untyped_storage()).pop("quiet_edits", 0) > 0


def named_arguments(op: OpOverload, args: Any, kwargs: dict[str, object]) -> dict[str, Any]:
    return dict(zip((p.name for p in schema_of(op).arguments), args)) | kwargs


def written_parameters(op: OpOverload) -> list[str]:
    return [p.name for p in schema_of(op).arguments if p.alias_info and p.alias_info.is_write]


def draws_numbers(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention has the tag, though it draws only for dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    is_attention = op.name().startswith("aten::_scaled_dot_product_")
    return not is_attention or named_arguments(op, args, kwargs).get("dropout_p", 0) != 0


def edits_a_list(name: str) -> bool:
    """For the name of a function, such as `_foreach_add_`."""
    return name.startswith("_foreach_") and name.endswith("_")


def edited_tensors(op: object, args: Any, kwargs: dict[str, object]) -> list[Tensor]:
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return []
    written = list(map(named_arguments(op, args, kwargs).get, written_parameters(op)))
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def has_own_edits(op: object) -> bool:
    """Whether it is a custom operator that edits, which torch has no functional form of."""
    return isinstance(op, OpOverload) and op.namespace != "aten" and schema_of(op).is_mutable


def has_edits(module: GraphModule) -> bool:
    targets = (node.target for node in module.graph.nodes)
    return any(isinstance(op, OpOverload) and schema_of(op).is_mutable for op in targets)


def _is_expanded(tensor: Tensor) -> bool:
    """Functionalization would add up the changes of elements that are one."""
    pairs = zip(tensor.shape, tensor.stride())
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in pairs
    )


class _EditsByCopy(Interpreter):
    """An operator's functional form picks its own strides, but that of `copy_` keeps them."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        note_lines(node.meta.get("users_lines", ()))
        return result

    def call_function(self, op: Any, args: Any, kwargs: dict[str, object]) -> Any:
        if any(map(_is_expanded, edited_tensors(op, args, kwargs))):
            raise RuntimeError(f"{CANNOT_ROLL}the step edits an expanded tensor; edit the original")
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


def functionalize(module: GraphModule) -> Callable[..., object]:
    """The first trace has chosen views and formulas for its strides, so those must last."""
    interpreter = _EditsByCopy(module)
    interpreter.extra_traceback = False
    return torch.func.functionalize(interpreter.run)
