"""Higher derivatives, forward mode and vmap of rolled loops. Each rule is another rolled loop.

`steps.py` has the loop of each rule, and `rules.py` gives them to autograd and to torch.func.
`opaque.py` puts off until run time what a graph cannot hold.
"""

from .opaque import Opaque
from .probes import is_inexact
from .rules import Past, pull_back, reach_of, run
from .steps import Recurrence

__all__ = ["Opaque", "Past", "Recurrence", "is_inexact", "pull_back", "reach_of", "run"]
