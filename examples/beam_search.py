"""Beam search as rolled loops: it stops when every beam has ended, and each has its own length.

It completes words, with a GRU that scan trains on the words of Python's help topics.
"""

import argparse
import re
import string
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from torch_tensorarray import TensorArray, scan, while_loop

ALPHABET = " " + string.ascii_lowercase
END, BEAMS, LONGEST, HIDDEN = 0, 5, 12, 96


def encode(word: str) -> list[int]:
    return [ALPHABET.index(character) for character in word]


class Speller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), 32)
        self.cell = nn.GRUCell(32, HIDDEN)
        self.head = nn.Linear(HIDDEN, len(ALPHABET))

    def step(self, h: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.embedding(token), h)
        return h, self.head(h).log_softmax(1)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The last state and each step's log-probabilities, for tokens of shape [time, batch]."""
        start = torch.zeros(tokens.shape[1], HIDDEN, device=tokens.device)
        return scan(self.step, start, tokens, compile=True)


@torch.no_grad()
def complete(model: Speller, prefix: str, device: str) -> list[str]:
    def new_array() -> TensorArray:
        return TensorArray(
            torch.int64, LONGEST, element_shape=[BEAMS], device=device, contiguous=True
        )

    def extend(carry: tuple) -> tuple:
        t, h, token, score, tokens, parents = carry
        h, log_probabilities = model.step(h, token)
        log_probabilities = torch.where((token == END)[:, None], only_end, log_probabilities)
        score, choice = (score[:, None] + log_probabilities).flatten().topk(BEAMS)
        parent, token = choice // len(ALPHABET), choice % len(ALPHABET)
        return t + 1, h[parent], token, score, tokens.write(t, token), parents.write(t, parent)

    def trace_back(carry: tuple, t: Tensor) -> tuple:
        beam, tokens, parents, words = carry
        token = tokens.read(t)[beam]
        words.write_rows(t.expand(BEAMS), token, mask=token != END)
        return (parents.read(t)[beam], tokens, parents, words), None

    only_end = torch.where(torch.arange(len(ALPHABET), device=device) == END, 0, -torch.inf)
    beams = torch.arange(BEAMS, device=device)
    context = torch.tensor(encode(" " + prefix), device=device)[:, None].expand(-1, BEAMS)
    score = torch.where(beams == 0, 0, -torch.inf)  # The beams start out equal, so one counts.
    init = beams[0], model(context[:-1])[0], context[-1], score, new_array(), new_array()
    steps, *_, tokens, parents = while_loop(
        lambda carry: (carry[2] != END).any(), extend, init, max_steps=LONGEST, compile=True
    )

    words, taken = new_array(), torch.arange(int(steps), device=device)
    scan(trace_back, (beams, tokens, parents, words), taken, reverse=True, compile=True)
    rows = zip(words.stack(dim=1).tolist(), words.lengths().tolist())
    return [prefix + "".join(ALPHABET[token] for token in row[:length]) for row, length in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefixes", nargs="*", default=["ex", "con", "attr", "i"])
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    if not all(re.fullmatch("[a-z]+", prefix) for prefix in args.prefixes):
        parser.error("a prefix must consist of the letters a to z")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(re.findall("[a-z]+", " ".join(topics.values()).lower()))
    windows = torch.tensor(encode(text), device=device).unfold(0, 25, 1)

    model = Speller().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(args.steps + 1):
        batch = windows[torch.randint(len(windows), (32,))].t()
        loss = nn.functional.nll_loss(model(batch[:-1])[1].mT, batch[1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    for prefix in args.prefixes:
        print(f"{prefix}:", *complete(model, prefix, device))


if __name__ == "__main__":
    main()
