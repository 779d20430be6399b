"""An array as a loop takes it into its carry: a description, and the tensors of its block."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .recorder import Recorder, recorder_of
from .rules import TracedArray


class Description:
    """An object, and not a tuple, so that Dynamo guards on `size` only if the step asks for it."""

    def __init__(self, name: str, array: TracedArray) -> None:
        self.name, self.size, self.clears = name, array.slot_count, array.flags.clears
        self.dtype, self.device, self.shape = array.spec.dtype, array.spec.device, array.spec.shape


def _recorder(core: Any) -> Any:
    if isinstance(core, binding.Core) and not is_dynamo_compiling():
        core.size()  # Raises if it is closed, or if a tracer is running.
        return Recorder([], core)
    return recorder_of(core)


def obstacle(core: Any) -> str | None:
    """Why a rolled loop cannot carry this array, if it cannot."""
    return _recorder(core).obstacle_to_rolling()


def describe(core: Any) -> Description:
    recorder = _recorder(core)
    return Description(recorder.name(), recorder.open_array())


def block_of(core: Any) -> list[Tensor]:
    """Values, cells and lengths. While the element shape is unknown, the values are [size, 0]."""
    array = _recorder(core).open_array()
    if array.spec.knows_shape():
        with torch.set_grad_enabled(torch.is_grad_enabled() or array.has_history()):
            block = array.as_block("TensorArray.scan: ", array.spec)
        return [block.values, block.cells, block.lengths]
    size = array.slot_count
    return [
        torch.empty(size, 0),
        torch.zeros(size, 1, dtype=torch.int32),
        torch.zeros(1, dtype=torch.int64),
    ]
