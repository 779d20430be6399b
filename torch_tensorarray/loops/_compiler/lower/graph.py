"""Turns nodes of the joint graph into tasks. A view of ATen's becomes a view, and costs nothing."""

import contextlib
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ...._torch.dispatch import OpOverload, schema_of
from ...._torch.pytree import tree_leaves, tree_map, tree_map_only
from ..._errors import CANNOT_ROLL, Lines
from ..._step import array_markers as markers
from .. import targets
from ..autodiff.joint import must_run
from ..autodiff.symbolic import traced
from ..autodiff.ties import tie
from ..ir.instructions import AtenCall, Body, InnerLoop, Map, views_in
from ..ir.sizes import are_fixed
from ..ir.steps import Task
from ..ir.values import Buffer, Type, View
from . import activations, arrays, checks, copies, edits, linalg, prepared, slices, windows  # noqa: F401
from . import views as view_rules
from .aten import as_really_returned, aten_call, takes_any_layout
from .complex import COMPLEX_RULES
from .inner_loops import Pass, is_inner_loop
from .matmul import Matmuls, Product
from .terms import RULES, Builder, NotCompiled, Term, copy_instruction, fits, require
from .versions import GATHERS, Versions

aten = torch.ops.aten

MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def _give_lines(tasks: list[Task], lines: Lines) -> None:
    """To all that may fail as the loop runs."""
    for instruction in (instruction for task in tasks for instruction in task.instructions):
        if isinstance(instruction, AtenCall):
            instruction.lines = instruction.lines or lines
        elif isinstance(instruction, Map) and instruction.fault and not instruction.fault.lines:
            instruction.fault = instruction.fault._replace(lines=lines)


def _new_result(example: object) -> View | None:
    """One without elements needs no instruction to make it."""
    if not isinstance(example, View):
        return None
    type = example.type
    return View.new(type, type._replace(shape=(0,)).empty() if 0 in type.shape else None)


