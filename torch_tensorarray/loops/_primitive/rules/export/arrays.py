"""An array in an exported step, as operations on the three tensors of its block."""

from typing import Any

import torch
from torch import Tensor

from ....._torch.dispatch import OpOverload
from ....._tracing.block import BlockStore
from ....._tracing.recorder import call_prefix
from ...._compiler.ir.interface import Block
from ...._step import array_markers as markers


class ExportedFlow:
    """Stands for an array's flow, so each marker of that array comes to its method here."""

    def __init__(self, block: Block) -> None:
        self.store = BlockStore(*block)

    def block(self) -> Block:
        return Block(self.store.values, self.store.cells, self.store.lengths)

    @classmethod
    def __torch_function__(
        cls, marker: OpOverload, types: object, args: Any, kwargs: Any = None
    ) -> Any:
        methods = {
            markers.read_marker: cls._read,
            markers.write_marker: cls._write,
            markers.lengths_marker: cls._lengths,
        }
        return methods[marker](*args)  # type: ignore[operator]

    def _read(self, index: Tensor, *arguments: Any) -> tuple[Tensor, "ExportedFlow"]:
        _, _, access, _, has_zeros, *names = arguments
        call, clears = call_prefix(*names), access == markers.READ_AND_CLEAR
        if index.dim() == 2:
            return self.store.read_rows(call, index[0])[None], self
        return self.store.read(call, index, clears, has_zeros), self

    def _write(
        self, index: Tensor, rows: Tensor, mask: Tensor | None, *arguments: Any
    ) -> "ExportedFlow":
        _, overwrites, *names = arguments
        call = call_prefix(*names)
        if index.dim() == 2:
            mask = torch.ones_like(index[0], dtype=torch.bool) if mask is None else mask
            self.store.write_rows(call, index[0], rows[0], mask)
        elif mask is None:
            self.store.write(call, index, rows, overwrites)
        else:
            self.store.write_if(call, index, rows[0], mask, overwrites)
        return self

    def _lengths(self, *_: object) -> tuple[Tensor, "ExportedFlow"]:
        return self.store.lengths.clone(), self
