"""The one loop primitive. `bind` runs a `Step`, and leaves to a rule whatever torch asks of it.

`scan`, `while_loop` and `torch.cond` all come here, and so do the loops that the rules make.
"""

from .._runtime import passes
from .bind import bind, constant_results
from .rules import checkpoint, export, fake, jvp, vjp, vmap
from .rules.export import check as check_export
from .table import RULES, Options

__all__ = ["Options", "bind", "check_export", "constant_results"]

RULES.impl = passes.run
RULES.fake = fake.rule
RULES.vjp = vjp.rule
RULES.jvp = jvp.rule
RULES.vmap = vmap.rule
RULES.checkpoint = checkpoint.rule
RULES.export = export.rule
