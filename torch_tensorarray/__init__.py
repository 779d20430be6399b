"""TensorFlow's TensorArray for PyTorch."""

from ._native import library_path
from .tensor_array import TensorArray

__all__ = ["TensorArray", "library_path"]
