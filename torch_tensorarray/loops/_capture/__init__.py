"""Traces a step once, with its closure lifted to inputs and guarded.

Dynamo traces `one_step`, which calls the step between two markers. The markers say which tensor is
which, and give that one step the results of the whole loop, so an outer trace can go on from it.
`Step` then cuts the step out from between them.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._torch_private import (
    compile_as_frame_again,
    dynamo_bypassing_wrapper,
    dynamo_settings,
    stance_for_tracing,
    tree_map,
    tree_map_only,
)
from .._errors import CANNOT_ROLL
from .markers import Loop, one_step
from .step import Step

__all__ = ["Loop", "example_outputs", "roll"]

Blocks = list[list[Tensor]]

_ROLLING_FAILED = CANNOT_ROLL + "{cause}\nA plain loop (compile=False) allows any Python."
_NO_STEPS_FAILED = (
    "scan: at length 0 the step is traced to learn the shapes of ys, but {cause}\n"
    "Handle empty inputs before the loop."
)


def _as_operator(graph: torch.fx.GraphModule) -> Any:
    """What runs in place of `one_step` in an outer graph."""
    if not isinstance(graph, torch.fx.GraphModule):
        raise RuntimeError(
            f"{CANNOT_ROLL}Dynamo is disabled here, as by export, a dispatch mode or set_stance"
        )
    return Step.of(graph).run_on_operands


def _traced(
    loop: Loop, clock: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> Any:
    return dynamo_bypassing_wrapper(_as_operator, one_step, loop, clock, carries, xs, blocks)


def _traced_eagerly(*arguments: Any) -> Any:
    return _traced(*arguments)  # Dynamo keeps its cache on this function's code.


class _EagerCapture:
    """Uses Dynamo outside torch.compile, for its cache and its guards alone.

    Dynamo sees blank tensors of one step, so that it guards on nothing that varies between calls of
    one loop: the length, strides, aliasing, or which inputs need gradients.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Some versions of Dynamo share their config between threads.
        self.found: Any = None
        self.compiled: Any = _traced_eagerly

    def _backend(self, graph: torch.fx.GraphModule, _: Any) -> Any:
        (node,) = graph.graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper)
        step = Step.of(getattr(graph, node.args[1].target))

        def note_operands(*operands: Any) -> list[None]:
            self.found = step, step.closure(operands)
            return [None] * len(step.result_order)

        node.target, node.args = note_operands, node.args[2:]
        graph.recompile()
        return graph.forward

    def __call__(
        self, loop: Loop, carries: list[Tensor], xs: list[Tensor], failure: str
    ) -> tuple[Step, list[Any], Any]:
        """The step, the present values of its closure, and what `one_step` says of its outputs."""
        blanks = (
            torch.empty(1, 0, device="cpu"),
            [torch.empty(c.shape, dtype=c.dtype, device=c.device) for c in carries],
            [torch.empty((1, *x.shape[1:]), dtype=x.dtype, device=x.device) for x in xs],
            [[torch.empty(1, 0) for _ in range(3)] for _ in loop.descriptions],
        )
        settings = {
            "specialize_float": True,  # A plan is made after the guards, too late to pin a float.
            "skip_nnmodule_hook_guards": False,
            # Shortcuts of torch 2.11, which miss that a new step has other values.
            "skip_guards_on_constant_func_defaults": False,
            "use_recursive_dict_tags_for_guards": False,
            "recompile_limit": 2**20,  # All loops share the cache of one function.
            "accumulated_recompile_limit": 2**20,
        }
        with self.lock, dynamo_settings(settings), stance_for_tracing():
            if self.compiled is _traced_eagerly:  # During an export, torch.compile leaves it so.
                self.compiled = torch.compile(
                    _traced_eagerly, backend=self._backend, fullgraph=True, dynamic=False
                )
            compile_as_frame_again(_traced_eagerly)
            try:
                _, outputs = self.compiled(loop, *blanks)
            except RuntimeError as error:
                raise RuntimeError(failure.format(cause=_explain(error))) from error
            (step, closure), self.found = self.found, None
        return step, closure, outputs


def _explain(error: Exception) -> str:
    text = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].strip()
    summary, _, source = text.partition("from user code:")
    if CANNOT_ROLL in summary:
        cause = summary.partition(CANNOT_ROLL)[2].splitlines()[0]
    elif "side effect" in summary.lower() or "mutat" in summary.lower():
        cause = (
            "the step has a side effect, which would happen once and not at every step; keep "
            "what changes, TensorArrays included, in the carry"
        )
    elif "data-dependent" in summary.lower() or "data dependent" in summary.lower():
        cause = "the step has a branch or a shape that depends on data; use torch.where"
    else:
        cause = f"the step could not be traced:\n{summary}"
    return f"{cause}\n{source}".strip()


_capture_eagerly = _EagerCapture()


def roll(
    loop: Loop, clock: Tensor, carries: list[Tensor], xs: list[Tensor], blocks: Blocks
) -> tuple[list[Tensor], Any, list[list[Tensor] | None]]:
    """Runs the loop. Returns the carries, the `ys`, and the blocks that the step used.

    `clock` is [length, 0] for a scan. For a loop that stops, it holds the most steps, or -1.
    """
    if is_dynamo_compiling():
        results, (y_positions, used) = _traced(loop, clock, carries, xs, blocks)
    else:
        step, closure, (y_positions, used) = _capture_eagerly(loop, carries, xs, _ROLLING_FAILED)
        results = step.run(clock, carries, xs, [t for block in blocks for t in block], closure)
    ys = tree_map(lambda at: None if at is None else results[at], y_positions)
    first = len(results) - 3 * len(blocks)
    new_blocks = [
        list(results[first + 3 * n :][:3]) if used[n] else None for n in range(len(blocks))
    ]
    return list(results[: len(carries)]), ys, new_blocks


def example_outputs(loop: Loop, carries: list[Tensor], xs: list[Tensor]) -> tuple[Any, list[Any]]:
    """Outside torch.compile: one step's `y`, in fake tensors, and the step's closure."""
    step, closure, (y_positions, _) = _capture_eagerly(loop, carries, xs, _NO_STEPS_FAILED)
    return tree_map_only(int, step.example_output, y_positions), closure
