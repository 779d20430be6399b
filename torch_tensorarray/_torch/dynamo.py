"""Dynamo."""

import contextlib
from typing import Any

import torch

from .names import find, has, member, offer

__getattr__ = offer(
    "torch._C:_dynamo.eval_frame._FrameAction",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "torch._dynamo.bytecode_analysis:livevars_analysis",
    "torch._dynamo.bytecode_transformation:Instruction",
    "torch._dynamo.code_context:code_context",
    "torch._dynamo.comptime:ComptimeContext",
    "torch._dynamo.comptime:comptime",
    "torch._dynamo.output_graph:OutputGraph",
    "torch._dynamo.convert_frame:compile_lock",
    "torch._dynamo.eval_frame:TorchPatcher",
    "torch._dynamo.exc:ObservedException",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.guards:CheckFunctionManager",
    "torch._dynamo.guards:GuardBuilder",
    "torch._dynamo.guards:_get_closure_vars",
    "torch._dynamo.guards:get_guard_fail_reason_helper",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.source:DictGetItemSource",
    "torch._dynamo.source:GlobalSource",
    "torch._dynamo.symbolic_convert:InliningInstructionTranslator",
    "torch._dynamo.symbolic_convert:InstructionTranslator",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase as Frame",
    "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "torch._dynamo.trace_rules:is_callable_allowed",
    "torch._dynamo.utils:chromium_event_timed",
    "torch._dynamo.utils:get_metrics_context",
    "torch._dynamo.utils:run_node",
    "torch._dynamo.variables.base:VariableTracker",
    "torch._dynamo.variables.functions:LocalGeneratorObjectVariable",
    "torch._dynamo.variables.functions:UserFunctionVariable",
    "torch._dynamo.variables.iter:IteratorVariable",
    "torch._dynamo.variables.misc:AutogradFunctionVariable",
    "torch._dynamo.variables.misc:GetAttrVariable",
    "torch._dynamo.variables.tensor:TensorVariable",
    "torch._dynamo.variables.torch:get_overridable_functions",
    "torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr",
    "torch._dynamo.variables.user_defined:UserDefinedObjectVariable",
    "torch._dynamo:compiled_autograd",
    "torch._dynamo:config",
    "torch._dynamo:convert_frame",
    "torch._dynamo:eval_frame",
    "torch._dynamo:graph_break",
    "torch._dynamo:mark_static",
    "torch._dynamo:maybe_mark_dynamic",
    "torch._guards:CompileContext",
    "torch._guards:Guard",
    "torch._guards:Source",
    "torch._guards:TracingContext",
    "torch._guards:compile_context",
    "torch._guards:tracing",
)
# Every trace reads classes of these modules, but only as its means of tracing.
TRACING_MODULES = (
    "abc.",
    "torch._dynamo.",
    "torch._higher_order_ops.",
    "torch._ops.",
    "torch.overrides.",
    "torch.utils._pytree.",
)


def never_compile_as_frame(function: object) -> None:
    """Dynamo still inlines `function` into its callers, but runs a direct call of it eagerly.

    That only saves compilations, so it is left out on a torch that cannot do it.
    """
    names = "FrameAction", "FrameExecStrategy", "set_code_exec_strategy"
    if hasattr(function, "__code__") and has(*names):
        action, strategy, set_strategy = map(find, names)
        set_strategy(function.__code__, strategy(action.SKIP, action.SKIP))


def current_output() -> Any:
    """All that Dynamo has made so far of the frame that it is tracing."""
    return find("InstructionTranslator").current_tx().output


def current_graph(output: Any) -> torch.fx.Graph:
    """Of the innermost step or other region."""
    return member(output, "current_tracer").graph


def fake_of(tensor: Any) -> torch.Tensor:
    """The example of one of Dynamo's stand-ins."""
    return tensor.as_proxy().node.meta["example_value"]


def dynamo_frame(context: Any) -> Any:
    """The frame that Dynamo is tracing, from the context of a `comptime` call."""
    return member(context, "_i_will_not_complain_if_bc_breaks_InstructionTranslator")()


def dynamo_variable(context: Any, name: str) -> Any:
    """Dynamo's stand-in for a local variable of that frame."""
    local = context.get_local(name)
    return member(local, "_i_will_not_complain_if_bc_breaks_VariableTracker")().realize()


def as_variable(frame: Any, value: object) -> Any:
    """Dynamo's stand-in for a constant or a function. One of those stays as it is."""
    kind = find("VariableTracker")
    return value if issubclass(type(value), kind) else kind.build(frame, value)


def call_traced(frame: Any, function: object, *arguments: object) -> Any:
    """Has Dynamo trace that call in that frame."""
    function, *given = (as_variable(frame, value) for value in (function, *arguments))
    return function.call_function(frame, given, {})  # type: ignore[attr-defined]


def guarded_attribute(frame: Any, variable: Any, name: str) -> Any:
    """Of one of Dynamo's stand-ins, as a constant. The trace holds only while that is the same."""
    return call_traced(frame, getattr, variable, name).as_python_constant()


def copy_size_marks(source: torch.Tensor, target: torch.Tensor, first_dim: int) -> None:
    """Those of `mark_dynamic` and `mark_static`. The step may still need a size to be fixed."""
    marks = vars(source)
    for kind in ("dynamic", "weak_dynamic", "static"):
        for dim in marks.get(f"_dynamo_{kind}_indices", ()):
            if dim >= first_dim:
                find("mark_static" if kind == "static" else "maybe_mark_dynamic")(target, dim)


def dynamo_settings(settings: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    """A context in which Dynamo has those settings."""
    config = find("config")
    for name in settings:
        member(config, name)
    return config.patch(settings)


def may_start_dynamo() -> bool:
    """Not where the user has forbidden compiling, nor under a mode that watches operators."""
    stance = member(find("eval_frame"), "_stance").stance
    is_forbidden = stance in ("force_eager", "eager_on_recompile", "fail_on_recompile")
    modes = find("get_current_dispatch_mode_stack")()
    is_watched = not all(mode.ignore_compile_internals() for mode in modes)
    return not (is_forbidden or is_watched or member(find("config"), "disable"))


def is_in_compiled_autograd() -> bool:
    return member(find("compiled_autograd"), "in_compiled_autograd_region")
