"""Lets the loops of a derivative draw the random numbers that the loop itself has drawn."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..._torch_private import outside_transforms
from .._compiler.autodiff.joint import outside_any_trace

States = dict[torch.device, Tensor]
_random_state = torch.ops._tensorarray_internal.random_state


def _fake_state(device: torch.device) -> Tensor:
    with outside_any_trace():
        size = len(_random_state(device))
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state.clone())  # A generator ignores an offset.
    else:
        torch.get_device_module(device).set_rng_state(state.clone(), device)


# For use in a step, where their tag keeps them in order among the draws.
_library = torch.library.Library("_tensorarray_internal", "FRAGMENT")
for _schema, _real, _fake in [
    ("state_in_a_step(Device device) -> Tensor", lambda device: _random_state(device), _fake_state),
    ("set_state_in_a_step(Tensor state, Device device) -> ()", set_state, lambda *_: None),
]:
    _name = _library.define(_schema, tags=[torch.Tag.nondeterministic_seeded])
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_tensorarray_internal::{_name}", _fake, lib=_library)
state_in_a_step = torch.ops._tensorarray_internal.state_in_a_step
set_state_in_a_step = torch.ops._tensorarray_internal.set_state_in_a_step


def present(devices: Iterable[torch.device]) -> States:
    with outside_transforms():
        return {device: _random_state(device) for device in devices}


def restore(states: States) -> None:
    with outside_transforms():
        for device, state in states.items():
            set_state(state, device)


@contextlib.contextmanager
def as_in(states: States) -> Iterator[None]:
    before = present(states)
    restore(states)
    try:
        yield
    finally:
        restore(before)
