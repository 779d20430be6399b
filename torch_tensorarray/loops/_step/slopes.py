"""Finds the steps at a loop's ends in which a derivative would multiply zero by infinity.

The loop of a rule carries zeros for a tangent or a gradient that comes only at a later step, where
the plain loop has none. Those steps run one by one, as loops that carry no derivative.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..._torch.pytree import tree_leaves
from .graphs import ancestors, takes_only_a_shape
from .lineage import Lineage, Places

# All their derivatives are finite where their arguments are. So are those of views.
_GENTLE = set(
    """
    _softmax _to_copy _unsafe_view abs add addcmul addmm amax amin baddbmm bmm cat clamp clamp_max
    clamp_min clone constant_pad_nd convolution copy cos cumsum dot elu embedding erf flip gather
    gelu getitem hardtanh index index_put index_select leaky_relu lerp masked_fill max maximum mean
    min minimum mm mul native_layer_norm neg relu repeat roll rsub select_scatter sigmoid silu sin
    slice_scatter softplus stack sub sum tanh tril triu where
    """.split()
)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _steep_operands(node: Node) -> Sequence[Any]:
    """Those at which its derivative may be infinite."""
    if _name(node) in _GENTLE or getattr(node.target, "is_view", False):
        return []
    if _name(node) == "pow" and node.args[1] in (2, 3, 4):
        return []
    return node.args[1:2] if _name(node) == "div" else node.all_input_nodes


def is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


class Slopes:
    """Follows values and not gradients, since forward mode goes on under no_grad."""

    def __init__(self, inputs: list[Node], new_carries: list[Node], ys: list[Node]) -> None:
        self.inputs, self.count, self.results = inputs, len(new_carries), [*new_carries, *ys]
        self.first_steps = functools.cache(self._first_steps)
        self.last_steps = functools.cache(self._last_steps)

    @functools.cached_property
    def _sources(self) -> dict[Node, Places]:
        inputs, found = {node: n for n, node in enumerate(self.inputs)}, dict[Node, Places]()
        for node in sorted(ancestors(self.results)):
            values = [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, Tensor)]
            own = [frozenset([inputs[node]])] if node in inputs else []
            varies = any(map(is_inexact, values)) and not takes_only_a_shape(node)
            operands = [*own, *map(found.__getitem__, node.all_input_nodes)]
            found[node] = frozenset().union(*operands if varies else ())
        return found

    @functools.cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.count, [self._sources[node] for node in self.results])

    @functools.cached_property
    def steep(self) -> set[Places]:
        """The sources of each value at which a derivative may be infinite."""
        calls = (node for node, sources in self._sources.items() if sources)
        operands = (operand for node in calls for operand in _steep_operands(node))
        return {self._sources[n] for n in operands if isinstance(n, Node)} - {frozenset()}

    def _first_steps(self, varying: frozenset[Places]) -> int:
        """Up to the last one in which such a value is constant, though it is not at every step."""
        counts = [0]
        for orbit in map(self.lineage.forward, varying):
            ever = orbit.after(None)
            for step, state in enumerate(orbit.states):
                if any(sources & ever and not sources & state for sources in self.steep):
                    counts.append(min(step + 1, orbit.start))
        return max(counts)

    def _last_steps(self, present: Places) -> int:
        """Those in which the gradients of these results reach other carries than in the rest."""
        return self.lineage.backward(present & frozenset(range(len(self.lineage.sources)))).start
