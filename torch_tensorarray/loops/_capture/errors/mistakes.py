"""Works out what a faulty step would raise in the plain loop, without running its Python."""

import traceback
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...._torch.dispatch import OpOverload, OpOverloadPacket
from ...._torch.dynamo import Frame, GetAttrVariable, VariableTracker, run_node
from ...._torch.names import member
from ...._torch.pytree import tree_leaves, tree_map
from ...._tracing.tracer import present_value
from ..._compiler.autodiff.joint import outside_any_trace
from ..._errors import BAD_INPUT
from ..._trees import Tree

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def raised_by_python(frame: Frame, innermost: Exception) -> Exception:
    """The exception that Dynamo has followed out of the step."""
    raised = member(member(frame, "exn_vt_stack"), "_current_exception")
    if not raised.args and type(innermost) is raised.exc_type:  # Dynamo has met it for real.
        return innermost
    return raised.exc_type.__new__(raised.exc_type, *map(present_value, raised.args))


def _frames(errors: list[Exception]) -> list[FrameType]:
    return [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]


def _scopes(errors: list[Exception]) -> list[dict[str, Any]]:
    return [frame.f_locals for frame in _frames(errors)]


def failed_assertion(errors: list[Exception]) -> AssertionError:
    """For an `assert` that Dynamo knows to be false."""
    found = next((scope for scope in _scopes(errors)[::-1] if "error_msg" in scope), None)
    message = found and present_value(found["error_msg"])
    return AssertionError() if message in (None, "assertion error") else AssertionError(message)


def mistake_in_python(errors: list[Exception]) -> Exception | None:
    """The kinds at which Dynamo gives up, where it should have seen an exception."""
    for scope in _scopes(errors):
        variable, given = scope.get("self", object()), scope.get("args")
        # For a lazy stand-in, `isinstance` would need the trace, which has ended.
        if not issubclass(type(variable), VariableTracker):
            continue
        kind = vars(variable).get("value")
        if isinstance(kind, type) and issubclass(kind, Exception) and "kwargs" in scope:
            named = {name: present_value(value) for name, value in scope["kwargs"].items()}
            return kind(*map(present_value, scope["args"]), **named)  # Its `__init__` was at fault.
        # Torch 2.11 finds that an attribute is missing only when that is an operand.
        for own in [variable, *given] if isinstance(given, list) else [variable]:
            if type(own) is GetAttrVariable and own.obj.is_tensor():
                if not hasattr(Tensor, own.name) and own.obj.source is None:
                    return AttributeError(f"'Tensor' object has no attribute '{own.name}'")
    return None


def _real(value: object) -> Any:
    if isinstance(value, Tensor):
        shape = tuple(map(_real, value.shape))
        zeros = torch.zeros(shape, dtype=value.dtype, device=value.device)
        if value.is_contiguous() or 0 in value.stride():
            return zeros
        return zeros.new_empty_strided(shape, tuple(map(_real, value.stride()))).zero_()
    return value.node.hint if isinstance(value, _SYMBOLS) else value


def _is_known(value: object) -> bool:
    numbers = value.shape if isinstance(value, Tensor) else [value]
    return all(n.node.hint is not None for n in numbers if isinstance(n, _SYMBOLS))


def _error_on_zeros(node: Node, arguments: Tree) -> Exception | None:
    """Fake tensors have other messages than ATen, and also fail at some calls that are fine."""
    if not all(map(_is_known, tree_leaves(arguments))):
        return None
    with outside_any_trace():
        args, kwargs = tree_map(_real, arguments)
        function: Any = (
            getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        try:
            function(*args, **kwargs)
        except BAD_INPUT as error:
            return error
    return None


def mistake_in_a_call(errors: list[Exception]) -> Exception | None:
    """If the errors come from a call on fake tensors: what that call raises on real ones."""
    call = next((f.f_locals for f in _frames(errors) if f.f_code is run_node.__code__), None)
    if call is None:
        return None
    target = call["node"].target
    package = str(getattr(target, "__module__", "torch")).partition(".")[0]
    if package == __name__.partition(".")[0]:
        return errors[-1]
    # A user's own function or operator may have effects.
    is_custom = isinstance(target, (OpOverload, OpOverloadPacket)) and "aten." not in str(target)
    is_for_numpy = "numpy" in type(target).__name__  # Dynamo's own emulation.
    if is_custom or is_for_numpy or package not in ("torch", "_operator", "math", "builtins"):
        return None
    return _error_on_zeros(call["node"], (call["args"], call["kwargs"]))
