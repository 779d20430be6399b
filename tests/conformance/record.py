"""Record TensorArray programs from TensorFlow's V3 ops as JSON Lines.

    python record.py --seed 1 --count 500 --out cases.jsonl

Programs are planned with `Sketch`, which tracks shapes and slot states but no
values. It keeps programs clear of TensorFlow's accidents and ensures that a
failing step has exactly one kind of fault. Everything recorded comes from
TensorFlow: each program runs op by op (to find the failing step) and again in
a graph Session (for gradients). Recording stops if the two runs and the sketch
do not all agree. The case format is described in docs/internals/contributing.md.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

Json = dict[str, Any]
Shape = tuple[int, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = {
    "float32": 10, "float64": 4, "float16": 1, "bfloat16": 1,
    "int32": 1, "int64": 2, "uint8": 1, "bool": 1, "complex64": 1,
}  # fmt: skip
WRITERS = ("write", "scatter", "unstack", "split")
READERS = ("read", "gather", "stack", "concat")

# A fragment of TensorFlow's message, and its kind. The first match wins.
MESSAGES = (
    ("already been closed", "closed"),
    ("Tried to write to index", "out_of_range"),
    ("Tried to read from index", "out_of_range"),
    ("Max scatter index", "out_of_range"),
    ("already been written", "already_written"),
    ("already been read", "already_read"),
    ("was cleared", "cleared"),
    ("Could not read from TensorArray index", "unwritten"),
    ("has size zero", "unknown_shape"),
    ("value shape is", "shape"),
    ("inconsistent shapes", "shape"),
    ("Could not aggregate", "shape"),
    ("trying to write dtype", "dtype"),
    ("len(indices)", "length"),
    ("sum of lengths", "length"),
    ("size of lengths", "length"),
    ("at least a vector", "scalar"),
    ("saw a scalar", "scalar"),
)
KINDS = tuple(dict.fromkeys(kind for _, kind in MESSAGES))
COMMON_KINDS = ("out_of_range", "out_of_range", "shape", "shape", "cleared", "already_read")


# Planning


class Accident(Exception):
    """The step relies on behaviour that docs/reference/semantics.md leaves unspecified."""


def is_full(shape: Shape | None) -> bool:
    return shape is not None and -1 not in shape


def fits(pattern: Shape | None, shape: Shape) -> bool:
    return pattern is None or (
        len(pattern) == len(shape) and all(p in (-1, n) for p, n in zip(pattern, shape))
    )


@dataclass
class Sketch:
    """An array without values. `apply` returns every fault a step has."""

    dtype: str
    size: int
    dynamic: bool
    clear: bool
    shape: Shape | None
    identical: bool
    is_grad: bool = False
    closed: bool = False
    split_size: int | None = None
    slots: dict[int, Shape] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)
    grads: dict[str, Sketch] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Json) -> Sketch:
        shape = options["element_shape"]
        return cls(
            options["dtype"],
            options["size"],
            options["dynamic_size"],
            options["clear_after_read"],
            None if shape is None else tuple(shape),
            options["identical_element_shapes"],
        )

    def target(self, step: Json) -> Sketch:
        """The array that `step` addresses, created if it is a new gradient array."""
        if "on" not in step:
            return self
        if step["on"] not in self.grads:
            lead = tuple(step.get("prepend", ()))
            self.dynamic = False
            self.grads[step["on"]] = Sketch(
                self.dtype,
                self.size,
                dynamic=False,
                clear=True,
                shape=None if self.shape is None else lead + self.shape,
                identical=self.identical,
                is_grad=True,
                split_size=self.split_size,
                slots={i: lead + shape for i, shape in self.slots.items()},
            )
        return self.grads[step["on"]]

    def apply(self, step: Json) -> set[str]:
        array, op = self.target(step), step["op"]
        if array.is_grad and self.dtype == "bool":
            raise Accident
        faults: set[str] = set()
        if (array.closed and op != "close") or (array.is_grad and self.closed):
            if op == "gather" and not step["indices"]:
                raise Accident
            faults.add("closed")
        if op == "close":
            array.closed = True
        elif op in WRITERS:
            array._store(step, faults)
        elif op in READERS:
            array._load(step, faults)
        return faults

    def _store(self, step: Json, faults: set[str]) -> None:
        op, shape = step["op"], tuple(step["value"]["shape"])
        if step["value"].get("dtype", self.dtype) != self.dtype:
            faults.add("dtype")
        if op == "write":
            pieces = [(step["index"], shape)]
        elif not shape:
            faults.add("scalar")
            return
        elif op == "split":
            lengths = step["lengths"]
            if any(n < 0 for n in lengths):
                raise Accident
            grows = self.dynamic and len(lengths) > self.size
            if sum(lengths) != shape[0] or (len(lengths) != self.size and not grows):
                faults.add("length")
            pieces = [(i, (n, *shape[1:])) for i, n in enumerate(lengths)]
            pieces = pieces if grows else pieces[: self.size]
            self.split_size = self.split_size if self.is_grad else len(lengths)
        else:
            indices = step.get("indices", range(shape[0]))
            if len(indices) != shape[0]:
                faults.add("length")
            would_infer = self.identical and not is_full(self.shape)
            if not indices and (would_infer or not fits(self.shape, shape[1:])):
                raise Accident
            pieces = [(i, shape[1:]) for i in indices]

        for index, piece in pieces:
            if not fits(self.shape, piece):
                faults.add("shape")
            elif self.identical:
                self.shape = piece
            if index < 0 or (index >= self.size and not self.dynamic):
                faults.add("out_of_range")
                continue
            if index in self.read:
                faults.add("already_read")
            elif index in self.slots and not self.is_grad:
                faults.add("already_written")
            if self.is_grad and self.slots.get(index, piece) != piece:
                faults.add("shape")
            self.slots[index] = piece
            self.size = max(self.size, index + 1)

    def _load(self, step: Json, faults: set[str]) -> None:
        op = step["op"]
        indices = [step["index"]] if op == "read" else step.get("indices", range(self.size))
        if op == "concat" and self.is_grad and self.split_size != self.size:
            raise Accident
        if not indices:
            if op == "concat" and self.shape == ():
                raise Accident
            if self.shape is None or not is_full(self.shape[op == "concat" :]):
                faults.add("unknown_shape")
            return

        shapes: list[Shape] = []
        for index in indices:
            if index >= self.size and self.is_grad:
                raise Accident
            if not 0 <= index < self.size:
                faults.add("out_of_range")
                continue
            if index in self.read and self.clear:
                faults.add("cleared")
            if index not in self.slots:
                if self.shape is None or not is_full(self.shape):
                    faults.add("unwritten")
                    continue
                self.slots[index] = self.shape
            self.read.add(index)
            shapes.append(self.slots[index])

        if op == "concat":
            if () in shapes:
                faults.add("scalar")
            if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
                faults.add("shape")
        elif len(set(shapes)) > 1:
            if 0 in shapes[0]:
                raise Accident
            faults.add("shape")


def random_tensor(rng: random.Random, shape: Sequence[int], dtype: str) -> Json:
    """Integers small enough that their sums are exact in every dtype."""
    low, high = {"bool": (0, 1), "uint8": (0, 9), "bfloat16": (-4, 4)}.get(dtype, (-9, 9))
    tensor = {"shape": list(shape)}
    for part in ("data", "imag") if dtype.startswith("complex") else ("data",):
        tensor[part] = [rng.randint(low, high) for _ in range(math.prod(shape))]
    return tensor


class Planner:
    """Builds one random program by proposing steps and keeping those that fit."""

    OPS = {
        "write": 26, "scatter": 12, "unstack": 8, "split": 8,
        "read": 16, "gather": 10, "stack": 8, "concat": 10, "size": 1.5,
    }  # fmt: skip

    def __init__(self, rng: random.Random, length: int) -> None:
        self.rng, self.length = rng, length
        rank = rng.choice((0, 1, 1, 1, 2, 2, 3))
        self.base = [rng.choice((1, 2, 2, 3) if rank < 3 else (1, 2)) for _ in range(rank)]
        if rank and rng.random() < 0.05:
            self.base[rng.randrange(rank)] = 0
        self.ragged = rng.choice((0, 0, 0.2, 0.7))
        partial = [n if axis and rng.random() < 0.8 else -1 for axis, n in enumerate(self.base)]
        dynamic = rng.random() < 0.5
        self.options: Json = {
            "dtype": rng.choices(list(DTYPES), list(DTYPES.values()))[0],
            "size": rng.randint(0, 3) if dynamic else rng.randint(2, 3 + length // 3),
            "dynamic_size": dynamic,
            "clear_after_read": rng.random() < 0.5,
            "element_shape": rng.choice((None, None, self.base, self.base, partial)),
            "identical_element_shapes": rng.random() < 0.35,
        }
        self.grad_from = rng.randrange(length) if rng.random() < 0.25 else math.inf
        self.sketch = Sketch.of(self.options)
        self.steps: list[Json] = []

    def plan(self, fault: str | None) -> bool:
        """Fill in `steps`, ending with `fault` if given. False on a dead end."""
        rng = self.rng
        closes = fault == "closed" or (fault is None and rng.random() < 0.08)
        for _ in range(self.length - closes - (fault is not None)):
            if not self._extend(set()):
                return False
        if closes:
            step = {"op": "close"}
            if self.sketch.grads and rng.random() < 0.5:
                step["on"] = rng.choice(list(self.sketch.grads))
            self.sketch.apply(step)
            self.steps.append(step)
        return fault is None or self._extend({fault})

    def _extend(self, wanted: set[str]) -> bool:
        for _ in range(60):
            step = self._propose(careless=bool(wanted - {"closed"}))
            if step["op"] == "size" and self.steps[-1:] == [step]:
                continue
            trial = copy.deepcopy(self.sketch)
            try:
                if trial.apply(step) != wanted:
                    continue
            except Accident:
                continue
            self.sketch = trial
            self.steps.append(step)
            return True
        return False

    def _propose(self, careless: bool) -> Json:
        rng, array = self.rng, self.sketch

        def slip(chance: float = 0.2) -> bool:
            return careless and rng.random() < chance

        early = len(self.steps) < 0.4 * self.length and not careless
        weights = [w * (4 if early and op in WRITERS else 1) for op, w in self.OPS.items()]
        op = rng.choices(list(self.OPS), weights)[0]
        if not array.slots and rng.random() < 0.2:
            op = "split"  # It only succeeds while every slot is empty.
        step: Json = {"op": op}
        if len(self.steps) >= self.grad_from and rng.random() < 0.6:
            step["on"] = rng.choice(("grad:a", "grad:a", "grad:b"))
            array = array.grads.get(step["on"], array)

        pool = list(range(array.size))
        if op in WRITERS:
            pool += range(array.size, array.size + 2 * array.dynamic)
            if not slip(0.5):
                taken = array.read if "on" in step else array.slots
                pool = [i for i in pool if i not in taken]
        elif not slip(0.5) and rng.random() < 0.8:
            pool = [i for i in pool if i in array.slots]
        if slip() or not pool:
            pool += [rng.choice((-1, -2, array.size, array.size + 1))]
        count = 0 if rng.random() < (0.15 if careless else 0.03) else rng.randint(1, 3)
        if rng.random() < 0.3:
            indices = rng.choices(pool, k=count)
        else:
            indices = rng.sample(pool, min(count, len(pool)))

        shape = list(self.base)
        if shape and rng.random() < self.ragged:
            shape[0] = rng.randint(0, 3)
        if indices and "on" in step:
            shape = list(array.slots.get(indices[0], shape))
        if slip() or rng.random() < self.ragged / 10:
            shape = rng.choice((shape + [1], shape[:-1], shape[:-1] + [rng.randint(1, 3)]))

        if op in ("read", "write"):
            step["index"] = indices[0] if indices else rng.choice(pool)
        elif op in ("gather", "scatter"):
            step["indices"] = indices
        if op == "scatter":
            shape = [len(indices) + slip(), *shape]
        elif op == "unstack":
            shape = [max(0, array.size + rng.randint(-3, 2)), *shape]
        elif op == "split":
            pieces = max(0, array.size + rng.choice((0, 0, 0, 1, 2)) - slip())
            step["lengths"] = [
                rng.randint(0, 3) if rng.random() < self.ragged else (shape or [1])[0]
                for _ in range(pieces)
            ]
            shape = [sum(step["lengths"]) + slip(), *shape[1:]]
        if op in WRITERS:
            dtype = rng.choice(list(DTYPES)) if slip() else array.dtype
            step["value"] = random_tensor(rng, [] if slip(0.05) else shape, dtype)
            if dtype != array.dtype:
                step["value"]["dtype"] = dtype
        return step


def random_cases(rng: random.Random, seed: int, count: int, max_steps: int) -> Iterator[Json]:
    for number in range(count):
        fault = rng.choice(KINDS + COMMON_KINDS) if rng.random() < 0.35 else None
        length = rng.randint(2 if fault else 5, max_steps)
        while not (planner := Planner(rng, length)).plan(fault):
            pass
        yield {"id": f"random-{seed}-{number}", "options": planner.options, "steps": planner.steps}


def directed_cases(rng: random.Random) -> Iterator[Json]:
    """One named program per corner. Values are given by shape and filled in here."""

    def case(name: str, *steps: Json, size: int = 3, **overrides: Any) -> Json:
        options = {
            "dtype": overrides.get("dtype", "float32"),
            "size": size,
            "dynamic_size": overrides.get("dynamic", False),
            "clear_after_read": overrides.get("clear", True),
            "element_shape": overrides.get("shape"),
            "identical_element_shapes": overrides.get("identical", False),
        }
        filled = copy.deepcopy([dict(step) for step in steps])
        for step in filled:
            if "value" in step:
                dtype = step.pop("dtype", None)
                step["value"] = random_tensor(rng, step["value"], dtype or options["dtype"])
                if dtype:
                    step["value"]["dtype"] = dtype
        return {"id": name, "options": options, "steps": filled}

    def write(index: int, *shape: int) -> Json:
        return {"op": "write", "index": index, "value": shape}

    def scatter(indices: list[int], *shape: int) -> Json:
        return {"op": "scatter", "indices": indices, "value": shape}

    def unstack(*shape: int) -> Json:
        return {"op": "unstack", "value": shape}

    def split(lengths: list[int], *shape: int) -> Json:
        return {"op": "split", "value": shape, "lengths": lengths}

    def read(index: int) -> Json:
        return {"op": "read", "index": index}

    def gather(*indices: int) -> Json:
        return {"op": "gather", "indices": list(indices)}

    def grad(step: Json, source: str = "a", **extra: Any) -> Json:
        return {**step, "on": f"grad:{source}", **extra}

    stack, concat, size, close = ({"op": op} for op in ("stack", "concat", "size", "close"))
    fill = unstack(3, 2)

    # fmt: off
    yield from (
        case("write_twice", write(1, 2), write(1, 2)),
        case("write_after_read", write(1, 2), read(1), write(1, 2)),
        case("write_after_read_kept", write(1, 2), read(1), write(1, 2), clear=False),
        case("write_after_zero_read", read(1), write(1, 2), shape=[2]),
        case("write_after_zero_read_kept", read(1), write(1, 2), shape=[2], clear=False),
        case("write_after_zero_stack", write(0, 2), stack, write(2, 2), shape=[2], clear=False),
        case("write_negative", write(-1, 2)),
        case("write_negative_dynamic", write(-1, 2), dynamic=True),
        case("write_past_end", write(3, 2)),
        case("write_grows", write(5, 2), size, write(4, 2), size, read(5), dynamic=True),
        case("write_grows_with_gaps", write(4, 2), stack, size=0, dynamic=True, identical=True),
        case("write_any_shapes", write(0), write(1, 3), write(2, 2, 2), read(2), read(0), read(1)),
        case("write_wrong_shape", write(0, 3), shape=[2]),
        case("write_wrong_rank", write(0, 2, 1), shape=[-1]),
        case("write_no_broadcast", write(0, 1), shape=[2]),
        case("write_partial_shape", write(0, 1, 2), write(1, 3, 2), write(2, 1, 3), shape=[-1, 2]),
        case("write_identical_shapes", write(0, 2), write(1, 3), identical=True),
        case("write_identical_partial", write(0, 1, 2), write(1, 3, 2), shape=[-1, 2], identical=True),
        case("write_identical_after_clear", write(0, 2), read(0), write(1, 3), identical=True),
        case("write_wider_dtype", {**write(0, 2), "dtype": "float64"}),
        case("write_integer_dtype", {**write(0, 2), "dtype": "int32"}),
        case("read_twice", write(0, 2), read(0), read(0)),
        case("read_twice_kept", write(0, 2), read(0), read(0), clear=False),
        case("read_negative", fill, read(-1)),
        case("read_past_end", fill, read(3)),
        case("read_past_end_dynamic", read(3), dynamic=True, shape=[2]),
        case("unwritten_known_shape", read(1), shape=[2, 3]),
        case("unwritten_scalar_shape", read(1), shape=[]),
        case("unwritten_unknown_shape", read(1)),
        case("unwritten_partial_shape", write(0, 1, 2), read(1), shape=[-1, 2]),
        case("unwritten_not_inferred", write(0, 2), read(1)),
        case("unwritten_inferred", write(0, 2), read(1), identical=True),
        case("unwritten_inferred_partial", write(0, 3, 2), read(1), shape=[-1, 2], identical=True),
        case("unwritten_before_inference", read(1), identical=True),
        case("unwritten_read_twice", read(1), read(1), shape=[2]),
        case("unwritten_read_twice_kept", read(1), read(1), shape=[2], clear=False),
        case("stack_clears", fill, stack, size, read(1)),
        case("stack_kept", fill, stack, stack, read(1), clear=False),
        case("stack_after_read", fill, read(1), stack),
        case("stack_fills_zeros", write(1, 2), stack, shape=[2]),
        case("stack_unwritten", write(0, 2), write(1, 2), stack),
        case("stack_ragged", write(0, 2), write(1, 3), stack, size=2),
        case("stack_empty", stack, stack, size=0, shape=[2, 3]),
        case("stack_empty_unknown", stack, size=0),
        case("stack_empty_partial", stack, size=0, shape=[-1, 3]),
        case("gather_clears_only_its_slots", fill, gather(2, 0), read(1), read(2)),
        case("gather_duplicates", fill, gather(1, 1)),
        case("gather_duplicates_kept", fill, gather(1, 0, 1), clear=False),
        case("gather_around_ragged", write(0, 2), write(1, 3), write(2, 2), gather(2, 0)),
        case("gather_negative", fill, gather(0, -1)),
        case("gather_past_end", fill, gather(0, 3)),
        case("gather_empty", gather(), shape=[2]),
        case("gather_empty_inferred", write(0, 2), gather(), identical=True),
        case("gather_empty_unknown", fill, gather()),
        case("scatter_keeps_other_slots", write(1, 2), scatter([2, 0], 2, 2), stack),
        case("scatter_duplicates", scatter([1, 1], 2, 2)),
        case("scatter_over_written", write(1, 2), scatter([0, 1], 2, 2)),
        case("scatter_grows", scatter([6, 1], 2, 2), size, gather(1, 6), dynamic=True),
        case("scatter_past_end", scatter([0, 3], 2, 2)),
        case("scatter_negative", scatter([0, -1], 2, 2), dynamic=True),
        case("scatter_too_many_rows", scatter([0], 2, 2)),
        case("scatter_too_few_rows", scatter([0, 1], 1, 2)),
        case("scatter_scalar", scatter([0])),
        case("scatter_empty", scatter([], 0, 2), size, write(0, 3), read(0)),
        case("scatter_dtype", {**scatter([0], 1, 2), "dtype": "int64"}),
        case("unstack_fewer_rows", write(2, 2), unstack(2, 2), size, stack),
        case("unstack_fewer_rows_dynamic", unstack(1, 2), size, stack, dynamic=True, identical=True),
        case("unstack_more_rows", unstack(4, 2)),
        case("unstack_more_rows_dynamic", unstack(5, 2), size, stack, dynamic=True),
        case("unstack_twice", fill, fill),
        case("unstack_vector", unstack(3), stack),
        case("unstack_scalar", unstack()),
        case("split_ragged", split([2, 0, 3], 5, 2), read(1), read(2), read(0)),
        case("split_then_concat", split([2, 0, 3], 5, 2), concat, shape=[-1, 2]),
        case("split_wrong_sum", split([1, 1, 1], 4, 2)),
        case("split_too_few", split([1, 2], 3, 2)),
        case("split_too_few_dynamic", split([1, 2], 3, 2), dynamic=True),
        case("split_too_many", split([1, 1, 1, 1], 4, 2)),
        case("split_grows", split([1, 2, 1, 1], 5, 2), size, concat, dynamic=True),
        case("split_ragged_identical", split([1, 2, 1], 4, 2), identical=True),
        case("split_infers_shape", split([2, 2, 2], 6), write(4, 2), read(3), dynamic=True, identical=True),
        case("split_does_not_infer", split([2, 2, 2], 6), write(4, 2), read(3), dynamic=True),
        case("split_checks_piece_shape", split([1, 1, 1], 3), shape=[3]),
        case("split_over_written", write(2, 1), split([1, 1, 1], 3)),
        case("split_scalar", split([1]), size=1),
        case("split_empty", split([], 0, 2), size, size=0),
        case("split_dtype", {**split([1, 1, 1], 3), "dtype": "float64"}),
        case("concat_clears", fill, concat, read(0)),
        case("concat_kept", fill, concat, concat, clear=False),
        case("concat_fills_zeros", write(1, 2), concat, shape=[2]),
        case("concat_unwritten", write(0, 2), write(1, 2), concat, shape=[-1]),
        case("concat_scalars", unstack(3), concat),
        case("concat_ragged_tail", write(0, 1, 2), write(1, 1, 3), concat, size=2),
        case("concat_empty_piece_ragged_tail", write(0, 0), write(1, 1, 3), concat, size=2),
        case("concat_empty", concat, size=0, shape=[4, 3]),
        case("concat_empty_partial", concat, size=0, shape=[-1, 3]),
        case("concat_empty_unknown", concat, size=0),
        case("concat_empty_unknown_tail", concat, size=0, shape=[2, -1]),
        case("close_twice", fill, close, close),
        *(case(f"closed_{step['op']}", close, step, shape=[1]) for step in (
            write(0, 1), scatter([0], 1, 1), unstack(3, 1), split([1, 1, 1], 3),
            read(0), gather(0), stack, concat, size)),
        case("closed_grad", fill, close, grad(size)),
        case("closed_grad_existing", fill, grad(size), close, grad(size)),
        case("grad_same_source", fill, grad(write(0, 2)), grad(read(0))),
        case("grad_other_source", fill, grad(write(0, 2)), grad(read(0), "b"), grad(read(0)), read(0)),
        case("grad_sums_writes", fill, grad(write(0, 2)), grad(write(0, 2)), grad(fill), grad(stack), stack),
        case("grad_sums_duplicates", fill, grad(scatter([1, 1, 2], 3, 2)), grad(stack)),
        case("grad_split_concat", split([2, 0, 1], 3), grad(split([2, 0, 1], 3)), grad(write(0, 2)), grad(concat)),
        case("grad_zeros_per_slot", write(0, 2), write(1, 3, 1), grad(read(1)), grad(read(0))),
        case("grad_zeros_after_clear", write(0, 2), read(0), grad(read(0))),
        case("grad_zeros_known_shape", grad(read(2)), shape=[2]),
        case("grad_unwritten", write(0, 2), grad(read(1))),
        case("grad_shapes_are_a_snapshot", grad(size), write(0, 2), grad(read(0), "b"), grad(read(0))),
        case("grad_infers_separately", grad(write(0, 3)), write(0, 2), grad(read(1)), read(1), identical=True),
        case("grad_wrong_slot_shape", write(0, 2), grad(write(0, 3))),
        case("grad_always_clears", fill, grad(read(0)), grad(read(0)), clear=False),
        case("grad_write_after_read", fill, grad(read(0)), grad(write(0, 2))),
        case("grad_freezes_size", write(4, 2), grad(size), write(0, 2), write(5, 2), dynamic=True),
        case("grad_never_grows", grad(write(3, 2)), dynamic=True),
        case("grad_read_negative", fill, grad(read(-1))),
        case("grad_close_is_separate", fill, grad(close), read(0), grad(read(0), "b"), grad(read(0))),
        case("grad_with_shape_zeros", write(0, 2), grad(read(0), prepend=[3, 1])),
        case("grad_with_shape_sums", *[grad(write(1, 3, 2), prepend=[3])] * 2, grad(stack, prepend=[3]), shape=[2]),
        case("grad_with_shape_checks", grad(write(0, 2), prepend=[3]), shape=[2]),
        case("grad_with_shape_first_call_wins", fill, grad(size), grad(read(0), prepend=[3])),
        case("backward_unread_is_zero", write(0, 2), write(1, 3), scatter([2], 1, 1), read(0)),
        case("backward_sums_reads", fill, read(0), gather(0, 0, 2), stack, concat, clear=False),
        case("backward_ragged", write(0, 1, 2), write(2, 3, 2), write(1, 0, 2), concat),
        *(case(f"round_trip_{dtype}", write(0, 2), scatter([2], 1, 2), stack, concat, read(1),
               dtype=dtype, identical=True, clear=False) for dtype in DTYPES),
    )
    # fmt: on


# Running on TensorFlow


def decode(tensor: Json, dtype: str) -> np.ndarray:
    data = np.array(tensor["data"])
    if "imag" in tensor:
        data = data + 1j * np.array(tensor["imag"])
    return data.astype(tf.as_dtype(tensor.get("dtype", dtype)).as_numpy_dtype).reshape(
        tensor["shape"]
    )


def encode(value: Any) -> Json:
    array = np.asarray(value.numpy() if tf.is_tensor(value) else value)
    tensor = {"shape": list(array.shape), "data": [int(x) for x in array.real.ravel()]}
    if np.iscomplexobj(array):
        tensor["imag"] = [int(x) for x in array.imag.ravel()]
    return tensor


def error_kind(error: tf.errors.OpError) -> str:
    for fragment, kind in MESSAGES:
        if fragment in error.message:
            return kind
    raise error


def tf_shape(shape: Sequence[int] | None) -> tf.TensorShape:
    return tf.TensorShape(None if shape is None else [None if n < 0 else n for n in shape])


def opaque(value: np.ndarray) -> tf.Tensor:
    """Hide the static shape, so that kernels do the checking and not graph construction."""
    if tf.executing_eagerly():
        return tf.constant(value)
    return tf.compat.v1.placeholder_with_default(value, shape=None)


class Driver:
    """Issues the raw op for each step, either eagerly or into the current graph."""

    def __init__(self, options: Json) -> None:
        self.dtype = options["dtype"]
        self.handle, self.flow = tf.raw_ops.TensorArrayV3(
            **{**options, "element_shape": tf_shape(options["element_shape"])}
        )
        self.value: tf.Tensor | None = None  # The input of the latest step.

    def run(self, step: Json, known: Shape | None) -> Json:
        """Return the step's outputs; "done" holds the op to wait for.

        An empty gather or concat takes its shape from an attribute and not from
        the array, so it is given the `known` element shape, as tf.TensorArray does.
        """
        ops, op = tf.raw_ops, step["op"]
        at = {"handle": self.handle, "flow_in": self.flow}
        if "on" in step:
            at["source"] = step["on"].removeprefix("grad:")
            if "prepend" in step:
                handle, flow = ops.TensorArrayGradWithShape(**at, shape_to_prepend=step["prepend"])
            else:
                handle, flow = ops.TensorArrayGradV3(**at)
            at = {"handle": handle, "flow_in": flow}

        if op == "close":
            return {"done": ops.TensorArrayCloseV3(handle=at["handle"])}
        if op in WRITERS:
            self.value = value = opaque(decode(step["value"], self.dtype))
            if op == "write":
                flow = ops.TensorArrayWriteV3(**at, index=step["index"], value=value)
            elif op == "split":
                lengths = opaque(np.array(step["lengths"], np.int64))
                flow = ops.TensorArraySplitV3(**at, value=value, lengths=lengths)
            else:
                rows = range((step["value"]["shape"] or [0])[0])
                indices = opaque(np.array(step.get("indices", rows), np.int32))
                flow = ops.TensorArrayScatterV3(**at, indices=indices, value=value)
            if "on" not in step:
                self.flow = flow
            return {"done": flow}

        out: Json = {}
        if op == "size":
            out["result"] = ops.TensorArraySizeV3(**at)
        elif op == "read":
            out["result"] = ops.TensorArrayReadV3(**at, index=step["index"], dtype=self.dtype)
        elif op == "concat":
            out["result"], out["lengths"] = ops.TensorArrayConcatV3(
                **at, dtype=self.dtype, element_shape_except0=tf_shape(known and known[1:])
            )
        else:
            if op == "stack":
                indices = tf.range(ops.TensorArraySizeV3(**at))
            else:
                indices = opaque(np.array(step["indices"], np.int32))
            out["result"] = ops.TensorArrayGatherV3(
                **at, indices=indices, dtype=self.dtype, element_shape=tf_shape(known)
            )
        return {**out, "done": out["result"]}


def outcome(step: Json, outputs: Json) -> Json:
    if step["op"] == "size":
        return {"result": int(outputs["result"])}
    recorded: Json = {}
    if "result" in outputs:
        recorded["result"] = encode(outputs["result"])
    if "lengths" in outputs:
        recorded["lengths"] = np.asarray(outputs["lengths"]).tolist()
    return recorded


def record(case: Json, rng: random.Random) -> None:
    """Add TensorFlow's results, error and gradients to the steps of `case`."""
    options, steps = case["options"], case["steps"]
    sketch, driver = Sketch.of(options), Driver(options)
    known = []
    for step in steps:
        known.append(sketch.target(step).shape)
        faults = sketch.apply(step)
        try:
            step.update(outcome(step, driver.run(step, known[-1])))
        except tf.errors.OpError as error:
            step["error"] = error_kind(error)
        observed = {step["error"]} if "error" in step else set()
        if faults != observed or (observed and step is not steps[-1]):
            raise RuntimeError(f"{case['id']}: planned {faults or 'no fault'} for {step}")

    differentiable = options["dtype"] in FLOATS and "error" not in steps[-1] and not sketch.closed
    for step in steps:
        outgrown = step["op"] == "concat" and len(step.get("lengths", ())) != sketch.size
        if differentiable and step["op"] in READERS and "on" not in step and not outgrown:
            step["cotangent"] = random_tensor(rng, step["result"]["shape"], options["dtype"])
    with tf.Graph().as_default():
        run_graph(case, known)


