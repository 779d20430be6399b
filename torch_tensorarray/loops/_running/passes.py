"""A loop's forward and backward pass, on real tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import DisableAutocast
from .._errors import reporting_too_large
from .._planning import Plan
from .._planning.assembly import Pass
from .._planning.plan import Forward
from . import chunks, cuda_graphs
from .chunks import Given, dense, dense_copy, to_fill

_NO_LIMIT = 2**62


class Inputs(NamedTuple):
    clock: Any
    carries: Sequence[Any]
    xs: Sequence[Any]
    captured: Sequence[Any]
    blocks: Sequence[Any]

    def flat(self) -> list[Any]:
        return [self.clock, *self.carries, *self.xs, *self.captured, *self.blocks]

    @staticmethod
    def of(plan: Plan, flat: Sequence[Any]) -> "Inputs":
        signature = plan.signature
        counts = [1, len(signature.carries), len(signature.xs), len(signature.captured)]
        clock, *groups = split(flat, counts)
        return Inputs(clock[0], *groups)


class Outputs(NamedTuple):
    carries: Sequence[Any]
    ys: Sequence[Any]
    blocks: Sequence[Any]
    kept: Sequence[Any]  # For backward.

    def flat(self) -> list[Any]:
        return [*self.carries, *self.ys, *self.blocks, *self.kept]

    @staticmethod
    def of(plan: Plan, flat: Sequence[Any]) -> "Outputs":
        signature = plan.signature
        return Outputs(
            *split(flat, [len(signature.carries), len(plan.y_types), 3 * len(signature.elements)])
        )


def split(items: Sequence[Any], counts: list[int]) -> list[Sequence[Any]]:
    """Groups of those lengths, and then the rest."""
    groups = []
    for count in counts:
        groups.append(items[:count])
        items = items[count:]
    return [*groups, items]


def _run(
    program: Pass, given: Given, carries: Sequence[Tensor], steps: int
) -> tuple[list[Tensor], int]:
    if steps == 0:
        return [dense_copy(carry) for carry in carries], 0
    if cuda_graphs.suits(program, steps):
        return cuda_graphs.run(program, given, carries, steps)
    return chunks.run(program, given, carries, steps)


def starting_blocks(plan: Plan, blocks: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the arrays' blocks, with the elements' type and a state for each row."""
    copies = []
    for n, element in enumerate(plan.signature.elements):
        values, cells, lengths = blocks[3 * n : 3 * n + 3]
        size, columns = cells.shape[0], element.shape[0] if element.shape else 1
        new_values = element.empty(size)
        # Another type means that nothing is written yet.
        is_current = values.dtype == element.dtype and values.shape[1:] == element.shape
        copies += [
            new_values.copy_(values) if is_current else new_values.zero_(),
            new_values.new_empty((size, columns), dtype=torch.int32).copy_(cells),
            new_values.new_empty((columns,), dtype=torch.int64).copy_(lengths),
        ]
    return copies


def allocate_outputs(forward: Forward, steps: int) -> tuple[list[Tensor], list[Tensor]]:
    """Room for the `ys`, and for what backward needs."""
    with reporting_too_large(steps):
        return [b.empty(steps) for b in forward.ys], [b.empty(steps) for b in forward.saved]


def _run_forward(plan: Plan, forward: Forward, inputs: Inputs, steps: int) -> tuple[Outputs, int]:
    ys, saved = ([to_fill(t) for t in group] for group in allocate_outputs(forward, steps))
    blocks = starting_blocks(plan, inputs.blocks)
    buffers = [*forward.xs, *forward.captured, *forward.blocks, *forward.ys, *forward.saved]
    given = dict(zip(buffers, [*inputs.xs, *map(dense, inputs.captured), *blocks, *ys, *saved]))
    carries, taken = _run(forward.program, given, inputs.carries, steps)
    return Outputs(carries, ys, blocks, saved), taken


def _random_devices(plan: Plan) -> list[torch.device]:
    buffers = plan.without_saving.program.buffers if plan.is_random else []
    return sorted({buffer.type.device for buffer in buffers}, key=str)


def _generator(device: torch.device) -> torch.Generator:
    return (
        torch.default_generator
        if device.type == "cpu"
        else torch.cuda.default_generators[device.index]
    )


