"""Lets the loops of a derivative draw the random numbers that the loop itself has drawn.

They draw from generators of their own. Rewinding torch's would make other threads repeat numbers.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..._native import binding
from ..._torch.functorch import outside_transforms, unwrapped
from .._compiler.autodiff.joint import outside_any_trace
from .._compiler.ir.values import CPU
from .._step.library import define

_Result = TypeVar("_Result")
States = dict[torch.device, Tensor]
_random_state = torch.ops._tensorarray_internal.random_state
_set_random_state = torch.ops._tensorarray_internal.set_random_state


def fake_state(device: torch.device) -> Tensor:
    with outside_any_trace():
        size = len(_random_state(device))
    return torch.empty(size, dtype=torch.uint8, device="cpu")


# As random operators, they keep their order among the step's draws.
state_in_a_step = define("state(Device device) -> Tensor", _random_state, fake_state, True)
set_state_in_a_step = define(
    "set_state(Tensor state, Device device) -> ()", _set_random_state, lambda *_: None, True
)


def present(devices: Collection[torch.device]) -> States:
    if not devices:
        return {}
    with outside_transforms():
        return {device: _random_state(device) for device in devices}


def restore(states: States) -> None:
    for device, state in states.items():
        with outside_transforms():
            _set_random_state(state, device)


def as_in(states: States) -> contextlib.AbstractContextManager[None]:
    """For this thread's loops."""
    return binding.OwnGenerators([(device, unwrapped(s)) for device, s in states.items()])


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """This thread's loops take that generator's next numbers, unless they fail."""
    device = torch.empty(0, device=generator.device).device
    with as_in({device: generator.get_state()}):
        yield
        generator.set_state(present([device])[device])


def undisturbed(run: Callable[[], _Result]) -> _Result:
    """For a loop on the CPU: no other thread draws between its numbers, so they can be repeated.

    It takes the default generator's next numbers. If another thread has taken any of those in the
    meantime, it runs again with a seed of its own.
    """
    if binding.has_own_generators():
        return run()
    before = present([CPU])
    with as_in(before):
        result, after = run(), present([CPU])
    with outside_any_trace():
        if binding.advance_default_generator(CPU, before[CPU], after[CPU]):
            return result
        seed = int(torch.randint(2**62, (), device=CPU))
        own = as_in({CPU: torch.Generator().manual_seed(seed).get_state()})
    with own:
        return run()
