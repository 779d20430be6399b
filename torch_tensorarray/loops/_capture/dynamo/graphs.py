"""Reads Dynamo's graph of a step."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from ...._torch.pytree import tree_leaves
from ...._torch.sizes import PythonReferenceAnalysis, sympy_interp
from ...._tracing.tracer import LIBRARIES, is_exporting
from ..._compiler.ir.values import Type
from ..._errors import CANNOT_ROLL

_Value = TypeVar("_Value")
Inputs = Iterable[tuple[Any, Any]]  # The examples of a graph's inputs, each with its present value.


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    """Of its function, its method, or its operator without the overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def calls_in(graph: GraphModule) -> list[Node]:
    """With those of its branches, inner loops and other regions."""
    regions = [module.graph for module in graph.modules() if isinstance(module, GraphModule)]
    return [node for region in regions for node in region.nodes if node.op.startswith("call")]


def is_the_users(node: Node) -> bool:
    """Whether the user's own code makes that call, and not a library's that it uses."""
    files = re.findall(r'^ *File "(.*)", line', node.stack_trace or "", re.MULTILINE)
    return not files or not files[-1].startswith(LIBRARIES)


class _Kept(dict[tuple[GraphModule, Hashable], Any]):
    def __deepcopy__(self, memo: object) -> "_Kept":
        return _Kept()


def kept_with(graph: GraphModule, make: Callable[[], _Value], version: Hashable = None) -> _Value:
    """One value, which lives as long as that graph. A copy of the graph makes its own."""
    kept = graph.meta.setdefault("tensorarray", _Kept())
    if (graph, version) not in kept:
        kept[graph, version] = make()
    return kept[graph, version]


def storage_of(value: Any) -> torch.UntypedStorage | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return torch.func.debug_unwrap(value).untyped_storage() if is_dense else None


def storages_of(node: object) -> set[Any]:
    values = tree_leaves(example(node)) if isinstance(node, Node) else []
    return set(map(storage_of, values)) - {None}


def value_of(size: Any, inputs: Inputs) -> Any:
    """The value that an integer of Dynamo's has now."""
    if not isinstance(size, SymInt):
        return size
    pairs = list(inputs)
    if is_exporting():  # It has no inputs of their own for sizes.
        tensors = [pair for pair in pairs if all(isinstance(t, Tensor) for t in pair)]
        pairs += [sizes for traced, now in tensors for sizes in zip(traced.shape, now.shape)]
    values = {traced.node.expr: now for traced, now in pairs if isinstance(traced, SymInt)}
    if size.node.expr in values:
        return values[size.node.expr]
    if size.node.expr.is_Integer:
        return int(size)
    if not size.node.expr.free_symbols <= values.keys():
        raise RuntimeError(f"{CANNOT_ROLL}a size in the step does not follow from its inputs'")
    return sympy_interp(PythonReferenceAnalysis, values, size.node.expr)


def type_like(tensor: Tensor, inputs: Inputs) -> Type:
    """The type that an example of Dynamo's has now."""
    type = Type.of(tensor)
    if not any(isinstance(size, SymInt) for size in type.shape):
        return type
    inputs = list(inputs)
    return type._replace(shape=tuple(value_of(size, inputs) for size in type.shape))
