"""Removes the guards on what no program changes. They would be most of a small step's."""

import types
from collections.abc import Mapping
from typing import Any

from ...._torch.dynamo import OutputGraph, Source, get_closure_vars
from ...._torch.pytree import tree_flatten

OWN_PACKAGE = __name__.partition(".")[0]
_PYTREE = tree_flatten.__module__  # Its code counts as ours, but not its registry of nodes.
_OWN_MODULES = f"__import_{OWN_PACKAGE}_dot_", "__import_" + _PYTREE.replace(".", "_dot_")
_CONSTANTS = "L['control']", "__import__('torch')"
# These ask only about the one object that they are given.
_SIMPLE_GUARDS = "DICT_CONTAINS", "LENGTH_CHECK", "NO_HASATTR", "_MATCH"


def is_our_own(value: object) -> bool:
    """Given that one of our modules, classes or functions holds it."""
    if isinstance(value, (types.ModuleType, types.FunctionType, type)):
        home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        return home.partition(".")[0] == OWN_PACKAGE or home == _PYTREE
    return type(value) in (types.CodeType, tuple, dict, str, int, bool, types.NoneType)


def _is_the_registry(source: Source) -> bool:
    return getattr(source, "member", None) == "SUPPORTED_NODES"


def drop_guards_on_our_code(output: OutputGraph, own_globals: Mapping[str, object]) -> None:
    """`own_globals` are those of the traced frame.

    Dynamo may have met an object of the user's or of torch's through one of our modules first. So a
    guard goes only if all that it passes through is ours.
    """

    def is_ours(source: Source) -> bool:
        scope = {**get_closure_vars(), "G": output.global_scope}
        try:
            return is_held_by_us(source) and is_our_own(eval(source.name, scope))
        except AttributeError:  # Torch 2.11 keeps a source for an attribute that it found missing.
            return True

    def is_held_by_us(source: Source) -> bool:
        if hasattr(source, "base"):
            return not _is_the_registry(source) and is_ours(source.base)
        name = getattr(source, "global_name", "")
        return name in own_globals or name.startswith(_OWN_MODULES)

    for guard in list(output.guards):
        source = guard.originating_source
        twin = getattr(guard.create_fn, "keywords", {}).get("source_b")
        # Only AOTAutograd depends on the hooks for saved tensors, and it never sees this trace.
        is_for_hooks = getattr(guard.create_fn, "__name__", "") == "AUTOGRAD_SAVED_TENSORS_HOOKS"
        if twin:  # It says that two names have one object.
            is_needless = all(is_held_by_us(s) or _is_the_registry(s) for s in (source, twin))
        else:
            is_needless = is_for_hooks or source.name in _CONSTANTS or is_ours(source)
        if is_needless:
            output.guards.inner.remove(guard)


def without_guards_on(parameter: str, root: Any) -> Any:
    """A copy of Dynamo's tree of guards, for calls in which that argument is known to pass."""

    def is_simple(node: Any) -> bool:
        kinds = [type(guard).__name__ for guard in node.get_leaf_guards()]
        if not all(kind.endswith(_SIMPLE_GUARDS) for kind in kinds):
            return False
        return all(map(is_simple, node.get_child_managers()))

    return root.clone_manager(
        lambda node: not (node.get_source().startswith(f"L['{parameter}']") and is_simple(node))
    )
