"""An array as a loop takes it: a description, and the tensors of a block."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .block import BlockStore
from .recorder import Recorder, recorder_of
from .rules import Flags, TracedArray
from .spec import Spec, same_shape

_UNEQUAL = "unequal"  # In place of the elements' shape, as in csrc/python/dynamo.cpp.


class Description:
    """An object, and not a tuple, so that Dynamo guards on `size` only if the step asks for it."""

    def __init__(self, name: str, size: int, spec: Spec, flags: Flags, shape: Any) -> None:
        """`shape` is that of all elements, or None if there is none."""
        self.name, self.size, self.dtype, self.device = name, size, spec.dtype, spec.device
        self.grows, self.clears, self.overwrite, self.contiguous = flags[:4]
        self.is_uniform = not isinstance(shape, str)
        self.shape = shape if shape is not None and self.is_uniform else spec.shape
        # Whether an empty slot can be read, once the step knows which shape to read.
        self.has_zeros = spec.identical or spec.knows_shape()
        self.serves_gradients = False


def describe_real(core: Any) -> Description:
    """As it is outside any graph. Under Dynamo, this guards on what it uses."""
    view = core.view
    name, dtype, device, shape, flags = view.options
    grows, clears, identical, overwrite, contiguous, closed, serves_gradients = flags[:7]
    if closed:
        raise RuntimeError("TensorArray.scan: the array is closed; make a new one")
    description = Description(
        name,
        view.size.shape[0] - 2,
        Spec(dtype, device, shape, identical),
        Flags(grows, clears, overwrite, contiguous, True),
        view.elements,
    )
    description.serves_gradients = serves_gradients
    return description


def _common_shape(array: TracedArray) -> Any:
    if array.spec.knows_shape():
        return array.spec.shape
    if isinstance(array.store, BlockStore):
        return tuple(array.store.values.shape[1:])
    slots = range(array.slot_count) if array.flags.is_live else list(array.store.slots)
    values = [array.store.at(slot)[1] for slot in slots if not array.flags.contiguous]
    shapes = [tuple(value.shape) for value in values if value is not None]
    if not all(same_shape(shape, shapes[0]) for shape in shapes):
        return _UNEQUAL
    return shapes[0] if shapes else None


def is_real(core: Any) -> bool:
    return isinstance(core, binding.Core) and not is_dynamo_compiling()


def _recorder(core: Any) -> Any:
    return Recorder([], core) if is_real(core) else recorder_of(core)


def describe(core: Any) -> Description:
    if is_real(core):
        core.size()  # Raises if it is closed, or if a tracer is running.
        return describe_real(core)
    recorder = recorder_of(core)
    array = recorder.open_array()
    return Description(
        recorder.name(), array.slot_count, array.spec, array.flags, _common_shape(array)
    )


def is_one_block(core: Any) -> bool:
    """Whether it is contiguous and has a fixed size."""
    recorder = _recorder(core)
    flags = recorder.description if hasattr(type(core), "flow") else recorder.open_array().flags
    return flags.contiguous and not flags.grows


def block_of(core: Any) -> list[Tensor]:
    """Values, cells and lengths. While the element shape is unknown, the values are [size, 0]."""
    array = _recorder(core).open_array()
    size = array.slot_count
    if array.flags.contiguous and not array.spec.knows_shape():
        cells, lengths = torch.zeros(size, 1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
        return [torch.empty(size, 0), cells, lengths]
    like = array.spec.zeros([0]) if _common_shape(array) is None else None
    with torch.set_grad_enabled(torch.is_grad_enabled() or array.has_history()):
        block = array.as_block("TensorArray.scan: ", array.spec, like)
    return [block.values, block.cells, block.lengths]
