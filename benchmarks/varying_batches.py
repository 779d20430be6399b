"""An attention decoder on batches whose size, source length and length all vary."""

import functools
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import check_agreement, median_seconds, report, seconds, setup, training
from torch import nn
from torch._dynamo.utils import counters

from torch_tensorarray import scan
from torch_tensorarray.loops._compiler.targets import cache

BATCHES, HIDDEN, VOCABULARY = 300, 64, 100


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(VOCABULARY, HIDDEN), nn.GRUCell(2 * HIDDEN, HIDDEN)
        self.query, self.head = nn.Linear(HIDDEN, HIDDEN), nn.Linear(2 * HIDDEN, VOCABULARY)

    def forward(self, memory, padding, tokens, loop, *parameters):
        """`parameters` are its own, for `training` to find."""

        def step(carry, token):
            h, context = carry
            h = self.cell(torch.cat([self.embedding(token), context], 1), h)
            scores = torch.bmm(memory, self.query(h)[:, :, None])[:, :, 0]
            weights = scores.masked_fill(padding, -torch.inf).softmax(1)
            context = torch.bmm(weights[:, None], memory)[:, 0]
            return (h, context), self.head(torch.cat([h, context], 1))

        zeros = memory.new_zeros(len(memory), HIDDEN)
        return F.cross_entropy(loop(step, (zeros, zeros), tokens).flatten(0, 1), tokens.flatten())


def as_a_list(step, carry, xs):
    ys = []
    for x in xs.unbind():
        carry, y = step(carry, x)
        ys.append(y)
    return torch.stack(ys)


def rolled(step, carry, xs):
    return scan(step, carry, xs, compile=True)[1]


def rolled_for_one_shape(step, carry, xs):
    """A step of its own, which never meets a second shape."""
    return scan(lambda carry, x: step(carry, x), carry, xs, compile=True)[1]


def batch(size, source, length, device):
    memory = torch.randn(size, source, HIDDEN, device=device, requires_grad=True)
    padding = torch.arange(source) >= torch.randint(1, source + 1, (size, 1))
    return memory, padding.to(device), torch.randint(VOCABULARY, (length, size), device=device)


def main() -> None:
    device = setup(__doc__).device
    model, draw = Decoder().to(device), random.Random(0).randint
    batches = [batch(draw(8, 32), draw(10, 40), draw(10, 50), device) for _ in range(BATCHES)]

    def call(loop, batch):
        return training(model, *batch, loop, *model.parameters())

    # They take turns at each batch, so that a busy machine slows both alike.
    times = [[seconds(call(loop, batch)) for loop in (as_a_list, rolled)] for batch in batches]
    plain, compiled = map(sum, zip(*times))
    print(f"{BATCHES} batches: the list {plain:.1f} s, rolled {compiled:.1f} s with compiling")
    print(f"Its first two calls: {times[0][1]:.1f} s and {times[1][1]:.1f} s")
    report("Traces", counters["stats"]["unique_graphs"], at_most=4)
    report("Time / list", compiled / plain, at_most=1)

    typical = functools.partial(call, batch=batch(20, 25, 30, device))
    runs = {loop.__name__: typical(loop) for loop in (as_a_list, rolled, rolled_for_one_shape)}
    check_agreement(runs)
    plain, varying, fixed = (1e3 * time for time in median_seconds(runs, rounds=101).values())
    print(f"One batch: the list {plain:.1f} ms, rolled {varying:.1f} ms, fixed {fixed:.1f} ms")
    report("Run-time sizes / fixed ones", varying / fixed, at_most=1.25)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        cache.folder = lambda: Path(empty_cache)
        main()
