"""Turns a step into the programs that run a whole loop, forward and backward.

1. `joint` traces the step and its derivative into one graph of ATen operators.
2. `sums` finds what has to be summed over the steps for the gradients of the closure.
3. `lowering` turns each operator into calls on strided references, in which views are free.
4. `backward_tasks` chooses between saving a value and computing it again.
5. `hoisting` moves what it can out of the step.
6. `assembly` gives each value its buffer, and writes the programs that C++ runs.
"""

from .joint import Signature, Type
from .plan import Plan, make_plan
from .registry import find_plan

__all__ = ["Plan", "Signature", "Type", "find_plan", "make_plan"]
