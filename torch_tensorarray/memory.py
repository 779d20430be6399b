"""Tensors on memory whose release the caller controls, like TensorFlow's `AbstractTF_Tensor`."""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._native import binding

__all__ = ["ManagedTensor", "allocate_tensor", "new_tensor"]

_Deallocator = Callable[[], object]
_Device = torch.device | str | int


class _Release:
    """What happens when the last tensor on the memory goes."""

    def __init__(self, owner: object, device: torch.device) -> None:
        self.owner = owner
        self.pin: Any = None
        self.device = device
        self.deallocators: list[_Deallocator] = []

    def __call__(self) -> None:
        self.pin = None  # First, so that a deallocator can close or resize the buffer.
        with contextlib.ExitStack() as stack:  # Runs them all, last first, even if one raises.
            for deallocator in self.deallocators:
                stack.callback(deallocator)
            if self.deallocators and self.device.type == "cuda":  # Kernels may still be using it.
                torch.cuda.synchronize(self.device)


class ManagedTensor:
    """Holds a tensor until `delete()`. Made by `allocate_tensor` and `new_tensor`.

    Its deallocators run once, when it is deleted or collected and no view, array slot or saved
    autograd tensor uses the memory any more.
    """

    def __init__(self, tensor: Tensor, deallocators: list[_Deallocator]) -> None:
        self._tensor: Tensor | None = tensor
        self._deallocators = deallocators
        self._lock = threading.RLock()

    def _live_tensor(self, operation: str) -> Tensor:
        tensor = self._tensor
        if tensor is None:
            raise RuntimeError(f"ManagedTensor.{operation}: the tensor was deleted")
        return tensor

    @property
    def tensor(self) -> Tensor:
        return self._live_tensor("tensor")

    def with_deallocator(self, fn: _Deallocator) -> "ManagedTensor":
        """Adds `fn`, to run before those added earlier, and returns this object."""
        _check_deallocator("ManagedTensor.with_deallocator", fn)
        with self._lock:
            self._live_tensor("with_deallocator")
            self._deallocators.append(fn)
        return self

    def delete(self) -> None:
        """Gives up this object's hold on the memory. Harmless twice."""
        with self._lock:
            tensor, self._tensor, self._deallocators = self._tensor, None, []
        del tensor  # The deallocators may run here, outside the lock.

    def __enter__(self) -> "ManagedTensor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.delete()

    def __reduce__(self) -> Any:
        raise TypeError("ManagedTensor: deallocators cannot be copied or saved; use its .tensor")

    def __repr__(self) -> str:
        return f"ManagedTensor({'deleted' if self._tensor is None else self._tensor})"


def _check_deallocator(call: str, deallocator: object) -> None:
    if not callable(deallocator):
        raise TypeError(
            f"{call}: invalid argument: the deallocator {deallocator!r} is not callable"
        )


def _count(call: str, what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{call}: invalid argument: {what} must be an integer, got {value!r}")
    if value < 0:
        raise ValueError(f"{call}: invalid argument: {what} is negative: {value}")
    return operator.index(value)


def _layout(call: str, dtype: torch.dtype, shape: Sequence[int]) -> tuple[list[int], int]:
    """The checked shape, and the bytes that it takes."""
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith("torch.q"):
        raise TypeError(f"{call}: invalid argument: {dtype!r} is not a dense torch.dtype")
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"{call}: invalid argument: shape must be a list of lengths, got {shape!r}")
    lengths = [_count(call, "a length", length) for length in shape]
    if math.prod(max(length, 1) for length in lengths) * dtype.itemsize >= 2**63:
        raise ValueError(f"{call}: shape {lengths} of {dtype} is too large")
    return lengths, math.prod(lengths) * dtype.itemsize


