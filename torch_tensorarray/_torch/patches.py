"""Changes to torch's tracers. Each lasts for one trace, under the compile lock."""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from dis import opmap
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from .names import find, member


@contextlib.contextmanager
def replaced_in_this_thread(owner: object, name: str, method: Any) -> Iterator[None]:
    """Under the compile lock. Other threads may use that class without the lock."""
    usual, thread = member(owner, name), threading.get_ident()

    def either(*args: object, **kwargs: object) -> Any:
        return (method if threading.get_ident() == thread else usual)(*args, **kwargs)

    with mock.patch.object(owner, name, either):
        yield


def one_way_to_convolve() -> contextlib.AbstractContextManager[None]:
    """Fake tensors ask which library ATen would use, and each threshold becomes a guard."""
    simplest = member(torch._C, "_ConvBackend").Slow2d
    return replaced_in_this_thread(torch._C, "_select_conv_backend", lambda *_, **__: simplest)


def watching_fixed_sizes(note: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`note` gets Dynamo's stack of traced frames whenever a symbol becomes a number."""
    usual = member(find("ShapeEnv"), "_set_replacement")

    def replace(env: Any, symbol: Any, value: Any, *rest: object, **more: object) -> Any:
        if value.is_Integer:
            note(find("TracingContext").extract_stack())
        return usual(env, symbol, value, *rest, **more)

    return replaced_in_this_thread(find("ShapeEnv"), "_set_replacement", replace)


@contextlib.contextmanager
def lengths_as_returned(kind: type) -> Iterator[None]:
    """Under the compile lock: `len` of that class may be a tensor, which torch 2.15 refuses."""
    owner = find("UserDefinedObjectVariable")
    usual = getattr(owner, "_length_impl", None)

    def length(variable: Any, frame: Any) -> Any:
        if variable.python_type() is kind:
            return member(variable, "_vectorcall_method")(frame, "__len__", [], {})
        return usual(variable, frame)  # type: ignore[misc]

    with mock.patch.object(owner, "_length_impl", length) if usual else contextlib.nullcontext():
        yield


def with_substitute(variable: Any, substitute: Callable[[FunctionType], FunctionType]) -> Any:
    """Dynamo's stand-in for another function with the same closure and defaults, and so guards."""
    real = vars(variable).get("fn")
    if isinstance(real, FunctionType) and (other := substitute(real)) is not real:
        variable = copy.copy(variable)
        variable.fn = other
    return variable


def inlining_in_place_of(
    substitute: Callable[[FunctionType], FunctionType],
) -> contextlib.AbstractContextManager[object]:
    """Under the compile lock: each function that Dynamo goes into may have a substitute."""
    owner = find("InliningInstructionTranslator")
    usual = member(owner, "build_inline_tracer")

    def inline(parent: Any, function: Any, *args: object, **kwargs: object) -> Any:
        return usual(parent, with_substitute(function, substitute), *args, **kwargs)

    return mock.patch.object(owner, "build_inline_tracer", staticmethod(inline))


@contextlib.contextmanager
def assignable_namespaces(output: Any) -> Iterator[None]:
    """Under the compile lock. Dynamo does not know that a SimpleNamespace is an ordinary object."""
    record, frames = type(output.side_effects), find("Frame")
    is_ordinary, store = member(record, "cls_supports_mutation_side_effects"), frames.STORE_ATTR

    def store_attribute(frame: Any, instruction: Any) -> None:
        if frame.stack[-1].python_type() is not SimpleNamespace:
            return store(frame, instruction)
        owner, value = frame.pop().realize(), frame.pop()
        frame.output.side_effects.store_attr(owner, instruction.argval, value)

    supports = staticmethod(lambda kind: kind is SimpleNamespace or is_ordinary(kind))
    table, opcode = (
        member(find("InliningInstructionTranslator"), "dispatch_table"),
        opmap["STORE_ATTR"],
    )
    usual, table[opcode] = table[opcode], store_attribute
    try:
        with mock.patch.object(record, "cls_supports_mutation_side_effects", supports):
            yield
    finally:
        table[opcode] = usual


def globals_of_any_module() -> contextlib.AbstractContextManager[None]:
    """Under the compile lock. Dynamo would look for a function's globals by their module's name.

    A file that was run by its path has none, or that of another module.
    """
    owner = find("InliningInstructionTranslator")
    usual = member(owner, "get_globals_source_and_value")

    def look_up(frame: Any, name: str) -> Any:
        scope = frame.f_globals
        module = scope.get("__name__", "torch_package")
        is_found = getattr(sys.modules.get(module), "__dict__", None) is scope
        if is_found or "torch_package" in module or module.startswith("namedtuple_"):
            return usual(frame, name)
        source = find("GlobalSource")(frame.output.install_global_by_id("___scope", scope))
        variable = find("VariableTracker").build(frame, scope, source)
        return scope, variable, find("DictGetItemSource")(source, name)

    return replaced_in_this_thread(owner, "get_globals_source_and_value", look_up)


def guards_for_any_function(libraries: tuple[str, ...]) -> contextlib.AbstractContextManager[None]:
    """Under the compile lock. For those whose files are not in these folders.

    Dynamo knows no source for a method of an object that the trace has made, as it does the carry.
    It would take that method's closure and defaults for constants.
    """
    owner = find("UserFunctionVariable")
    usual = member(owner, "bind_args")

    def bind_args(variable: Any, frame: Any, *arguments: object) -> Any:
        function = variable.fn
        if variable.get_source() is None and isinstance(function, FunctionType):
            has_values = function.__closure__ or function.__defaults__ or function.__kwdefaults__
            if has_values and not function.__code__.co_filename.startswith(libraries):
                name = frame.output.install_global_by_id("___function", function)
                variable = owner(function, source=find("GlobalSource")(name))
        return usual(variable, frame, *arguments)

    return replaced_in_this_thread(owner, "bind_args", bind_args)


@contextlib.contextmanager
def attributes_in_the_current_graph(output: Any) -> Iterator[None]:
    """Under the compile lock. Dynamo would take `w.T` in the graph that `w` comes from.

    A step would then get it as another tensor of its closure, with no known tie to `w`.
    """
    owner = find("GetAttrVariable")
    usual = member(owner, "create_getattr_proxy")

    def create(tensor: Any, name: str) -> Any:
        if name not in ("T", "mT", "H", "mH", "real", "imag"):
            return usual(tensor, name)
        return output.create_proxy("call_function", getattr, (tensor, name), {})

    owner.create_getattr_proxy = staticmethod(create)
    try:
        yield
    finally:
        owner.create_getattr_proxy = staticmethod(usual)


def forget_fakes_that_gain_history(output: Any) -> None:
    """An edit in place may give a tensor's fake a history that the tensor lacks.

    Dynamo would then fail at the next view of that tensor which the code reads from outside.
    """
    converter = output.fake_mode.fake_tensor_converter.meta_converter

    def remembered(tensor: Any) -> Any:
        fake = member(converter, "tensor_memo").get(tensor.id)
        return None if fake is None or fake.requires_grad != tensor.requires_grad else fake

    converter.get_tensor_memo = remembered


def without_fx_patches() -> contextlib.AbstractContextManager[object]:
    """A context for `make_fx`, under the compile lock.

    FX would patch nn.Module for all threads, and set a flag that makes their compiled functions
    raise. Neither is needed to record the operators of a function.
    """

    def trace(tracer: Any, function: Any, concrete_args: Any = None) -> torch.fx.Graph:
        tracer.root, tracer.tensor_attrs = torch.nn.Module(), {}
        tracer.graph = torch.fx.Graph(tracer_cls=type(tracer))
        function, inputs = tracer.create_args_for_root(function, False, concrete_args)
        tracer.create_node("output", "output", (tracer.create_arg(function(*inputs)),), {})
        return tracer.graph

    return replaced_in_this_thread(find("PythonKeyTracer"), "trace", trace)


@contextlib.contextmanager
def shown_to_function_modes(*wanted: object) -> Iterator[None]:
    """Under the compile lock: Dynamo passes these functions to the modes, as eager mode does."""
    functions = find("get_overridable_functions")()
    added = set(wanted) - functions
    functions |= added
    try:
        yield
    finally:
        functions -= added


@contextlib.contextmanager
def blanks_for_wrapped_tensors() -> Iterator[None]:
    """Under the compile lock: Dynamo sees a tensor of a transform as a plain one of its shape."""
    owner = find("FakeTensorConverter")
    usual = member(owner, "from_real_tensor")

    def convert(converter: Any, mode: Any, tensor: Any, *args: object, **kwargs: object) -> Any:
        if find("is_functorch_wrapped_tensor")(tensor):
            with find("unset_fake_temporarily")():
                like = {"dtype": tensor.dtype, "device": tensor.device}
                blank = torch.empty_strided(tensor.shape, tensor.stride(), **like)
                if blank.dim() == 0:  # Dynamo would guard on a scalar's value, but not on NaN.
                    blank.fill_(torch.nan if blank.is_floating_point() else 0)
                blank.requires_grad_(tensor.requires_grad)
                with torch.enable_grad():  # A step may edit only what is no leaf.
                    tensor = blank if tensor.is_leaf else blank.clone()
        return usual(converter, mode, tensor, *args, **kwargs)

    with replaced_in_this_thread(owner, "from_real_tensor", convert):
        yield
