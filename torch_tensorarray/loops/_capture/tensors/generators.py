"""A step that draws from a generator of the user's. The whole loop then has that one's state."""

import re
from typing import Any

import torch

from ...._torch.dynamo import current_graph, current_output
from ...._tracing import tracer
from ..._carry import cannot_roll
from ..dynamo.graphs import name_of

RANDOM_FACTORIES = torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal
_DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|.*dropout.*|rrelu_?|gumbel_softmax|_sample_\w+|_standard_gamma|"
    r"(bernoulli|binomial|cauchy|exponential|geometric|log_normal|multinomial|normal|poisson|"
    r"random|uniform)_?"
)


def without_generator(kwargs: dict[str, object]) -> dict[str, Any]:
    """For the step's function mode."""
    known, count = tracer.recall("generator") or (kwargs["generator"], 0)
    if known is not kwargs["generator"]:
        cannot_roll("the step draws from two generators; use one")
    tracer.remember("generator", (known, count + 1))
    return {name: value for name, value in kwargs.items() if name != "generator"}


@torch.compiler.assume_constant_result
def count_draws() -> int:
    output = current_output()
    graphs = [current_graph(output)]
    graphs += [m.graph for m in output.nn_modules.values() if isinstance(m, torch.fx.GraphModule)]
    return sum(bool(_DRAWS.fullmatch(name_of(node))) for graph in graphs for node in graph.nodes)


def check_generator(is_in_a_graph: bool) -> None:
    """After the step of the outermost loop."""
    if (found := tracer.recall("generator")) is None:
        return
    if is_in_a_graph:
        cannot_roll("in a graph, a step cannot draw from a generator of its own")
    if count_draws() > found[1]:
        cannot_roll("the step draws from a generator of its own and from the default one; use one")
