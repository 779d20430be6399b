"""Makes the attempts at one loop, and turns each failure into what the loop is to do next."""

import math
import traceback
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...._native import binding
from ...._torch.dispatch import has_hooks_for_saved_tensors, is_called_by_autograd
from ...._torch.sizes import statically_known_true
from ...._tracing import tracer
from ... import _retracing, _rolled
from ..._capture.branches.present import is_in_a_step
from ..._capture.errors.refusals import was_found_by_tracing
from ..._carry import cannot_roll
from ..._errors import BAD_INPUT, CANNOT_ROLL
from ..._step.checks import WRONG_GUESS, require
from ..functions import is_a_library
from ..site import Options, Site
from . import memory
from .attempt import Attempt
from .items import Lanes, flat, length_of
from .memory import FEW_STEPS, FEWEST_STEPS, NOT_STEPS, Cost, Memory, Obstacle
from .places import UNBOUND, VARIABLE, Place, follow, path_to, read
from .rows import Rows

_MOST_UNROLLED = 8  # Of the steps of a loop in a step.
_REPEATED = "autograd may call it again, and it has to draw the same random numbers then"
_DATA = int, float, complex, str, bytes, range, type(None), BuiltinFunctionType, type(UNBOUND)


def _is_inner() -> bool:
    return is_dynamo_compiling() and is_in_a_step()


def is_worth_a_node(length: int) -> bool:
    """For a loop in a graph, or under any other tracer."""
    if not (is_dynamo_compiling() or _rolled.is_exporting()):
        return False
    fewest = _MOST_UNROLLED + 1 if _is_inner() else FEWEST_STEPS
    return isinstance(length, Tensor) or not statically_known_true(length < fewest)


def _is_plain_data(value: object, depth: int = 2) -> bool:
    if isinstance(value, ModuleType):
        return not value.__name__.startswith("torch")
    if isinstance(value, Rows):
        value = (
            value.items if value.in_step is None and not value.earlier else [value.in_step, Rows]
        )
    if isinstance(value, (list, tuple, dict, set)) and depth:
        values = list(value.values() if isinstance(value, dict) else value)
        return all(_is_plain_data(item, depth - 1) for item in (*values[:1], *values[-1:]))
    return isinstance(value, _DATA) or (isinstance(value, type) and value.__module__ == "builtins")


def _has_no_tensors(loop: Any, site: Site, lanes: Lanes | None) -> bool:
    sources = [] if lanes is None else [lane.source for lane in flat(lanes)]
    if not all(_is_plain_data(source) for source in sources):
        return False
    for name in site.used:
        if not _is_plain_data(read((loop.names, name, VARIABLE))):
            return False
    return True


class Listener:
    """Hears the note that the step has left, before anything runs."""

    def __init__(self, origin: object, memory: Memory | None, steps: float) -> None:
        self.origin, self.memory, self.expected = origin, memory, steps
        self.note: Any = None
        self.copied: list[Tensor] = []  # The tensors of which the loop goes through a copy.
        self.obstacle: Obstacle | None = None  # Why it has said no.
        self.has_run = False  # From then on, the plain loop could not take the same steps.
        self.steps: Any = None  # How many a loop that can stop has taken.

    def accepts(self, note: Any, edited: Callable[[], list[Tensor]] | None) -> bool:
        self.note = note
        declines, *_, edits, cost = note
        if edits and self.copied and edited and _memory_of(edited()) & _memory_of(self.copied):
            self.obstacle = Obstacle(
                "it edits in place what it also goes through", may_settle=False
            )
        elif self.memory and Cost(*cost).draws and _may_be_repeated_otherwise():
            self.obstacle = Obstacle(_REPEATED, may_settle=False, is_silent=True)
        elif self.memory and not (declines or self.memory.is_worth(self.expected, Cost(*cost))):
            self.obstacle = Obstacle(self.memory.cause, may_settle=False, is_silent=True)
        return self.obstacle is None


def _may_be_repeated_otherwise() -> bool:
    """A reentrant checkpoint calls it without gradients and then with, and only one may roll."""
    return is_called_by_autograd() and not has_hooks_for_saved_tensors()


def _memory_of(tensors: list[Tensor]) -> set[int]:
    return set(map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors)))


def _attempts(
    loop: Any,
    site: Site,
    lanes: Lanes | None,
    flag: Tensor | bool,
    extra: list[Place],
    listener: Listener,
) -> Obstacle | None:
    """`extra` gains the places that the step turns out to assign."""
    if not (listener.memory and listener.memory.has_rolled) and _has_no_tensors(loop, site, lanes):
        return Obstacle(NOT_STEPS, may_settle=False, is_silent=True)
    while True:
        attempt, listener.note = Attempt(loop, site, extra, listener.memory is not None), None
        outcome = attempt.prepare(lanes) or attempt.run(flag, listener)
        if outcome is None or isinstance(outcome, Obstacle):
            return outcome
        if any(new[0] is old[0] and new[1] == old[1] for new in outcome for old in extra):
            return Obstacle(f"it assigns `{outcome[0][1]}` in a way that cannot be carried")
        extra += outcome


