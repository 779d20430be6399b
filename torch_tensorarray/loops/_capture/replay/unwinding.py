"""Dynamo writes a `with` block as two calls, so an error between them leaves the block open."""

import re

from torch.fx import GraphModule, Interpreter, Node

from ...._native import binding

_OPENS = re.compile(r"_enter_\w+|\w+_increment_nesting")
_CLOSES = re.compile(r"_exit_\w+|\w+_decrement_nesting")
_SWITCHES = re.compile(r"_saved_tensors_hooks_(en|dis)able|_set_(fwd_)?grad_enabled")


class Unwinding(Interpreter):
    """After an error, it still closes the graph's transforms, autocasts and grad modes."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def run_node(self, node: Node) -> object:
        try:
            binding.run_held_handlers()
            return self.evaluate(node)
        except BaseException:
            self._unwind(node)
            raise

    def evaluate(self, node: Node) -> object:
        return super().run_node(node)

    def _unwind(self, failed: Node) -> None:
        unopened = 0
        for node in (later for later in self.graph.nodes if later >= failed):
            name = getattr(node.target, "__name__", "")
            if _OPENS.fullmatch(name):
                unopened += 1
            elif _CLOSES.fullmatch(name) and unopened:
                unopened -= 1
            elif _CLOSES.fullmatch(name) or _SWITCHES.fullmatch(name):
                super().run_node(node)
