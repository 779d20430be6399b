"""Traces a step and its derivative, on fake tensors, into one functional graph."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ...._torch.dispatch import (
    DataDependentOutputException,
    DisableAutocast,
    DynamicOutputShapeException,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    disable_current_modes,
    disable_functional_mode,
    enable_python_dispatcher,
    make_fx,
    no_function_modes,
    no_python_dispatcher,
    saved_tensors_hooks_set_tracing,
    schema_of,
    suspend_functionalization,
    view_base,
)
from ...._torch.dynamo import tracing
from ...._torch.functorch import outside_transforms
from ...._torch.names import member
from ...._torch.sizes import GuardOnDataDependentSymNode
from ..._errors import CANNOT_ROLL, DEPENDS_ON_DATA
from ..._step import array_markers as markers
from ..._step import spread
from ..._step.graphs import descendants, takes_only_a_shape
from ..._step.lineage import Lineage, of_gradients
from ..._step.step import Function
from ..ir.interface import Signature
from ..ir.sizes import Formula, Symbol
from ..ir.values import Type
from .decompositions import SpelledOut
from .functional import (
    OWN_NAMESPACES,
    draws_numbers,
    edited_tensors,
    functionalize,
    has_edits,
    has_own_edits,
    take_quiet_edit,
)
from .inner_gradients import Independence, check_steps, noting_gradients
from .step_sizes import for_long_slices
from .symbolic import RunTimeSizes
from .ties import remove_needless_ties, tie_custom_derivatives

aten = torch.ops.aten


class EditsInputs(Exception):
    """The step edits those of its carries and closure's tensors in place, counted in that order."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = positions


@dataclass
class Joint:
    """The nodes of the graph by role. The carries end with a flow for each array.

    A gradient is None where none is needed.
    """

    module: GraphModule
    signature: Signature
    carries: list[Node]
    xs: list[Node]
    closure: list[Node]
    new_carries: list[Node]
    ys: list[Node]
    new_carry_gradients: list[Node | None]
    y_gradients: list[Node | None]
    carry_gradients: list[Node | None]
    x_gradients: list[Node | None]
    closure_gradients: list[Node | None]
    independences: set[Independence]
    lineage: Lineage
    quotients: dict[Symbol, Formula]  # Of sizes that vary.

    def unread_carries(self) -> frozenset[int]:
        """Those whose values reach only themselves, as a buffer's that the step just writes to."""
        graph = self.module.graph
        shapes = set(filter(takes_only_a_shape, graph.nodes))
        gradients = *self.carry_gradients, *self.x_gradients, *self.closure_gradients
        others = [*self.ys, *gradients, *filter(must_run, graph.nodes)]
        return frozenset(
            n
            for n, carry in enumerate(self.carries)
            if descendants(graph, [carry], shapes).isdisjoint(
                [*self.new_carries[:n], *self.new_carries[n + 1 :], *others]
            )
        )


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Planning may start in the middle of an outer compile, which must not see it.

    Nor must the user's function modes, since Dynamo has already put their work into the step.
    """
    with (
        outside_transforms(),
        no_function_modes(),
        suspend_functionalization(),
        disable_functional_mode(),
        disable_current_modes(),
        no_python_dispatcher(),
    ):
        yield


_DEPENDS_ON_DATA = (
    f"{CANNOT_ROLL}the step has {DEPENDS_ON_DATA} ({{}}); keep it in a tensor of fixed shape, or "
    "use compile=False"
)


def refusal_for(error: RuntimeError) -> str | None:
    """For an error of a fake tensor."""
    if isinstance(error, (DataDependentOutputException, DynamicOutputShapeException)):
        return _DEPENDS_ON_DATA.format(error.func)
    if isinstance(error, GuardOnDataDependentSymNode):
        return _DEPENDS_ON_DATA.format("an operator needs the length of a slice")
    if "its data is not allocated yet" in str(error):  # An operator's C++ read a fake tensor.
        return _DEPENDS_ON_DATA.format("a tensor given for sizes")
    return None


class _Fakes(FakeTensorMode):  # type: ignore[misc]
    """Anomaly detection is on for all threads or none. It asks whether a gradient has any NaN."""

    def dispatch(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op is member(aten, "_is_any_true").default:
            with disable_current_modes():
                no = torch.tensor(False, device="cpu")
            return self.fake_tensor_converter.from_real_tensor(self, no, make_constant=True)
        return super().dispatch(op, types, args, kwargs)


@contextlib.contextmanager
def fake_tracing(sizes: RunTimeSizes) -> Iterator[None]:
    """Keeps the caller's autocast, and none of its hooks or cached casts."""
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    skipped_hooks = saved_tensors_hooks_set_tracing(True)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # An inner loop is planned during backward too, and this thread holds the lock.
            torch.autograd.set_multithreading_enabled(False),
            tracing(None),
            _Fakes(allow_non_fake_inputs=True, shape_env=sizes.env),
            # Many of ATen's composite operators take symbols only in their Python form.
            enable_python_dispatcher() if sizes.env else contextlib.nullcontext(),
        ):
            yield
    except RuntimeError as error:
        if (cause := refusal_for(error)) is None:
            raise
        raise RuntimeError(cause) from None
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        saved_tensors_hooks_set_tracing(skipped_hooks)


