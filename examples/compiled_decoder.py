"""A GRU decoder that records its outputs in TensorArrays, under torch.compile and torch.export.

It learns to count on from a digit. Training compiles the whole loop. Decoding compiles one step,
which writes to the caller's array at a new index on every call.
"""

import argparse

import torch
from torch import Tensor, nn

from torch_tensorarray import TensorArray

DIGITS, HIDDEN = 10, 32


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(DIGITS, HIDDEN)
        self.cell = nn.GRUCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, DIGITS)

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of each next token, for tokens of shape [batch, time]."""
        steps = tokens.shape[1]
        inputs = TensorArray(size=steps).unstack(self.embedding(tokens), dim=1)
        states = TensorArray(size=steps)
        h = None
        for t in range(steps):
            h = self.cell(inputs.read(t), h)
            states.write(t, h)
        return self.head(states.stack(dim=1))

    def step(self, output: TensorArray, t: int, token: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.embedding(token), h)
        token = self.head(h).argmax(1)
        output.write(t, token)
        return token, h


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    backend = parser.parse_args().backend
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Decoder().to(device)

    print("Compiling the training loop...", flush=True)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(101):
        counts = ((torch.randint(DIGITS, (32, 1)) + torch.arange(6)) % DIGITS).to(device)
        loss = nn.functional.cross_entropy(compiled(counts[:, :-1]).mT, counts[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

    decode_step = torch.compile(model.step, fullgraph=True, backend=backend)
    output = TensorArray(dynamic_size=True)
    token, h = torch.tensor([7], device=device), torch.zeros(1, HIDDEN, device=device)
    with torch.no_grad():
        for t in range(15):
            token, h = decode_step(output, t, token, h)
    print("After 7:", *output.concat().tolist())

    program = torch.export.export(model, (counts,))
    torch.testing.assert_close(program.module()(counts), model(counts))
    print("The exported program gives the same logits.")


if __name__ == "__main__":
    main()
