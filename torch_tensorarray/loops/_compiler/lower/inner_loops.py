"""What the operator of an inner loop takes and gives."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from ...._torch.dispatch import OpOverload
from ..ir.steps import BackwardStep, LoweredLoop
from ..registry import find_plan

_OPERATORS = ("loop", "random_loop", "loop_backward")


def is_inner_loop(op: OpOverload) -> bool:
    is_ours = isinstance(op, OpOverload) and op.namespace == "_tensorarray_internal"
    return is_ours and op.name().endswith(_OPERATORS)


class Pass(NamedTuple):
    loop: LoweredLoop
    backward: BackwardStep | None
    operands: list[Any]

    @staticmethod
    def of(args: Any) -> "Pass":
        """From the operator's arguments."""
        key, inputs, *rest = args
        plan = find_plan(key)
        if len(rest) != 2:
            return Pass(plan.loop, None, list(inputs))
        residuals, gradients = rest
        return Pass(plan.loop, plan.backward_step(gradients), [*inputs, *residuals, *gradients])

    def updated(self) -> dict[int, Any]:
        """The carries that it changes only in parts: each one's operand, by its result's place."""
        step = self.backward or self.loop.forward
        first = (
            len(self.loop.input_types) + len(self.loop.outputs.residuals) if self.backward else 1
        )
        pairs = [(c, operand) for c, operand in zip(step.carries, self.operands[first:]) if c]
        return {
            position: operand
            for position, (carry, operand) in enumerate(pairs)
            if operand is not None and carry.is_mostly_kept(step.tasks)
        }


def updated_operand(node: Node) -> Node | None:
    """If the node is such a carry after an inner loop: that carry before it."""
    args: Any = node.args
    if node.target is not operator.getitem or not is_inner_loop(args[0].target):
        return None
    return Pass.of(args[0].args).updated().get(args[1])
