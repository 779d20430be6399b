"""Joins each run of instructions that a target can generate into one kernel.

A region of nothing else is part of such a run. So if the whole step is, the loop goes inside.
"""

from dataclasses import replace
from itertools import groupby

import torch

from .. import targets
from ..ir.instructions import (
    AtenCall,
    Body,
    Instruction,
    Kernel,
    Let,
    Linalg,
    Matmul,
    Nest,
    Redraw,
    Region,
    walk,
)

aten = torch.ops.aten


def _device_to_generate_for(instruction: Instruction) -> torch.device | None:
    for inner in walk([instruction]):
        needs_the_host = isinstance(inner, Redraw) or (isinstance(inner, Let) and inner.allocations)
        if needs_the_host or not isinstance(inner, (Nest, Matmul, Linalg, Region)):
            return None
        if isinstance(inner, Matmul) and not inner.is_compiled:
            return None
    devices = {view.device for view in instruction.views() if view.is_in_memory}
    devices.update(i.maps[0].result.device for i in walk([instruction]) if isinstance(i, Nest))
    if len(devices) != 1:
        return None
    (device,) = devices
    return device if targets.find(device).can_launch([instruction]) else None


def _by_aten(matmul: Matmul) -> AtenCall:
    is_single = matmul.a.shape[0] == 1
    result, a, b, *addend = (view.select(0, 0) if is_single else view for view in matmul.views())
    if addend == [result]:
        return AtenCall(
            (aten.addmm_ if is_single else aten.baddbmm_).default, [result, a, b], edits=[result]
        )
    plain, adding = (aten.mm, aten.addmm) if is_single else (aten.bmm, aten.baddbmm)
    return AtenCall((adding if addend else plain).out, [*addend, a, b], {"out": result}, [result])


def _on_the_host(instruction: Instruction) -> Instruction:
    assert not isinstance(instruction, (Nest, Linalg)), "a target must launch what it has taken"
    if isinstance(instruction, Region):
        return instruction.with_bodies(into_kernels)
    return _by_aten(instruction) if isinstance(instruction, Matmul) else instruction


def _without_waiting(let: Let) -> Body:
    """Each kernel reads the symbol itself. Only the others make the host wait for it."""

    def needs_the_host(instruction: Instruction) -> bool:
        return not isinstance(instruction, Kernel) and let.symbol in instruction.step_symbols()

    def in_kernel(i: Instruction) -> Instruction:
        is_user = isinstance(i, Kernel) and let.symbol in i.step_symbols()
        return i.with_bodies(lambda body: [replace(let, body=body)]) if is_user else i  # type: ignore[attr-defined]

    if any(map(needs_the_host, let.body)):
        return [let]
    return list(map(in_kernel, let.body))


def into_kernels(body: Body) -> Body:
    result: Body = []
    for device, run in groupby(body, _device_to_generate_for):
        if device is None:
            for instruction in map(_on_the_host, run):
                is_of_a_step = isinstance(instruction, Let) and instruction.symbol.is_of_a_step
                result += _without_waiting(instruction) if is_of_a_step else [instruction]  # type: ignore[arg-type]
        else:
            result += [Kernel(part, device) for part in targets.find(device).split(list(run))]
    return result
