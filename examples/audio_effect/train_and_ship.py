"""Trains a small overdrive, freezes it, builds a C program of it, and runs a WAV file through that.

    python examples/audio_effect/train_and_ship.py [guitar.wav] [--output driven.wav]

It needs CMake and `pip install soundfile`. Without a file, it plays itself some plucked notes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor, nn

from torch_tensorarray import freeze, roll

UNITS, RATE = 16, 44_100


class Overdrive(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.out = nn.GRUCell(1, UNITS), nn.Linear(UNITS, 1)

    def forward(self, audio: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for sample in audio:
            h = self.cell(sample, h)
            states.append(h)
        return audio + self.out(torch.stack(states)), h


@roll
def pedal(audio: Tensor) -> Tensor:
    """The circuit that the model is to imitate: it clips, and then takes the edge off."""
    level, levels = torch.zeros_like(audio[0]), []
    for sample in audio:
        level = level + 0.3 * (0.5 * torch.tanh(6 * sample) - level)
        levels.append(level)
    return torch.stack(levels)


def plucks(length: int, count: int) -> Tensor:
    time = torch.arange(length)[:, None, None] / RATE
    pitch, loudness = 80 + 900 * torch.rand(count, 1), 0.7 * torch.rand(count, 1)
    partials = sum(torch.sin(2 * torch.pi * n * pitch * time) / n**2 for n in (1, 2, 3))
    return loudness * torch.exp(-6 * time) * partials


def train(batches: int) -> Overdrive:
    model = roll(Overdrive())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for batch in range(batches):
        audio = plucks(512, 16)
        loss = (model(audio, torch.zeros(16, UNITS))[0] - pedal(audio)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if batch in (0, batches - 1):
            print(f"Batch {batch}: loss {loss.item():.5f}")
    return model


def build(model: Overdrive, folder: Path) -> Path:
    example = torch.zeros(64, 1), torch.zeros(UNITS)
    frozen = freeze(model, example, ({0: torch.export.Dim("length")}, None))
    frozen.save(folder / "model", name="overdrive")
    configure = ["-S", Path(__file__).parent, "-B", folder / "build", f"-DMODEL={folder}/model"]
    for arguments in configure, ["--build", folder / "build"]:
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "build" / "process"


def read(path: Path | None) -> tuple[np.ndarray, int]:
    """The samples, as [length, channels], and their rate."""
    if path is None:
        return plucks(RATE // 2, 4).transpose(0, 1).reshape(-1, 1).numpy(), RATE
    try:
        with path.open("rb") as file:
            audio, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"{path} cannot be opened: {error.strerror}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"{path} cannot be read as a WAV file: {error.error_string}")
    if not audio.size or not np.isfinite(audio).all():
        sys.exit(f"{path} has no samples, or some that are not finite")
    return audio, rate


def process(program: Path, channel: np.ndarray) -> np.ndarray:
    run = subprocess.run([program], input=channel.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(run.stdout, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, nargs="?")
    parser.add_argument("--output", type=Path, help="a new WAV file for the result")
    parser.add_argument("--batches", type=int, default=300)
    args = parser.parse_args()
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        sys.exit(f"{args.output} exists already, or its folder does not")
    torch.manual_seed(0)
    audio, rate = read(args.input)
    model = train(args.batches)
    with tempfile.TemporaryDirectory() as folder:
        program = build(model, Path(folder))
        driven = np.stack([process(program, channel) for channel in audio.T], 1)
        size = program.stat().st_size
    with torch.no_grad():
        start = torch.from_numpy(audio[:RATE, :, None])
        wanted = model(start, torch.zeros(audio.shape[1], UNITS))[0][..., 0].numpy()
    print(
        f"A C program of {size // 1000} kB has processed {audio.shape[1]} x {len(audio)} samples. "
        f"It differs from PyTorch by {abs(driven[:RATE] - wanted).max():.1e} at most."
    )
    if args.output:
        soundfile.write(args.output, driven, rate, "FLOAT", format="WAV")


if __name__ == "__main__":
    main()
