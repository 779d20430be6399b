"""Saves a scripted RNN, builds run_model.cpp with CMake, and runs the model in both languages."""

import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from torch_tensorarray import TensorArray, library_path


class RNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: Tensor) -> Tensor:
        inputs = TensorArray(size=x.size(0)).unstack(x)
        states = TensorArray(size=x.size(0), contiguous=True).append(inputs.read(0))
        for t in range(1, x.size(0)):
            states.append(torch.tanh(inputs.read(t) + self.linear(states.slice(0, t).mean(0))))
        return states.stack()


def main() -> None:
    warnings.filterwarnings("ignore", ".*torch.jit.* is deprecated")
    model = RNN()
    with tempfile.TemporaryDirectory() as folder:
        torch.jit.script(model).save(f"{folder}/model.pt")
        torch_root = f"-DTORCH_ROOT={Path(torch.__file__).parent}"
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, torch_root], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        print("\nIn C++:", flush=True)
        subprocess.run([f"{folder}/run_model", library_path(), f"{folder}/model.pt"], check=True)

    x = torch.linspace(-1, 1, 30).view(5, 2, 3).requires_grad_()
    loss = model(x).square().sum()
    loss.backward()
    print(f"In Python:\nloss {loss.item():g}\ninput gradient {x.grad.norm().item():g}")


if __name__ == "__main__":
    main()
