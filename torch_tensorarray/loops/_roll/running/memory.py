"""What earlier calls have shown of one loop, and how the user gets to hear of it."""

import linecache
import logging
import math
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ..site import Options, Site

FEWEST_STEPS = 4  # A loop of fewer is over flags or directions.
FEW_STEPS = "it has too few steps to gain"
NOT_STEPS = "what it goes through are not steps"

_LONGEST_CAUSE = 600
# Besides its steps, a rolled loop costs about as much as so many plain calls of torch.
_CALLS_FOR_A_LOOP, _CALLS_FOR_AN_OPERAND = 90, 4
# For each call. Beyond these, the saved Python no longer makes up for other kernels or more work.
_MOST_ELEMENTS, _MOST_IN_BRANCHES = 2**16, 2**12
# A loop is given up at this many compilations. Each call that needs none makes up for a little.
_MOST_COMPILATIONS, _FORGIVEN_FOR_A_CALL = 6, 0.02
_MOST_FAILURES = 3  # In a row, after which the plain loop did not come to its end either.

_log = logging.getLogger("torch_tensorarray")


class Obstacle(NamedTuple):
    cause: str
    may_settle: bool = True  # Whether a plain step may clear it away.
    is_silent: bool = False  # It is no failure.


class Cost(NamedTuple):
    """Of one step, roughly."""

    calls: int  # Of torch, in the plain loop.
    operands: int
    elements: int  # Of the calls' results.
    in_branches: int  # The work that the plain loop may skip, in elements.
    draws: bool  # Whether it draws random numbers.


def report(file: str, line: int, cause: str, is_strict: bool) -> None:
    """For a loop that cannot roll."""
    cause = cause[:_LONGEST_CAUSE]
    if is_strict:
        from ..._errors import CANNOT_ROLL  # Not at the top, since it imports Dynamo.

        text = linecache.getline(file, line).strip()[:100]
        raise RuntimeError(f'{CANNOT_ROLL}{cause}\nThe loop is at "{file}", line {line}: {text}')
    message = f"torch_tensorarray: the loop at {file}:{line} runs plain, because {cause}"
    warnings.warn_explicit(message, UserWarning, file, line)


def log(file: str, line: int, cause: str | None) -> None:
    outcome = "is rolled" if cause is None else f"runs plain, because {cause}"
    _log.info("The loop at %s:%d %s", file, line, outcome)


class Memory:
    def __init__(self, site: Site) -> None:
        self.site, self.is_strict = site, Options(*site.options).strict
        self.fewest: list[Any] = [
            FEWEST_STEPS
        ] * 2  # To be worth rolling, without and with gradients.
        self.cause = FEW_STEPS  # Why it is not, with fewer.
        self.last_steps = math.inf  # Of a loop that can stop before its end.
        self.room = 0  # For the elements that such a loop adds to a list.
        self.unsettled: dict[
            Hashable, Obstacle
        ] = {}  # The states after which it took a plain step.
        self.paths: list[Any] = []  # To the places that it assigns, besides its own variables.
        self.guesses = True  # That an inner `while` takes one step at most, as an `if` would.
        self.has_rolled = False
        self.compilations, self.failures = 0.0, 0
        self.has_warned, self.logged = False, ""

    def log(self, cause: str | None) -> None:
        if cause != self.logged and _log.isEnabledFor(logging.INFO):
            self.logged = cause  # type: ignore[assignment]
            log(self.site.file, self.site.line, cause)

    def give_up(self, cause: str) -> None:
        self.log(cause)
        if not self.is_strict:
            self.fewest[torch.is_grad_enabled()], self.cause = math.inf, cause

    def cannot_roll(self, cause: str) -> None:
        self.give_up(cause)
        self.unsettled = {}
        if self.is_strict or not self.has_warned:
            self.has_warned = True
            report(self.site.file, self.site.line, cause, self.is_strict)

    def is_worth(self, steps: float, cost: Cost) -> bool:
        if self.is_strict:
            return True
        calls = max(cost.calls, 0.25)
        if cost.elements > calls * _MOST_ELEMENTS or cost.in_branches > calls * _MOST_IN_BRANCHES:
            self.give_up("its time goes to large tensors, and not to Python")
            return False
        overhead = _CALLS_FOR_A_LOOP + _CALLS_FOR_AN_OPERAND * cost.operands
        self.fewest[torch.is_grad_enabled()] = fewest = max(
            FEWEST_STEPS, math.ceil(overhead / calls)
        )
        return steps >= fewest

    def note_steps(self, count: int) -> None:
        self.last_steps, self.room = count, max(count + count // 2, self.room - self.room // 8)

    def note_call(self, has_compiled: bool) -> None:
        self.compilations = max(
            0, self.compilations + (1 if has_compiled else -_FORGIVEN_FOR_A_CALL)
        )
        if self.compilations >= _MOST_COMPILATIONS:
            self.give_up("it would be traced again at each call")

    def note_failure(self, cause: str) -> None:
        self.log(cause)
        self.failures += 1
        if self.failures >= _MOST_FAILURES:
            self.give_up(cause)
