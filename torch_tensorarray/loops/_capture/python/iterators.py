"""Dynamo counts it as no side effect to advance a generator or a `zip` that it has made itself."""

from typing import Any

from ...._torch.dynamo import (
    ComptimeContext,
    IteratorVariable,
    LocalGeneratorObjectVariable,
    OutputGraph,
    VariableTracker,
    dynamo_frame,
    dynamo_variable,
)


def is_an_iterator(variable: VariableTracker) -> bool:
    return issubclass(type(variable), (IteratorVariable, LocalGeneratorObjectVariable))


def reach_an_iterator(output: OutputGraph, variables: list[VariableTracker]) -> bool:
    """Whether they hold one, however indirectly."""
    assigned, seen, found = output.side_effects.store_attr_mutations, dict[int, Any](), []

    def look(variable: VariableTracker) -> None:
        found.append(is_an_iterator(variable))
        VariableTracker.visit(look, list(assigned.get(variable, {}).values()), seen)

    VariableTracker.visit(look, variables, seen)
    return any(found)


def note_iterators(context: ComptimeContext) -> None:
    """For `comptime`: sets `reaches_an_iterator` if `step` does."""
    frame = dynamo_frame(context)
    if reach_an_iterator(frame.output, [dynamo_variable(context, "step")]):
        frame.symbolic_locals["reaches_an_iterator"] = VariableTracker.build(frame, True)