def _examples(types: Iterable[Type]) -> list[Tensor]:
    return [type.empty().requires_grad_(type.needs_grad) for type in types]


def _editable(leaf: Tensor) -> Tensor:
    """To autograd neither a leaf nor a view of one, so that an edit succeeds and we can see it."""
    return member(aten, "_unsafe_view")(leaf, leaf.shape)


def _as_leaves(tensors: list[Tensor], types: list[Type]) -> list[Tensor]:
    """Those that should need a gradient, and do not."""
    return [
        t.detach().requires_grad_() if type.needs_grad and not t.requires_grad else t
        for t, type in zip(tensors, types)
    ]


def _without_a_false_flag(tensor: Tensor) -> Tensor:
    """A view that is taken under no_grad says that it requires a gradient, and passes none on."""
    is_such_a_view = tensor.grad_fn is None and view_base(tensor) is not tensor
    return tensor.detach() if is_such_a_view and view_base(tensor).requires_grad else tensor


def layouts(tensors: list[Tensor]) -> list[Any]:
    """What an assignment to `.data` changes, or an operator such as `t_`."""
    return [(t.untyped_storage(), t.shape, t.stride(), t.storage_offset()) for t in tensors]


def _equate(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Dynamo knows these shapes to be equal. Comparing them tells that to this trace too."""
    for shape, other in pairs:
        if tuple(shape) != tuple(other):
            raise RuntimeError(f"{CANNOT_ROLL}shape mismatch: {list(shape)} and {list(other)}")


def _accessed_shapes(module: GraphModule, elements: list[Type]) -> Iterator[tuple[Any, Any]]:
    for node in module.graph.nodes:
        if node.target is markers.write_marker:
            yield node.args[2].meta["val"].shape[1:], elements[node.args[4]].shape
        elif node.target is markers.read_marker:
            yield node.meta["val"][0].shape[1:], elements[node.args[5]].shape


def _under_no_grad(
    inputs: list[Tensor], carries: list[Tensor], ys: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The carries keep their gradients if the step turned them on to compute one.

    The `ys` never do, since the plain loop stacks them outside the step.
    """
    given = {tensor.untyped_storage() for tensor in inputs}
    if not any(c.grad_fn is not None and c.untyped_storage() not in given for c in carries):
        carries = [carry.detach() for carry in carries]
    return carries, [y.detach() for y in ys]


def trace(
    step: Function,
    signature: Signature,
    sizes: RunTimeSizes,
    decompositions: dict[OpOverload, Callable[..., object]],
) -> Joint:
    count = len(signature.carries)
    carry_types, x_types, closure_types, elements = (
        list(map(sizes.for_tracing, group)) for group in signature[:4]
    )
    flows = [
        Type((0,), torch.float32, torch.device("cpu"), e.needs_grad) for e in signature.elements
    ]
    carry_types += flows
    independences: set[Independence] = set()
    takes_gradients: list[Any] = []

    def forward(
        carries: list[Tensor], xs: list[Tensor], closure: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if takes_gradients and not signature.grad_mode:  # Its own, though the loop may have none.
            carries = [*_as_leaves(carries[:count], carry_types), *carries[count:]]
            closure = _as_leaves(closure, closure_types)
        carries, xs, closure = ([*map(_editable, group)] for group in (carries, xs, closure))
        inputs = [*carries[:count], *closure, *xs]
        before = layouts(inputs)
        with SpelledOut(), torch.set_grad_enabled(signature.grad_mode), noting_gradients() as calls:
            new, ys = step(carries, xs, closure)
            new_carries, new_flows = list(new[:count]), list(new[count:])
            if torch.is_grad_enabled() != signature.grad_mode:
                raise RuntimeError(_LEAVES_GRAD_MODE)
        edited = [
            n for n, t in enumerate(inputs) if take_quiet_edit(t) or member(t, "_version") > 0
        ]
        if before != layouts(inputs):
            raise RuntimeError(EDITS_UNSEEN)
        if any(tensor.requires_grad and tensor.is_leaf for tensor in closure):
            raise RuntimeError(_REQUIRES_GRAD)
        if edited:
            raise (
                EditsInputs(edited) if edited[-1] < count + len(closure) else RuntimeError(_EDITS_X)
            )
        given, rows = [*carries[:count], *xs, *closure], range(count, count + len(xs))
        independences.update(
            check_steps(calls, given, rows, new_carries, carries[count:], new_flows)
        )
        takes_gradients.extend(calls.gradients)
        new_carries, ys = ([*map(_without_a_false_flag, group)] for group in (new_carries, ys))
        _equate((new.shape, old.shape) for new, old in zip(new_carries, carries))
        if not signature.grad_mode:
            if any(flow.requires_grad for flow in new_flows):
                raise RuntimeError(_WRITES_WITH_GRAD)
            new_carries, ys = _under_no_grad(inputs, new_carries, ys)
        return [*new_carries, *new_flows], list(ys)

    def joint(
        carries: list[Tensor], xs: list[Tensor], closure: list[Tensor], cotangents: list[Tensor]
    ) -> Any:
        new_carries, ys = forward(carries, xs, closure)
        inputs = [t for t in (*carries, *xs, *closure) if t.requires_grad]
        outputs = [t for t, flag in zip([*new_carries, *ys], has_cotangent) if flag]
        pairs = [(t, cotangent) for t, cotangent in zip(outputs, cotangents) if t.requires_grad]
        with (
            DisableAutocast(),
            for_long_slices(sizes.env) if sizes.env else contextlib.nullcontext(),
        ):
            gradients: Any = [torch.zeros_like(t) for t in inputs]
            if pairs and inputs:
                outputs, cotangents = map(list, zip(*pairs))
                tie_custom_derivatives(outputs)
                gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
            # A carry's gradient goes on to the next step even if it is zero.
            zero = [t.requires_grad for t in carries].count(True)
            gradients = [
                torch.zeros_like(t) if g is None and n < zero else g
                for n, (t, g) in enumerate(zip(inputs, gradients))
            ]
        return new_carries, ys, gradients

    with fake_tracing(sizes):
        xs, closure = _examples(x_types), _examples(closure_types)
        while True:  # A carry needs a gradient if it ever comes to depend on something that does.
            carries = _examples(carry_types)
            new_carries, ys = forward(carries, xs, closure)
            needs = [a.requires_grad or b.requires_grad for a, b in zip(carries, new_carries)]
            if needs == [type.needs_grad for type in carry_types]:
                break
            carry_types = [type._replace(needs_grad=n) for type, n in zip(carry_types, needs)]
        lineage = of_gradients(len(carries), [*carries, *xs, *closure], [*new_carries, *ys])
        if not signature.grad_mode and not any(carry.requires_grad for carry in new_carries):
            carries, xs, closure = ([t.detach() for t in g] for g in (carries, xs, closure))
            needs = [False] * len(needs)
        has_cotangent = [*needs, *(y.requires_grad for y in ys)]
        cotangents = [Type.of(t).empty() for t, flag in zip([*carries, *ys], has_cotangent) if flag]
        sizes.forget_earlier_slices()
        module = make_fx(joint, decompositions)(carries, xs, closure, cotangents)
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        remove_needless_ties(module, placeholders[len(placeholders) - len(cotangents) :])
        _check(module, [*carries, *xs, *closure])
        inputs = [[t.detach() for t in group] for group in (carries, xs, closure, cotangents)]
        if has_edits(module):
            with torch.no_grad(), DisableAutocast():
                module = make_fx(functionalize(module))(*inputs)
        _equate(_accessed_shapes(module, elements))

    signature = sizes.settle(module.graph, signature)
    nodes = iter(module.graph.find_nodes(op="placeholder"))
    carry_nodes, x_nodes, closure_nodes, cotangent_nodes = (
        [next(nodes) for _ in group] for group in inputs
    )
    results: Any = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
    first_y, first_gradient = len(carries), len(carries) + len(ys)
    cotangent_nodes = spread(has_cotangent, cotangent_nodes)
    gradients = spread(
        [t.requires_grad for t in (*carries, *xs, *closure)], results[first_gradient:]
    )
    return Joint(
        module,
        signature,
        carry_nodes,
        x_nodes,
        closure_nodes,
        new_carries=results[:first_y],
        ys=results[first_y:first_gradient],
        new_carry_gradients=cotangent_nodes[:first_y],  # type: ignore[arg-type]
        y_gradients=cotangent_nodes[first_y:],  # type: ignore[arg-type]
        carry_gradients=gradients[:first_y],
        x_gradients=gradients[first_y : first_y + len(xs)],
        closure_gradients=gradients[first_y + len(xs) :],
        independences=independences,
        lineage=lineage,
        quotients=sizes.quotients(),
    )


_EDITS_X = (
    f"{CANNOT_ROLL}the step has a side effect: it changes its input in place; clone that first, or "
    "use compile=False"
)
EDITS_UNSEEN = (
    f"{CANNOT_ROLL}the step has a side effect: it reshapes in place a tensor that it is given, or "
    "changes one behind autograd's back, as through .data, in a hook or by instance norm; use "
    "no_grad in place of .data, or compile=False"
)
_REQUIRES_GRAD = (
    f"{CANNOT_ROLL}the step has a side effect: it calls requires_grad_ on a tensor of its closure; "
    "do that before the loop"
)
_LEAVES_GRAD_MODE = (
    f"{CANNOT_ROLL}the step has a side effect: it leaves the grad mode changed; use a with block"
)
_WRITES_WITH_GRAD = (
    f"{CANNOT_ROLL}under no_grad, the step writes a tensor that has a history to a TensorArray, "
    "which would lose that; detach it, or turn gradients on around the whole loop"
)
_HIDDEN_TENSOR = (
    f"{CANNOT_ROLL}a custom operator's derivative, or a function marked allow_in_graph, uses a "
    "tensor of its closure, which would keep its present value; pass it as an argument"
)
_LITERALS = (aten.lift_fresh_copy.default, aten.lift_fresh.default)
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


def _check(module: GraphModule, inputs: list[Tensor]) -> None:
    given = {tensor.untyped_storage() for tensor in inputs}
    for node in module.graph.nodes:
        # Not every edit moves a version counter: one through `.data` does not.
        examples: Any = map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
        if any(t.untyped_storage() in given for t in edited_tensors(node.target, *examples)):
            raise RuntimeError(EDITS_UNSEEN)
        if has_own_edits(node.target):
            raise RuntimeError(
                f"{CANNOT_ROLL}the operator {node.target} edits its arguments; make it return new "
                "tensors, or use compile=False"
            )
        # A literal such as torch.tensor(2) is lifted. Any other tensor has come from outside.
        if node.op == "get_attr" and any(user.target not in _LITERALS for user in node.users):
            raise RuntimeError(_HIDDEN_TENSOR)
        # These update their running statistics without saying so.
        if node.target in _BATCH_NORMS and node.args[3] is not None and node.args[5]:
            raise RuntimeError(EDITS_UNSEEN)
        if getattr(node.meta.get("val"), "layout", torch.strided) != torch.strided:
            raise RuntimeError(
                f"{CANNOT_ROLL}the step has a sparse tensor or gradient; use dense ones"
            )
        if isinstance(node.target, HigherOrderOperator):
            raise RuntimeError(
                f"{CANNOT_ROLL}the step uses {node.target.name()}, control flow of torch's own; "
                "use torch.cond or this package's loops, outside any autograd.Function"
            )


def is_random(node: Node) -> bool:
    """Whether it may draw random numbers. What another library's operator does is unknown."""
    return isinstance(node.target, OpOverload) and (
        draws_numbers(node.target, node.args, node.kwargs)
        or node.target.namespace not in OWN_NAMESPACES
    )


def must_run(node: Node) -> bool:
    """Whether it matters though nothing uses its result: a check, or a draw of random numbers."""
    if (
        not isinstance(node.target, OpOverload)
        or node.target is aten._assert_tensor_metadata.default
    ):
        return False
    return is_random(node) or not schema_of(node.target).returns
