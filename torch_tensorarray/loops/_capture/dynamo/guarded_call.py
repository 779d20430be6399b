"""Has Dynamo trace one call, without torch.compile.

torch.compile changes the process for good: it turns off the checks of torch.distributions, and
patches nn.Module and the optimizers. It also rewinds the random generators after each trace, and
with them the numbers of other threads.
"""

import contextlib
import inspect
import os
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from ...._native import binding
from ...._torch.dispatch import PreserveDispatchKeyGuard
from ...._torch.dynamo import (
    CheckFunctionManager,
    CompileContext,
    Frame,
    chromium_event_timed,
    compile_context,
    convert_frame,
    get_guard_fail_reason_helper,
    get_metrics_context,
    torch_function_mode_stack_state_mgr,
)
from ...._torch.names import member
from .needless_guards import drop_guards_on_our_code, without_guards_on

Backend = Callable[[torch.fx.GraphModule, Any], Callable[..., Any]]


@contextlib.contextmanager
def _keeping_this_threads_state() -> Iterator[None]:
    """In place of Dynamo's own wrapper of a trace, which also restores what all threads share."""
    bare = member(convert_frame, "trace_frame").__wrapped__

    def trace_frame(*args: object, **kwargs: object) -> Any:
        modes = list(torch_function_mode_stack_state_mgr.stack)
        with (
            PreserveDispatchKeyGuard(),
            member(convert_frame, "maybe_disable_inference_mode")(),
            member(convert_frame, "maybe_disable_inference_mode_for_fake_prop")(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            member(convert_frame, "reset_user_object_tracking")()
            return bare(*args[:6], modes, *args[7:], **kwargs)

    with (
        torch_function_mode_stack_state_mgr,
        mock.patch.object(convert_frame, "trace_frame", trace_frame),
    ):
        yield


def _letting_signals_in() -> AbstractContextManager[object]:
    """Between two instructions, since Python's own loops in the step may go on for ever."""
    usual = member(Frame, "step")

    def step(frame: Frame) -> Any:
        binding.run_held_handlers()
        return usual(frame)

    return mock.patch.object(Frame, "step", step)


class GuardedCall:
    """What Dynamo has made of `function(*arguments)`, and the guards under which that holds.

    Make it under the compile lock. `frame_state` is Dynamo's, and lasts from one trace of that
    function to the next. What its parameter `request` holds must never change.
    """

    def __init__(
        self,
        function: types.FunctionType,
        arguments: Sequence[object],
        backend: Backend,
        frame_state: dict[str, object],
    ) -> None:
        code = function.__code__
        self.names = code.co_varnames[: code.co_argcount]
        self._last_request: Callable[[], object] = lambda: None  # That has passed its guards.
        # Guards know some objects only by their address, which a new one may get once they die.
        self.known: list[weakref.ref[Any]] = []
        self.dead: list[object] = []  # With anything in it, the guards are not to be used.
        scope = dict(function.__globals__)  # Dynamo adds to it, and that goes with this object.
        context = CompileContext(member(convert_frame, "get_compile_id")(frame_state))
        with compile_context(context), chromium_event_timed("dynamo"), get_metrics_context():
            frame = code, scope, self._locals(arguments), scope["__builtins__"], ()
            with _keeping_this_threads_state(), _letting_signals_in():
                traced = member(convert_frame, "compile_frame")(
                    *frame, backend, one_graph=True, restart_reasons=set(), frame_state=frame_state
                )
            drop_guards_on_our_code(traced.tracer_output.output_graph, function.__globals__)
            with mock.patch.object(CheckFunctionManager, "id_ref", self._address_of):
                self.guards = traced.build_guards(code).guard_manager
        traced.tracer_output.output_graph.local_scope, self._check = {}, self.guards.root.check
        self._check_the_rest = without_guards_on("request", self.guards.root).check
        # Dynamo wraps the graph so that it is not traced again, which its callers already ensure.
        scope |= {
            name: inspect.unwrap(scope[name]) for name in scope if name.startswith("__compiled_fn")
        }
        self.run = types.FunctionType(traced.bytecode, scope)

    def _address_of(self, value: object, *_: object, **__: object) -> int:
        with contextlib.suppress(TypeError):  # What takes no weak reference is a constant.
            self.known.append(weakref.ref(value, self.dead.append))
        return id(value)

    def _locals(self, arguments: Sequence[object]) -> dict[str, Any]:
        return dict(zip(self.names, arguments))

    def fits(self, arguments: Sequence[object]) -> bool:
        given = dict(zip(self.names, arguments))
        _being_checked.append(self)
        try:
            if given["request"] is self._last_request():
                return not self.dead and self._check_the_rest(given)
            if self.dead or not self._check(given):
                return False
            self._last_request = weakref.ref(given["request"])
            return True
        finally:
            _being_checked.remove(self)

    def failed_guard(self, arguments: Sequence[object]) -> str:
        if self.dead:
            return "the objects that it was traced with are alive"
        return get_guard_fail_reason_helper(self.guards, self._locals(arguments), None, None)


_being_checked: list[GuardedCall] = []


def _give_up_locked_guards() -> None:
    """Guards hold a mutex as they check. In a forked child, no thread would ever release it."""
    for call in _being_checked:
        call.dead.append(None)


os.register_at_fork(after_in_child=_give_up_locked_guards)
