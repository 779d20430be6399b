"""Questions and requests to whichever tracer is running."""

import logging
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.dispatch import disable_current_modes
from .._torch.dynamo import (
    CompileContext,
    ComptimeContext,
    Frame,
    InstructionTranslator,
    OutputGraph,
    Unsupported,
    VariableTracker,
    as_variable,
    comptime,
    config,
    current_output,
    dynamo_frame,
    dynamo_variable,
    graph_break,
    never_compile_as_frame,
)
from .._torch.functorch import peek_interpreter_stack
from .._torch.names import member
from .._torch.script import is_tracing, script_if_tracing
from .._torch.sizes import assert_async

# A frame in one of these folders is not the user's.
LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Runs for real, because Dynamo of torch 2.11 takes torch's own for true in every trace."""
    return torch.compiler.is_exporting()


never_compile_as_frame(is_exporting)


@torch.compiler.assume_constant_result
def wants_one_graph() -> bool:
    """Under Dynamo: whether a graph break would be an error."""
    frame = InstructionTranslator.current_tx()
    return bool(frame.one_graph or frame.output.current_tx.error_on_graph_break)


@torch.compiler.assume_constant_result
def may_specialize() -> bool:
    """Under Dynamo: whether to compile for this call's index, though the next may differ.

    A graph break is cheaper from the second compilation on. Without that choice, go on until just
    before the recompile limit, whose own error would not name the cause.
    """
    compile_id = CompileContext.current_compile_id()
    assert compile_id is not None and compile_id.frame_compile_id is not None
    allowed = member(config, "recompile_limit") - 1 if wants_one_graph() else 1
    return compile_id.frame_compile_id < allowed


@torch.compiler.assume_constant_result
def log(message: str) -> bool:
    """Dynamo would break its graph at a logger."""
    logging.getLogger("torch_tensorarray").info(message)
    return True


def _call_for_real(context: ComptimeContext) -> None:
    frame, function = dynamo_frame(context), dynamo_variable(context, "function").get_function()
    given = [argument.realize() for argument in dynamo_variable(context, "arguments").items]
    frame.symbolic_locals["result"] = as_variable(frame, function(frame, *given))


def for_real(function: Callable[..., object], *arguments: object) -> Any:
    """Under Dynamo: calls a function as it traces, with its frame and its stand-ins for those.

    That function returns a constant or a stand-in.
    """
    result = None
    comptime(_call_for_real)
    del function, arguments  # Dynamo forgets a variable that no later line names.
    return result


def _assign(
    frame: Frame, owner: VariableTracker, name: VariableTracker, value: VariableTracker
) -> None:
    member(frame.output.side_effects, "store_attr")(owner, name.as_python_constant(), value)


def assign(owner: object, name: str, value: object) -> None:
    """Under Dynamo: sets an attribute for the rest of the trace, and for real after the graph.

    A plain assignment does that too, but from torch 2.16 on not if the setter is written in C.
    """
    for_real(_assign, owner, name, value)


def notes_of(output: OutputGraph) -> dict[str, VariableTracker]:
    """What `remember` has kept, as Dynamo's stand-ins."""
    return vars(output).setdefault("tensorarray_notes", {})


def _remember(frame: Frame, name: VariableTracker, value: VariableTracker) -> None:
    notes_of(frame.output)[name.as_python_constant()] = value


def remember(name: str, value: object) -> None:
    """Under Dynamo: keeps a value for the rest of the trace, where a global would be an effect."""
    for_real(_remember, name, value)


@torch.compiler.assume_constant_result
def remembers(name: str) -> bool:
    """It is traced sooner than `recall`."""
    return name in notes_of(current_output())


def _recall(frame: Frame, name: VariableTracker) -> VariableTracker | None:
    return notes_of(frame.output).get(name.as_python_constant())


def recall(name: str) -> Any:
    return for_real(_recall, name)


