"""Loads a plan's programs, and runs them on real tensors."""
