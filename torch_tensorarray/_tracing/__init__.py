"""The array as torch.compile, torch.export and torch.jit.trace see it: plain tensor operations.

`recorder` is the backend of the public class. It passes each call to `rules`, which keeps elements
in `slots` while all indices are known, and in `block` once one is a tensor.
"""

from .recorder import new_core, recorder_of

__all__ = ["new_core", "recorder_of"]
