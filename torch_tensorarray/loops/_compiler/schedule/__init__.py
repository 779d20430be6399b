"""Decides when and where each instruction runs, and in which memory.

`passes` writes a whole pass around the regions of `steps`, with what `hoisting` has moved out of
the step. `fusion` joins elementwise work into nests, `kernels` joins those into generated
functions, and `buffers` finds the values that need no memory of their own.
"""
