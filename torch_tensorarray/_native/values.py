"""Turns a Python number, a list or a NumPy array into an element."""

import numpy as np
import torch
from torch import Tensor


def holds_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, (list, tuple)) and any(holds_tensor(item) for item in value)
    )


def to_element(
    context: str, value: object, dtype: torch.dtype | None, device: torch.device | None
) -> Tensor:
    """Copies `value` in the array's dtype. `context` starts each error message."""
    if holds_tensor(value):
        raise TypeError(
            f"{context}invalid argument: copying a list of tensors would drop their gradients; "
            "join them with torch.stack"
        )
    try:
        # Through NumPy, which keeps a Python float's full precision.
        exact = torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{context}invalid argument: the value must be a tensor, a number, a list of numbers "
            f"or a NumPy array, got {type(value).__name__} ({error})"
        ) from None

    if dtype is None:
        dtype = exact.dtype if isinstance(value, np.ndarray) else torch.tensor(value).dtype
    if exact.numel() > 0 and not torch.can_cast(exact.dtype, dtype):
        raise TypeError(
            f"{context}dtype mismatch: the array holds {dtype}, got {exact.dtype} values"
        )
    element = exact.to(dtype)
    if not (dtype.is_floating_point or dtype.is_complex or np.array_equal(element, exact)):
        raise ValueError(f"{context}dtype mismatch: the value does not fit in {dtype}")
    return element.to(device or torch.get_default_device())
