"""Rewrites a function's source, so that each of its loops asks `running` to take its steps."""
