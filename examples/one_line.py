"""Trains a spiking network whose time loop is an ordinary `for`, as it is and under `roll`.

python examples/one_line.py
"""

import argparse
import time

import torch
from torch import Tensor, nn

from torch_tensorarray import roll


class Detector(nn.Module):
    """Leaky neurons that are to tell a fast rhythm from a slow one."""

    def __init__(self, neurons: int = 32) -> None:
        super().__init__()
        self.input, self.head = nn.Linear(1, neurons), nn.Linear(neurons, 2)
        self.leak = nn.Parameter(torch.linspace(0, 3, neurons))

    def forward(self, signal: Tensor) -> Tensor:
        voltage, spikes = torch.zeros(len(signal), len(self.leak)), []
        for t in range(signal.size(1)):
            voltage = self.leak.sigmoid() * voltage + self.input(signal[:, t])
            spike = torch.sigmoid(4 * (voltage - 1))
            voltage = voltage * (1 - spike.detach())
            spikes.append(spike)
        return self.head(torch.stack(spikes).mean(0))


def train(model: nn.Module, batches: int) -> tuple[list[float], list[float]]:
    """Returns the loss and the seconds of each batch."""
    optimizer, losses, seconds = torch.optim.Adam(model.parameters(), 0.05), [], []
    for _ in range(batches):
        labels = torch.randint(2, (16,))
        phases = torch.arange(500) * (0.1 + labels[:, None]) + 6 * torch.rand(16, 1)
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(phases.sin()[..., None]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=40)
    batches, typical = max(parser.parse_args().batches, 1), []
    for name in ("plain", "rolled"):
        torch.manual_seed(0)
        model = Detector()
        if name == "rolled":
            roll(model)  # The one line.
        losses, seconds = train(model, batches)
        typical.append(sorted(seconds)[len(seconds) // 2])
        print(
            f"{name:6}: loss {losses[0]:.3f} at first and loss {losses[-1]:.3f} at last. The first "
            f"batch took {seconds[0]:.2f} s, and a typical one {typical[-1] * 1e3:.1f} ms"
        )
    print(f"Rolled, it trains {typical[0] / typical[1]:.0f} times as fast.")


if __name__ == "__main__":
    main()
