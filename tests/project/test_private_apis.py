"""What we rely on that torch does not promise. A failure here names what a new torch changed."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from modes import compiled, run_python
from torch._dynamo.testing import CompileCounter

from torch_tensorarray import _torch
from torch_tensorarray._torch.dynamo import never_compile_as_frame
from torch_tensorarray._torch.names import PLACES as PLACE_BY_NAME
from torch_tensorarray._torch.names import member
from torch_tensorarray._tracing import tracer

PLACES, SHARES = list(PLACE_BY_NAME.values()), 12


def test_no_other_file_names_a_private_or_deprecated_api():
    private = re.compile(r"\btorch(\.\w+)*(\._[a-zA-Z]|\.jit\.\w+\(|\.experimental| import _)")
    folder = Path(_torch.__file__).parent
    lines = [
        line
        for path in set(folder.parent.rglob("*.py")) - set(folder.glob("*.py"))
        for line in path.read_text().splitlines()
    ]
    assert [line for line in lines if private.search(line) and "torch.ops." not in line] == []


@pytest.mark.slow
@pytest.mark.rotated(SHARES)
@pytest.mark.parametrize("places", [PLACES[first::SHARES] for first in range(SHARES)])
def test_without_an_api_only_the_features_that_need_it_fail(places):
    script = Path(__file__).parents[1] / "tools/without_an_api.py"
    source = f"import runpy; runpy.run_path({str(script)!r})['main']()"
    variables = {"OMP_NUM_THREADS": "1", "ALL_PLACES": " ".join(PLACES)}
    output = run_python(source, *places, env=os.environ | variables, timeout=900)
    stopped = dict(json.loads(line) for line in output.splitlines() if line.startswith('["'))
    assert list(stopped) == places
    for place, features in stopped.items():
        assert "plain loop" not in features or "_pytree" in place
        if place.endswith(":make_fx"):
            assert features == ["rolled loop", "exported loop"]
        if place.endswith(":scan_op"):
            assert features == ["exported loop"]


def test_a_missing_member_is_named_with_the_version():
    with pytest.raises(
        RuntimeError, match=rf"Tensor._gone .* torch {re.escape(torch.__version__)}"
    ):
        member(torch.ones(1), "_gone")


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
