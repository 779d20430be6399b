"""Keeps the meaning of a step's tensors and arrays: their indices, views and strides."""
