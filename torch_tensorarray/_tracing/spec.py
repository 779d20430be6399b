"""What an array knows of its elements, as in csrc/array/element_spec.cpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(m == n for m, n in zip(a, b))


class Spec:
    def __init__(
        self, dtype: torch.dtype | None, device: torch.device | None, shape: Any, identical: bool
    ) -> None:
        self.dtype, self.device, self.shape, self.identical = dtype, device, shape, identical

    def with_type_of(self, call: str, value: Tensor) -> "Spec":
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{call}invalid argument: the value must be a dense tensor")
        if self.dtype is not None and value.dtype != self.dtype:
            raise TypeError(
                f"{call}dtype mismatch: the array holds {self.dtype} but the value is "
                f"{value.dtype}; convert it with .to()"
            )
        if self.device is not None and value.device != self.device:
            raise ValueError(
                f"{call}device mismatch: the array is on {self.device} but the value is on "
                f"{value.device}; move it with .to()"
            )
        if self.dtype is not None and self.device is not None:
            return self
        return Spec(value.dtype, value.device, self.shape, self.identical)

    def with_shape(self, call: str, shape: Sequence[int]) -> "Spec":
        if self.shape is not None and not (
            len(shape) == len(self.shape)
            and all(m == -1 or m == n for m, n in zip(self.shape, shape))
        ):
            raise ValueError(
                f"{call}shape mismatch: the element shape is {list(self.shape)} "
                f"but got {list(shape)}"
            )
        if not self.identical or self.knows_shape():
            return self
        return Spec(self.dtype, self.device, tuple(shape), True)

    def knows_shape(self, first: int = 0) -> bool:
        return self.shape is not None and all(n != -1 for n in self.shape[first:])

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(tuple(shape), dtype=self.dtype, device=self.device)
