"""Trains an attention decoder whose time loop is a rolled scan, on batches of any shape.

It translates the names of Python's standard library, with their case and underscores removed, to
their words: "getdefaulttimeout" to "get default timeout". Each batch is padded only to its own
longest name, so the batch size, the source length and the number of steps all vary.
"""

import argparse
import random
import re
import string
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torch_tensorarray import scan

ALPHABET = "_. " + string.ascii_lowercase
PAD, END = 0, 1  # END also starts a translation.
LONGEST = 24


def read_phrases() -> list[str]:
    """The names of two or more words that the standard library defines or assigns."""
    phrases = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for name in re.findall(r"(?:def|class) (\w+)|(\w+) ?=", path.read_text("latin-1")):
            words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", "".join(name))
            phrases.add(" ".join(words).lower())
    return sorted(phrase for phrase in phrases if " " in phrase and len(phrase) < LONGEST)


def padded(texts: list[str], device: str) -> Tensor:
    """The codes of those texts, each with END after it, as [time, batch]."""
    rows = [torch.tensor([*map(ALPHABET.index, text), END]) for text in texts]
    return pad_sequence(rows, padding_value=PAD).to(device)


class Translator(nn.Module):
    def __init__(self, hidden: int, compile: bool) -> None:
        super().__init__()
        self.rolls = compile
        self.embedding = nn.Embedding(len(ALPHABET), hidden, padding_idx=PAD)
        self.encoder = nn.Conv1d(hidden, hidden, kernel_size=7, padding=3)
        self.positions = nn.Parameter(torch.randn(LONGEST, hidden))
        self.cell = nn.GRUCell(2 * hidden, hidden)
        self.query = nn.Linear(hidden, hidden)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(2 * hidden, len(ALPHABET))

    def forward(self, source: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits of each character. Without `targets`, each step is fed the last one's best."""
        letters = self.embedding(source.T)
        memory = letters + self.encoder(letters.mT).mT.relu() + self.positions[: len(source)]
        is_padding = source.T == PAD

        def step(carry: tuple[Tensor, ...], target: Tensor | None) -> tuple[tuple, Tensor]:
            token, h, context = carry
            h = self.cell(torch.cat([self.embedding(token), context], 1), h)
            scores = (memory * self.query(h)[:, None]).sum(2) / h.shape[1] ** 0.5
            attention = scores.masked_fill(is_padding, -torch.inf).softmax(1)
            context = (attention[..., None] * memory).sum(1)
            logits = self.head(self.dropout(torch.cat([h, context], 1)))
            return (logits.argmax(1) if target is None else target, h, context), logits

        zeros = torch.zeros_like(memory[:, 0])
        init = torch.full_like(source[0], END), zeros, zeros
        length = LONGEST if targets is None else len(targets)
        return scan(step, init, targets, length, compile=self.rolls)[1]


def train(model: Translator, phrases: list[str], steps: int, device: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    started = time.perf_counter()
    for step in range(1, steps + 1):
        batch = random.sample(phrases, random.randint(16, 48))
        source = padded([phrase.replace(" ", "") for phrase in batch], device)
        targets = padded(batch, device)
        logits = model(source, targets)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step in (1, steps) or step % 250 == 0:
            elapsed = time.perf_counter() - started
            print(f"step {step:4}/{steps}  loss {loss.item():.3f}  {elapsed:3.0f} s", flush=True)


def translate(model: Translator, names: list[str], device: str) -> list[str]:
    with torch.no_grad():
        rows = model.eval()(padded(names, device)).argmax(2).T.tolist()
    return ["".join(ALPHABET[code] for code in row).partition(ALPHABET[END])[0] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--plain", action="store_true", help="run the decoder as a Python loop")
    args = parser.parse_args()
    if min(args.steps, args.hidden) < 1:
        parser.error("--steps and --hidden must be at least 1")
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    phrases = read_phrases()
    random.shuffle(phrases)
    held_out, phrases = phrases[:200], phrases[200:]
    print(f"Training on {len(phrases):,} names, on {device}")
    model = Translator(args.hidden, compile=not args.plain).to(device)
    train(model, phrases, args.steps, device)

    names = [phrase.replace(" ", "") for phrase in held_out]
    translations = translate(model, names, device)
    right = sum(got == wanted for got, wanted in zip(translations, held_out))
    print(f"Of {len(names)} held-out names, {right} are right. The first ones:")
    for name, translation in zip(names[:8], translations):
        print(f"  {name:{LONGEST}}{translation}")


if __name__ == "__main__":
    main()
