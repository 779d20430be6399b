"""Guards on what a trace depends on, and Dynamo takes for granted.

Dynamo assumes that classes, methods, operators and hooks stay as they are, and that equal numbers
act alike. A stale trace would give a wrong answer, so each object that it has read gets the checks
here as well.
"""

import builtins
import functools
import inspect
import math
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...._native import binding
from ...._torch.dispatch import OpOverload, OpOverloadPacket, dispatch_dump, maybe_get_opdef
from ...._torch.dynamo import (
    TRACING_MODULES,
    Frame,
    Guard,
    GuardBuilder,
    OutputGraph,
    Source,
    get_closure_vars,
    install_guard,
    is_callable_allowed,
)
from ...._torch.names import member
from .needless_guards import OWN_PACKAGE, is_our_own

Check = Callable[[Any], bool]  # Takes the object's successor in a later call.

# Dynamo puts these into the graph as they are, or runs them as it traces.
_KNOWN_BY_IDENTITY = (
    type,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    np.ufunc,
)
_HOOKS = ["forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"]
# Torch's tracers patch the first while they run. Only we and pytree look at the others.
_UNWATCHED = nn.Module, torch.SymInt, torch.SymFloat, Any
_MOST_ITEMS = 64
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def _methods(namespace: Mapping[str, object]) -> dict[str, Any]:
    """With properties and the like. Dynamo guards plain data itself."""
    return {
        name: value
        for name, value in list(namespace.items())
        if callable(value) or hasattr(type(value), "__get__")
    }


def _names(namespace: Mapping[str, object]) -> set[str]:
    """Those that may hide another. Python and torch leave notes under two underscores."""
    return {name for name in list(namespace) if not name.startswith("__")} | {*_methods(namespace)}


def _keeps_its_methods(owner: type, inherited: set[str]) -> Check:
    """And its data with those names."""
    namespace = vars(owner)
    methods, names, size = _methods(namespace), _names(namespace), len(namespace)
    methods |= {name: namespace[name] for name in inherited & namespace.keys()}
    # Reloading a module may give a function new code in place.
    unwrapped = (getattr(m, "fget", getattr(m, "__func__", m)) for m in methods.values())
    functions = [f for f in unwrapped if isinstance(f, types.FunctionType) and owner is not Tensor]
    codes = [(function, function.__code__) for function in functions]
    checked_version, bases = -1, owner.__bases__

    def check(_: object) -> bool:
        nonlocal checked_version
        if (version := binding.class_version(owner)) != checked_version:
            if not all(map(operator.is_, map(namespace.get, methods), methods.values())):
                return False
            if owner.__bases__ != bases or (len(namespace) != size and _names(namespace) != names):
                return False
            checked_version = version or -1
        for function, code in codes:
            if function.__code__ is not code:
                return False
        return True

    return check


def _changeable_classes(kind: type) -> list[type]:
    return [
        base
        for base in kind.__mro__
        if not base.__flags__ & _IMMUTABLE_TYPE
        and base not in _UNWATCHED
        and not f"{base.__module__}.".startswith((f"{OWN_PACKAGE}.", *TRACING_MODULES))
    ]


def _is_class_method(value: object) -> bool:
    """Such as `apply`, for which Dynamo does not tell an autograd.Function from its subclass."""
    return isinstance(value, types.MethodType) and isinstance(value.__self__, type)


def _method_owners(value: Any) -> list[type]:
    """The classes in which the step may have looked up a method of `value`."""
    if isinstance(value, Tensor):
        return [Tensor]
    value = value.__self__ if _is_class_method(value) else value
    return _changeable_classes(value if isinstance(value, type) else type(value))


def _number_kinds(value: object) -> object:
    """Tells apart what `==` does not: 0.0 and -0.0, or 1 and 1.0 in a tuple."""
    if isinstance(value, complex):
        return _number_kinds(value.real), _number_kinds(value.imag)
    if isinstance(value, float):
        return float, value == 0 and math.copysign(1, value) < 0
    if isinstance(value, (tuple, list)):
        return [_number_kinds(item) for item in value]
    return type(value)


