"""Lets the loops of a derivative draw the random numbers that the loop itself has drawn."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..._torch_private import outside_transforms
from .._compiler.autodiff.joint import outside_any_trace
from .._library import define

States = dict[torch.device, Tensor]
_random_state = torch.ops._tensorarray_internal.random_state


def fake_state(device: torch.device) -> Tensor:
    with outside_any_trace():
        size = len(_random_state(device))
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state.clone())  # A generator ignores an offset.
    else:
        torch.get_device_module(device).set_rng_state(state.clone(), device)


# As random operators, they keep their order among the step's draws.
state_in_a_step = define("state(Device device) -> Tensor", _random_state, fake_state, True)
set_state_in_a_step = define(
    "set_state(Tensor state, Device device) -> ()", set_state, lambda *_: None, True
)


def present(devices: Collection[torch.device]) -> States:
    if not devices:
        return {}
    with outside_transforms():
        return {device: _random_state(device) for device in devices}


def restore(states: States) -> None:
    for device, state in states.items():
        with outside_transforms():
            set_state(state, device)


@contextlib.contextmanager
def as_in(states: States) -> Iterator[None]:
    before = present(states)
    restore(states)
    try:
        yield
    finally:
        restore(before)
