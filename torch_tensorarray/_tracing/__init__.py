"""The array as torch.compile, torch.export and torch.jit.trace see it: plain tensor operations.

`recorder` is the backend of the public class. It passes each call to `rules`, which keeps elements
in `slots` while all indices are known, and in `block` once one is a tensor.

A class whose attributes change while it is traced needs `__slots__`. After a `torch.cond` or the
like, Dynamo (torch 2.13) silently loses assignments to an earlier object's `__dict__`.
"""

from .recorder import new_core, recorder_of

__all__ = ["new_core", "recorder_of"]
