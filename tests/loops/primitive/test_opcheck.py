"""torch.library.opcheck, on the calls that real loops and arrays make.

It does not apply to the operators of `torch.ops.tensorarray`, whose handle it cannot copy or fake,
nor to the markers in a step's graph, which never run.
"""

import pytest
import torch
import torch.nn.functional as F
from loop_helpers import rnn, tree, tree_arguments
from torch.utils._pytree import tree_map_only

from torch_tensorarray import scan, while_loop
from torch_tensorarray.loops._primitive.rules import fake
from torch_tensorarray.loops._step.array_markers import READ_AND_CLEAR, WRITE

pytestmark = pytest.mark.slow
internal = torch.ops._tensorarray_internal


def with_dropout(random):
    return scan(lambda h, x: (F.dropout(h + x), h), random(3), random(4, 3), compile=True)[0]


def halving(random):
    w = random(3)
    return while_loop(lambda h: h.norm() > 0.01, lambda h: h * w.sigmoid(), random(3), compile=True)


LOOPS = {
    "scan": lambda random: rnn(random(4, 2, 3), random(3, 3), True)[1],
    "random scan": with_dropout,
    "while_loop": halving,
    "array": lambda random: tree(*tree_arguments(random, 4), True)[1],
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_and_its_backward(name, random, monkeypatch):
    calls = []

    def record(module, attribute):
        operator = getattr(module, attribute)

        def call(*arguments):
            calls.append((operator, tree_map_only(torch.Tensor, torch.detach, arguments)))
            return operator(*arguments)

        call.tags = operator.tags
        monkeypatch.setattr(module, attribute, call)

    monkeypatch.setattr(fake.binding, "has_dispatch_mode", lambda: True)  # As when traced.
    record(fake, "_loop")
    record(fake, "_random_loop")
    record(fake, "_loop_backward")
    result = LOOPS[name](random)
    result.sum().backward()
    assert len(calls) == 2
    for operator, arguments in calls:  # Their gradients come from an autograd.Function around them.
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_the_transfers_declare_what_they_write(device):
    """Only a program calls them, below every tracer, so the schema is all that they promise."""
    values, rows = torch.zeros(3, 2, device=device), torch.ones(1, 2, device=device)
    cells = torch.zeros(3, 2, dtype=torch.int32, device=device)
    lengths = torch.zeros(2, dtype=torch.int64, device=device)
    index = torch.tensor([1], device=device)
    places, rules = (values, cells, lengths, index, None, rows), (False, True)
    for operator, arguments in [
        (internal.transfer_cells, (*places, WRITE, *rules, "write", "")),
        (internal.transfer_cells, (*places, READ_AND_CLEAR, *rules, "read", "")),
        (internal.add_gradient, (values, index[:, None], rows)),
        (internal.take_gradient, (values, index[:, None], rows, True)),
    ]:
        results = torch.library.opcheck(operator.default, arguments, test_utils="test_schema")
        assert results == {"test_schema": "SUCCESS"}
