"""What the instructions of one of Dynamo's frames say about its control flow."""

import functools
import math
import re

from ...._torch.dynamo import Frame, Instruction, livevars_analysis

_ON_TRUTH = re.compile(r"(POP_JUMP\w*|JUMP)_IF_(TRUE|FALSE)(_OR_POP)?")
_ALWAYS = re.compile(r"JUMP(_FORWARD|_ABSOLUTE|_BACKWARD\w*)?")
RETURNS = "RETURN_VALUE", "RETURN_CONST"
_RAISES = "RAISE_VARARGS", "RERAISE"


def jumps_if(instruction: Instruction) -> bool | None:
    """The truth at which it jumps, or None if it does not go by one."""
    match = _ON_TRUTH.fullmatch(instruction.opname)
    return match and match[2] == "TRUE"


class Bytecode:
    def __init__(self, frame: Frame) -> None:
        self.instructions, self.end = frame.instructions, len(frame.instructions)
        self.cells = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
        self.targets = {
            at: frame.indexof[instruction.target]
            for at, instruction in enumerate(self.instructions)
            if instruction.target is not None
        }
        self.live_at = functools.cache(self._live_at)

    def is_a_meeting_point(self, at: int) -> bool:
        return bool(self.instructions[at].starts_line) or at in self.targets.values()

    def rank(self, came_from: int, at: int) -> float:
        """A path that starts a loop's next round waits for those that are still in this one."""
        if at > came_from:
            return at if at < self.end else math.inf
        jumps = [n for n, target in self.targets.items() if target == at]
        # From Python 3.12 on, the last branch of a `for` may stand after its jumps back.
        end = self.targets[at] - 1 if self.instructions[at].opname == "FOR_ITER" else came_from
        return max(end, came_from, *jumps) + 0.5

    def _live_at(self, at: int) -> set[str]:
        if at == self.end:
            return set()
        return self.cells | livevars_analysis(self.instructions, self.instructions[at])

    def certain_error(self, start: int) -> str | None:
        """If all that follows ends in `raise`, the name of an exception to stand for that."""
        todo, seen = [start], set()
        while todo:
            if (at := todo.pop()) in seen:
                continue
            seen.add(at)
            name = self.instructions[at].opname
            if name in RETURNS or name == "YIELD_VALUE":
                return None
            todo += [self.targets[at]] if at in self.targets else []
            todo += [] if name in _RAISES or _ALWAYS.fullmatch(name) else [at + 1]
        first = self.instructions[start]
        is_an_assert = first.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
        return "AssertionError" if is_an_assert else "RuntimeError"
