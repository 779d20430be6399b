"""Keeps the meaning of what a step asks of autograd."""
