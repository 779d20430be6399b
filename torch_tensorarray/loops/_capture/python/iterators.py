"""Dynamo counts it as no side effect to advance a generator or a `zip` that it has made itself."""

from typing import Any

from ...._torch.dynamo import (
    ComptimeContext,
    IteratorVariable,
    LocalGeneratorObjectVariable,
    VariableTracker,
    dynamo_frame,
    dynamo_variable,
)


def note_iterators(context: ComptimeContext) -> None:
    """For `comptime`: sets `reaches_an_iterator` if `step` holds one, however indirectly."""
    frame, seen = dynamo_frame(context), dict[int, Any]()
    assigned = frame.output.side_effects.store_attr_mutations

    def look(variable: VariableTracker) -> None:
        if isinstance(variable, (IteratorVariable, LocalGeneratorObjectVariable)):
            frame.symbolic_locals["reaches_an_iterator"] = VariableTracker.build(frame, True)
        VariableTracker.visit(look, list(assigned.get(variable, {}).values()), seen)

    VariableTracker.visit(look, dynamo_variable(context, "step"), seen)
