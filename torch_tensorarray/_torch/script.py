"""TorchScript. From torch 2.16 on, `script` is only in a private module."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from .names import find, has, offer

__getattr__ = offer(
    "torch.jit._script:script",
    "torch.jit:is_scripting",
    "torch.jit:is_tracing",
    "torch.jit:script_if_tracing",
    "torch:classes.tensorarray.TensorArray",
)


def _never() -> bool:
    return False


# Without TorchScript nothing is scripted or traced. The compilers know torch's own by identity.
is_scripting = find("is_scripting") if has("is_scripting") else _never
is_tracing = find("is_tracing") if has("is_tracing") else _never


def has_public_torchscript() -> bool:
    return hasattr(getattr(torch, "jit", None), "script")


@contextlib.contextmanager
def optional_torchscript() -> Iterator[None]:
    """For scripting at import, which must be silent, and work with whatever is left of the engine.

    If it fails, the user's own first use of TorchScript meets the same cause.
    """
    with warnings.catch_warnings(), contextlib.suppress(AttributeError, RuntimeError, OSError):
        warnings.simplefilter("ignore")
        yield