def _pinned_bytes(data: Any) -> np.ndarray:
    """`data` as an array of bytes. While that lives, `data` cannot be resized or closed."""
    problem = (
        "new_tensor: invalid argument: data must be an address or a writable, contiguous buffer"
    )
    try:
        view = memoryview(data)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{problem}: {error}") from None
    with view:
        if view.readonly or not view.c_contiguous or np.asarray(view).dtype.hasobject:
            raise ValueError(f"{problem} of plain numbers")
    return np.frombuffer(memoryview(data), np.uint8)


def _memory_device(call: str, device: _Device) -> torch.device:
    if torch.device(device).type not in ("cpu", "cuda"):
        raise ValueError(f"{call}: invalid argument: the device must be cpu or cuda, got {device}")
    return torch.empty(0, device=device).device


def allocate_tensor(
    dtype: torch.dtype, shape: Sequence[int], device: _Device = "cpu"
) -> ManagedTensor:
    """An uninitialized tensor on new memory, aligned to 64 bytes."""
    shape, nbytes = _layout("allocate_tensor", dtype, shape)
    device = _memory_device("allocate_tensor", device)
    if device.type == "cpu":
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)  # Aligned to 64 or more.
        release = _Release(memory, device)
        tensor = binding.tensor_at(memory.data_ptr(), shape, dtype, device, release)
    else:
        # `record_stream` ignores all but the allocator's own storages. One of those keeps its
        # attributes for as long as any tensor uses it.
        tensor, release = torch.empty(shape, dtype=dtype, device=device), _Release(None, device)
        storage: Any = tensor.untyped_storage()
        storage.releases_when_gone = binding.tensor_at(0, [0], dtype, torch.device("cpu"), release)
    return ManagedTensor(tensor, release.deallocators)


def new_tensor(
    dtype: torch.dtype,
    shape: Sequence[int],
    data: object,
    nbytes: int | None = None,
    deallocator: _Deallocator | None = None,
    device: _Device = "cpu",
) -> ManagedTensor:
    """A tensor on the caller's memory, which is shared and never copied.

    Args:
        data: A writable buffer, which is kept alive and cannot be resized meanwhile, or an address.
        nbytes: How much memory there is. Needed with an address.
        deallocator: Called with no arguments when the memory is no longer used, unless this fails.
    """
    call = "new_tensor"
    shape, needed = _layout(call, dtype, shape)
    device = _memory_device(call, device)
    if deallocator is not None:
        _check_deallocator(call, deallocator)
    available = None if nbytes is None else _count(call, "nbytes", nbytes)
    release = _Release(data, device)
    try:
        if isinstance(data, int | np.integer):
            address = _count(call, "the address", data)
            if available is None or (address == 0 and needed > 0) or address + available >= 2**64:
                raise ValueError(
                    f"{call}: invalid argument: an address needs nbytes, and must not be null"
                )
        else:
            if device.type != "cpu":
                raise ValueError(
                    f"{call}: device mismatch: a buffer is CPU memory; pass an address for {device}"
                )
            release.pin = _pinned_bytes(data)
            address, length = release.pin.ctypes.data, release.pin.nbytes
            if available is not None and available > length:
                raise ValueError(
                    f"{call}: length mismatch: nbytes is {available}, but there are {length}"
                )
            available = length if available is None else available
        if available < needed:
            raise ValueError(
                f"{call}: length mismatch: shape {shape} of {dtype} needs {needed} bytes, "
                f"got {available}"
            )
        if needed > 0 and address % dtype.itemsize != 0:
            raise ValueError(
                f"{call}: invalid argument: misaligned address {address:#x}; "
                f"{dtype} needs memory aligned to {dtype.itemsize} bytes"
            )
        tensor = binding.tensor_at(address, shape, dtype, device, release)
    except BaseException:
        release.pin = None  # The traceback holds this frame, and must not keep the buffer pinned.
        raise
    managed = ManagedTensor(tensor, release.deallocators)
    return managed if deallocator is None else managed.with_deallocator(deallocator)
