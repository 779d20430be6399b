"""Turns nodes of the joint graph into tasks. A view becomes a reference, and costs nothing."""

import contextlib
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..._torch_private import OpOverload, tree_leaves, tree_map, tree_map_only
from .._errors import CANNOT_ROLL
from .array_calls import MARKERS, Array, marker_call
from .aten_calls import aten_call, takes_any_layout
from .joint import Type, must_run
from .matmul_calls import matmul_call, new_panels, panel_call
from .tasks import Call, Ref, Task, Value
from .terms import NoKernel, Term, kernel_call, number, require
from .vector_rules import RULES

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
_VIEW_OF_SCATTER: dict[Any, OpOverload] = {
    aten.as_strided_scatter.default: aten.as_strided.default,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def _is_view(node: Node) -> bool:
    target: Any = node.target
    if target in (
        aten._unsafe_view.default,
        aten.unsafe_split.Tensor,
        aten.unsafe_split_with_sizes.default,
    ):
        return True
    if not (isinstance(target, OpOverload) and target.is_view):
        return False
    source = node.all_input_nodes[0].meta["val"]
    return all(
        v.dtype == source.dtype
        and not (v.is_conj() or v.is_neg() or source.is_conj() or source.is_neg())
        for v in tree_leaves(node.meta["val"])
    )


def copy_call(target: Ref, source: Ref) -> Call:
    with contextlib.suppress(NoKernel):
        return kernel_call("copy", target, source.expand(target.shape))
    return Call(aten.copy_.default, [target, source])


class Lowering:
    def __init__(self, module: GraphModule, varying: set[Node], arrays: list[Array]) -> None:
        self.module, self.varying, self.arrays = module, varying, arrays
        self.refs: dict[Node, Any] = {}
        self.tasks: list[Task] = []
        # Each weight's copies, which all its matmuls share.
        self.panels: dict[Ref, Ref] = {}
        self.contiguous_weights: dict[Ref, Ref] = {}

    def ref(self, node: Node) -> Any:
        """Lowers `node` if that is still to do."""
        if node not in self.refs:
            self.refs[node] = self._lower(node)
        return self.refs[node]

    def lower(self, nodes: Iterable[Node]) -> None:
        """In the graph's order, which keeps effects in order and recursion shallow."""
        wanted = set(nodes)
        for node in self.module.graph.nodes:
            if node in wanted:
                self.ref(node)

    def copy(self, source: Ref) -> Ref:
        target = Ref.new(source.type)
        self._add([copy_call(target, source)], [target], "pointwise")
        return target

    def _add(self, calls: list[Call], written: Iterable[Ref | None], kind: str = "other") -> None:
        self.tasks.append(Task(calls, [ref.value for ref in written if ref is not None], kind))

    def _contiguous(self, ref: Any) -> Any:
        return ref if ref is None or ref.is_contiguous() else self.copy(ref)

    def _lower(self, node: Node) -> Any:
        if node.op == "placeholder":
            return Ref.new(Type.of(node.meta["val"]))
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.module)
            constant = getattr(constant, "constant", constant)
            return Ref.new(Type.of(constant), constant.detach().contiguous())
        if node.target is operator.getitem:
            return self.ref(node.args[0])[node.args[1]]  # type: ignore[arg-type]
        if not isinstance(node.target, OpOverload):
            raise RuntimeError(f"{CANNOT_ROLL}the step uses {node.target}, which is no operator")
        args, kwargs = _arguments(node, self.ref)
        if _is_view(node):
            return self._view(node, args, kwargs)
        out = tree_map(
            lambda v: Ref.new(Type.of(v)) if isinstance(v, Tensor) else None, node.meta.get("val")
        )
        if node.target in MARKERS:
            call = marker_call(node.target, self.arrays, args, out, self._contiguous)
            self._add([call], tree_leaves(out), "effect")
            return out
        if node.target in _VIEW_OF_SCATTER:
            return self._scatter_into_copy(node, args, kwargs)
        if not must_run(node):
            for special in (self._by_copies, self._by_matmul, self._by_rule):
                with contextlib.suppress(NoKernel):
                    return special(node, args, kwargs, out)
        self._by_aten(node, args, kwargs, out)
        return out

    def _view(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        source = args[0]
        if node.target is aten.as_strided.default:
            return self._storage(node.all_input_nodes[0]).like(node.meta["val"])
        try:
            views = node.target(source.meta(), *args[1:], **kwargs)  # type: ignore[operator]
        except RuntimeError:  # Our layout is not the traced one, and this one cannot be viewed so.
            source = self.copy(source)
            views = node.target(source.meta(), *args[1:], **kwargs)  # type: ignore[operator]
        return tree_map(source.like, views)

    def _as_traced(self, node: Node) -> Any:
        """With the strides that the trace relied on, to drop a copy or to choose a formula."""
        ref = self.ref(node)
        if not isinstance(ref, Ref):
            return ref
        strides = node.meta["val"].stride()
        dimensions = list(zip(ref.shape, strides, ref.strides))
        if 0 in ref.shape or all(size == 1 or theirs == ours for size, theirs, ours in dimensions):
            return replace(ref, strides=strides)
        extent = 1 + sum((size - 1) * stride for size, stride, _ in dimensions)
        result = Ref(Value(ref.type._replace(shape=(extent,))), ref.shape, strides)
        distinct = tuple(size if stride else 1 for size, stride, _ in dimensions)
        call = copy_call(replace(result, shape=distinct), replace(ref, shape=distinct))
        self._add([call], [result], "pointwise")
        return result

    def _storage(self, node: Node) -> Ref:
        """The tensor that `node` is a view of, with each element where the trace had it."""
        while node.all_input_nodes and _is_view(
            node.all_input_nodes[0] if node.target is operator.getitem else node
        ):
            node = node.all_input_nodes[0]
        example = node.meta["val"]
        if example.untyped_storage().nbytes() != example.nbytes:
            raise RuntimeError(
                f"{CANNOT_ROLL}as_strided in the step views a tensor with gaps; clone it first"
            )
        return self._as_traced(node)

    def _by_aten(self, node: Node, args: list[Any], kwargs: dict[str, Any], out: Any) -> None:
        op: Any = node.target
        kind = "effect" if must_run(node) else "other"
        if kind == "other" and torch.Tag.pointwise in op.tags and isinstance(out, Ref):
            kind = "pointwise"
        elif op is aten.embedding.default:
            kind = "embedding"
        if not takes_any_layout(op):
            args, kwargs = _arguments(node, self._as_traced)
        self._add([aten_call(op, args, kwargs, out)], tree_leaves(out), kind)

    def _scatter_into_copy(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Ref:
        """ATen's own would copy all of the first operand's storage, which holds every step."""
        whole, part, *where = args
        view = _VIEW_OF_SCATTER[node.target]
        if view is aten.as_strided.default:
            source = self._storage(node.all_input_nodes[0])
            target = replace(source, value=Value(source.value.type))
            result = target.like(node.all_input_nodes[0].meta["val"])
        else:
            source, target = whole, Ref.new(whole.type)
            result = target
        place = result.like(view(result.meta(), *where, **kwargs))
        self._add([copy_call(target, source), copy_call(place, part)], [result])
        return result

    def _by_copies(self, node: Node, args: list[Any], kwargs: dict[str, Any], out: Any) -> Ref:
        if node.target in _COPIES or node.target is aten.copy.default:
            source = args[1] if node.target is aten.copy.default else args[0]
            self._add([copy_call(out, source)], [out], "pointwise")
            return out
        if node.target in (aten.cat.default, aten.stack.default):
            parts = [part for part in args[0] if 0 not in part.shape]
            dim = args[1] if len(args) > 1 else 0
            require(parts)
            whole = out.meta()
            places = (
                whole.unbind(dim)
                if node.target is aten.stack.default
                else whole.split([p.shape[dim] for p in parts], dim)
            )
        elif node.target in (aten.slice_backward.default, aten.select_backward.default):
            view = (
                aten.slice.Tensor if node.target is aten.slice_backward.default else aten.select.int
            )
            parts, places = [number(0), args[0]], [out.meta(), view(out.meta(), *args[2:])]
        else:
            raise NoKernel
        calls = [
            kernel_call("copy", out.like(place), part.expand(place.shape))
            for place, part in zip(places, parts)
        ]
        self._add(calls, [out])
        return out

    def _by_matmul(self, node: Node, args: list[Any], kwargs: dict[str, Any], out: Any) -> Ref:
        require(node.target in (aten.mm.default, aten.addmm.default) and not kwargs)
        *addend, a, b = args
        addend = [ref.expand(out.shape) for ref in addend]
        reuses_b = node.args[-2] in self.varying and node.args[-1] not in self.varying
        make_call = self._call_on_fixed_weights if reuses_b else matmul_call
        self._add([make_call(out, a, b, *addend)], [out], "matmul")
        return out

    def _call_on_fixed_weights(self, out: Ref, a: Ref, b: Ref, *addend: Ref) -> Call:
        """Lays `b` out once for the whole loop."""
        with contextlib.suppress(NoKernel):
            return panel_call(out, a, b, *addend, panels_of=self._panels_of)
        if b.type.device.type != "cpu" and not matmul_call(out, a, b).is_kernel:
            return matmul_call(out, a, b, *addend)  # cuBLAS takes any layout.
        if b not in self.contiguous_weights:
            self.contiguous_weights[b] = self._contiguous(b)
        return matmul_call(out, a, self.contiguous_weights[b], *addend)

    def _panels_of(self, b: Ref) -> Ref:
        if b not in self.panels:
            self.panels[b], copies = new_panels(b)
            self._add([copy_call(*pair) for pair in copies], [self.panels[b]])
        return self.panels[b]

    def _by_rule(self, node: Node, args: list[Any], kwargs: dict[str, Any], out: Any) -> Any:
        require(node.target in RULES)
        calls: list[Call] = []
        args, kwargs = tree_map_only(Ref, lambda ref: Term(ref, calls), (args, kwargs))
        terms = RULES[node.target](*args, **kwargs)

        def shaped(term: Term | None, wanted: Ref | None) -> Ref | None:
            if term is None or wanted is None:
                return None
            require(term.ref.is_whole() and term.ref.value.numel == wanted.value.numel)
            require(term.ref.type.dtype == wanted.type.dtype)
            require(term.ref.type.device == wanted.type.device)
            return term.ref.like(wanted.meta())

        result = shaped(terms, out) if isinstance(out, Ref) else list(map(shaped, terms, out))
        self._add(calls, [call.args[0] for call in calls])
        return result


def _arguments(node: Node, lower: Callable[[Node], Any]) -> tuple[list[Any], dict[str, Any]]:
    return _plain_containers(map_arg(node.args, lower)), dict(map_arg(node.kwargs, lower))


def _plain_containers(value: Any) -> Any:
    """FX's immutable lists as lists."""
    return (
        [_plain_containers(item) for item in value] if isinstance(value, (list, tuple)) else value
    )
