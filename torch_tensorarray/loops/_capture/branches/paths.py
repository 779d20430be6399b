"""Has Dynamo follow both sides of a branch on data, in whichever function it meets one."""

import builtins
import collections
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...._torch.dynamo import (
    Frame,
    Instruction,
    ObservedException,
    OutputGraph,
    VariableTracker,
    call_traced,
)
from ...._torch.names import member
from ...._tracing.tracer import LIBRARIES
from ..._step.checks import require
from ..errors.refusals import refuse_at
from ..python.heap import Heap
from ..python.iterators import reach_an_iterator
from .bytecode import RETURNS, Bytecode, jumps_if
from .markers import either, narrowed, under
from .merging import Apart, Merger, Path, Predicate

_MOST_FORKS = 32  # At one instruction. A `while` on data that is no rolled loop would never end.


def _modes() -> object:
    return torch.is_grad_enabled(), [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]


def _flag(predicate: Predicate | None) -> VariableTracker | None:
    return predicate and predicate.flag


class _Forked:
    """A frame that has had more than one path."""

    def __init__(self, frame: Frame) -> None:
        self.code = Bytecode(frame)
        self.entry: Predicate | None = None  # That of all its paths together.
        self.waiting: list[Path] = []
        self.forks: collections.Counter[int] = collections.Counter()


