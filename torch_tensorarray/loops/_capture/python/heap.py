"""Dynamo's record of assignments to attributes, cells and containers, as states to go back to."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...._torch.dynamo import Frame, OutputGraph, Unsupported, VariableTracker, call_traced
from ...._torch.names import member
from ..errors.refusals import refuse_at
from .iterators import is_an_iterator, reachable

CELL = "cell_contents"  # To Dynamo, a variable that functions share is this attribute of a cell.
Contents = list[VariableTracker] | dict[Any, VariableTracker]
# These keep a weight that they have computed, which is the same at every step.
_CACHING = [
    str(Path(torch.nn.utils.__file__).with_name(f"{name}.py"))
    for name in ("parametrize", "prune", "weight_norm")
]
_PACKAGE = __name__.partition(".")[0]


def are_same(a: VariableTracker | None, b: VariableTracker | None) -> bool:
    """For Dynamo's stand-ins. None stands for no value."""
    if a is None or b is None:
        return a is b
    if a is b or (a := a.realize()) is (b := b.realize()):
        return True
    if type(a).__name__ == type(b).__name__ == "NullVariable":  # Python puts it under a function.
        return True
    if a.is_tensor() and b.is_tensor():
        return a.proxy.node.meta["example_value"] is b.proxy.node.meta["example_value"]
    if not (a.is_python_constant() and b.is_python_constant()):
        return False
    a, b = a.as_python_constant(), b.as_python_constant()
    return a is b or (isinstance(a, (int, float, str)) and repr(a) == repr(b))


def is_from_outside(variable: VariableTracker) -> bool:
    """Whether the object is older than the trace."""
    return type(variable.mutation_type).__name__.endswith("Existing")


def _is_bookkeeping(variable: VariableTracker) -> bool:
    """Such as an array's backend. It describes the graph, which never goes back."""
    kind = type(vars(variable).get("value"))
    return kind.__module__.startswith(_PACKAGE) and not hasattr(kind, "holds_users_state")


def _contents(variable: VariableTracker) -> Contents | None:
    items = vars(variable).get("items")
    is_container = isinstance(items, (list, dict)) and not is_an_iterator(variable)
    return items if is_container and variable.mutation_type is not None else None


class _Saved(NamedTuple):
    container: VariableTracker
    items: Contents
    marks: object  # Whether Dynamo takes it to be modified.


def _saved(container: VariableTracker) -> _Saved:
    return _Saved(container, container.items.copy(), copy.copy(container.mutation_type))


class Snapshot(NamedTuple):
    """Of all that the frames could reach. Objects go by their `id`."""

    objects: dict[int, VariableTracker]
    attributes: dict[int, dict[str, VariableTracker]]
    containers: dict[int, _Saved]

    def knows(self, variable: VariableTracker) -> bool:
        """Dynamo may come upon an older object at any time."""
        return id(variable) in self.objects or is_from_outside(variable)


class Change(NamedTuple):
    owner: VariableTracker
    attribute: str | None
    # For an item of a container. It is None too if the container has gained or lost items.
    key: VariableTracker | int | None = None


