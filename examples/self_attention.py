"""A decoder that attends over its own earlier outputs, through views of a contiguous array.

It learns to repeat the token that came five steps before. With a list, each step would stack all
earlier outputs again, and backward would keep every one of those copies.
"""

import argparse

import torch
from torch import Tensor, nn

from torch_tensorarray import TensorArray

TOKENS, STEPS, DELAY, HIDDEN = 8, 20, 5, 48


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Embedding(TOKENS, HIDDEN)
        self.position = nn.Parameter(torch.randn(STEPS, HIDDEN))
        self.query = nn.Linear(HIDDEN, HIDDEN)
        self.mix = nn.Linear(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        first, *inputs = (self.token(tokens) + self.position).unbind(1)
        outputs = TensorArray(size=STEPS, contiguous=True).append(first.tanh())
        contexts = TensorArray(size=STEPS - 1)
        for x in inputs:
            past = outputs[:].transpose(0, 1)  # [batch, steps so far, hidden], and not a copy.
            context = nn.functional.scaled_dot_product_attention(
                self.query(x)[:, None], past, past
            )[:, 0]
            outputs.append(torch.tanh(x + self.mix(context)))
            contexts.append(context)
        return self.head(contexts.stack(dim=1))[:, DELAY - 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Decoder().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(steps + 1):
        tokens = torch.randint(TOKENS, (32, STEPS), device=device)
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.mT, tokens[:, :-DELAY])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    print("input: ", *tokens[0].tolist())
    print("output:", *"." * DELAY, *logits[0].argmax(1).tolist())


if __name__ == "__main__":
    main()
