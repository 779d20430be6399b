"""Turns a step's joint graph of ATen operators into tasks of the IR.

Each file of rules covers one family of operators. An operator without a rule, or one that its rule
or the device's target declines, becomes a call of ATen.
"""

from .loop import lower_loop
from .stand_ins import decompositions_without_aten

__all__ = ["decompositions_without_aten", "lower_loop"]