def run_graph(case: Json, known: list[Shape | None]) -> None:
    """Confirm the recorded steps in a Session, and add each `value_grad`."""
    steps, dtype = case["steps"], case["options"]["dtype"]
    driver = Driver(case["options"])
    outputs: list[Json] = []
    sources: list[tuple[Json, tf.Tensor]] = []
    previous: list[Any] = []
    for step, shape in zip(steps, known):
        with tf.control_dependencies(previous):
            outputs.append(driver.run(step, shape))
        previous = [outputs[-1]["done"]]
        if step["op"] in WRITERS and "on" not in step and "error" not in step:
            # TensorFlow cannot differentiate a step that writes no slot at all.
            if step["op"] == "write" or step.get("lengths", step["value"]["shape"][0]):
                sources.append((step, driver.value))

    sinks = [(step, out["result"]) for step, out in zip(steps, outputs) if "cotangent" in step]
    grads: list[tf.Tensor] = []
    if sinks and sources:
        with tf.control_dependencies(previous):
            grads = tf.gradients(
                [result for _, result in sinks],
                [value for _, value in sources],
                [opaque(decode(step["cotangent"], dtype)) for step, _ in sinks],
                unconnected_gradients="zero",
            )
    else:
        for step, _ in sinks:
            del step["cotangent"]

    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=1, intra_op_parallelism_threads=1
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.compat.v1.Session(config=config) as session:
        try:
            results, grad_values = session.run((outputs, grads))
        except tf.errors.OpError as error:
            if error_kind(error) != steps[-1].get("error"):
                raise RuntimeError(f"{case['id']}: only the graph failed this way") from error
            results, grad_values = session.run(outputs[:-1]), []
    for step, result in zip(steps, results):
        if "error" in step or not outcome(step, result).items() <= step.items():
            raise RuntimeError(f"{case['id']}: the graph disagrees on {step}")
    for (step, _), value in zip(sources, grad_values):
        step["value_grad"] = encode(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, required=True, help="number of random programs")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-steps", type=int, default=20, help="longest random program")
    parser.add_argument("--no-directed", action="store_true", help="leave out the named cases")
    args = parser.parse_args()

    tf.compat.v1.disable_control_flow_v2()  # The V3 gradient functions require this.
    rng = random.Random(args.seed)
    cases = list(random_cases(rng, args.seed, args.count, args.max_steps))
    if not args.no_directed:
        cases = [*directed_cases(rng), *cases]
    for case in cases:
        record(case, rng)
    args.out.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
    endings = Counter(case["steps"][-1].get("error", "ok") for case in cases)
    print(f"TensorFlow {tf.__version__}: {len(cases)} cases, {dict(endings.most_common())}")


if __name__ == "__main__":
    main()
