"""Everything that we use of torch's private and deprecated Python API.

Importing a name from here never fails. If this torch lacks it, the name is a stand-in that raises
when it is used, so only the feature that needs it is lost. Names are looked up on their first
import, because most of them load Dynamo, which takes seconds.
"""

import contextlib
import functools
import pkgutil
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

# Each is a module, and the path to an object in it. The last part of that path is its name here.
PLACES = [
    # TorchScript. From torch 2.16 on, `script` is only in this private module.
    "torch:classes.tensorarray.TensorArray",
    "torch.jit._script:script",
    "torch.jit:is_scripting",
    "torch.jit:is_tracing",
    "torch.jit:script_if_tracing",
    # Pytrees.
    "torch.utils._pytree:register_pytree_node",
    "torch.utils._pytree:tree_flatten",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map",
    "torch.utils._pytree:tree_map_only",
    "torch.utils._pytree:tree_unflatten",
    # Dynamo.
    "torch._C:_dynamo.eval_frame._FrameAction",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "torch._dynamo:compiled_autograd",
    "torch._dynamo:config",
    "torch._dynamo:convert_frame",
    "torch._dynamo:eval_frame",
    "torch._dynamo:graph_break",
    "torch._dynamo:mark_static",
    "torch._dynamo:maybe_mark_dynamic",
    "torch._dynamo.code_context:code_context",
    "torch._dynamo.comptime:comptime",
    "torch._dynamo.convert_frame:compile_lock",
    "torch._dynamo.eval_frame:TorchPatcher",
    "torch._dynamo.exc:ObservedException",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.guards:CheckFunctionManager",
    "torch._dynamo.guards:_get_closure_vars",
    "torch._dynamo.guards:get_guard_fail_reason_helper",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.symbolic_convert:InstructionTranslator",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "torch._dynamo.trace_rules:is_callable_allowed",
    "torch._dynamo.utils:chromium_event_timed",
    "torch._dynamo.utils:get_metrics_context",
    "torch._dynamo.utils:run_node",
    "torch._dynamo.variables.base:VariableTracker",
    "torch._dynamo.variables.torch:get_overridable_functions",
    "torch._guards:CompileContext",
    "torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr",
    "torch._guards:compile_context",
    "torch._guards:tracing",
    "torch._dynamo.variables.functions:LocalGeneratorObjectVariable",
    "torch._dynamo.variables.iter:IteratorVariable",
    "torch._dynamo.variables.misc:AutogradFunctionVariable",
    "torch._dynamo.variables.misc:GetAttrVariable",
    "torch._dynamo.variables.tensor:TensorVariable",
    "torch._dynamo.variables.user_defined:UserDefinedObjectVariable",
    "torch._higher_order_ops.cond:cond_op",
    "torch._higher_order_ops.scan:scan_op",
    "torch._higher_order_ops.utils:_maybe_compile_and_run_fn",
    "torch._higher_order_ops.utils:reenter_make_fx",
    "torch._higher_order_ops.while_loop:while_loop_op",
    "torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",
    "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    # Symbolic sizes, and checks in a graph.
    "torch:_assert_async",
    "torch:_is_all_true",
    "torch._dynamo.source:CallMethodItemSource",
    "torch._dynamo.source:ConstantSource",
    "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "torch.fx.experimental.symbolic_shapes:constrain_range",
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "torch.fx.experimental.symbolic_shapes:guard_scalar",
    "torch.fx.experimental.symbolic_shapes:has_static_value",
    "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "torch.utils._sympy.functions:Max",
    "torch.utils._sympy.functions:Min",
    "torch.utils._sympy.interp:sympy_interp",
    "torch.utils._sympy.reference:PythonReferenceAnalysis",
    # The dispatcher, and tracing on fake tensors.
    "torch._C:_DisableAutocast",
    "torch._C:_PreserveDispatchKeyGuard",
    "torch._C:_autograd._get_data_attr",
    "torch._C:_autograd._saved_tensors_hooks_set_tracing",
    "torch._C:_dispatch_dump",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_functorch.get_interpreter_stack",
    "torch._C:_functorch.get_unwrapped",
    "torch._C:_functorch.is_batchedtensor",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch._C:_functorch.is_legacy_batchedtensor",
    "torch._C:_functorch.maybe_get_level",
    "torch._C:_enter_dual_level",
    "torch._C:_exit_dual_level",
    "torch._C:_vmapmode_decrement_nesting",
    "torch._C:_vmapmode_increment_nesting",
    "torch:_add_batch_dim",
    "torch:_remove_batch_dim",
    "torch._functorch:eager_transforms",
    "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch._subclasses.fake_tensor:FakeTensorConverter",
    "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "torch._C:_functorch.peek_interpreter_stack",
    "torch._dispatch.python:enable_python_dispatcher",
    "torch._dispatch.python:no_python_dispatcher",
    "torch._dispatch.python:suspend_functionalization",
    "torch._library.custom_ops:_maybe_get_opdef",
    "torch._ops:HigherOrderOperator",
    "torch._ops:OpOverload",
    "torch._ops:OpOverloadPacket",
    "torch._subclasses.fake_tensor:DataDependentOutputException",
    "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "torch._subclasses.fake_tensor:FakeTensorMode",
    "torch._subclasses.functional_tensor:disable_functional_mode",
    "torch.autograd:_unsafe_preserve_version_counter",
    "torch.fx.experimental.proxy_tensor:PythonKeyTracer",
    "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "torch.fx.experimental.proxy_tensor:make_fx",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.overrides:_pop_mode_temporarily",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
]
# Every trace reads classes of these modules, but only as its means of tracing.
TRACING_MODULES = (
    "abc.",
    "torch._dynamo.",
    "torch._higher_order_ops.",
    "torch._ops.",
    "torch.overrides.",
    "torch.utils._pytree.",
)
_PLACE_OF = {place.replace(":", ".").rpartition(".")[2].lstrip("_"): place for place in PLACES}


