"""The transforms of torch.func, forward mode, and the older vmap of batched gradients."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from .names import find, has, member, offer

__getattr__ = offer(
    "torch._C:_enter_dual_level",
    "torch._C:_exit_dual_level",
    "torch._C:_functorch.get_interpreter_stack",
    "torch._C:_functorch.get_unwrapped",
    "torch._C:_functorch.is_batchedtensor",
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    "torch._C:_functorch.is_legacy_batchedtensor",
    "torch._C:_functorch.maybe_get_level",
    "torch._C:_functorch.peek_interpreter_stack",
    "torch._C:_vmapmode_decrement_nesting",
    "torch._C:_vmapmode_increment_nesting",
    "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "torch._functorch:eager_transforms",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch:_add_batch_dim",
    "torch:_remove_batch_dim",
)


def outside_transforms() -> contextlib.ExitStack:
    """For a `with`: hides torch.func's transforms, and the older vmap of `is_grads_batched`."""
    stack = contextlib.ExitStack()
    if find("peek_interpreter_stack")() is not None:
        stack.enter_context(find("temporarily_clear_interpreter_stack")())
    for _ in range(older_vmap_level()):
        find("vmapmode_decrement_nesting")()
        stack.callback(find("vmapmode_increment_nesting"))
    return stack


def is_only_in_vmaps() -> bool:
    """Whether some of torch.func's transforms are active, and all of them are vmaps."""
    return {level.key().name for level in find("get_interpreter_stack")() or ()} == {"Vmap"}


def wrapped_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    """That tensor, and what is under each of torch.func's wrappers."""
    layers = [tensor]
    while find("is_functorch_wrapped_tensor")(layers[-1]):
        layers.append(find("get_unwrapped")(layers[-1]))
    return layers


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without those wrappers, and so with a dimension for each vmap that batches it."""
    return wrapped_in(tensor)[-1]


def older_vmap_level() -> int:
    if has("vmapmode_decrement_nesting"):  # Otherwise the level would stay raised.
        find("vmapmode_increment_nesting")()
    return find("vmapmode_decrement_nesting")()


@contextlib.contextmanager
def within_any_dual_level() -> Iterator[None]:
    """torch.func.jvp would open a level of its own, though there can be only one."""
    module = find("eager_transforms")
    with contextlib.ExitStack() as stack:
        try:  # In a compiled graph, Python's own record of the level is not kept up.
            find("exit_dual_level")(level=find("enter_dual_level")())
        except RuntimeError:
            stack.enter_context(mock.patch.object(torch.autograd.forward_ad, "_current_level", 0))
            nesting = member(module, "JVP_NESTING") + 1
            stack.enter_context(mock.patch.object(module, "JVP_NESTING", nesting))
        yield
