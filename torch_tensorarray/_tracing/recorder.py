"""The backend of the public class while it is traced.

A recorder parses each call, runs it on a `TracedArray`, and notes it in a journal. Under Dynamo
the journal is assigned to `core.journal`. If the core outlives the graph, Dynamo repeats that
assignment after the graph has run, with real tensors, and the setter replays the calls on the
real array. So the C++ rules have the last word, and no fake tensor reaches them.

An array from outside the graph is *live*. Its writes only go into the journal, until a read needs
them. A graph that just writes therefore has no guard on the array or on the index.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._native import binding
from .._torch.pytree import tree_map_only
from .._torch.script import is_tracing
from . import arguments, faults, tracer
from .arguments import Index, Slots
from .block import BlockStore
from .rebuild import calls_that_rebuild
from .rules import Flags, TracedArray
from .spec import Spec

Entry = tuple[str, tuple[Any, ...]]
_OPERATION_NAMES = {
    "get": "__getitem__",
    "set": "__setitem__",
    "length": "__len__",
    "write_if": "write",
    "append_if": "append",
}


def public_name(operation: str) -> str:
    return _OPERATION_NAMES.get(operation, operation)


def call_prefix(operation: str, name: str) -> str:
    """The start of an error message."""
    label = f" on '{name}'" if name else ""
    return f"TensorArray.{public_name(operation)}{label}: "


def _copy(value: Tensor) -> Tensor:
    return value.clone()  # On one line, because jit.trace's check compares source lines.


class Recorder:
    __slots__ = (
        "array",
        "is_closed",
        "journal",
        "label",
        "live_core",
        "serves_gradients",
        "unapplied",
    )

    def __init__(self, journal: list[Entry], core: Any = None) -> None:
        self.journal = journal
        self.live_core = core
        self.array: Any = None  # For a live array, made by the first read.
        self.unapplied: list[Entry] = []
        self.label, self.is_closed, self.serves_gradients = "", False, False

    def init(self, *options: Any) -> None:
        dtype, size, grows, clears, shape, identical, name, device, overwrite, contiguous = options
        if not isinstance(name, str) or not (dtype is None or isinstance(dtype, torch.dtype)):
            raise TypeError(
                "TensorArray.__init__: invalid argument: name must be a str, dtype a torch.dtype"
            )
        call = call_prefix("__init__", name)
        size = arguments.known(call, "size", arguments.integer(call, "size", size))
        arguments.check_not_too_large(call, "size", size, arguments.MAX_SLOTS)
        if shape is not None:
            shape = tuple(
                -1 if n is None else arguments.integer(call, "a length", n) for n in shape
            )
            if not is_tracing():  # There a length is a tensor, and may stay one.
                shape = tuple(arguments.known(call, "element_shape", n) for n in shape)
        if size < 0 or any(n < -1 for n in shape or ()):
            raise ValueError(f"{call}invalid argument: the size or an element length is negative")
        if device is not None:
            device = torch.empty(0, device=device).device
        if contiguous and overwrite:
            raise ValueError(f"{call}invalid argument: contiguous=True excludes overwrite=True")
        spec = Spec(dtype, device, shape, identical or contiguous)
        self.array = TracedArray(spec, Flags(grows, clears, overwrite, contiguous, False), size)
        self.label = name
        parsed = (dtype, size, grows, clears, shape, identical, name, device, overwrite, contiguous)
        self.journal.append(("init", parsed))

    def _look_at_live_array(self) -> None:
        view = self.live_core.view
        self.label, dtype, device, shape, flags = view.options
        grows, clears, identical, overwrite, contiguous, closed, *others = flags
        serves_gradients, has_block, knows_length = others
        self.serves_gradients = serves_gradients
        if serves_gradients and is_dynamo_compiling():
            self._eager_only("read")
        self.is_closed = closed
        self.array = TracedArray(
            Spec(dtype, device, shape, identical),
            Flags(grows, clears, overwrite, contiguous, True),
            view.size.shape[0] - 2,
            view,
        )
        if has_block:
            tensors = view.block
            if tensors is None:
                raise RuntimeError(f"{call_prefix('read', self.label)}a view {faults.EDITED}")
            self.array.store = BlockStore(*tensors)
            if not knows_length:
                self.array.written_length = self.array.store.lengths.max()

    def _run(self, operation: str, values: tuple[object, ...]) -> Any:
        if operation == "close":
            self.is_closed = True
            return None
        call = call_prefix(operation, self.label)
        if self.is_closed:
            raise RuntimeError(f"{call}the array is closed; make a new one")
        # jit.trace records no grad mode, and wants the same graph when it checks under no_grad.
        if torch.is_grad_enabled() or is_tracing() or not self.array.has_history():
            return self._apply(call, operation, values)
        # The call may rebuild the block, and the other elements must keep their history.
        with torch.enable_grad():
            result = self._apply(call, operation, values)
        if operation in ("read", "get") and not self.array.flags.contiguous:
            return result
        return tree_map_only(Tensor, lambda tensor: tensor.detach(), result)

    def _apply(self, call: str, operation: str, values: tuple[object, ...]) -> object:
        method = getattr(self.array, operation)
        is_half = self.array.spec.dtype in (torch.float16, torch.bfloat16)
        if is_half and torch.is_autocast_enabled("cpu"):  # Its joins refuse the other half dtype.
            with torch.autocast("cpu", enabled=False):
                return method(call, *values)
        return method(call, *values)

    def _up_to_date(self) -> TracedArray:
        if self.array is None:
            self._look_at_live_array()
        for operation, values in self.unapplied:
            self._run(operation, values)
        self.unapplied = []
        return self.array

    def _change(self, operation: str, *values: object) -> None:
        if self.live_core is None:
            self._run(operation, values)
        else:
            self.unapplied.append((operation, values))
        self.journal.append((operation, values))

    def _query(self, operation: str, *values: object) -> Any:
        self._up_to_date()
        result = self._run(operation, values)
        self.journal.append((operation, values))
        return result

    def _stand_in(self, value: Tensor) -> Tensor:
        """A copy, because a graph has no version counters to catch an edit.

        Inductor drops one that is not needed. The default storage keeps a reference in eager mode,
        and with it the history, even under no_grad.
        """
        if (
            torch.is_grad_enabled()
            or not value.requires_grad
            or self._up_to_date().flags.contiguous
        ):
            return _copy(value)
        with torch.enable_grad():
            return _copy(value)

    def _index(self, operation: str, index: object) -> Index:
        return arguments.integer(call_prefix(operation, self.label), "index", index)

    def _indices(self, operation: str, indices: object) -> Slots:
        return arguments.integers(call_prefix(operation, self.label), "indices", indices)

    def _value(self, operation: str, value: object, is_element: bool = False) -> Tensor:
        if isinstance(value, Tensor):
            return self._stand_in(value) if is_element else value.clone()
        return arguments.from_python(
            call_prefix(operation, self.label), value, self.dtype(), self.device()
        )

    def write(self, index: Index, value: object) -> None:
        self._change("write", self._index("write", index), self._value("write", value, True))

    def set(self, index: object, value: object) -> None:
        self._change("set", self._index("set", index), self._value("set", value, True))

    def append(self, value: object) -> None:
        self._change("append", self._value("append", value, True))

    def write_if(self, index: object, value: object, mask: object) -> None:
        mask = arguments.flag(call_prefix("write", self.label), mask)
        index = 0 if mask is False else self._index("write", index)
        self._change("write_if", index, self._value("write", value, True), mask)

    def append_if(self, value: object, mask: object) -> None:
        mask = arguments.flag(call_prefix("append", self.label), mask)
        self._change("append_if", self._value("append", value, True), mask)

    def scatter(self, indices: object, value: object) -> None:
        self._change("scatter", self._indices("scatter", indices), self._value("scatter", value))

    def unstack(self, value: object, dim: object) -> None:
        self._change("unstack", self._value("unstack", value), dim)

    def split(self, value: object, lengths: object) -> None:
        self._change("split", self._value("split", value), self._indices("split", lengths))

    def write_rows(self, index: object, value: object, mask: object) -> None:
        if mask is not None:
            mask = arguments.mask(call_prefix("write_rows", self.label), mask)
        self._change(
            "write_rows", self._indices("write_rows", index), self._value("write_rows", value), mask
        )

    def read_rows(self, index: object) -> Tensor:
        return self._query("read_rows", self._indices("read_rows", index))

    def lengths(self) -> Tensor:
        return self._query("lengths")

    def assign(self, values: Tensor, cells: Tensor, lengths: Tensor) -> None:
        self._change("assign", values, cells, lengths)

    def open_array(self) -> TracedArray:
        self.size()  # Raises if it is closed.
        return self.array

    def close(self) -> None:
        self._change("close")

    def read(self, index: object) -> Tensor:
        return self._stand_in(self._query("read", self._index("read", index)))

    def get(self, index: object) -> Tensor:
        return self._stand_in(self._query("get", self._index("get", index)))

    def gather(self, indices: object) -> Tensor:
        return self._query("gather", self._indices("gather", indices))

    def stack(self, dim: object) -> Tensor:
        return self._query("stack", dim)

    def concat(self) -> Tensor:
        return self._query("concat")

    def slice(self, start: object, stop: object) -> Tensor:
        start, stop = (None if at is None else self._index("slice", at) for at in (start, stop))
        return self._query("slice", start, stop)

    def jagged_parts(self) -> tuple[Tensor, list[int]]:
        return self._query("jagged_parts")

    def size(self) -> int:
        self._up_to_date()
        return self._run("size", ())

    def length(self) -> int:
        self._up_to_date()
        return self._run("length", ())

    def dtype(self) -> torch.dtype | None:
        return self._up_to_date().spec.dtype

    def device(self) -> torch.device | None:
        return self._up_to_date().spec.device

    def element_shape(self) -> list[int] | None:
        shape = self._up_to_date().spec.shape
        return None if shape is None else list(shape)

    def name(self) -> str:
        return self.label if self.live_core is None else self.live_core.view.options[0]

    def closed(self) -> bool:
        self._up_to_date()
        return self.is_closed

    def repr(self) -> str:
        if is_dynamo_compiling():
            self._eager_only("__repr__")
        return f"TensorArray(name={self.label!r}, traced)"

    def to(self, device: Any) -> Any:
        device = torch.empty(0, device=device).device
        return self._converted("to", lambda value: value.to(device), device)

    def detach(self) -> Any:
        return self._converted("detach", lambda value: value.detach(), None)

    def _converted(
        self, operation: str, convert: Callable[[Tensor], Tensor], device: torch.device | None
    ) -> Any:
        """A new array, made by calls that give this one's state, with converted tensors."""
        array, call = self.open_array(), call_prefix(operation, self.name())
        is_live = self.live_core is not None
        (_, options), *entries = (
            calls_that_rebuild(call, self.label, array) if is_live else self.journal
        )
        core = new_core(options if device is None else (*options[:7], device, *options[8:]))
        copy = recorder_of(core)
        for name, values in entries:
            copy._query(name, *[convert(v) if isinstance(v, Tensor) else v for v in values])
        return core

    def _eager_only(self, operation: str) -> None:
        tracer.refuse(
            f"{call_prefix(operation, self.label)}gradient arrays, retain_grad, handles and repr "
            "cannot be in a graph; use them outside, or allow a graph break (torch.compile with "
            "fullgraph=False)"
        )

    def grad(self, source: str) -> None:
        self._eager_only("grad")

    def grad_with_shape(self, source: str, shape: object) -> None:
        self._eager_only("grad_with_shape")

    def retain_grad(self, source: str) -> None:
        self._eager_only("retain_grad")

    def handle(self) -> None:
        self._eager_only("handle")

    state = handle