class Lowering:
    """`views` has what each node has become, and `tasks` what computes that."""

    def __init__(
        self,
        module: GraphModule,
        varying: set[Node],
        carried: list[arrays.Array],
        carries: Iterable[tuple[Node, Node]] = (),
    ) -> None:
        self.module, self.varying, self.arrays = module, varying, carried
        self.views: dict[Node, Any] = {}
        self.tasks: list[Task] = []
        self.twins: dict[Node, Node] = {}
        self.first_with: dict[tuple[Any, str], Node] = {}
        self.matmuls = Matmuls(self.tasks.append)
        self.versions = Versions(self, carries)

    def view_of(self, node: Node) -> Any:
        """Lowers `node` if that is still to do."""
        if node not in self.views:
            twin, first = self._earlier_twin(node), len(self.tasks)
            self.views[node] = self._lower(node) if twin is node else self.views[twin]
            _give_lines(self.tasks[first:], node.meta.get("users_lines", ()))
        return self.views[node]

    def _earlier_twin(self, node: Node) -> Node:
        """A node that is the same operator on the same values, or else `node` itself."""
        if node.op != "call_function" or must_run(node) or node.target in markers.ALL:
            return node
        # As text, 1 differs from 1.0 and from True, and 0.0 from -0.0.
        arguments = repr(
            map_arg((node.args, node.kwargs), lambda other: self.twins.get(other, other))
        )
        self.twins[node] = self.first_with.setdefault((node.target, arguments), node)
        return self.twins[node]

    def share_nothing_with_earlier(self) -> None:
        """For the backward step, since what it shared with the forward one would be saved."""
        self.first_with.clear()
        self.matmuls.copies.clear()

    def lower(self, nodes: Iterable[Node]) -> None:
        """In the graph's order, which keeps effects in order and recursion shallow."""
        wanted = set(nodes)
        for node in self.module.graph.nodes:
            if node in wanted:
                self.view_of(node)

    def copy(self, source: View, dtype: torch.dtype | None = None) -> View:
        target = View.new(source.type._replace(dtype=dtype or source.dtype))
        self._add([copy_instruction(target, source)], [target])
        return target

    def arguments(self, node: Node) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = _arguments(node, self.view_of)
        if node.target in GATHERS:
            args[0] = self.versions.place_of(node.all_input_nodes[0])
        return args, kwargs

    def product_of(self, node: Node, result: View) -> Product:
        *addend, a, b = self.arguments(node)[0]
        a_varies, b_varies = (factor in self.varying for factor in node.args[-2:])
        return Product.of(result, a, b, next(iter(addend), None), (not a_varies, not b_varies))

    def builder_for(self, node: Node, out: Any) -> tuple[Builder, list[Any], dict[str, Any]]:
        """Also returns the node's arguments, with a term for each tensor."""
        args, kwargs = self.arguments(node)
        call = AtenCall(node.target, args, kwargs, results=tree_leaves(out))
        builder = Builder(call.views()[0].device, call, list(map(traced, node.all_input_nodes)))
        args, kwargs = tree_map_only(View, lambda view: Term(view, builder), (args, kwargs))
        return builder, args, kwargs

    def _add(self, instructions: Body, made: Iterable[View], has_effect: bool = False) -> None:
        self.tasks.append(Task(instructions, _buffers_of(made), has_effect))

    def _contiguous(self, view: Any) -> Any:
        """And in memory, so that it can be read at an index."""
        is_fit = view is None or (view.is_contiguous() and view.is_in_memory)
        return view if is_fit else self.copy(view)

    def _lower(self, node: Node) -> Any:
        op: Any = node.target
        if node.op == "placeholder":
            return View.new(traced(node).type)
        if node.op == "get_attr":
            constant = operator.attrgetter(op)(self.module)
            constant = getattr(constant, "constant", constant)
            return View.new(Type.of(constant), constant.detach().contiguous())
        with contextlib.suppress(NotCompiled):
            if (version := self.versions.lower(node)) is not None:
                return version
        if op is operator.getitem:
            return self.view_of(node.args[0])[node.args[1]]  # type: ignore[arg-type]
        if not isinstance(op, OpOverload):
            raise RuntimeError(f"{CANNOT_ROLL}the step uses {op}, which is no operator")
        if op is aten._conj.default and not node.all_input_nodes:  # Of a number, in a derivative.
            return View.filled(traced(node).type, node.args[0].conjugate())  # type: ignore[union-attr]
        if view_rules.is_view(node):
            with contextlib.suppress(NotCompiled):
                return self.view(node, self.view_of(node.all_input_nodes[0]))
        if op in markers.SLICES:
            return self._slice(node)
        out = tree_map(_new_result, traced(node))
        if op in markers.ALL:
            return self._array_access(node, out)
        if is_inner_loop(op):
            return self._inner_loop(node, out)
        if not must_run(node) and not _buffers_of(views_in(out)):
            return out
        if op is tie:
            value, gradients = self.arguments(node)[0]
            follows = _buffers_of(gradients)
            self.tasks.append(Task([copy_instruction(out, value)], [out.buffer], follows=follows))
            return out
        for special in (
            self._scatter_into_copy,
            self._sparse_sum,
            self._as_constant,
            self._by_matmul,
            self._by_rule,
            self._prepared,
        ):
            with contextlib.suppress(NotCompiled):
                return special(node, out)
        if op in view_rules.OF_SCATTERS:  # It would copy all of its operand's storage each step.
            (whole, *rest), kwargs = self.arguments(node)
            self._add([aten_call(op, [self.copy(whole), *rest], kwargs, out)], [out])
            return out
        args, kwargs = _arguments(node, self.view_of if takes_any_layout(op) else self._as_traced)
        out = as_really_returned(op, args, kwargs, out)
        call = replace(aten_call(op, args, kwargs, out), has_effect=must_run(node))
        self._add([call], views_in(out), call.has_effect)
        return out

    def view(self, node: Node, source: Any) -> Any:
        """The node's view, with `source` for its operand."""
        if node.target is operator.getitem:
            return source[node.args[1]]
        if node.target is aten.as_strided.default:
            return replace(traced(node), buffer=self._storage(node.all_input_nodes[0]).buffer)
        require(node.target in view_rules.VIEWS)
        (_, *args), kwargs = self.arguments(node)
        rule = view_rules.VIEWS[node.target]
        views = rule(source, traced(node), *args, **kwargs)
        return rule(self.copy(source), traced(node), *args, **kwargs) if views is None else views

    def _as_traced(self, node: Node) -> Any:
        """With the strides that the trace relied on, to drop a copy or to choose a formula."""
        view = self.view_of(node)
        if not isinstance(view, View):
            return view
        strides = traced(node).strides
        dimensions = list(zip(view.shape, strides, view.strides))
        if 0 in view.shape or all(size == 1 or theirs == ours for size, theirs, ours in dimensions):
            return replace(view, strides=strides)
        extent = 1 + sum((size - 1) * stride for size, stride, _ in dimensions)
        result = View(Buffer(view.type._replace(shape=(extent,))), view.shape, strides)
        distinct = tuple(size if stride else 1 for size, stride, _ in dimensions)
        copy = copy_instruction(replace(result, shape=distinct), replace(view, shape=distinct))
        self._add([copy], [result])
        return result

    def _storage(self, node: Node) -> View:
        """The tensor that `node` is a view of, with each element where the trace had it."""
        while view_rules.is_view(node):
            node = node.all_input_nodes[0]
        example = node.meta["val"]
        if example.untyped_storage().nbytes() != example.numel() * example.itemsize:
            raise RuntimeError(
                f"{CANNOT_ROLL}as_strided in the step views a tensor with gaps; clone it first"
            )
        view = self._as_traced(node)
        if view.offset or view.buffer.numel != view.numel:  # Its offsets count from the start.
            own = View(Buffer(view.type), view.shape, view.strides)
            self._add([copy_instruction(own, view)], [own])
            return own
        return view

    def scatter_target(self, node: Node, whole: View) -> tuple[View, View]:
        """For one of `OF_SCATTERS` on `whole`: that tensor, and the part that it replaces."""
        args: Any = node.args
        operand, part, *where = args
        if node.target is aten.as_strided_scatter.default:
            whole = replace(traced(operand), buffer=self._storage(operand).buffer)
        rule = view_rules.OF_SCATTERS[node.target]
        return whole, rule(whole, traced(part), *where, **node.kwargs)

    def _scatter_into_copy(self, node: Node, result: View) -> View:
        require(node.target in view_rules.OF_SCATTERS)
        source, part, *_ = self.arguments(node)[0]
        whole, place = self.scatter_target(node, result)
        target = result
        if node.target is aten.as_strided_scatter.default:  # It may write anywhere in the storage.
            source, target = whole.buffer.view, Buffer(whole.buffer.type).view
            result, place = (replace(view, buffer=target.buffer) for view in (whole, place))
        self._add([copy_instruction(target, source), copy_instruction(place, part)], [result])
        return result

    def _sparse_sum(self, node: Node, out: View) -> View:
        self.tasks.append(edits.sum_with_sparse_terms(self, node, out))
        return out

    def _as_constant(self, node: Node, out: View) -> View:
        require(node.target in copies.CONSTANTS)
        number = copies.CONSTANTS[node.target](*node.args)
        require(are_fixed(number) and fits(number, out.dtype))
        return View.filled(out.type, number)

    def _by_matmul(self, node: Node, out: View) -> View:
        require(node.target in MATMULS and not node.kwargs)
        # Fake tensors take a mix of dtypes, at which ATen raises.
        require(all(traced(operand).dtype == out.dtype for operand in node.all_input_nodes))
        product = self.product_of(node, out)
        require(product.a.numel != 0)
        self.matmuls.lower(product)
        return out

    def _by_rule(self, node: Node, out: Any) -> Any:
        views = views_in([traced(own) for own in (node, *node.all_input_nodes)])
        rules = COMPLEX_RULES if any(view.dtype.is_complex for view in views) else RULES
        require(node.target in rules)
        # As for `torch.mul(2, 3)`. A formula needs a tensor to stand on.
        op: Any = node.target
        takes_a_tensor = str(schema_of(op).arguments[0].type) == "Tensor"
        is_pointwise = torch.Tag.pointwise in op.tags
        require(bool(node.all_input_nodes) or not (is_pointwise or takes_a_tensor))
        builder, args, kwargs = self.builder_for(node, out)
        terms = rules[node.target](builder, *args, **kwargs)

        def as_result(term: Term | None, wanted: View | None) -> View | None:
            if term is None or wanted is None or 0 in wanted.shape:
                return wanted
            is_whole = term.view.numel == wanted.numel
            term = (
                term.reshape(wanted.shape)
                if is_whole
                else term.viewed(term.view.expand(wanted.shape))
            )
            is_own = (
                is_whole and term.view.buffer in builder.made and term.view.dtype is wanted.dtype
            )
            return (term if is_own else term.copy(wanted.dtype)).view

        result = (
            as_result(terms, out)
            if isinstance(out, View)
            else list(map(as_result, terms, out or ()))
        )
        self.tasks.append(Task(builder.instructions, builder.made, must_run(node)))
        return result

    def _prepared(self, node: Node, out: Any) -> View:
        require(isinstance(out, View) and not targets.stands_alone())  # That refuses them by name.
        if node.target in prepared.DRAWS:
            require(traced(node).is_contiguous())  # ATen draws in the order of memory.
            call = prepared.draw(node.target, node.args, dict(node.kwargs), out)
        else:
            require(node.target in prepared.TRANSFORMS)
            x, *args = self.arguments(node)[0]
            call = prepared.fourier_transform(node.target, self._contiguous(x), args, out)
        self._add([call], [out], call.has_effect)
        return out

    def _array_access(self, node: Node, out: Any) -> Any:
        args = self.arguments(node)[0]
        if node.target is markers.lengths_marker:
            lengths = self.arrays[args[3]].block.lengths.view
            self._add([copy_instruction(out[0], lengths)], views_in(out), has_effect=True)
            return out
        access = arrays.access_of(node.target, self.arrays, args, out)
        builder = Builder(access.dense.device)
        try:
            arrays.generate(builder, access)
            instructions, made = builder.instructions, [buffer.view for buffer in builder.made]
        except NotCompiled:
            index, mask, dense = map(self._contiguous, (access.slots, access.mask, access.dense))
            call = arrays.operator_call(access._replace(slots=index, mask=mask, dense=dense))
            instructions, made = [call], []
        self._add(instructions, [*made, *views_in(out)], has_effect=True)
        return out

    def _slice(self, node: Node) -> Any:
        args = self.arguments(node)[0]
        if node.target is markers.add_slice_marker:
            self.tasks.append(slices.add_gradient(self.arrays[args[3]], *args[1:3]))
            return _new_result(traced(node))
        if node.target is markers.length_marker:
            start, tasks = slices.with_length(node.meta["slice"], *args)
            self.tasks += tasks
            return start, _new_result(traced(node)[1])
        example, flow = traced(node)
        rows, tasks = slices.read(self.arrays[args[5]], node.meta["slice"], example.shape[0], args)
        self.tasks += tasks
        return rows, _new_result(flow)

    def _inner_loop(self, node: Node, out: list[View]) -> list[View]:
        inner = Pass.of(self.arguments(node)[0])
        inner = inner._replace(operands=list(map(self._contiguous, inner.operands)))
        updates = {
            out[n].buffer: old.buffer for n, old in inner.updated().items() if old.is_whole()
        }
        loop = InnerLoop(*inner, list(out))
        self.tasks.append(Task([loop], _buffers_of(out), must_run(node), updates=updates))
        return out


def _buffers_of(views: Iterable[View]) -> list[Buffer]:
    return [view.buffer for view in views if view.buffer.constant is None]


def _arguments(node: Node, lower: Callable[[Node], Any]) -> tuple[list[Any], dict[str, Any]]:
    return _plain_containers(map_arg(node.args, lower)), dict(map_arg(node.kwargs, lower))


def _plain_containers(value: object) -> Any:
    """FX's immutable lists as lists."""
    return (
        [_plain_containers(item) for item in value] if isinstance(value, (list, tuple)) else value
    )
