"""Defines the private operators that are written in Python."""

from collections.abc import Callable

import torch

from ..._torch.dispatch import OpOverload
from ..._torch.dynamo import never_compile_as_frame

_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")


def define(
    schema: str,
    function: Callable[..., object],
    fake: Callable[..., object] | None = None,
    is_random: bool = False,
) -> OpOverload:
    """As torch.library.custom_op, whose handling of lists would cost as much as a short loop."""
    # It runs Python, and may wait for the device.
    tags = [torch.Tag.cudagraph_unsafe, *[torch.Tag.nondeterministic_seeded] * is_random]
    name = _library.define(schema, tags=tags)
    never_compile_as_frame(function)
    _library.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops._tensorarray_internal, name).default
    if fake is not None:
        torch.library.register_fake(operator, fake, lib=_library)
    return operator
