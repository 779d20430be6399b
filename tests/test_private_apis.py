"""What we rely on that torch does not promise. A failure here names what a new torch changed."""

import pytest
import torch
from modes import compiled
from torch._dynamo.testing import CompileCounter

from torch_tensorarray._torch_private import never_compile_as_frame
from torch_tensorarray._tracing import tracer


def test_a_skipped_frame_is_not_compiled_but_is_inlined():
    def skipped(x):
        return x + torch.compiler.is_dynamo_compiling()

    never_compile_as_frame(skipped)
    counter = CompileCounter()
    assert compiled(skipped, backend=counter, fullgraph=False)(torch.zeros(())) == 0
    assert compiled(lambda x: skipped(x), backend=counter)(torch.zeros(())) == 1
    assert counter.frame_count == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_what_the_tracer_says(fullgraph):
    def ask(x, name):
        return (
            x + len(name),
            tracer.is_exporting(),
            tracer.wants_one_graph(),
            tracer.may_specialize(),
        )

    function = compiled(ask, fullgraph=fullgraph)
    assert function(torch.ones(1), "first")[1:] == (False, fullgraph, True)
    assert function(torch.ones(1), "second")[1:] == (False, fullgraph, fullgraph)


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_recognized(strict):
    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + tracer.is_exporting()

    assert (
        torch.export.export(Asks(), (torch.zeros(()),), strict=strict).module()(torch.zeros(()))
        == 1
    )
