"""TensorFlow's TensorArray for PyTorch."""

from . import memory
from ._native import library_path
from .tensor_array import TensorArray

__all__ = ["TensorArray", "library_path", "memory"]