class Paths:
    """Those of one step. One runs at a time, and Dynamo's frame and heap are in its state."""

    def __init__(self, output: OutputGraph) -> None:
        outer = Paths.of(output)
        self.output, self.heap = output, Heap.of(output)
        self.tracer = member(output, "current_tracer")
        self.predicate: Predicate | None = outer.predicate if outer else None
        self.entry = self.predicate
        self.frames: dict[Frame, _Forked] = {}
        # The frames that are in a plain call of a function, which may return more than one path.
        self.callers: set[Frame] = set()
        # What first kept the present paths from meeting. Later differences follow from it.
        self.why_apart: str | None = None
        if self.entry is not None:
            call_traced(output.current_tx, under, self.entry.flag)

    @staticmethod
    def of(output: OutputGraph) -> "Paths | None":
        """Those of the innermost step, if it has paths."""
        return vars(output).get("tensorarray_paths")

    def refuse(self, cause: str) -> NoReturn:
        refuse_at(self.output.current_tx, cause)

    def take_instruction(self, frame: Frame, usual: Callable[[Frame], bool]) -> bool:
        """In place of Dynamo's own `step`. Returns whether the frame goes on."""
        at = frame.instruction_pointer
        if at is None or self.output.current_tracer is not self.tracer:
            return usual(frame)
        instruction, forked = frame.instructions[at], self.frames.get(frame)
        if jumps_if(instruction) is not None and frame.stack[-1].realize().is_tensor():
            self._fork(frame, at, instruction)
        elif forked is None or not forked.waiting:
            if not usual(frame):
                return False
        elif error := self._failed_check(frame, at, forked.code):
            self._rule_out(frame, error)
            return self._resume(frame, forked)
        elif instruction.opname in RETURNS:
            is_constant = instruction.opname == "RETURN_CONST"
            result = (
                VariableTracker.build(frame, instruction.argval) if is_constant else frame.pop()
            )
            frame.stack, frame.block_stack = [result], []
            frame.instruction_pointer = forked.code.end
        else:
            self._check_is_alone(frame, instruction, forked.waiting)
            try:
                usual(frame)
            except ObservedException:
                exceptions = member(frame, "exn_vt_stack")
                self._rule_out(frame, exceptions.get_current_exception().python_type().__name__)
                exceptions.clear_current_exception()
                return self._resume(frame, forked)
        return self._give_way(frame, at)

    def _check_is_alone(self, frame: Frame, instruction: Instruction, waiting: list[Path]) -> None:
        if instruction.opname == "YIELD_VALUE":
            self.refuse("a generator yields within a branch on data")
        if instruction.opname == "FOR_ITER":
            if any(value is frame.stack[-1] for path in waiting for value in path.stack):
                self.refuse("the sides of a branch on data leave values of different types")

    def _failed_check(self, frame: Frame, at: int, code: Bytecode) -> str | None:
        """For a jump on a constant. Dynamo would give up at an `assert` that is false."""
        if (truth := jumps_if(frame.instructions[at])) is None or not frame.stack[
            -1
        ].is_python_constant():
            return None
        jumps = bool(frame.stack[-1].as_python_constant()) is truth
        return code.certain_error(code.targets[at] if jumps else at + 1)

    def _rule_out(self, frame: Frame, name: str) -> None:
        """The present path raises that exception. The loop fails at a step that takes it."""
        error = name if hasattr(builtins, name) else "RuntimeError"
        is_fine = call_traced(frame, narrowed, None, _flag(self.predicate), False)
        call_traced(frame, require, is_fine, error, f"A branch of a rolled loop raises {name}")

    def _forked(self, frame: Frame, entry: Predicate | None) -> _Forked:
        if frame not in self.frames:
            self.frames[frame] = _Forked(frame)
        if not self.frames[frame].waiting:
            self.frames[frame].entry = entry
        return self.frames[frame]

    def _fork(self, frame: Frame, at: int, instruction: Instruction) -> None:
        forked, parent = self._forked(frame, self.predicate), self.predicate
        frame.current_instruction, condition = instruction, frame.pop().realize()
        if instruction.starts_line:
            frame.starts_line(instruction.starts_line)
        truth = bool(jumps_if(instruction))
        sides = {not truth: at + 1, truth: forked.code.targets[at]}

        def go(side: bool) -> None:
            frame.instruction_pointer = sides[side]
            if side is truth and instruction.opname.endswith("_OR_POP"):
                frame.push(condition)

        for side in sides:
            if (error := forked.code.certain_error(sides[side])) is not None:
                place = f"{frame.f_code.co_filename}, line {frame.lineno}"
                is_fine = call_traced(frame, narrowed, None, condition, not side)
                call_traced(frame, require, is_fine, error, f"A rolled loop fails at {place}")
                return go(not side)
        forked.forks[at] += 1
        if forked.forks[at] > _MOST_FORKS:
            self.refuse("an inner loop that cannot roll has a branch on data")
        self._check_has_no_iterator(frame)
        flags = {
            side: call_traced(frame, narrowed, _flag(parent), condition, side) for side in sides
        }
        fork, depth = object(), len(frame.stack)
        self.predicate = Predicate(flags[truth], parent, fork)
        go(truth)
        forked.waiting.append(self._parked(frame, at))
        del frame.stack[depth:]
        go(not truth)
        self._enter(frame, Predicate(flags[not truth], parent, fork))

    def _check_has_no_iterator(self, frame: Frame) -> None:
        """One side could advance it for both. A `for` statement's own is in no variable."""
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            names = self.frames[frame].code.live_at(frame.indexof[frame.current_instruction])
            own = [v for name, v in frame.symbolic_locals.items() if name in names - {".0"}]
            if reach_an_iterator(frame, *own):
                self.refuse("a branch on data could advance an iterator")

    def _enter(self, frame: Frame, predicate: Predicate | None) -> None:
        if predicate is not self.predicate:
            self.predicate = predicate
            call_traced(frame, under, _flag(predicate))

    def _parked(self, frame: Frame, came_from: int) -> Path:
        code, at = self.frames[frame].code, frame.instruction_pointer
        whole, live = frame.symbolic_locals, code.live_at(at)
        frame.symbolic_locals = variables = {n: v for n, v in whole.items() if n in live}
        state = frame.stack[:], variables, frame.block_stack[:], self.heap.snapshot()
        frame.symbolic_locals = whole
        return Path(at, code.rank(came_from, at), *state, self.predicate, _modes())

    def _load(self, frame: Frame, path: Path) -> None:
        if path.modes != _modes():
            self.refuse("a branch on data leaves a block such as no_grad on only one side")
        self.heap.restore(path.heap)
        frame.stack, frame.block_stack = path.stack[:], path.blocks[:]
        frame.symbolic_locals, frame.instruction_pointer = dict(path.variables), path.at

    def _give_way(self, frame: Frame, came_from: int) -> bool:
        forked, at = self.frames.get(frame), frame.instruction_pointer
        if forked is None or not forked.waiting:
            return True
        if at < forked.code.end and not forked.code.is_a_meeting_point(at):
            return True
        if forked.code.rank(came_from, at) < min(path.rank for path in forked.waiting):
            return True
        forked.waiting.append(self._parked(frame, came_from))
        return self._resume(frame, forked)

    def _resume(self, frame: Frame, forked: _Forked) -> bool:
        """Goes on with the first of the waiting paths, and all that can be merged with it."""
        first = min(forked.waiting, key=lambda path: path.rank)
        due = [path for path in forked.waiting if (path.rank, path.at) == (first.rank, first.at)]
        forked.waiting = [path for path in forked.waiting if not any(path is p for p in due)]
        left: list[Path] = []
        while due:  # The latest first, since those are the sides of the innermost branch.
            path = due.pop()
            for other in due[::-1]:
                try:
                    is_last = len(due) == 1 and not (left or forked.waiting)
                    path = self._merged(frame, other, path, is_last)
                    due = [own for own in due if own is not other]
                except Apart as apart:
                    self.why_apart = self.why_apart or str(apart)
            left.append(path)
        path, *others = left
        has_returned = path.at == forked.code.end
        if has_returned and others:
            self._pass_to_the_caller(frame, others)
        else:
            forked.waiting += others
        if not any(own.waiting for own in self.frames.values()):
            self.why_apart = None
        self._load(frame, path)
        self._enter(frame, path.predicate if others or forked.waiting else forked.entry)
        if has_returned:
            frame.symbolic_result, frame.instruction_pointer = frame.pop(), None
        return not has_returned

    def _merged(self, frame: Frame, first: Path, second: Path, is_last: bool) -> Path:
        if first.modes != second.modes or len(first.blocks) != len(second.blocks):
            raise Apart("different modes")
        self._load(frame, second)
        for emits in (False, True):
            if emits:
                self._enter(frame, self._joined(frame, first.predicate, second.predicate, is_last))
            merger = Merger(frame, first, second, emits)
            frame.stack, frame.symbolic_locals = merger.stack(), merger.variables()
            merger.heap(self.heap)
        return second._replace(
            stack=frame.stack[:],
            variables=dict(frame.symbolic_locals),
            heap=self.heap.snapshot(),
            predicate=self.predicate,
        )

    def _joined(self, frame: Frame, first: Any, second: Any, is_last: bool) -> Predicate | None:
        if is_last:
            return self.frames[frame].entry
        if first.fork is second.fork:
            return first.parent
        return Predicate(call_traced(frame, either, first.flag, second.flag), None, object())

    def _pass_to_the_caller(self, frame: Frame, paths: list[Path]) -> None:
        """A function may return a float on one path and a tensor on another."""
        caller = frame.parent
        if caller not in self.callers:
            self.refuse(
                f"the sides of a branch on data end with {self.why_apart}; give them one type, "
                "also before the loop"
            )
        forked, at = self._forked(caller, self.frames[frame].entry), caller.instruction_pointer
        live = forked.code.live_at(at)
        variables = {n: v for n, v in caller.symbolic_locals.items() if n in live}
        for path in paths:
            state = [*caller.stack, *path.stack], variables, caller.block_stack[:], path.heap
            forked.waiting.append(Path(at, at, *state, path.predicate, path.modes))
