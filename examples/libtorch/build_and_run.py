"""Saves a scripted RNN, builds run_model.cpp with CMake, and runs the model in both languages."""

import subprocess
import tempfile
import warnings

import torch
from cmake_build import build_program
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
    if hasattr(torch.jit, "script"):
        script = torch.jit.script
    else:
        print(
            f"torch {torch.__version__} has no public TorchScript, so this uses its private "
            "remains. export_and_run.py shows the way that lasts.",
            flush=True,
        )
        script = torch.jit._script.script
    model = RNN()
    with tempfile.TemporaryDirectory() as folder:
        script(model).save(f"{folder}/model.pt")
        run_model = build_program("run_model", folder)
        print("\nIn C++:", flush=True)
        subprocess.run([run_model, library_path(), f"{folder}/model.pt"], check=True)

    x = torch.linspace(-1, 1, 30).view(5, 2, 3).requires_grad_()
    loss = model(x).square().sum()
    loss.backward()
    print(f"In Python:\nloss {loss.item():g}\ninput gradient {x.grad.norm().item():g}")


if __name__ == "__main__":
    main()
