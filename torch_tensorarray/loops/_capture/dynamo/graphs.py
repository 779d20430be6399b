"""Reads Dynamo's graph of a step."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node

from ...._torch.names import member
from ...._torch.pytree import tree_leaves
from ...._torch.sizes import PythonReferenceAnalysis, sympy_interp
from ...._tracing.tracer import LIBRARIES, is_exporting
from ..._compiler.ir.values import Type
from ..._errors import CANNOT_ROLL

_Value = TypeVar("_Value")
Inputs = Iterable[tuple[Any, Any]]  # The examples of a graph's inputs, each with its present value.
Storage = torch.UntypedStorage | None  # None for anything but a dense tensor.
ALIASES = "tensorarray_aliases"  # On the node of an inner loop: what `stands_for` returns.
# With the arguments that they take their result from.
STAND_FOR_VIEWS = {"pick": slice(1), "pick_linked": slice(1), "stretch": slice(1)}
STAND_FOR_VIEWS |= {"select": slice(2, 4), "choose": slice(1, None)}


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    """Of its function, its method, or its operator without the overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def arguments_of(node: Node) -> Sequence[Any]:
    """For a call whose signature is known."""
    return node.args


def named_arguments(node: Node, function: object) -> dict[str, Any]:
    """Those by position count only if that function is written in Python."""
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    return dict(zip(names, node.args)) | node.kwargs


def step_of(graph: GraphModule, loop: Node) -> GraphModule:
    """The graph of an inner loop."""
    return getattr(graph, arguments_of(loop)[1].target)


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


def storage_of(value: object) -> Storage:
    if not (isinstance(value, Tensor) and value.layout == torch.strided):
        return None
    return torch.func.debug_unwrap(value).untyped_storage()


def storages_of(node: object) -> set[Storage]:
    values = tree_leaves(example(node)) if isinstance(node, Node) else []
    return set(map(storage_of, values)) - {None}


def is_a_view(node: Node) -> bool:
    return any(storages_of(node) & storages_of(operand) for operand in node.all_input_nodes)


def storages_from_outside(graph: Graph) -> set[Storage]:
    """Those of a step's closure, carries and `x`."""
    given = [node for node in graph.nodes if node.op == "placeholder" or name_of(node) == "enter"]
    return set().union(*map(storages_of, given))


def stands_for(node: Node) -> dict[Storage, set[Storage]]:
    """From each storage of its results that is a copy, to those that the plain loop may have."""
    if name_of(node) not in STAND_FOR_VIEWS:
        return node.meta.get(ALIASES, {})
    sources = map(storages_of, node.args[STAND_FOR_VIEWS[name_of(node)]])
    return dict.fromkeys(storages_of(node), set().union(*sources))


def origins_of(node: Node) -> set[Storage]:
    """The storages that its tensor could have in the plain loop, where these calls copy nothing."""
    found = storages_of(node)
    for copies in map(stands_for, reversed(node.graph.nodes)):
        found.update(*(sources for copy, sources in copies.items() if copy in found))
    return found


def edited_storages(graph: Graph) -> set[Storage]:
    """Also by way of a row that has been picked, which is a copy until the step is replayed."""
    values = tree_leaves(list(map(example, graph.nodes)))
    edited = {storage_of(v) for v in values if isinstance(v, Tensor) and member(v, "_version")}
    rows = (node for node in graph.nodes if name_of(node).startswith("pick"))
    return edited.union(*(origins_of(row) for row in rows if storages_of(row) & edited))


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
