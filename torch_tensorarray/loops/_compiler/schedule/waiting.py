"""Lets a `while_loop` on a GPU take a chunk of steps before the host waits for its flag.

The device reads the flag itself at each step, so the steps after the last one change nothing.
"""

import torch

from ...._torch.names import member
from .. import targets
from ..ir.instructions import (
    AtenCall,
    Body,
    Branch,
    Instruction,
    Kernel,
    Loop,
    Map,
    Nest,
    Region,
    While,
)
from ..ir.operators import Op
from ..ir.sizes import Symbol, typical
from ..ir.values import View

_STEPS_IN_A_KERNEL = 256
_MOST_STEPS_IN_LAUNCHES = 8
_MOST_IDLE_BYTES = 2**26  # ATen goes through so many in about the time of a wait.

# ATen cannot skip a step. These run idle: they fill only a temporary, and no value makes them fail.
_HARMLESS = set(
    """
    _log_softmax _softmax addmm all amax amin any argmax argmin baddbmm bmm cat cumsum logsumexp
    mean mm native_layer_norm sum
    """.split()
)


def _can_idle(instruction: Instruction, device: torch.device) -> bool:
    if isinstance(instruction, Kernel):
        return instruction.device == device
    return (
        isinstance(instruction, AtenCall)
        and instruction.op.namespace == "aten"
        and member(instruction.op, "_opname") in _HARMLESS
    )


def _chunk_of(loop: While) -> Instruction | None:
    flag, device = loop.goes_on, loop.goes_on.device
    if not all(_can_idle(instruction, device) for instruction in loop.body):
        return None
    calls = [instruction for instruction in loop.body if not isinstance(instruction, Kernel)]
    step = [i for kernel in loop.body if isinstance(kernel, Kernel) for i in kernel.body]
    whole: Body = [Loop([Branch(step, flag, [])], Symbol("turn"), _STEPS_IN_A_KERNEL)]
    if not calls and targets.find(device).can_launch(whole):
        return Kernel(whole, device)
    idle_bytes = sum(typical(view.buffer.nbytes) for call in calls for view in call.views())
    steps = min(_MOST_IDLE_BYTES // max(idle_bytes, 1), _MOST_STEPS_IN_LAUNCHES)
    # A copy, since a step changes the flag while some of its blocks have yet to start.
    is_running = View.new(flag.type)
    launches = [
        Kernel([Branch(i.body, is_running, [])], device) if isinstance(i, Kernel) else i
        for i in loop.body
    ]
    copy = Kernel([Nest([Map(Op.COPY, is_running, (flag,))])], device)
    return Loop([copy, *launches], Symbol("turn"), steps) if steps > 1 else None


def with_fewer_waits(body: Body) -> Body:
    """For a body whose kernels have been formed."""
    result: Body = []
    for instruction in body:
        if isinstance(instruction, Region) and not isinstance(instruction, Kernel):
            instruction = instruction.with_bodies(with_fewer_waits)
        if isinstance(instruction, While):
            flag = instruction.goes_on
            if targets.find(flag.device).is_asynchronous and (chunk := _chunk_of(instruction)):
                instruction = While([chunk], flag)
        result.append(instruction)
    return result