def _holds_only_numbers(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(map(_holds_only_numbers, value))
    return isinstance(value, (int, float, complex))


def _hook_ids(owner: object, prefix: str) -> list[tuple[int, ...]]:
    return [tuple(member(owner, prefix + name)) for name in _HOOKS]


def _hook_counts(module: nn.Module) -> list[int]:
    """Dynamo guards the hooks that a module has, but not that it has none."""
    return [len(ids) for ids in _hook_ids(module, "_")]


def _global_hook_ids(_: object) -> list[tuple[int, ...]]:
    return _hook_ids(torch.nn.modules.module, "_global_")


class _Is(NamedTuple):
    value: object


def _same(describe: Callable[[Any], Any], value: object) -> Check:
    description = describe(value)
    return lambda successor: describe(successor) == description


def _builtin_identity(function: Any) -> object:
    """A built-in method is a new object at each access."""
    owner = function.__self__
    return function.__name__, owner if isinstance(owner, (type, types.ModuleType)) else type(owner)


def _plain_data(value: object, depth: int = 3) -> object:
    """The numbers and strings in `value`, and in the small containers and objects that it holds."""
    if isinstance(value, (int, float, complex, str)):
        return repr(value)
    if not callable(value) and not isinstance(value, (Tensor, types.ModuleType)):
        value = getattr(value, "__dict__", value)
    items = list(value.values()) if isinstance(value, dict) else value
    if depth and isinstance(items, (list, tuple)) and len(items) <= _MOST_ITEMS:
        return [_plain_data(item, depth - 1) for item in items]
    return None


def _class_data(owner: type) -> list[object]:
    methods = _methods(vars(owner))
    names = [name for name in vars(owner) if name not in methods and not name.startswith("_")]
    return [_plain_data(vars(owner)[name]) for name in names]


def _keeps_its_data(owner: type) -> Check:
    """For a namedtuple's class, whose data torch 2.11 takes for constants."""
    data = _class_data(owner)
    return lambda _: _class_data(owner) == data


def _data_read_by(function: Callable[..., object]) -> object:
    """For a function that the planner traces, but whose inside Dynamo does not see."""
    if not isinstance(function, types.FunctionType) or _is_library_code(function):
        return None
    variables = inspect.getclosurevars(function)
    return [
        _plain_data(value) for value in (*variables.nonlocals.values(), *variables.globals.values())
    ]


def _is_library_code(function: types.FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in (OWN_PACKAGE, "torch")


def _operator_definition(op: OpOverload | OpOverloadPacket) -> object:
    """Its kernels as the dispatcher lists them, and its formulas if `custom_op` has made it."""
    packet = getattr(op, "overloadpacket", op)
    name = member(packet, "_qualified_op_name")
    if name.startswith("aten::"):
        return None
    definition = maybe_get_opdef(name)
    formulas = [] if definition is None else _methods(vars(definition)).values()
    return dispatch_dump(name), [(formula, _data_read_by(formula)) for formula in formulas]


def _keeps_its_code_and_scope(function: types.FunctionType) -> Check:
    """A global that is defined later hides the builtin of that name."""
    code, scope = function.__code__, id(function.__globals__)
    names = (vars(builtins).keys() & code.co_names) - function.__globals__.keys()

    def check(successor: types.FunctionType) -> bool:
        is_alike = successor.__code__ is code and id(successor.__globals__) == scope
        return is_alike and not (names and successor.__globals__.keys() & names)

    return check


def _checks_of_value(value: object) -> Iterator[Check | _Is]:
    if isinstance(value, _KNOWN_BY_IDENTITY):
        yield _Is(value)
    elif isinstance(value, (OpOverload, OpOverloadPacket)):
        yield _Is(value)
        yield _same(_operator_definition, value)
    elif isinstance(value, types.BuiltinFunctionType):
        is_of_a_module = isinstance(value.__self__, (types.ModuleType, types.NoneType))
        yield (_Is(value) if is_of_a_module else _same(_builtin_identity, value))
    elif _is_class_method(value):
        yield _same(_builtin_identity, value)
    elif isinstance(value, types.FunctionType):
        if is_callable_allowed(value):  # Dynamo has not looked at its closure.
            yield _Is(value)
            if not _is_library_code(value):
                yield _same(_data_read_by, value)
        elif not _is_library_code(value):
            yield _keeps_its_code_and_scope(value)
    elif _holds_only_numbers(value):
        if not isinstance(value, int):
            yield _same(_number_kinds, value)
    elif not isinstance(value, Tensor) and (classes := _changeable_classes(type(value))):
        if hasattr(value, "__dict__"):
            names = {name for kind in classes for name in _names(vars(kind))}
            hidden = names.intersection(vars(value))
            yield lambda instance: names.intersection(instance.__dict__) == hidden
    if isinstance(value, nn.Module) and "_forward_hooks" in vars(value):
        yield _same(_hook_counts, value)


class _Checks(dict[str, list[Check | _Is]]):
    """The checks of one frame, by Dynamo's name for each object.

    They refer to the user's classes, and so must go with the trace. Dynamo keeps its guards for
    longer, so those have only a weak reference to this.
    """

    def __init__(self) -> None:
        self.owners: set[int] = set()  # Each class is checked once for a call.
        self.inherited: set[str] = set()  # Dynamo does not guard on data that `super()` finds.

    def add(self, name: str, value: object) -> None:
        self[name] = list(_checks_of_value(value))
        for owner in _method_owners(value):
            if id(owner) not in self.owners:
                self.owners.add(id(owner))
                self[name].append(_keeps_its_methods(owner, self.inherited))
                if issubclass(owner, tuple) and _class_data(owner):
                    self[name].append(_keeps_its_data(owner))
        if isinstance(value, nn.Module) and id(nn.Module) not in self.owners:
            self.owners.add(id(nn.Module))
            self[name].append(_same(_global_hook_ids, value))


def _add_guard(checks: _Checks, builder: GuardBuilder, guard: Guard) -> None:
    """Dynamo calls this for each object, as it builds the guards of the frame."""
    if "SUPPORTED_NODES" in guard.name:  # Pytree's registry, which flattening reads all keys of.
        return
    if guard.name not in checks:
        try:
            value = builder.get(guard)
        except AttributeError:  # Torch 2.11 names a descriptor's `__get__` as if it were bound.
            return
        checks.add(guard.name, value)
    reasons = [f"{guard.name} is the same object, with the same methods and hooks"]
    # Dynamo takes an exception for a failure, as at an object of another kind.
    for check in checks[guard.name]:
        if isinstance(check, _Is):  # It checks that without Python.
            builder.get_guard_manager(guard).add_id_match_guard(id(check.value), reasons, None)
        elif isinstance(builder.get(guard), dict):  # Its guards of a dict may take no function.
            scope = {**get_closure_vars(), "check": weakref.proxy(check)}
            builder.add_python_lambda_leaf_guard_to_root([f"check({guard.name})"], reasons, scope)
        else:
            builder.get_guard_manager(guard).add_lambda_guard(weakref.proxy(check), reasons, None)


def _add_guard_of_difference(others: list[Source], builder: GuardBuilder, guard: Guard) -> None:
    names = ", ".join(f"id({source.name})" for source in others)
    reasons = [f"{guard.name} is none of the other objects that the step reads"]
    condition = f"id({guard.name}) not in ({names},)"
    builder.add_python_lambda_leaf_guard_to_root([condition], reasons, get_closure_vars())


def _guard_that_assigned_objects_differ(output: OutputGraph) -> None:
    """Dynamo guards that two names for one object stay so, but not that two objects stay two."""
    real = {id(value): value for value in output.side_effects.keepalive}
    known = {
        id(v): (real.get(key), v.source) for key, v in output.side_effects.id_to_variable.items()
    }
    for key in vars(output).get("tensorarray_assigned", ()):
        value, source = known.get(key, (None, None))
        if source is None or isinstance(value, types.CellType) or is_our_own(type(value)):
            continue
        others = [
            own
            for other, own in known.values()
            if own and type(other) is type(value) and other is not value
        ]
        if others:
            install_guard(source.make_guard(functools.partial(_add_guard_of_difference, others)))


def guard_all_that_was_read(frame: Frame) -> None:
    """After the step."""
    output = frame.output
    if not hasattr(output, "add_tensorarray_guard"):
        checks = _Checks()
        output.install_global("__tensorarray_checks", checks)  # For as long as the trace lives.
        output.add_tensorarray_guard = functools.partial(_add_guard, weakref.proxy(checks))
        output.tensorarray_inherited = checks.inherited
    for code in output.tracing_context.traced_code:
        output.tensorarray_inherited.update(code.co_names if "super" in code.co_names else ())
    for source, variable in list(member(output, "variable_tracker_cache").items()):
        is_unread = not variable.is_realized() and variable.peek_type() in (list, tuple)
        if source.guard_source.name != "CONSTANT" and not is_unread:
            install_guard(source.make_guard(output.add_tensorarray_guard))
    _guard_that_assigned_objects_differ(output)
