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
    "torch._C:_dispatch_dump",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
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


def memory_budget() -> float:
    """The share of its activations that a compiled function may save."""
    return member(pkgutil.resolve_name("torch._functorch.config"), "activation_memory_budget")


@contextlib.contextmanager
def no_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in find("get_current_function_mode_stack")():
            stack.enter_context(find("pop_mode_temporarily")())
        yield
