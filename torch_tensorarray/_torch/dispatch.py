"""Operators, dispatch modes, and tracing on fake tensors."""

import contextlib
import pkgutil
from collections.abc import Iterator

import torch

from .names import find, member, offer

__getattr__ = offer(
    "torch._C:_DisableAutocast",
    "torch._C:_PreserveDispatchKeyGuard",
    "torch._C:_autograd._get_data_attr",
    "torch._C:_autograd._saved_tensors_hooks_set_tracing",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch._C:_current_graph_task_id",
    "torch._C:_dispatch_dump",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_is_fwd_grad_enabled",
    "torch._decomp:core_aten_decompositions",
    "torch._decomp:get_decompositions",
    "torch._dispatch.python:enable_python_dispatcher",
    "torch._dispatch.python:no_python_dispatcher",
    "torch._dispatch.python:suspend_functionalization",
    "torch._library.custom_ops:_maybe_get_opdef",
    "torch._ops:HigherOrderOperator",
    "torch._ops:OpOverload",
    "torch._ops:OpOverloadPacket",
    "torch._subclasses.fake_tensor:DataDependentOutputException",
    "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "torch._subclasses.fake_tensor:FakeTensorConverter",
    "torch._subclasses.fake_tensor:FakeTensorMode",
    "torch._subclasses.fake_tensor:unset_fake_temporarily",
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
)


def schema_of(operator: object) -> torch.FunctionSchema:
    return member(operator, "_schema")


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    base = member(tensor, "_base")
    return tensor if base is None else base


def has_hooks_for_saved_tensors() -> bool:
    """As within torch.utils.checkpoint, unless that is reentrant."""
    return find("top_saved_tensors_default_hooks")(False) is not None


def is_called_by_autograd() -> bool:
    """In a backward pass, or in the forward of an autograd.Function."""
    is_in_forward = not (find("is_fwd_grad_enabled")() or torch.is_inference_mode_enabled())
    return is_in_forward or find("current_graph_task_id")() != -1


def only_calls_forward(module: torch.nn.Module) -> bool:
    """Whether a call of it does nothing else: it has no hooks, and is not compiled or traced."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    owners = {"_": module, "_global_": torch.nn.modules.module}
    if any(member(owner, start + kind) for start, owner in owners.items() for kind in kinds):
        return False
    is_usual = type(module).__call__ is torch.nn.Module.__call__ and not torch.jit.is_tracing()
    return is_usual and member(module, "_compiled_call_impl") is None


def memory_budget() -> float:
    """The share of its activations that a compiled function may save."""
    return member(pkgutil.resolve_name("torch._functorch.config"), "activation_memory_budget")


@contextlib.contextmanager
def no_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in find("get_current_function_mode_stack")():
            stack.enter_context(find("pop_mode_temporarily")())
        yield