def _unsupported(what: str) -> NoReturn:
    raise RuntimeError(
        f"torch_tensorarray needs {what} for this, and torch {torch.__version__} does not have "
        "it; upgrade torch_tensorarray, or install a torch that it supports"
    )


# Dynamo then calls it for real. Tracing it, that of torch 2.11 would lose the message. This is
# torch.compiler.assume_constant_result, without its import of Dynamo.
vars(_unsupported)["_dynamo_marked_constant"] = True


class _Missing:
    def __init__(self, place: str, error: Exception) -> None:
        self._path = f"{place.replace(':', '.')} ({error})"

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _unsupported(self._path)

    def __instancecheck__(self, instance: Any) -> NoReturn:
        _unsupported(self._path)

    def __enter__(self) -> NoReturn:
        _unsupported(self._path)

    __exit__ = __call__

    def __or__(self, other: Any) -> Any:
        return Any  # In an annotation.

    __ror__ = __or__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and torch probe any object for such names.
            raise AttributeError(name)
        _unsupported(self._path)


@functools.cache
def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(_PLACE_OF[name])
    except (ImportError, AttributeError, RuntimeError) as error:  # A retired name may raise.
        return _Missing(_PLACE_OF[name], error)


def __getattr__(name: str) -> Any:
    if name not in _PLACE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _find(name)


def _has(*names: str) -> bool:
    return not any(isinstance(_find(name), _Missing) for name in names)


def member(owner: Any, name: str) -> Any:
    """A private attribute of one of torch's objects."""
    if not hasattr(owner, name):
        _unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return member(operator, "_schema")


def _never() -> bool:
    return False


# Without TorchScript nothing is scripted or traced. The compilers know torch's own by identity.
is_scripting = _find("is_scripting") if _has("is_scripting") else _never
is_tracing = _find("is_tracing") if _has("is_tracing") else _never


def has_public_torchscript() -> bool:
    return hasattr(getattr(torch, "jit", None), "script")


@contextlib.contextmanager
def optional_torchscript() -> Iterator[None]:
    """For scripting at import, which must be silent, and work with whatever is left of the engine.

    If it fails, the user's own first use of TorchScript meets the same cause.
    """
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError, OSError):
        warnings.simplefilter("ignore")
        yield


