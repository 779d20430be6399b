"""Dynamo counts it as no side effect to advance a generator or a `zip` that it has made itself."""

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


def reachable(output: OutputGraph, variables: list[VariableTracker]) -> list[VariableTracker]:
    """Those, and all that they hold, however indirectly."""
    assigned, seen, found = output.side_effects.store_attr_mutations, dict[int, object](), []

    def look(variable: VariableTracker) -> None:
        found.append(variable)
        VariableTracker.visit(look, list(assigned.get(variable, {}).values()), seen)

    VariableTracker.visit(look, variables, seen)
    return found


def reach_an_iterator(output: OutputGraph, variables: list[VariableTracker]) -> bool:
    return any(map(is_an_iterator, reachable(output, variables)))


def note_iterators(context: ComptimeContext) -> None:
    """For `comptime`: sets `reaches_an_iterator` if `step` does."""
    frame = dynamo_frame(context)
    if reach_an_iterator(frame.output, [dynamo_variable(context, "step")]):
        frame.symbolic_locals["reaches_an_iterator"] = VariableTracker.build(frame, True)
