"""A step's derivative: how it is traced, what it sums, what it needs saved, and what it skips."""
