"""Turns a failed trace into the user's own mistake, or into a refusal."""
