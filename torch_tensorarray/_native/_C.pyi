"""The binding that csrc/python builds."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")

compiler: str
has_cuda: bool
can_load_kernels: bool

# It has the methods of the public class, which checks none of their arguments beforehand.
Core: Any

def from_handle(handle: Any) -> Any: ...
def from_state(state: Any) -> Any: ...
def set_value_converter(convert: Callable[..., Tensor]) -> None: ...
def tensor_at(*arguments: Any) -> Tensor: ...
def is_tracing() -> bool: ...
def has_dispatch_mode() -> bool: ...
def has_tangent(tensor: Tensor) -> bool: ...
def is_transformed(tensors: Sequence[Tensor | None]) -> bool: ...
def call_with_all_of_torch(function: Callable[[], Any]) -> Any: ...
def allow_deeper_calls(frames: int) -> None: ...
def call_holding_signals(function: Callable[..., _Result], *arguments: Any) -> _Result: ...
def run_held_handlers() -> None: ...

class EditWatch:
    def __init__(self, tensor: Tensor) -> None: ...
    def saw_an_edit(self) -> bool: ...

# The interpreter of csrc/loop. Buffers and symbols go by their numbers.

class Size:
    def __init__(self, constant: int, terms: Sequence[tuple[Sequence[int], int]]) -> None: ...

class BufferView:
    def __init__(
        self,
        buffer: int,
        offset: Size,
        sizes: Sequence[Size],
        strides: Sequence[Size],
        is_as_given: bool,
    ) -> None: ...

class Origin(enum.Enum):
    GIVEN = 0
    GIVEN_WITH_ANY_STRIDES = 1
    TEMPORARY = 2
    LATER = 3

class Buffer:
    def __init__(
        self,
        origin: Origin,
        sizes: Sequence[Size],
        dtype: torch.dtype,
        device: torch.device,
        constant: Tensor | None,
    ) -> None: ...

class KernelLibrary:
    def __init__(self, path: str) -> None: ...

class Instruction: ...

class Program:
    def __init__(
        self,
        buffers: Sequence[Buffer],
        symbol_count: int,
        call_count: int,
        body: Sequence[Instruction],
    ) -> None: ...
    def allocate(self, buffers: Sequence[int], symbols: Sequence[int]) -> list[Tensor]: ...
    def run(
        self, given: Sequence[Tensor | None], symbols: Sequence[int]
    ) -> tuple[int, list[int]] | None: ...

class OwnGenerators:
    def __init__(self, states: Sequence[tuple[torch.device, Tensor]]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

_Body = Sequence[Instruction]

def has_own_generators() -> bool: ...
def advance_default_generator(device: torch.device, before: Tensor, after: Tensor) -> bool: ...
def failed_call() -> int | None: ...
def host_kernel(
    library: KernelLibrary, name: str, buffers: Sequence[int], symbols: Sequence[int]
) -> Instruction: ...
def device_kernel(
    binary: bytes,
    name: str,
    device: torch.device,
    blocks: int,
    threads: int,
    shared_bytes: int,
    buffers: Sequence[int],
    symbols: Sequence[int],
) -> Instruction: ...
def operator_call(
    schema: torch.FunctionSchema,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    inputs: Sequence[tuple[Tensor, BufferView]],
    numbers: Sequence[tuple[Size, int, int | None]],
    results: Sequence[BufferView | None],
    number: int,
) -> Instruction: ...
def loop(
    first: int, count: int | None, total: Size, stride: Size, descends: bool, body: _Body
) -> Instruction: ...
def while_loop(goes_on: BufferView, body: _Body) -> Instruction: ...
def branch(condition: Size | BufferView, body: _Body, otherwise: _Body) -> Instruction: ...
def let(
    symbol: int, source: BufferView, allocations: Sequence[int], body: _Body
) -> Instruction: ...
def redraw(device: torch.device, state: BufferView, body: _Body) -> Instruction: ...
def window(window: int, source: int, first: Size, count: Size) -> Instruction: ...
