"""Leaves a loop's results and inputs without a gradient wherever the plain loop has none."""

import functools

from .._step import Flags, Steps
from .._step.lineage import Lineage, places
from .ir.steps import LoweredLoop


class Reach:
    """For one plan. It remembers its answers, which would cost as much as a short loop."""

    def __init__(self, lineage: Lineage, loop: LoweredLoop) -> None:
        self.lineage, self.signature, self.outputs = lineage, loop.signature, loop.outputs
        self.constant_results = functools.lru_cache(64)(self._constant_results)
        self.unreached_inputs = functools.lru_cache(64)(self._unreached_inputs)

    def _constant_results(self, steps: Steps) -> list[int]:
        """Among the carries and the `ys`: those to which only the plan gives a gradient."""
        carries, xs, closure, elements = self.signature[:4]
        inputs = places(type.needs_grad for type in (*carries, *elements, *xs, *closure))
        found = self.lineage.results_of(inputs, *steps)
        return [
            n
            for n, type in enumerate((*self.outputs.carries, *self.outputs.ys))
            if type.needs_grad and (n if n < len(carries) else n + len(elements)) not in found
        ]

    def _unreached_inputs(self, present: Flags, steps: Steps) -> list[int]:
        """Among the loop's flat inputs, if those of its flat outputs have a gradient."""
        carries, xs, closure, arrays = map(len, self.signature[:4])
        flags = *present[:carries], *[True] * arrays, *present[carries:][: len(self.outputs.ys)]
        found, count = self.lineage.inputs_of(places(flags), *steps), carries + xs + closure
        return [1 + n for n in range(count) if (n if n < carries else n + arrays) not in found]
