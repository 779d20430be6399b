"""Trains a character LSTM whose time loop reads and writes TensorArrays.

    python examples/char_lstm.py [TEXT_FILE]
    torchrun --nproc-per-node 2 examples/char_lstm.py [TEXT_FILE]

It then saves the model, loads it again, and prints text that the loaded model generates. The
model is scripted where torch has TorchScript, which is up to 2.15.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_tensorarray import TensorArray

WINDOW = 64
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


class CharLSTM(nn.Module):
    def __init__(self, alphabet: str, hidden: int) -> None:
        super().__init__()
        self.alphabet = list(alphabet)
        self.embedding = nn.Embedding(len(alphabet), 32)
        self.cell = nn.LSTMCell(32, hidden)
        self.head = nn.Linear(hidden, len(alphabet))

    def forward(self, characters: Tensor) -> Tensor:
        """The logits of each next character, for a batch of shape [batch, time]."""
        batch, steps = characters.shape
        inputs = TensorArray(size=steps, name="inputs").unstack(self.embedding(characters), dim=1)
        outputs = TensorArray(size=steps, name="outputs")
        h = c = self.head.weight.new_zeros(batch, self.cell.hidden_size)
        for t in range(steps):
            h, c = self.cell(inputs.read(t), (h, c))
            outputs.write(t, h)
        return self.head(outputs.stack(dim=1))

    @torch.jit.export
    def generate(self, first: Tensor, count: int, temperature: float = 0.6) -> str:
        drawn = TensorArray(dynamic_size=True, name="drawn").append(first)
        h = c = self.head.weight.new_zeros(1, self.cell.hidden_size)
        while len(drawn) < count:
            h, c = self.cell(self.embedding(drawn[-1]), (h, c))
            drawn.append((self.head(h)[0] / temperature).softmax(0).multinomial(1))
        joined = drawn.concat()  # TorchScript would run f() twice in f().tolist().
        codes: list[int] = joined.tolist()
        return "".join([self.alphabet[code] for code in codes])


def read_text(path: Path | None, encoding: str) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"Cannot read {path}: {error}. Name its encoding with --encoding.")
    if len(text) <= WINDOW:
        sys.exit(f"{path} has {len(text)} characters; training needs more than {WINDOW}.")
    return text


def train(model: nn.Module, codes: Tensor, steps: int, verbose: bool) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows = codes.unfold(0, WINDOW + 1, 1)
    started = time.perf_counter()
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (32,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if verbose and (step in (1, steps) or step % 50 == 0):
            elapsed = time.perf_counter() - started
            print(f"step {step:4}/{steps}  loss {loss.item():.3f}  {elapsed:3.0f} s", flush=True)


def save_and_load(model: nn.Module, path: Path) -> nn.Module:
    if HAS_TORCHSCRIPT:
        torch.jit.save(model, path)
        return torch.jit.load(path)
    options = {"alphabet": "".join(model.alphabet), "hidden": model.cell.hidden_size}
    torch.save((options, model.state_dict()), path)
    options, weights = torch.load(path)
    loaded = CharLSTM(**options)
    loaded.load_state_dict(weights, assign=True)  # The weights stay on their device.
    return loaded


def save_and_generate(model: nn.Module, first: Tensor, path: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = path or Path(scratch, "char_lstm.pt")
        loaded = save_and_load(model, path)
    print(f"Saved the model to {path} and loaded it again. It writes:\n")
    with torch.no_grad():
        print(loaded.generate(first, 400))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's help topics")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text file")
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--hidden", type=int, default=192)
    parser.add_argument("--save", type=Path, help="keep the model in this file")
    args = parser.parse_args()
    if min(args.steps, args.hidden) < 1:
        parser.error("--steps and --hidden must be at least 1")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no folder {args.save.parent}")
    warnings.filterwarnings("ignore", ".*torch.jit.* is deprecated")

    sys.stdout.reconfigure(errors="replace")  # The terminal may lack some of the characters.

    text = read_text(args.text, args.encoding)
    alphabet = "".join(sorted(set(text)))
    code_of = {character: code for code, character in enumerate(alphabet)}
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(f"cuda:{local_rank}" if has_gpus else "cpu")
    codes = torch.tensor([code_of[character] for character in text], device=device)
    if rank == 0:
        print(f"Training on {len(text):,} characters ({len(alphabet)} distinct), on {device}")

    torch.manual_seed(rank)
    model = CharLSTM(alphabet, args.hidden).to(device)
    if HAS_TORCHSCRIPT:
        model = torch.jit.script(model)
    elif rank == 0:
        print(f"torch {torch.__version__} has no public TorchScript, so the model runs unscripted")
    if dist.is_torchelastic_launched():
        if has_gpus:
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if has_gpus else "gloo")
        train(nn.parallel.DistributedDataParallel(model), codes, args.steps, verbose=rank == 0)
        dist.destroy_process_group()
    else:
        train(model, codes, args.steps, verbose=True)
    if rank == 0:
        save_and_generate(model, codes[:1], args.save)


if __name__ == "__main__":
    main()
