"""Lets a step assign to objects outside it, if it leaves each as it found it.

That covers `self.total += x`, which assigns the tensor that it has edited, and a context manager
that sets a variable and resets it. Dynamo would refuse the first assignment.
"""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...._torch.dynamo import (
    InstructionTranslatorBase,
    ObservedException,
    Unsupported,
    VariableTracker,
)
from ...._torch.names import member


def _are_same(a: VariableTracker, b: VariableTracker) -> bool:
    """For Dynamo's stand-ins."""
    if a is b or (a := a.realize()) is (b := b.realize()):
        return True
    if a.is_tensor() and b.is_tensor():
        return a.proxy.node.meta["example_value"] is b.proxy.node.meta["example_value"]
    if not (a.is_python_constant() and b.is_python_constant()):
        return False
    a, b = a.as_python_constant(), b.as_python_constant()
    return a is b or (isinstance(a, (int, float, str)) and repr(a) == repr(b))


class _Assignments:
    """Stands between one step and Dynamo's record of side effects."""

    def __init__(self, frame: InstructionTranslatorBase) -> None:
        self.frame, self.output = frame, frame.output
        self.tracer, self.record = member(self.output, "current_tracer"), self.output.side_effects
        hooks = ("store_attr", "mutation", "track_mutable")
        self.outer = {name: getattr(self.record, name) for name in hooks}
        # For each place: a function that undoes its record if it is as it was, or else the refusal.
        self.places: dict[Any, tuple[Callable[[], bool], Exception]] = {}
        # Dynamo reports some changes of a container only afterwards, so each is copied beforehand.
        self.contents: dict[int, tuple[Any, Any]] = {}
        known = self.record.id_to_variable, self.record.store_attr_mutations, frame.symbolic_locals
        VariableTracker.visit(self._copy_contents, [list(table.values()) for table in known])
        vars(self.record).update({name: getattr(self, f"_{name}") for name in hooks})

    def _copy_contents(self, variable: VariableTracker) -> None:
        if isinstance(items := vars(variable).get("items"), (list, dict)):
            self.contents[id(variable)] = variable, items.copy()

    def _track_mutable(
        self, item: VariableTracker, variable: VariableTracker, *args: Any, **kwargs: Any
    ) -> Any:
        self._copy_contents(variable)
        return self.outer["track_mutable"](item, variable, *args, **kwargs)

    def _pass_on(
        self,
        method: str,
        place: Hashable,
        watch: Callable[[], Callable[[], bool]],
        item: VariableTracker,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self.output.current_tracer is not self.tracer:
            return self.outer[method](item, *args, **kwargs)
        try:
            self.record.check_allowed_side_effect(item)
        except Unsupported as refusal:
            if place not in self.places:
                try:
                    self.places[place] = watch(), refusal
                # It has no value yet, or is of a kind that we cannot compare.
                except (KeyError, ObservedException, Unsupported):
                    raise refusal from None
        self.record.check_allowed_side_effect = lambda item: True
        try:
            getattr(type(self.record), method)(self.record, item, *args, **kwargs)
        finally:
            del self.record.check_allowed_side_effect

    def _attribute(self, item: VariableTracker, name: str) -> VariableTracker:
        if name == "cell_contents":
            return self.output.side_effects.load_cell(item)
        function, key = (VariableTracker.build(self.frame, value) for value in (getattr, name))
        return function.call_function(self.output.current_tx, [item, key], {})

    def _store_attr(self, item: VariableTracker, name: str, *args: Any, **kwargs: Any) -> None:
        def watch() -> Callable[[], bool]:
            before = self._attribute(item, name)
            was_assigned = self.record.has_pending_mutation_of_attr(item, name)

            def undo() -> bool:
                assigned = self.output.side_effects.store_attr_mutations[item]
                after = assigned.pop(name)
                assigned.update({name: before} if was_assigned else {})
                if not assigned:
                    del self.output.side_effects.store_attr_mutations[item]
                return _are_same(before, after)

            return undo

        self._pass_on("store_attr", (id(item), name), watch, item, name, *args, **kwargs)

    def _mutation(self, container: VariableTracker) -> None:
        def watch() -> Callable[[], bool]:
            before, marks = self.contents[id(container)][1], copy.copy(container.mutation_type)

            def undo() -> bool:
                after, container.items, container.mutation_type = container.items, before, marks
                if isinstance(before, dict):
                    is_same = list(before) == list(after)
                    return is_same and all(map(_are_same, before.values(), after.values()))
                return len(before) == len(after) and all(map(_are_same, before, after))

            return undo

        self._pass_on("mutation", id(container), watch, container)


@contextlib.contextmanager
def undone_assignments(frame: InstructionTranslatorBase) -> Iterator[None]:
    """Raises Dynamo's refusal of the first assignment that the block has not undone."""
    assignments = _Assignments(frame)
    try:
        yield
    finally:
        vars(assignments.record).update(assignments.outer)
    for undo, refusal in assignments.places.values():
        if not undo():
            raise refusal
