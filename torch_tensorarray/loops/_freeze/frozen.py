"""What `freeze` returns."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.dynamo import never_compile_as_frame
from ..._torch.pytree import tree_flatten
from .._compiler import targets
from .._trees import Positions, Tree
from .arguments import Arguments
from .ranges import cover
from .saving import save
from .variants import Run, Variant

_MOST_KEYS = 1024


class Frozen:
    """A function for inference. It has no state, so threads may share it."""

    def __init__(
        self, function: Callable[..., object], args: tuple[object, ...], dynamic_shapes: Tree
    ) -> None:
        self._arguments = Arguments(function, args, dynamic_shapes)
        with torch.inference_mode(False), torch.no_grad(), targets.standing_alone():
            found = cover(function, self._arguments)
            self._variants = [
                Variant(trace, [box for box, own in found if own is trace])
                for trace in dict.fromkeys(trace for _, trace in found)
            ]
        self._by_key: dict[bytes | None, tuple[Run, Positions]] = {}  # For calls that have passed.

    def _checked(self, args: tuple[object, ...], key: bytes | None) -> tuple[Any, list[Tensor]]:
        tensors, point = self._arguments.take_apart(args)
        variant = next((own for own in self._variants if own.holds_at(point)), None)
        if variant is None:
            raise ValueError(f"frozen: {self._arguments.out_of_range(point)}")
        found = variant.at(point, [tensor.dim() for tensor in tensors]), variant.results
        # A dict in another order has its tensors in another order.
        if key is not None and tree_flatten(args)[1] == self._arguments.structure:
            if len(self._by_key) >= _MOST_KEYS:
                self._by_key = {}
            self._by_key[key] = found
        return found, tensors

    def __call__(self, *args: object) -> Any:
        key, tensors, _ = binding.describe(args, None)
        if (found := self._by_key.get(key)) is None:
            found, tensors = self._checked(args, key)
        if binding.is_transformed(tensors):
            raise RuntimeError("frozen: it has no gradients, and takes no transform of torch.func")
        return found[1].among(found[0](tensors))

    def save(self, folder: str | os.PathLike[str], name: str = "model") -> None:
        """Writes `NAME.h`, `NAME.cpp` and `CMakeLists.txt`, which need only a C++17 compiler."""
        save(self._arguments, self._variants, Path(folder), name)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "frozen: it cannot be pickled or copied; save it as C++, or keep the model and freeze "
            "that again"
        )


never_compile_as_frame(Frozen.__call__)
