"""An operator's real results may differ from those of its fake implementation."""

import pytest
import torch
from emulated_gpu import for_the_cpu
from loop_helpers import assert_like_plain, rolled

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler import make_plan, targets
from torch_tensorarray.loops._compiler.ir.instructions import AtenCall, walk
from torch_tensorarray.loops._compiler.ir.interface import Signature
from torch_tensorarray.loops._compiler.ir.values import Type
from torch_tensorarray.loops._step import Repeat

SECOND_RESULTS = {
    "no tensor": lambda x: None,
    "shape": lambda x: x[:1].clone(),
    "dtype": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
}

library = torch.library.Library("unlike_its_fake", "DEF")
library.define("pair(Tensor x, str kind) -> (Tensor, Tensor)")
library.impl("pair", lambda x, kind: (x + 1, SECOND_RESULTS[kind](x)), "CPU")
library.impl("pair", lambda x, kind: (torch.empty_like(x), torch.empty_like(x)), "Meta")


def using(result, kind):
    def step(h, x):
        return torch.ops.unlike_its_fake.pair(h + x, kind)[result], None

    return lambda x, compile: scan(step, x[0], x, compile=compile)[0]


@pytest.fixture(autouse=True)
def without_generated_code():
    with for_the_cpu(None):
        yield


@pytest.mark.parametrize("kind", SECOND_RESULTS)
def test_a_result_that_nothing_uses_may_be_anything(kind):
    assert_like_plain(rolled, using(0, kind), torch.randn(3, 4))


@pytest.mark.parametrize("kind", SECOND_RESULTS)
def test_a_result_that_is_used_must_be_as_traced(kind):
    with pytest.raises(
        RuntimeError, match=rf"(?=.*{kind}).*unlike_its_fake::pair gave.*when traced"
    ):
        using(1, kind)(torch.randn(3, 4), True)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_efficient_attentions_seed_and_offset_stay_on_the_host(dropout):
    """It is only planned, with the meta device for a GPU."""
    attention = torch.ops.aten._scaled_dot_product_efficient_attention

    def step(carries, xs, closure):
        return [attention(*carries * 3, None, True, dropout)[0].contiguous()], []

    query = Type((2, 2, 8, 8), torch.float32, torch.device("meta"), True)
    with targets.generating_code(False):
        plan = make_plan(step, Signature((query,), (), (), (), Repeat.COUNT, True))
    forward, backward = (
        next(i for i in walk(program.body) if isinstance(i, AtenCall) and name in str(i.op))
        for program, name in [
            (plan.program(), "attention.default"),
            (plan.program(plan.backward_step()), "attention_backward"),
        ]
    )
    assert [view.device.type for view in backward.args[6:9]] == ["meta", "cpu", "cpu"]
    assert [view and view.device.type for view in forward.results[2:]] == [
        "cpu" if dropout else None
    ] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize(("dropout", "trains"), [(0.0, False), (0.0, True), (0.3, True)])
def test_each_attention_on_a_gpu(backend, dropout, trains):
    def step(h, x):
        h = torch.nn.functional.scaled_dot_product_attention(h, x, x, dropout_p=dropout)
        return h, h

    def loop(x, compile):
        return scan(step, x[0], x, compile=compile)[1]

    x = torch.randn(3, 2, 2, 64, 64, device="cuda").half().requires_grad_(trains)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        try:
            loop(x, False)
        except RuntimeError as error:
            pytest.skip(f"this GPU lacks that kernel: {error}")
        assert_like_plain(rolled, loop, x, rtol=5e-2, atol=5e-2)
