"""Steps in where Dynamo would treat a number in a tensor as a tensor, and Python would not.

Every step may index a list with one. In the step of `roll`, whose author has never heard of such
numbers, each use is either known to act as Python's, or refused.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any
from unittest import mock

import torch

from ...._torch.dynamo import Frame, Instruction, OutputGraph, VariableTracker, call_traced, fake_of
from ...._torch.names import member
from ..branches.paths import Paths
from ..dynamo.graphs import origins_of, storages_from_outside, storages_of
from ..errors.refusals import refuse_at
from . import items, number_calls
from .heap import are_same
from .intercepted_calls import VARYING_NUMBER, has_a_number, intercepted_call, runs_users_code
from .numbers import is_marked

_IDENTITY = "it asks whether two tensors are one, which may change from step to step"

# With how many of the stack's values they take.
_REFUSED = dict.fromkeys("LOAD_ATTR LOAD_METHOD UNARY_INVERT GET_ITER SET_ADD".split(), 1)
_REFUSED |= dict.fromkeys(["FORMAT_SIMPLE", "CONVERT_VALUE"], 1)
_REFUSED |= {"FORMAT_WITH_SPEC": 2, "MATCH_CLASS": 3}


def _is_an_index(variable: VariableTracker) -> bool:
    if not variable.realize().is_tensor():
        return False
    tensor = fake_of(variable)
    return tensor.dim() == 0 and not (tensor.is_floating_point() or tensor.is_complex())


def _is_a_sequence(variable: VariableTracker) -> bool:
    return not variable.realize().is_tensor() and issubclass(
        variable.python_type(), items.CONTAINERS
    )


def _assign_part(value: object, tensor: torch.Tensor, name: str) -> None:
    getattr(tensor, name)[...] = value


def _is_a_mismatch(*pair: VariableTracker) -> bool:
    """Such as `tensor == None`, which gives a bool and no tensor."""
    others = [variable for variable in pair if not variable.realize().is_tensor()]
    return (
        len(others) == 1
        and others[0].is_python_constant()
        and others[0].python_type() in (NoneType, str)
    )


def _constant(left: object, right: object, answer: bool) -> bool:
    return answer


def _replacement(frame: Frame, instruction: Instruction, is_rolled: bool) -> tuple[Any, ...] | None:
    """How many values it takes from the stack, the function for those, and its other arguments."""
    name, stack = instruction.opname, frame.stack
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argval == "[]"):
        if _is_an_index(stack[-1]) and _is_a_sequence(stack[-2]):
            return 2, items.item_at
    if name == "STORE_ATTR" and instruction.argval in ("real", "imag"):
        return (2, _assign_part, instruction.argval) if stack[-1].realize().is_tensor() else None
    if name == "COMPARE_OP" and instruction.argval in ("==", "!=") and _is_a_mismatch(*stack[-2:]):
        return 2, _constant, instruction.argval == "!="
    if not is_rolled:
        return None
    if name == "UNARY_NOT" and stack[-1].realize().is_tensor():
        return 1, number_calls.negation
    if name == "CONTAINS_OP" and has_a_number(stack[-2]) and not stack[-1].realize().is_tensor():
        return 2, number_calls.contains, bool(instruction.argval)
    if name == "IS_OP" and is_marked(stack[-2]) and stack[-1].python_type() is bool:
        return 2, number_calls.is_the_bool, bool(instruction.argval)
    return None


def _may_be_one_tensor(*pair: VariableTracker) -> bool:
    """At some steps, though the trace has two."""
    if not all(variable.realize().is_tensor() for variable in pair) or are_same(*pair):
        return False
    nodes = [variable.as_proxy().node for variable in pair]
    are_given = all(origins_of(node) & storages_from_outside(node.graph) for node in nodes)
    are_fixed = all(variable.source is not None for variable in pair)  # Dynamo guards on those.
    is_selected = any(origins_of(node) != storages_of(node) for node in nodes)
    return is_selected or (are_given and not are_fixed)


def _is_refused(frame: Frame, instruction: Instruction) -> bool:
    name, stack = instruction.opname, frame.stack
    if name in ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR") and has_a_number(stack[-1]):
        return issubclass(stack[-2].python_type(), (*items.CONTAINERS, dict, str))
    if name in ("BUILD_MAP", "BUILD_SET") and instruction.argval:
        stride = 2 if name == "BUILD_MAP" else 1
        return any(map(has_a_number, stack[-stride * instruction.argval :: stride]))
    if name == "IS_OP":
        return _may_be_one_tensor(*stack[-2:])
    if name == "MAP_ADD":
        return has_a_number(stack[-2])
    count = 1 + bool(instruction.arg & 4) if name == "FORMAT_VALUE" else _REFUSED.get(name)
    return count is not None and any(map(is_marked, stack[-count:]))


def _take_instruction(usual: Callable[[Frame], bool], frame: Frame) -> bool:
    at, is_rolled = frame.instruction_pointer, Paths.of(frame.output) is not None
    if at is None or not runs_users_code(frame):
        return usual(frame)
    instruction = frame.instructions[at]
    if found := _replacement(frame, instruction, is_rolled):
        frame.current_instruction, frame.instruction_pointer = instruction, at + 1
        result = call_traced(frame, found[1], *frame.popn(found[0]), *found[2:])
        frame.stack += [] if instruction.opname.startswith("STORE") else [result]
        return True
    if is_rolled and _is_refused(frame, instruction):
        frame.current_instruction = instruction
        is_of_tensors = instruction.opname == "IS_OP"
        refuse_at(frame, _IDENTITY if is_of_tensors else f"it needs the value of {VARYING_NUMBER}")
    return usual(frame)


@contextlib.contextmanager
def intercepting(output: OutputGraph) -> Iterator[None]:
    """Under the compile lock, for the trace of a step. It has no paths until it asks for them."""
    outer = Paths.of(output)
    with contextlib.ExitStack() as stack:
        if "tensorarray_paths" not in vars(output):  # Otherwise an outer step has seen to this.
            step, call = (member(Frame, name) for name in ("step", "call_function"))
            plain = functools.partial(_take_instruction, step)

            def take(frame: Frame) -> bool:
                if (paths := output.tensorarray_paths) is not None:
                    return paths.take_instruction(frame, plain)
                return plain(frame) if runs_users_code(frame) else step(frame)

            stack.enter_context(mock.patch.object(Frame, "step", take))
            intercepted = functools.partialmethod(intercepted_call, call)
            stack.enter_context(mock.patch.object(Frame, "call_function", intercepted))
            stack.callback(delattr, output, "tensorarray_paths")
        output.tensorarray_paths = outer
        try:
            yield
        finally:
            output.tensorarray_paths = outer
