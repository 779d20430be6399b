"""Everything that we use of torch's private and deprecated Python API, by subject.

Importing a name from one of them never fails. If this torch lacks it, the name is a stand-in that
raises when it is used, so only the feature that needs it is lost.
"""

from . import control_flow, dispatch, dynamo, export, functorch, pytree, script, sizes

__all__ = ["control_flow", "dispatch", "dynamo", "export", "functorch", "pytree", "script", "sizes"]