@torch.compiler.assume_constant_result
def python_draws() -> int:
    """Under Dynamo: how often the frame has drawn from Python's `random`, or made a generator."""
    output = current_output()
    kinds = [type(seen).__name__ for seen in member(output, "variable_tracker_cache").values()]
    return len(member(output, "random_calls")) + kinds.count("RandomClassVariable")


@torch.compiler.assume_constant_result
def hooks_on_inputs() -> int:
    """Under Dynamo: how many hooks the frame has put on tensors from outside it."""
    return len(member(current_output().side_effects, "tensor_hooks"))


@torch.compiler.assume_constant_result
def has_symbolic_negative_zero() -> bool:
    """Under Dynamo: whether a Python float that has become a symbol is -0.0 in this call."""
    graph = member(current_output(), "root_tracer").graph
    inputs = [node.meta.get("grapharg") for node in graph.find_nodes(op="placeholder")]
    floats = [given.example for given in inputs if given and given.pass_arg_as_tensor]
    with disable_current_modes():
        return any(repr(torch.as_tensor(number).tolist()) == "-0.0" for number in floats)


@torch.compiler.assume_constant_result
def is_in_a_transform() -> bool:
    """One of torch.func's. Dynamo enters those for real."""
    return peek_interpreter_stack() is not None


@torch.compiler.assume_constant_result
def is_outermost() -> bool:
    """Under Dynamo: whether outside any step, branch or other region."""
    return member(current_output(), "current_tracer").parent is None


@torch.compiler.assume_constant_result
def is_in_the_outermost_step() -> bool:
    return member(current_output(), "current_tracer").parent.parent is None


@torch.compiler.assume_constant_result
def warn_before_giving_up(consequence: str) -> bool:
    """Under Dynamo: warns if it will not compile this function again."""
    count = CompileContext.current_compile_id().frame_compile_id + 1
    if count == member(config, "recompile_limit") and not wants_one_graph():
        warnings.warn(
            f"torch_tensorarray: a function has been compiled {count} times. Where it needs "
            f"compiling again, {consequence}. TORCH_LOGS=recompiles shows what keeps changing",
            stacklevel=1,
        )
    return True


def present_value(variable: VariableTracker) -> Any:
    """Of one of Dynamo's stand-ins, for a message. A symbol gives its value in this call."""
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if hasattr(variable, "format_string"):
        named = {name: present_value(value) for name, value in variable.sym_kwargs.items()}
        return variable.format_string.format(*map(present_value, variable.sym_args), **named)
    if isinstance(getattr(variable, "items", None), list):
        return list(map(present_value, variable.items))
    number = getattr(variable, "sym_num", None)
    return f"<{variable.python_type_name()}>" if number is None else number.node.hint


def _fail_briefly(frame: Frame, message: VariableTracker) -> NoReturn:
    """Dynamo would add its advice on graph breaks, and every frame of ours."""
    error = Unsupported(present_value(message))
    frames = [own for own in error.real_stack if not own.filename.startswith(LIBRARIES)]
    error.real_stack = traceback.StackSummary.from_list(frames[-1:])
    raise error


def refuse(message: str) -> NoReturn:
    """Gives up on tracing this call. torch.compile runs it eagerly, unless it wants one graph."""
    if is_dynamo_compiling():
        if wants_one_graph():
            for_real(_fail_briefly, message)
        log(message)
        graph_break(msg=message)
    raise RuntimeError(message)


def _raise_unless(condition: Tensor, message: str) -> Tensor:
    if not bool(condition):
        raise RuntimeError(message)
    return condition  # A traced call needs a result.


def require(condition: Tensor, message: str) -> None:
    """Makes the graph fail with `message` unless all of `condition` holds."""
    if not is_dynamo_compiling() and is_tracing():
        # jit.trace drops an operator that has no result, but keeps a scripted branch.
        script_if_tracing(_raise_unless)(condition.all(), message)
    else:
        assert_async(condition.all(), _printable(message))


@torch.compiler.assume_constant_result
def _printable(message: str) -> str:
    """Inductor pastes the message into source code."""
    return "".join(
        c if c.isascii() and (c.isalnum() or c in "'.,:;=_()[]-") else " " for c in message
    )