def in_a_graph(loop: Any, lanes: Lanes | None, flag: Tensor | bool) -> Obstacle | None:
    site = Site(*loop.literal)
    if not (is_dynamo_compiling() or _rolled.is_exporting()):
        return Obstacle("it is being traced", may_settle=False, is_silent=True)
    if lanes is None and flag is True and _is_inner() and not site.can_break:
        if loop.taken < _MOST_UNROLLED:
            loop.tries -= 1
            return Obstacle(FEW_STEPS)
    if site.writes_rows and isinstance(flag, Tensor) and tracer.recall("guesses"):
        # In an inner loop, each such write would cost its whole tensor in backward.
        loop.tries -= 1
        if loop.taken:
            require(~flag.reshape(()).bool(), "RuntimeError", WRONG_GUESS)
        return None if loop.taken else Obstacle(FEW_STEPS)
    obstacle = _attempts(loop, site, lanes, flag, [], Listener(None, None, math.inf))
    if obstacle is None:
        _log_in_a_graph(site.file, site.line, None, False)
    elif lanes is not None and isinstance(length_of(lanes), Tensor):
        cannot_roll(f"an inner loop has a length that varies, and {obstacle.cause}")
    return obstacle


@torch.compiler.assume_constant_result
def _log_in_a_graph(file: str, line: int, cause: str | None, warns: bool) -> bool:
    memory.log(file, line, cause)
    if cause not in (None, NOT_STEPS, FEW_STEPS):
        _retracing.note_what_may_fix_a_size(f"The loop at {file}:{line} does not roll: {cause}")
    if warns:
        memory.report(file, line, cause, is_strict=False)  # type: ignore[arg-type]
    return True


def stay_plain(loop: Any, obstacle: Obstacle, is_eager: bool) -> None:
    if not is_eager:
        site, is_a_failure = Site(*loop.literal), not (obstacle.is_silent or _is_inner())
        if is_a_failure and Options(*site.options).strict:
            cannot_roll(obstacle.cause)
        _log_in_a_graph(site.file, site.line, obstacle.cause, is_a_failure)
    elif obstacle.cause == NOT_STEPS:
        loop.memory.note_failure(NOT_STEPS)
    elif obstacle.is_silent:
        loop.memory.log(obstacle.cause)
    else:
        loop.memory.cannot_roll(obstacle.cause)


def _cause_of(error: Exception) -> str:
    """Without the advice for a user of `scan`."""
    lines = str(error).removeprefix(CANNOT_ROLL).splitlines() or [""]
    lines = [line for line in lines if "(compile=False)" not in line]
    text = "\n".join(lines).replace(", or use compile=False", "").replace("; use compile=False", "")
    return (
        text
        if str(error).startswith(CANNOT_ROLL)
        else f"rolled, it raises {type(error).__name__}: {text}"
    )


def _comes_from_the_steps(error: Exception) -> bool:
    """And not from a signal's handler or a hook, which would not raise it again."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = is_a_library(frame.f_globals.get("__name__"))
    return was_found_by_tracing(error) or (is_ours and isinstance(error, BAD_INPUT))


def _state_of(loop: Any, known: Memory) -> Any:
    variables = [(loop.names, name, VARIABLE) for name in known.site.state]
    others = [follow(loop.names, path) for path in known.paths]
    values = [None if place is None else read(place) for place in (*variables, *others)]
    kinds = [(v.dtype, v.dim()) if isinstance(v, Tensor) else type(v) for v in values]
    return loop.tries, torch.is_grad_enabled(), *kinds


def eagerly(loop: Any, lanes: Lanes | None, flag: Tensor | bool) -> Obstacle | None:
    known: Memory = loop.memory
    site = known.site
    if loop.unsettled is not None:  # The plain step has not raised, so that was no mistake.
        known.unsettled.update([loop.unsettled])
    if known.unsettled and (obstacle := known.unsettled.get(_state_of(loop, known))):
        return obstacle
    places = [place for path in known.paths if (place := follow(loop.names, path))]
    extra = list({(id(place[0]), place[1]): place for place in places}.values())
    count, compilations = len(extra), _retracing.compilations()
    steps = math.inf if lanes is None else length_of(lanes)
    listener = Listener(loop.step.__code__, known, steps)
    generator = torch.default_generator.get_state()  # The plain loop is to meet the same error.
    try:
        obstacle = _attempts(loop, site, lanes, flag, extra, listener)
    except Exception as error:  # If it is the user's mistake, the plain loop is about to raise it.
        if listener.has_run or not _comes_from_the_steps(error):
            raise
        obstacle, is_a_refusal = Obstacle(_cause_of(error)), str(error).startswith(CANNOT_ROLL)
        if listener.note is not None and not (is_a_refusal and type(error) is RuntimeError):
            torch.default_generator.set_state(generator)
            if error.args == (WRONG_GUESS,) and known.guesses:
                known.guesses = False
                return eagerly(loop, lanes, flag)
            known.note_failure(obstacle.cause)
            loop.failure, obstacle = obstacle.cause, Obstacle(obstacle.cause, False, True)
    if len(extra) > count:
        paths = (path_to(loop.names, site.used, place) for place in extra)
        known.paths = [path for path in paths if path is not None]
    if obstacle is None:
        known.has_rolled, known.failures = True, 0
        known.log(None)
        known.note_call(_retracing.compilations() != compilations)
        if listener.steps is not None and not binding.is_transformed([listener.steps]):
            known.note_steps(loop.taken + int(listener.steps))
    elif obstacle.may_settle:
        loop.unsettled = _state_of(loop, known), obstacle
    return obstacle
