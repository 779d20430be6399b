"""Keeps the meaning of a step's Python: its numbers, assignments and iterators."""