def never_compile_as_frame(function: Any) -> None:
    """Dynamo still inlines `function` into its callers, but runs a direct call of it eagerly.

    That only saves compilations, so it is left out on a torch that cannot do it.
    """
    names = "FrameAction", "FrameExecStrategy", "set_code_exec_strategy"
    if hasattr(function, "__code__") and _has(*names):
        action, strategy, set_strategy = map(_find, names)
        set_strategy(function.__code__, strategy(action.SKIP, action.SKIP))


@contextlib.contextmanager
def replaced_in_this_thread(owner: type, name: str, method: Any) -> Iterator[None]:
    """Under the compile lock. Other threads may use that class without the lock."""
    usual, thread = member(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (method if threading.get_ident() == thread else usual)(*args, **kwargs)

    with mock.patch.object(owner, name, either):
        yield


def dynamo_frame(context: Any) -> Any:
    """The frame that Dynamo is tracing, from the context of a `comptime` call."""
    return member(context, "_i_will_not_complain_if_bc_breaks_InstructionTranslator")()


def dynamo_variable(context: Any, name: str) -> Any:
    """Dynamo's stand-in for a local variable of that frame."""
    local = context.get_local(name)
    return member(local, "_i_will_not_complain_if_bc_breaks_VariableTracker")().realize()


def guarded_attribute(frame: Any, variable: Any, name: str) -> Any:
    """Of one of Dynamo's stand-ins, as a constant. The trace holds only while that is the same."""
    function, key = (_find("VariableTracker").build(frame, value) for value in (getattr, name))
    return function.call_function(frame, [variable, key], {}).as_python_constant()


def _sources_of(number: Any) -> list[Any]:
    known = number.node.shape_env.var_to_sources
    symbols = member(number.node, "_expr").free_symbols
    return [known[symbol][0] for symbol in symbols if known.get(symbol)]


def comes_from_item(number: Any) -> bool:
    """Dynamo knows such a symbol's value if the tensor is an input. Later tracers do not."""
    return any(isinstance(s, _find("CallMethodItemSource")) for s in _sources_of(number))


def holds_a_python_float(example: Any) -> bool:
    """Whether this fake tensor is how Dynamo passes a float that varies between calls."""
    number = getattr(example, "item_memo", None)
    is_known = isinstance(number, torch.SymFloat) and bool(_sources_of(number))
    return is_known and not comes_from_item(number)


@contextlib.contextmanager
def lengths_as_returned(kind: type) -> Iterator[None]:
    """Under the compile lock: `len` of that class may be a tensor, which torch 2.15 refuses."""
    owner = _find("UserDefinedObjectVariable")
    usual = getattr(owner, "_length_impl", None)

    def length(variable: Any, frame: Any) -> Any:
        if variable.python_type() is kind:
            return member(variable, "_vectorcall_method")(frame, "__len__", [], {})
        return usual(variable, frame)  # type: ignore[misc]

    with mock.patch.object(owner, "_length_impl", length) if usual else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def attributes_in_the_current_graph(output: Any) -> Iterator[None]:
    """Under the compile lock. Dynamo would take `w.T` in the graph that `w` comes from.

    A step would then get it as another tensor of its closure, with no known tie to `w`.
    """
    owner = _find("GetAttrVariable")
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


def copy_size_marks(source: torch.Tensor, target: torch.Tensor, first_dim: int) -> None:
    """Those of `mark_dynamic` and `mark_static`. The step may still need a size to be fixed."""
    marks = vars(source)
    for kind in ("dynamic", "weak_dynamic", "static"):
        for dim in marks.get(f"_dynamo_{kind}_indices", ()):
            if dim >= first_dim:
                _find("mark_static" if kind == "static" else "maybe_mark_dynamic")(target, dim)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    base = member(tensor, "_base")
    return tensor if base is None else base


def memory_budget() -> float:
    """The share of its activations that a compiled function may save."""
    return member(pkgutil.resolve_name("torch._functorch.config"), "activation_memory_budget")


def without_fx_patches() -> Any:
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

    return replaced_in_this_thread(_find("PythonKeyTracer"), "trace", trace)


@contextlib.contextmanager
def no_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in _find("get_current_function_mode_stack")():
            stack.enter_context(_find("pop_mode_temporarily")())
        yield


@contextlib.contextmanager
def shown_to_function_modes(function: Any) -> Iterator[None]:
    """Under the compile lock: Dynamo passes this function to the modes too, as eager mode does."""
    functions = _find("get_overridable_functions")()
    with contextlib.ExitStack() as stack:
        if function not in functions:
            functions.add(function)
            stack.callback(functions.remove, function)
        yield


def dynamo_settings(settings: dict[str, Any]) -> Any:
    """A context in which Dynamo has those settings."""
    config = _find("config")
    for name in settings:
        member(config, name)
    return config.patch(settings)


def may_start_dynamo() -> bool:
    """Not where the user has forbidden compiling, nor under a mode that watches operators."""
    stance = member(_find("eval_frame"), "_stance").stance
    is_forbidden = stance in ("force_eager", "eager_on_recompile", "fail_on_recompile")
    modes = _find("get_current_dispatch_mode_stack")()
    is_watched = not all(mode.ignore_compile_internals() for mode in modes)
    return not (is_forbidden or is_watched or member(_find("config"), "disable"))


def new_unbacked_size(fake: torch.Tensor) -> Any:
    """A size that only the data decides, even where the tracer was told to allow none."""
    size = member(fake, "fake_mode").shape_env.create_unbacked_symint()
    _find("constrain_range")(size, min=0)
    return size


def outside_transforms() -> contextlib.ExitStack:
    """For a `with`: hides torch.func's transforms, and the older vmap of `is_grads_batched`."""
    stack = contextlib.ExitStack()
    if _find("peek_interpreter_stack")() is not None:
        stack.enter_context(_find("temporarily_clear_interpreter_stack")())
    for _ in range(older_vmap_level()):
        _find("vmapmode_decrement_nesting")()
        stack.callback(_find("vmapmode_increment_nesting"))
    return stack


def is_in_compiled_autograd() -> bool:
    return member(_find("compiled_autograd"), "in_compiled_autograd_region")


def is_only_in_vmaps() -> bool:
    """Whether some of torch.func's transforms are active, and all of them are vmaps."""
    return {level.key().name for level in _find("get_interpreter_stack")() or ()} == {"Vmap"}


def wrapped_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    """That tensor, and what is under each of torch.func's wrappers."""
    layers = [tensor]
    while _find("is_functorch_wrapped_tensor")(layers[-1]):
        layers.append(_find("get_unwrapped")(layers[-1]))
    return layers


def of_all_members(tensor: torch.Tensor) -> torch.Tensor:
    """Without those wrappers, and so with a dimension for each vmap that batches it."""
    return wrapped_in(tensor)[-1]


def older_vmap_level() -> int:
    _find("vmapmode_increment_nesting")()
    return _find("vmapmode_decrement_nesting")()


@contextlib.contextmanager
def blanks_for_wrapped_tensors() -> Iterator[None]:
    """Under the compile lock: Dynamo sees a tensor of a transform as a plain one of its shape."""
    owner = _find("FakeTensorConverter")
    usual = member(owner, "from_real_tensor")

    def convert(converter: Any, mode: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if _find("is_functorch_wrapped_tensor")(tensor):
            with _find("unset_fake_temporarily")():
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


@contextlib.contextmanager
def within_any_dual_level() -> Iterator[None]:
    """torch.func.jvp would open a level of its own, though there can be only one."""
    module = _find("eager_transforms")
    with contextlib.ExitStack() as stack:
        try:  # In a compiled graph, Python's own record of the level is not kept up.
            _find("exit_dual_level")(level=_find("enter_dual_level")())
        except RuntimeError:
            stack.enter_context(mock.patch.object(torch.autograd.forward_ad, "_current_level", 0))
            nesting = member(module, "JVP_NESTING") + 1
            stack.enter_context(mock.patch.object(module, "JVP_NESTING", nesting))
        yield
