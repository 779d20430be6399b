"""Runs a planned loop as one differentiable operator."""

from .node import run_loop

__all__ = ["run_loop"]