class _WithoutTracerWarnings:
    """Under jit.trace, comparing two shapes warns. The rules compare them only to raise."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def _quietly(self, name: str, *values: object) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__package__)
            return getattr(self._recorder, name)(*values)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._quietly, name)


def _attach(core: Any, live_core: Any) -> None:
    journal: list[Entry] = []
    tracer.assign(core, "recorder", Recorder(journal, live_core))
    tracer.assign(core, "journal", journal)


def new_core(options: tuple[object, ...]) -> Any:
    if is_dynamo_compiling():
        core = binding.Core()
        _attach(core, None)
    else:  # Export and jit.trace run Python for real, and keep no array afterwards.
        core = _WithoutTracerWarnings(Recorder([])) if is_tracing() else Recorder([])
    recorder_of(core).init(*options)
    return core


def recorder_of(core: Any) -> Any:
    if not isinstance(core, binding.Core):
        return core
    if core.recorder is None:
        if tracer.is_exporting():
            raise RuntimeError(
                "TensorArray: invalid state: export and tracing cannot see this array's state; "
                "build a TensorArray inside the model, or use torch.compile or torch.jit.script"
            )
        core.view.token.dim()  # Dynamo guards that two tensors are distinct, but not objects.
        if (arrays := tracer.recall("arrays_of_the_step")) is not None:
            return arrays.of_the_closure(core)
        _attach(core, core)
    return core.recorder
