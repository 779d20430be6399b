"""Runs a planned loop as one differentiable operator."""

from .operators import run_loop

__all__ = ["run_loop"]
