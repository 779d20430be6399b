"""Dynamo counts it as no side effect to advance a generator or a `zip` that it has made itself."""

from ...._torch.dynamo import (
    Frame,
    IteratorVariable,
    LocalGeneratorObjectVariable,
    OutputGraph,
    VariableTracker,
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


def reach_an_iterator(frame: Frame, *variables: VariableTracker) -> bool:
    return any(map(is_an_iterator, reachable(frame.output, list(variables))))
