"""`freeze`. A whole function is a step that is taken once, and its loops are inner loops."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import import_whole
from .._trees import Tree

if TYPE_CHECKING:
    from .frozen import Frozen


def freeze(
    function: Callable[..., object], args: tuple[object, ...], dynamic_shapes: Tree = None
) -> "Frozen":
    """Compiles a function or a module for inference, with copies of its weights.

    Call the result as you would the function, or `save` it as C++ that needs nothing of torch's.

    Args:
        function: Its loops may be `scan`, `while_loop`, or rolled by `roll`. State goes in as
            arguments, and comes out as results.
        args: Example arguments. Those that are no tensors become constants.
        dynamic_shapes: Which sizes may vary, as for `torch.export.export`.

    Example:
        frozen = freeze(roll(model), (audio, h), ({0: torch.export.Dim("length")}, None))
        frozen.save("amplifier", name="amp")
    """
    if not callable(function):
        raise TypeError(
            "freeze: invalid argument: it takes a function or an nn.Module, got a "
            f"{type(function).__name__}"
        )
    if not isinstance(args, tuple):
        raise TypeError(
            f"freeze: invalid argument: args must be a tuple, got a {type(args).__name__}"
        )
    return import_whole(f"{__name__}.frozen").Frozen(function, args, dynamic_shapes)
