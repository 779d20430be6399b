"""Higher derivatives, forward mode and vmap of rolled loops. Each rule is another rolled loop.

`steps.py` has the loop of each rule, and `rules.py` gives them to autograd and to torch.func.
`opaque.py` puts off until run time what a graph cannot hold.
"""

from .ends import without_needless_derivatives
from .opaque import Opaque
from .probes import is_inexact
from .rules import Past, pull_back, reach_of, run
from .slopes import Slopes
from .steps import Groups, Recurrence

__all__ = [
    "Groups",
    "Opaque",
    "Past",
    "Recurrence",
    "Slopes",
    "is_inexact",
    "pull_back",
    "reach_of",
    "run",
    "without_needless_derivatives",
]
