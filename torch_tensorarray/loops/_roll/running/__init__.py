"""Takes the steps of a rewritten loop: rolled where it can, and otherwise by the loop itself.

The same code runs in eager mode, and is traced by Dynamo for a loop in a graph or in a step.
`loops`, `items`, `rows` and `memory` do not import Dynamo, so a short loop never loads that.
"""
