"""Higher derivatives, forward mode and vmap of rolled loops. Each rule is another rolled loop.

`steps.py` has the loop of each rule, and `rules.py` gives them to autograd and to torch.func.
"""

from .rules import Past, pull_back, run
from .steps import Recurrence

__all__ = ["Past", "Recurrence", "pull_back", "run"]
