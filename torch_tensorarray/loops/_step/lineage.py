"""Which of a loop's results follow from which of its inputs, after some number of steps.

One compiled step serves all steps, so it has a gradient for whatever has one at any of them. The
plain loop has one only where it is due.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Places = frozenset[int]
OWN_LEAF = -1  # A source that is no input: the step has made a tensor that requires a gradient.


class Orbit(NamedTuple):
    """The states before each step, until they repeat from the one at `start` on."""

    states: list[Places]
    start: int

    @staticmethod
    def of(first: Places, advance: Callable[[Places], Places]) -> "Orbit":
        states = [first]
        while (following := advance(states[-1])) not in states:
            states.append(following)
        return Orbit(states, states.index(following))

    def after(self, steps: int | None, least: int = 0) -> Places:
        """For an unknown number of steps, whatever may hold after `least` or more."""
        if steps is None:
            return frozenset().union(*self.states[min(least, self.start) :])
        period = len(self.states) - self.start
        return self.states[min(steps, self.start + (steps - self.start) % period)]

    def before_any_of(self, steps: int | None) -> Places:
        return frozenset().union(*self.states[:steps])


class Lineage:
    """`sources` has those of each new carry and then of each `y`, among one step's flat inputs.

    Those inputs start with the `count` carries. `steps` and `least` are as for `Orbit.after`.
    """

    def __init__(self, count: int, sources: Sequence[Places]) -> None:
        self.count, self.sources, self.carries = count, sources, frozenset(range(count))

    def _following(self, inputs: Places) -> Places:
        return frozenset(n for n, own in enumerate(self.sources) if own & inputs or OWN_LEAF in own)

    def _behind(self, results: Places) -> Places:
        return frozenset().union(*(self.sources[n] for n in results))

    def forward(self, inputs: Places) -> Orbit:
        """Of the inputs that follow from those."""
        others = inputs - self.carries
        return Orbit.of(inputs, lambda now: self._following(now) & self.carries | others)

    def backward(self, results: Places) -> Orbit:
        """Of the results that those follow from, from the last step to the first."""
        ys = results - self.carries
        return Orbit.of(results, lambda now: self._behind(now) & self.carries | ys)

    def results_of(self, inputs: Places, steps: int | None, least: int = 0) -> Places:
        orbit = self.forward(inputs)
        # The `ys` of no steps are like those of one, so that a loss of them has a backward pass.
        ys = self._following(orbit.before_any_of(steps or None)) - self.carries
        return orbit.after(steps, least) & self.carries | ys

    def inputs_of(self, results: Places, steps: int | None, least: int = 0) -> Places:
        orbit = self.backward(results)
        taken = orbit.before_any_of(steps) if steps != 0 else results - self.carries
        return orbit.after(steps, least) & self.carries | self._behind(taken) - self.carries


def places(flags: Iterable[object]) -> Places:
    return frozenset([n for n, flag in enumerate(flags) if flag])


def operands_behind(nodes: Iterable[Any], ends: Container[object] = ()) -> dict[Any, list[Any]]:
    """For those of autograd's nodes, and each that they follow from, up to the `ends`."""
    operands, pending = {}, list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in ends and node not in operands:
            operands[node] = [operand for operand, _ in node.next_functions]
            pending += operands[node]
    return operands


def gradient_sources(result: Tensor, known: dict[Any, Any]) -> frozenset[Any]:
    """What `known` has for the nodes or the leaves at which a gradient of `result` arrives."""
    if not result.requires_grad:
        return frozenset()
    if result.grad_fn is None:
        return frozenset([known.get(result, OWN_LEAF)])
    nodes = {result.grad_fn}.union(*operands_behind([result.grad_fn], known).values())
    ends = (node for node in nodes if node in known or hasattr(node, "variable"))
    return frozenset(known.get(getattr(node, "variable", node), OWN_LEAF) for node in ends)


def of_gradients(count: int, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Lineage:
    known = {leaf: n for n, leaf in enumerate(inputs)}
    return Lineage(count, [gradient_sources(result, known) for result in results])