def random_states(plan: Plan) -> list[Tensor]:
    return [_generator(device).get_state() for device in _random_devices(plan)]


def results_to_compare(plan: Plan, outputs: Outputs) -> list[Tensor]:
    """What shows whether a second run of a loop that stops drew the numbers of the first."""
    return [*outputs.carries, *outputs.blocks[::3]] if plan.is_random else []


def forward(plan: Plan, inputs: Inputs) -> Outputs:
    if not plan.signature.stops:
        return _run_forward(
            plan, plan.saving or plan.without_saving, inputs, inputs.clock.shape[0]
        )[0]
    # How much a loop that stops would save is not known beforehand, and no outer graph can hold a
    # tensor of such a length. So it saves nothing, and backward runs it again.
    limit = int(inputs.clock) if inputs.clock >= 0 else _NO_LIMIT
    states = random_states(plan)
    outputs, taken = _run_forward(
        plan, plan.without_saving, inputs, limit if inputs.carries[0] else 0
    )
    results = [dense_copy(result) for result in results_to_compare(plan, outputs)]
    return outputs._replace(kept=[torch.tensor(taken, device="cpu"), *states, *results])


def _saved_by_rerun(
    plan: Plan, inputs: Inputs, kept: Sequence[Tensor]
) -> tuple[Sequence[Tensor], int]:
    assert plan.saving is not None
    generators = [_generator(device) for device in _random_devices(plan)]
    (count,), states, results = split(kept, [1, len(generators)])
    present_states = random_states(plan)
    try:
        for generator, state in zip(generators, states):
            generator.set_state(state.clone())
        outputs, taken = _run_forward(plan, plan.saving, inputs, int(count))
    finally:
        for generator, state in zip(generators, present_states):
            generator.set_state(state)
    pairs = zip(results_to_compare(plan, outputs), results)
    if taken != count or not all(
        torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs
    ):
        raise RuntimeError(
            "while_loop: backward ran the loop again and got another result, as when another "
            "thread draws random numbers at the same time; use compile=False"
        )
    return outputs.kept, taken


def backward(plan: Plan, inputs: Inputs, kept: Sequence[Tensor], gradients: Outputs) -> Inputs:
    """The gradients of the inputs, with None for those that have none."""
    assert plan.saving is not None
    signature, backward = plan.signature, plan.backward(gradients.flat())
    saved, steps = (
        _saved_by_rerun(plan, inputs, kept) if signature.stops else (kept, inputs.clock.shape[0])
    )
    captured = [dense(tensor) for tensor in inputs.captured]
    given = dict(zip([*plan.saving.saved, *backward.captured], [*map(dense, saved), *captured]))
    for buffer, tensor in zip([*backward.xs, *backward.y_gradients], [*inputs.xs, *gradients.ys]):
        if buffer is not None:
            given[buffer] = tensor
    for buffer in backward.x_gradients:
        if buffer is not None:
            given[buffer] = to_fill(buffer.empty(steps))
    for buffer in backward.sums:
        given[buffer] = buffer.empty(steps).zero_()
    for n, (buffer, element) in enumerate(zip(backward.gradient_blocks, signature.elements)):
        if buffer is not None:
            block, gradient = (
                element.empty(inputs.blocks[3 * n + 1].shape[0]),
                gradients.blocks[3 * n],
            )
            given[buffer] = block.zero_() if gradient is None else block.copy_(gradient)

    carries = [
        signature.carries[n].empty().zero_()
        if gradients.carries[n] is None
        else gradients.carries[n]
        for n in backward.carried
    ]
    carry_gradients = dict(zip(backward.carried, _run(backward.program, given, carries, steps)[0]))
    if steps == 0:  # Zero times an infinite factor of `finish` would be NaN.
        captured_gradients = [torch.zeros_like(tensor) for tensor in captured]
    else:
        with DisableAutocast():
            captured_gradients = backward.finish(*[given[b] for b in backward.sums], *captured)
    return Inputs(
        None,
        [carry_gradients.get(n) for n in range(len(signature.carries))],
        [given.get(buffer) for buffer in backward.x_gradients],  # type: ignore[arg-type]
        [None if gradient is None else dense_copy(gradient) for gradient in captured_gradients],
        [t for buffer in backward.gradient_blocks for t in (given.get(buffer), None, None)],  # type: ignore[arg-type]
    )
