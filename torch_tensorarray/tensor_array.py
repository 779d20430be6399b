"""The public class.

TorchScript compiles this class, so its code keeps to that subset of Python. Saved models refer to
it by this module's name, and to its `_handle` attribute.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._native import binding
from ._torch.dynamo import never_compile_as_frame
from ._torch.script import is_scripting, optional_torchscript, script

if TYPE_CHECKING:
    from typing import SupportsIndex

    import numpy as np

    Index = SupportsIndex | Tensor
    Indices = Sequence[SupportsIndex] | np.ndarray | Tensor
    Bound = Index | None
    Key = Index | slice
    Mask = bool | np.bool_ | Tensor | None
    Value = Tensor | complex | Sequence[Any] | np.ndarray
    Shape = Sequence[int | None]
    Device = torch.device | str | int
    DType = torch.dtype
    Handle = Any
else:
    # What TorchScript sees. With Any it converts nothing, so the array judges an index itself.
    Index = Indices = Bound = Key = Mask = Any
    Value = Tensor
    Shape = list[int]
    Device = torch.device
    DType = int
    from ._torch.script import TensorArray as Handle


def _traced() -> Any:
    from . import _tracing  # Not at the top: it imports Dynamo, which takes seconds.

    return _tracing


def _slice_bounds(array: "TensorArray", bounds: slice) -> tuple[Bound, Bound]:
    if bounds.step is not None:
        label = f" on '{array.name}'" if array.name else ""
        raise ValueError(
            f"TensorArray.slice{label}: invalid argument: a slice takes no step; use gather()"
        )
    return bounds.start, bounds.stop


def _iterate(array: "TensorArray") -> Iterator[Tensor]:
    """Yields the first `len(array)` elements, without clearing them."""
    index = 0
    while index < len(array):
        yield array[index]
        index += 1


def _to_jagged(array: "TensorArray") -> Tensor:
    """The first `len(array)` elements as a jagged nested tensor, without clearing them."""
    values, lengths = array._backend().jagged_parts()
    lengths = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    offsets = torch.tensor([0, *lengths], device="cpu").cumsum(0).to(values.device)
    # Without the longest length, torch pads to the sum of all.
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths, default=0), max_seqlen=max(lengths, default=0)
    )


def _get_state(array: "TensorArray") -> Any:
    return array._backend().state()


def _set_state(array: "TensorArray", state: Any) -> None:
    array._core = binding.from_state(state)


class TensorArray:
    """An array of tensors that is written and read by index, with gradients.

    Args:
        dtype: The elements' dtype. None takes it from the first element.
        size: The number of slots.
        dynamic_size: Whether a write past the end grows the array.
        clear_after_read: Whether `read`, `gather`, `stack` and `concat` drop what they read.
        element_shape: The shape that elements must fit, with -1 for an unknown length.
        identical_element_shapes: Whether the first element fixes the shape of all.
        name: A label for `repr` and error messages.
        device: The elements' device. None takes it from the first element.
        overwrite: Whether a write may replace a slot that was written or read.
        contiguous: Whether to copy the elements into one block, which gives views, per-row
            indices and indices that stay on the GPU.

    Example:
        >>> squares = TensorArray(size=3)
        >>> for i in range(3):
        ...     squares = squares.write(i, torch.tensor(i * i))
        >>> squares.stack()
        tensor([0, 1, 4])
    """

    def __init__(
        self,
        dtype: DType | None = None,
        size: Index = 0,
        dynamic_size: bool = False,
        clear_after_read: bool = True,
        element_shape: Shape | None = None,
        identical_element_shapes: bool = False,
        name: str = "",
        device: Device | None = None,
        overwrite: bool = False,
        contiguous: bool = False,
    ) -> None:
        options = (
            dtype,
            size,
            dynamic_size,
            clear_after_read,
            element_shape,
            identical_element_shapes,
            name,
            device,
            overwrite,
            contiguous,
        )
        if is_scripting():
            self._handle = torch.classes.tensorarray.TensorArray(*options)
        elif is_dynamo_compiling() or binding.is_tracing():
            self._core = _traced().new_core(options)
        else:
            self._core = binding.Core()
            self._core.init(*options)

    def _backend(self) -> Handle:
        """What does the work in the present mode. All backends have the same methods.

        In TorchScript the per-step methods go around this, for a reason that library.cpp gives.
        """
        if is_scripting():
            return self._handle
        elif is_dynamo_compiling():
            return _traced().recorder_of(self._core)
        else:
            return self._core

    def write(self, index: Index, value: Value, mask: Mask = None) -> "TensorArray":
        """Stores `value` at `index` unless `mask` is false, and returns this array."""
        if is_scripting():
            if mask is None:
                torch.ops.tensorarray._write(self, self._handle, index, value, [True])
            else:
                torch.ops.tensorarray._write_if(self, self._handle, index, value, mask, [True])
        elif mask is None:
            self._backend().write(index, value)
        else:
            self._backend().write_if(index, value, mask)
        return self

    def read(self, index: Index) -> Tensor:
        """The element at `index`. An empty slot gives zeros if the element shape is known."""
        if is_scripting():
            return torch.ops.tensorarray._read(self, self._handle, index, [])
        else:
            return self._backend().read(index)

    def scatter(self, indices: Indices, value: Value) -> "TensorArray":
        """Writes row `k` of `value` to `indices[k]`, and returns this array."""
        self._backend().scatter(indices, value)
        return self

    def gather(self, indices: Indices) -> Tensor:
        """Reads each of `indices`, and stacks the elements."""
        return self._backend().gather(indices)

    def unstack(self, value: Value, dim: int = 0) -> "TensorArray":
        """Writes the slices of `value` along `dim` to slots 0, 1, ..., and returns this array."""
        self._backend().unstack(value, dim)
        return self

    def stack(self, dim: int = 0) -> Tensor:
        """Reads all `size()` slots, and stacks them along `dim`."""
        return self._backend().stack(dim)

    def split(self, value: Value, lengths: Indices) -> "TensorArray":
        """Writes the next `lengths[k]` rows of `value` to slot `k`, and returns this array."""
        self._backend().split(value, lengths)
        return self

    def concat(self) -> Tensor:
        """Reads all `size()` slots, and joins them along their first dimension."""
        return self._backend().concat()

    def size(self) -> int:
        """The number of slots, written or not."""
        return self._backend().size()

    def identity(self) -> "TensorArray":
        """This same array."""
        self._backend().size()  # Raises if it is closed.
        return self

    def close(self) -> None:
        """Drops all elements. Tensors already read, and backward through them, stay valid."""
        self._backend().close()

    def grad(self, source: str = "gradients") -> "TensorArray":
        """The gradient array of `source`, whose writes add up. Stops this array from growing.

        Backward fills it after `retain_grad(source)`.
        """
        return self._sibling(self._backend().grad(source))

    def grad_with_shape(self, source: str, shape: Indices) -> "TensorArray":
        """As `grad`, with `shape` put in front of each element's shape."""
        return self._sibling(self._backend().grad_with_shape(source, shape))

    def retain_grad(self, source: str = "gradients") -> None:
        """From now on, backward adds the gradient of each read into `grad(source)`."""
        self._backend().retain_grad(source)

    def __len__(self) -> int:
        """One past the highest written index."""
        return self._backend().length()

    def append(self, value: Value, mask: Mask = None) -> "TensorArray":
        """Writes `value` at `len(self)` unless `mask` is false, and returns this array."""
        if is_scripting():
            if mask is None:
                torch.ops.tensorarray._append(self, self._handle, value, [True])
            else:
                torch.ops.tensorarray._append_if(self, self._handle, value, mask, [True])
        elif mask is None:
            self._backend().append(value)
        else:
            self._backend().append_if(value, mask)
        return self

    def __getitem__(self, index: Key) -> Tensor:
        """Reads without clearing. A negative index counts back from `len(self)`."""
        if is_scripting():
            return torch.ops.tensorarray._get(self, self._handle, index, [])
        elif isinstance(index, slice):
            return self.slice(*_slice_bounds(self, index))
        else:
            return self._backend().get(index)

    def __setitem__(self, index: Index, value: Value) -> None:
        if is_scripting():
            torch.ops.tensorarray._set(self, self._handle, index, value, [True])
        else:
            self._backend().set(index, value)

    def slice(self, start: Bound, stop: Bound) -> Tensor:
        """`self[start:stop]`: those elements stacked, without clearing them."""
        return self._backend().slice(start, stop)

    def read_rows(self, index: Indices) -> Tensor:
        """Row `b` of the element at `index[b]`, for each row. Needs `contiguous=True`."""
        return self._backend().read_rows(index)

    def write_rows(self, index: Indices, value: Value, mask: Tensor | None = None) -> "TensorArray":
        """Writes `value[b]` to row `b` of slot `index[b]` where `mask[b]`, and returns this array.

        Needs `contiguous=True`.
        """
        self._backend().write_rows(index, value, mask)
        return self

    def lengths(self) -> Tensor:
        """For each row, one past its highest written index. Needs `contiguous=True`."""
        return self._backend().lengths()

    def to(self, device: Device) -> "TensorArray":
        """A new array with the elements on `device`. Gradients flow back to this one's."""
        return self._sibling(self._backend().to(device))

    def detach(self) -> "TensorArray":
        """A new array with the same values and no history."""
        return self._sibling(self._backend().detach())

    @property
    def dtype(self) -> DType | None:
        """The elements' dtype, or None until it is known."""
        return self._backend().dtype()

    @property
    def device(self) -> torch.device | None:
        """The elements' device, or None until it is known."""
        return self._backend().device()

    @property
    def element_shape(self) -> list[int] | None:
        """The shape that elements must fit, with -1 for an unknown length, or None for any."""
        return self._backend().element_shape()

    @property
    def name(self) -> str:
        return self._backend().name()

    @property
    def closed(self) -> bool:
        return self._backend().closed()

    @property
    def handle(self) -> Handle:
        """The `torch.classes.tensorarray.TensorArray` that holds this array's state."""
        if is_scripting():
            torch.ops.tensorarray._share(self)
        return self._handle

    @staticmethod
    def from_handle(handle: Handle) -> "TensorArray":
        """The array whose state is `handle`."""
        array = TensorArray()
        array._handle = handle
        if is_scripting():
            torch.ops.tensorarray._share(array)
        return array

    def _sibling(self, backend: Handle) -> "TensorArray":
        if is_scripting():
            # TorchScript makes objects only by their constructor, and has no defaults in here.
            array = TensorArray(None, 0, False, True, None, False, "", None, False, False)
            array._handle = backend
            torch.ops.tensorarray._share(array)
        else:
            array = object.__new__(TensorArray)
            array._core = backend
        return array

    def __enter__(self) -> "TensorArray":
        return self

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._backend().repr()

    # Python only. Under a name that is not its own, a function is hidden from TorchScript.
    __iter__ = _iterate
    __getstate__ = _get_state
    __setstate__ = _set_state
    to_jagged = _to_jagged


def _set_handle(array: TensorArray, handle: Handle) -> None:
    array._core = binding.from_handle(handle)


with optional_torchscript():
    script(TensorArray)  # Now, so that a loaded model can return an array.

# An array crosses into and out of TorchScript by getattr and setattr on this name.
TensorArray._handle = property(lambda array: array._backend().handle(), _set_handle)

# Where the caller runs eagerly, Dynamo would otherwise compile each method anew for each index.
for _member in [*vars(TensorArray).values(), _set_handle]:
    never_compile_as_frame(getattr(_member, "fget", getattr(_member, "__func__", _member)))

torch.serialization.add_safe_globals([TensorArray])
