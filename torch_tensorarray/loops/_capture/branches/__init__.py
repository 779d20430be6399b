"""Python's own branches on data, in the step of a loop that `roll` has made.

Dynamo follows both sides of each, and they meet again in a `select`. So the graph has no regions:
every call runs at every step, under a *predicate* that says whether the plain loop would make it.
"""
