"""Dynamo's graph of an exported step, as a function of flat tensors.

The markers `enter` and `leave` say which tensor of the graph is which. Their bodies only ever run
on fake tensors.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.traceback import preserve_node_meta

from ..._torch_private import cond_op, disable_proxy_modes_tracing, tag_activation_checkpoint
from .._capture.indexing import assign
from .._capture.unwinding import Unwinding
from .._capture.windows import is_only_a_bound
from .._carry import change_in
from . import operators
from .graphs import AtenGraph, example, shares_memory
from .operators import fresh
from .refusals import check_call, refuse


def _unknown(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A tracer remembers the value of `torch.tensor(0)`, and would use it at every step."""
    blank = torch.empty(shape, dtype=like.dtype, device=like.device)
    return blank.requires_grad_(like.requires_grad).clone()


@torch.compiler.allow_in_graph
def enter(starts: list[Tensor], xs: list[Tensor]) -> list[Tensor]:
    """One step's carries and inputs."""
    return [*(_unknown(t, t.shape) for t in starts), *(_unknown(x, x.shape[1:]) for x in xs)]


@torch.compiler.allow_in_graph
def leave(carries: list[Tensor], ys: list[Tensor], xs: list[Tensor], first: int) -> list[Tensor]:
    """The whole loop's carries and outputs."""
    stacked = [_unknown(y, (xs[0].shape[0], *y.shape)) for y in ys]
    return [*(_unknown(carry, carry.shape) for carry in carries), *stacked]


class _Replay(Unwinding):
    """Runs the graph with given tensors in place of `enter`, and returns what reaches `leave`."""

    def __init__(self, graph: GraphModule, entered: Sequence[Tensor] = ()) -> None:
        super().__init__(graph)
        self.entered = entered
        self.left: list[Tensor] | None = None

    def evaluate(self, node: Any) -> Any:
        if is_only_a_bound(node):
            return self.env[node.args[0]]
        check_call(node)
        if node.target is enter:
            return self.entered
        if node.target is leave:
            carries, ys, *_ = self.fetch_args_kwargs_from_env(node)[0]
            self.left = [*carries, *ys]
        if self.left is not None:
            return self.left
        with preserve_node_meta():  # The new nodes get the user's lines.
            return super().evaluate(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is tag_activation_checkpoint:
            return _Replay(args[0]).run(*args[1:])
        if target is cond_op:
            return _cond(*args)
        if target is operator.setitem:  # From torch 2.14 on, Dynamo hides these from the mode.
            return assign(*args)
        if target is torch.ops.aten.sym_size.int:  # Export fails on a constant with only this use.
            return args[0].shape[args[1]]
        return super().call_function(target, args, kwargs)


def _cond(predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any) -> Any:
    """The branches need the same care as the step."""
    first = AtenGraph(lambda *given: _Replay(if_true).run(*given), operands)
    operands = [*operands, *fresh(first.literals)]
    second = AtenGraph(lambda *given: _Replay(if_false).run(*given), operands)
    operands = (*operands, *fresh(second.literals))
    return cond_op(
        predicate, lambda *given: first.run(*given), lambda *given: second.run(*given), operands
    )


def _edited_positions(graph: AtenGraph, operands: list[Any], closure_start: int) -> list[int]:
    """The loop edits copies, which is right only if the step has no other way to see the edit."""
    edits = graph.edits()
    for position, call in edits.items():
        if position < closure_start:
            refuse("export cannot keep an edit in place of a carry or an input; edit a clone", call)
        others = [*operands[:position], *operands[position + 1 :]]
        is_returned = shares_memory(example(graph.inputs[position]), [*map(example, graph.outputs)])
        if is_returned or shares_memory(operands[position], others):
            refuse(
                "export cannot keep an edit in place of a tensor that the step also returns, or "
                "reads through another view; clone it, or take the view in the step",
                call,
            )
    return sorted(edits)


def _repeat(
    step: Any, starts: list[Tensor], xs: list[Tensor], closure: list[Any], first: int
) -> list[Tensor]:
    """The last carries and the stacked outputs of `step(*carries, *rows, *closure)`."""
    count, closure_start = len(starts), len(starts) + len(xs)
    with disable_proxy_modes_tracing():
        entered = enter(starts, xs)
    graph = AtenGraph(step, [*entered, *closure])
    for start, node in zip(starts, graph.outputs):
        if (change := change_in([start], [example(node)])) is not None:
            refuse(change, node)
    operands = [*starts, *xs, *closure, *graph.literals]
    edited = _edited_positions(graph, operands, closure_start)
    kept = [position for position in range(closure_start, len(operands)) if position not in edited]

    # The edited tensors go round as further carries.
    def pure_step(carries: Any, rows: Any, constants: Any) -> Any:
        buffers = fresh(carries[count:])
        at = dict(zip([*edited, *kept], [*buffers, *constants]))
        results = graph.run(*carries[:count], *rows, *[at[position] for position in sorted(at)])
        return fresh([*results[:count], *buffers]), fresh(results[count:])

    carries = [*starts, *[operands[position] for position in edited]]
    constants = [operands[position] for position in kept]
    ys = [example(node) for node in graph.outputs[count:]]
    if xs:
        is_differentiable = not edited and graph.has_gradients_in_a_scan()
        carries, ys = operators.scan(
            pure_step, carries, xs, constants, ys, first, is_differentiable
        )
    else:
        carries = operators.while_loop(pure_step, carries, constants)
    for position, last in zip(edited, carries[count:]):
        if graph.gain_history[position]:
            operands[position].copy_(last)
        else:
            operands[position].detach().copy_(last.detach())
    return [*carries[:count], *ys]


def _run(graph: GraphModule, *operands: Any) -> Any:
    given = dict(zip(graph.graph.find_nodes(op="placeholder"), operands))
    (entering,) = graph.graph.find_nodes(op="call_function", target=enter)
    starts, xs = ([given[node] for node in nodes] for nodes in entering.args)
    leaving = next(iter(graph.graph.find_nodes(op="call_function", target=leave)), None)
    if leaving is None:  # A first step that changes the carry's type.
        return _Replay(graph, [*starts, *(x[0] for x in xs)]).run(*operands)
    returned = [*leaving.args[0], *leaving.args[1]]
    closure = [node for node in given if set(node.users) - {entering, leaving} or node in returned]
    count = len(starts) + len(xs)

    def step(*values: Any) -> list[Tensor]:
        found = dict(zip(closure, values[count:]))
        return _Replay(graph, values[:count]).run(*[found.get(node) for node in given])

    results = _repeat(step, starts, xs, [given[node] for node in closure], leaving.args[3])
    outputs: Any = graph.graph.output_node().args[0]
    return tuple(results[node.args[1]] for node in outputs)


def as_torchs_loop(graph: GraphModule) -> Any:
    """What export runs in place of the graph."""
    return functools.partial(_run, graph)
