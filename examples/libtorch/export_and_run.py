"""Exports a model, packages it with AOTInductor, and runs it from C++ at another length.

The package holds machine code and the weights, so the program needs only libtorch.
"""

import subprocess
import tempfile

import torch
from cmake_build import build_program
from torch import Tensor, nn

from torch_tensorarray import TensorArray, scan

EXAMPLE_STEPS, STEPS = 5, 12


class SkipRNN(nn.Module):
    """Each step reads the last state, and the one from half as far into the sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def step(self, carry: tuple[Tensor, TensorArray], x: Tensor) -> tuple[object, None]:
        t, states = carry
        h = torch.tanh(x + self.linear(states[t] + states[t // 2]))
        return (t + 1, states.write(t + 1, h)), None

    def forward(self, x: Tensor) -> Tensor:
        states = TensorArray(size=x.shape[0] + 1, contiguous=True).write(0, torch.zeros_like(x[0]))
        scan(self.step, (torch.tensor(0), states), x)
        return states.stack()


def make_input(steps: int) -> Tensor:
    return torch.linspace(-1, 1, steps * 2 * 3).view(steps, 2, 3)


def main() -> None:
    model = SkipRNN().requires_grad_(False)
    length = torch.export.Dim("length", min=2, max=10_000)
    program = torch.export.export(model, (make_input(EXAMPLE_STEPS),), dynamic_shapes=[{0: length}])
    with tempfile.TemporaryDirectory() as folder:
        print(f"Compiling the model, exported at {EXAMPLE_STEPS} steps", flush=True)
        package = f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=package)
        run_package = build_program("run_package", folder)
        print("\nIn C++:", flush=True)
        subprocess.run([run_package, package, str(STEPS)], check=True)

    states = model(make_input(STEPS))
    print(f"In Python:\nstates {len(states)}\nnorm {states.norm().item():g}")


if __name__ == "__main__":
    main()
