"""Which of a loop's inputs its results have followed from, on the branches that one run has taken.

Both sides of a branch run at every step, so a weight on a side that is never taken would get a
gradient of zeros. The plain loop gives it None, and an optimizer then leaves it alone. A `Lineage`
cannot tell, since it knows no values. So the loop carries a set of inputs for each result, as bits.
"""

import contextvars
import functools
import graphlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .groups import Flags, Tensors
from .lineage import operands_behind

_BITS_IN_A_WORD = 63
_CHOOSER, _GATES = "tensorarray_chooser", "tensorarray_gates"  # Notes on nodes of autograd.

# A set of inputs while a step is traced. It has bits by their numbers, and tensors of bits by ~n.
_Parts = frozenset[int]
_NO_PARTS: _Parts = frozenset()


# Whether a choice under no_grad keeps the history of what it chooses. If the whole loop is under
# no_grad, that takes these sets, lest each result require a gradient that only some runs have.
choices_keep_history = contextvars.ContextVar("choices_keep_history", default=True)


def noted_as_a_choice(result: Tensor, chooser: Tensor) -> Tensor:
    """For a `where` or a `stack`, of whose operands the plain loop has only the chosen one."""
    node: Any = result.grad_fn
    if node is not None:
        node.metadata[_CHOOSER] = chooser
    return result


class _Word:
    """Makes the operators that compute one word of each set, and makes each only once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.joined, self.chosen = functools.cache(self._joined), functools.cache(self._chosen)

    def parts_of(self, bits: Tensor) -> _Parts:
        self.tensors.append(bits)
        return frozenset([-len(self.tensors)])

    def stacked(self, words: Sequence[Tensor | int]) -> Tensor:
        if all(isinstance(word, int) for word in words):
            return torch.tensor(words, device=self.device)
        filled = functools.partial(torch.full, (), device=self.device)
        return torch.stack([filled(word) if isinstance(word, int) else word for word in words])

    def _joined(self, parts: _Parts) -> Tensor | int:
        known = sum(1 << n for n in parts if n >= 0)
        tensors: list[Any] = [self.tensors[~n] for n in sorted(parts) if n < 0]
        return functools.reduce(operator.or_, [*tensors, known] if known else tensors or [0])

    def _chosen(self, chooser: Tensor, options: tuple[_Parts, ...]) -> _Parts:
        common = frozenset.intersection(*options)
        if all(option == common for option in options):
            return common
        words, chooser = [self.joined(o - common) for o in options], chooser.to(self.device)
        if chooser.dtype == torch.bool:
            return common | self.parts_of(torch.where(chooser, words[0], words[1]))
        return common | self.parts_of(self.stacked(words)[chooser % len(words)][0])

    def follow(self, sets: dict[object, _Parts], operands: dict[Any, list[Any]]) -> None:
        """Adds the set of each of autograd's nodes to those of the inputs."""
        for node in graphlib.TopologicalSorter(operands).static_order():
            if node in operands:
                options = tuple(sets.get(operand, _NO_PARTS) for operand in operands[node])
                if (chooser := node.metadata.get(_CHOOSER)) is not None:
                    options = (self.chosen(chooser, options),)
                gates = node.metadata.get(_GATES, {})
                sets[node] = _NO_PARTS.union(
                    *(
                        self.chosen(gates[n], (option, _NO_PARTS)) if n in gates else option
                        for n, option in enumerate(options)
                    )
                )


class Ancestry(NamedTuple):
    """The layout of the carry that has those sets. It is the last one of its plan.

    Inputs and results are counted as in a `Lineage`, but without that carry. A set is stored as its
    difference from the set before any step, so the carry starts as zeros.
    """

    place: int  # Among the plan's carries.
    arrays: int
    ys: int
    others: int  # The `xs` and the closure.

    @property
    def _carries(self) -> int:
        return self.place + self.arrays

    @property
    def _words(self) -> int:
        return -(-(self._carries + self.others) // _BITS_IN_A_WORD)

    @property
    def shape(self) -> tuple[int, int]:
        return self._words, self._carries + self.ys

    def _first_word(self, word: int, result: int) -> int:
        own, bit = divmod(result, _BITS_IN_A_WORD)
        return 1 << bit if result < self._carries and own == word else 0

    def after_a_step(self, before: Tensor, inputs: Sequence[object], results: Tensors) -> Tensor:
        """`inputs` has the `grad_fn` of each, from before the step could edit it."""
        operands, rows = operands_behind((result.grad_fn for result in results), {*inputs}), []
        for number in range(self._words):
            word, sets = _Word(before.device), dict[Any, _Parts]()
            for n, node in enumerate(inputs):
                if node is not None and n < self._carries:
                    sets[node] = word.parts_of(before[number, n] ^ self._first_word(number, n))
                elif node is not None and n // _BITS_IN_A_WORD == number:
                    sets[node] = frozenset([n % _BITS_IN_A_WORD])
            word.follow(sets, operands)
            found = [word.joined(sets.get(result.grad_fn, _NO_PARTS)) for result in results]
            carries = [found[n] ^ self._first_word(number, n) for n in range(self._carries)]
            ys = [before[number, n] | found[n] for n in range(self._carries, len(results))]
            rows.append(word.stacked([*carries, *ys]))
        return torch.stack(rows)

    def _bits_of_inputs(self) -> dict[int, int]:
        """By their places among the loop's flat inputs, which start with its control."""
        others = {2 + self.place + n: self._carries + n for n in range(self.others)}
        return {1 + n: n for n in range(self.place)} | others

    def _united(self, last: Any, flags: Sequence[bool]) -> list[Any]:
        """The words of the union of those results' sets."""
        results = [n for n, flag in zip(range(self.shape[1]), flags) if flag]
        return [
            functools.reduce(operator.or_, [row[n] ^ self._first_word(at, n) for n in results], 0)
            for at, row in enumerate(last)
        ]

    def unreached_inputs(self, last: Tensor, present: Flags) -> list[int]:
        """Among the loop's flat inputs, if those of its flat outputs have a gradient."""
        flags = *present[: self.place], *[True] * self.arrays, *present[self.place + 1 :]
        words = self._united(last.tolist(), flags)
        return [place for place, bit in self._bits_of_inputs().items() if not _has(words, bit)]

    def constant_carries(self, last: Tensor, needs_grad: Flags) -> list[int]:
        """Those that have followed from none of the loop's flat inputs that need a gradient."""
        bits, rows = (
            [b for at, b in self._bits_of_inputs().items() if needs_grad[at]],
            last.tolist(),
        )
        sets = (self._united(rows, [*[False] * n, True]) for n in range(self.place))
        return [n for n, words in enumerate(sets) if not any(_has(words, bit) for bit in bits)]

    def note_inner_loop(self, node: Any, last: Tensor) -> None:
        """For the sets of the loop around it."""
        words = self._united(last, [True] * self.shape[1])
        node.metadata[_GATES] = {
            place: _has(words, bit) for place, bit in self._bits_of_inputs().items()
        }


def _has(words: Sequence[Any], bit: int) -> Any:
    return words[bit // _BITS_IN_A_WORD] & 1 << bit % _BITS_IN_A_WORD != 0
