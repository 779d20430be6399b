"""TensorFlow's TensorArray for PyTorch."""

from . import memory
from ._native import library_path
from .loops import scan, while_loop
from .loops._freeze import freeze
from .loops._roll import roll
from .tensor_array import TensorArray

__all__ = ["TensorArray", "freeze", "library_path", "memory", "roll", "scan", "while_loop"]