class Heap:
    """Lets one step assign to objects outside it, which Dynamo would refuse."""

    def __init__(self, frame: Frame) -> None:
        self.output = frame.output
        self.tracer, self.record = member(self.output, "current_tracer"), self.output.side_effects
        hooks = ("store_attr", "mutation", "track_mutable")
        self.outer = {name: getattr(self.record, name) for name in hooks}
        # Dynamo reports some changes of a container only afterwards, so each is copied beforehand.
        self.first: dict[int, _Saved] = {}
        self.refusals: dict[tuple[int, str | None], Exception] = {}  # By owner and attribute.
        self.not_caches: set[tuple[int, str | None]] = set()

    @staticmethod
    def of(output: OutputGraph) -> "Heap":
        """That of the innermost step."""
        return output.tensorarray_heaps[-1]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        heaps = vars(self.output).setdefault("tensorarray_heaps", [])
        heaps.append(self)
        vars(self.record).update({name: getattr(self, f"_{name}") for name in self.outer})
        try:
            yield
        finally:
            vars(self.record).update(self.outer)
            heaps.pop()

    def _track_mutable(
        self, item: object, variable: VariableTracker, *args: object, **kw: object
    ) -> VariableTracker:
        result = self.outer["track_mutable"](item, variable, *args, **kw)
        if _contents(variable) is not None:
            self.first[id(variable)] = _saved(variable)
        return result

    def _allow(
        self, method: str, name: str | None, item: VariableTracker, *args: object, **kwargs: object
    ) -> None:
        if id(item) in vars(self.output).get("tensorarray_elements", ()):
            cause = f"it changes a {item.python_type_name()} that is an element of a list"
            refuse_at(self.output.current_tx, f"{cause}; add it once it is complete")
        if self.output.current_tracer is not self.tracer:
            return self.outer[method](item, *args, **kwargs)
        try:
            self.record.check_allowed_side_effect(item)
        except Unsupported as refusal:
            if _is_bookkeeping(item) or (name is None and id(item) not in self.first):
                raise
            vars(self.output).setdefault("tensorarray_assigned", {})[id(item)] = item
            self.refusals.setdefault((id(item), name), refusal)
            if not any(frame.filename in _CACHING for frame in refusal.real_stack[-3:]):
                self.not_caches.add((id(item), name))
        # The second is a check of Dynamo's own that each constant is put back.
        checks = {"check_allowed_side_effect": True, "snapshot_attr_mutation": False}
        vars(self.record).update(
            {check: lambda *_, says=says: says for check, says in checks.items()}
        )
        try:
            getattr(type(self.record), method)(self.record, item, *args, **kwargs)
        finally:
            for check in checks:
                delattr(self.record, check)

    def _store_attr(
        self, item: VariableTracker, name: str, *args: object, **kwargs: object
    ) -> None:
        self._allow("store_attr", name, item, name, *args, **kwargs)

    def _mutation(self, container: VariableTracker) -> None:
        self._allow("mutation", None, container)

    def forbid_changes(self, element: VariableTracker) -> list[VariableTracker]:
        """To the containers in a list's element, of which the loop has a copy. Returns those."""
        found = [
            variable
            for variable in reachable(self.output, [element])
            if variable.mutation_type is not None and not variable.is_tensor()
            if not issubclass(variable.python_type(), (tuple, type))
        ]
        vars(self.output).setdefault("tensorarray_elements", {}).update({id(v): v for v in found})
        return found

    def snapshot(self) -> Snapshot:
        found, assigned = Snapshot({}, {}, {}), self.record.store_attr_mutations
        roots, frame = [list(self.record.id_to_variable.values())], self.output.current_tx
        while frame is not None:
            roots += [frame.stack[:], list(frame.symbolic_locals.values())]
            frame = frame.parent
        roots.append([owner for owner in assigned if is_from_outside(owner)])

        def look(variable: VariableTracker) -> None:
            if _is_bookkeeping(variable) or id(variable) in found.objects:
                return
            found.objects[id(variable)] = variable
            if _contents(variable) is not None:
                found.containers[id(variable)] = saved = _saved(variable)
                self.first.setdefault(id(variable), saved)
            if variable in assigned:
                found.attributes[id(variable)] = dict(assigned[variable])
                roots.append(list(assigned[variable].values()))

        seen: dict[int, Any] = {}
        while roots:
            VariableTracker.visit(look, roots.pop(), seen)
        return found

    def restore(self, state: Snapshot, only: set[int] | None = None) -> None:
        """Objects that are newer than that state stay as they are."""
        assigned = self.record.store_attr_mutations
        for owner in (*assigned, *map(state.objects.__getitem__, state.attributes)):
            if (
                state.knows(owner)
                and not _is_bookkeeping(owner)
                and (not only or id(owner) in only)
            ):
                assigned.pop(owner, None)
                if id(owner) in state.attributes:
                    assigned[owner] = dict(state.attributes[id(owner)])
        for key, first in self.first.items():
            if state.knows(first.container) and (not only or key in only):
                container, items, marks = state.containers.get(key, first)
                container.items, container.mutation_type = items.copy(), copy.copy(marks)

    def attribute_in(
        self, state: Snapshot, owner: VariableTracker, name: str
    ) -> VariableTracker | None:
        if name in state.attributes.get(id(owner), ()):
            return state.attributes[id(owner)][name]
        if name == CELL:
            return owner.pre_existing_contents
        assigned, frame = self.record.store_attr_mutations, self.output.current_tx
        present = assigned.pop(owner, None)
        try:
            if not call_traced(frame, hasattr, owner, name).as_python_constant():
                return None
            return call_traced(frame, getattr, owner, name)
        finally:
            assigned.update({owner: present} if present else {})

    def contents_in(self, state: Snapshot, container: VariableTracker) -> Contents:
        return state.containers.get(id(container), self.first[id(container)]).items

    def changes(self, old: Snapshot, new: Snapshot) -> Iterator[Change]:
        """Of the objects that both states have."""
        for key, owner in (old.objects | new.objects).items():
            if not (old.knows(owner) and new.knows(owner)):
                continue
            for name in {**old.attributes.get(key, {}), **new.attributes.get(key, {})}:
                if not are_same(*(self.attribute_in(state, owner, name) for state in (old, new))):
                    yield Change(owner, name)
            if key in self.first:
                before, after = (self.contents_in(state, owner) for state in (old, new))
                yield from (Change(owner, None, at) for at in _changed_keys(before, after))


def _changed_keys(before: Contents, after: Contents) -> list[Hashable]:
    if isinstance(before, dict):
        keys, has_same_keys = list(before), list(before) == list(after)
    else:
        keys, has_same_keys = list(range(len(before))), len(before) == len(after)
    return [k for k in keys if not are_same(before[k], after[k])] if has_same_keys else [None]
