"""Keeps torch's tracers from being felt outside the call that needs them.

They keep their state for the whole process, and cannot take an exception at every point. So one
thread traces at a time, a fork waits for it, and signal handlers run only between its operators.
"""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from .._native import binding
from .._torch.dispatch import FakeTensorMode
from .._torch.dynamo import compile_lock
from .._torch.names import member
from .._torch.patches import without_fx_patches
from ._retracing import count_compilation

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Dynamo takes some hundred frames from one step to the step of a loop in it.
_FRAMES_FOR_A_LOOP = 500
_MOST_ROOMS = 18
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05

_rooms: list[int] = []

# A thread may hold both. It takes the one for tracing first.
_tracing_lock, compiling_lock = threading.RLock(), threading.RLock()

for _lock in (compiling_lock, _tracing_lock):  # A fork takes them in reverse.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _free_dynamos_lock() -> None:
    """In a forked child, which lacks the thread that may have held it."""
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
    else:
        member(compile_lock, "_at_fork_reinit")()


os.register_at_fork(after_in_child=_free_dynamos_lock)


@contextlib.contextmanager
def room_for_a_loop() -> Iterator[None]:
    """Under the compile lock: the tracers' frames do not count against the limit of recursion."""
    # Loops that nest without end still have to meet that limit, before the C stack runs out.
    frames = _FRAMES_FOR_A_LOOP if len(_rooms) < _MOST_ROOMS else 0
    _rooms.append(frames)
    binding.allow_deeper_calls(frames)
    try:
        yield
    finally:
        binding.allow_deeper_calls(-_rooms.pop())


@contextlib.contextmanager
def _without_logged_mistakes() -> Iterator[None]:
    """Fake tensors log a page of traceback for an error that they also raise."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.exc_info is None

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def isolated(trace: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that traces. It should call `binding.run_held_handlers` now and then."""

    def alone(call: Callable[[], _Result]) -> _Result:
        while not compile_lock.acquire(timeout=_SECONDS_BETWEEN_SIGNAL_CHECKS):
            binding.run_held_handlers()
        count_compilation()
        try:
            with _tracing_lock, without_fx_patches(), room_for_a_loop(), _without_logged_mistakes():
                return call()
        finally:
            compile_lock.release()

    @functools.wraps(trace)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return binding.call_holding_signals(alone, functools.partial(trace, *args, **kwargs))

    return call
