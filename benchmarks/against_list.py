"""An RNN through TensorArrays, through a list, and through an indexed buffer."""

import torch
from measure import (
    HAS_TORCHSCRIPT,
    check_agreement,
    median_seconds,
    peak_bytes,
    report,
    setup,
    training,
)
from torch import Tensor

from torch_tensorarray import TensorArray

BATCH, HIDDEN, STEPS = 16, 32, 1000


def with_list(x: Tensor, w: Tensor) -> Tensor:
    inputs, outputs, h = x.unbind(), [], x.new_zeros(x.shape[1:])
    for t in range(x.size(0)):
        h = torch.tanh(inputs[t] + h @ w)
        outputs.append(h)
    return torch.stack(outputs)


def with_arrays(x: Tensor, w: Tensor) -> Tensor:
    inputs, outputs = TensorArray(size=x.size(0)).unstack(x), TensorArray(size=x.size(0))
    h = x.new_zeros(x.shape[1:])
    for t in range(x.size(0)):
        h = torch.tanh(inputs.read(t) + h @ w)
        outputs.write(t, h)
    return outputs.stack()


def with_contiguous_outputs(x: Tensor, w: Tensor) -> Tensor:
    inputs, outputs = x.unbind(), TensorArray(size=x.size(0), contiguous=True)
    h = x.new_zeros(x.shape[1:])
    for t in range(x.size(0)):
        h = torch.tanh(inputs[t] + h @ w)
        outputs.write(t, h)
    return outputs.stack()


def with_buffer(x: Tensor, w: Tensor) -> Tensor:
    buffer, h = torch.empty_like(x), x.new_zeros(x.shape[1:])
    for t in range(x.size(0)):
        h = torch.tanh(x[t] + h @ w)
        buffer[t] = h
    return buffer


def operands(steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    x = torch.randn(steps, BATCH, HIDDEN, device=device)
    w = torch.randn(HIDDEN, HIDDEN, device=device) / HIDDEN**0.5
    return x.requires_grad_(), w.requires_grad_()


def main() -> None:
    device = setup(__doc__).device
    forms = {
        "list": with_list,
        "TensorArray": with_arrays,
        "contiguous": with_contiguous_outputs,
        "buffer": with_buffer,
    }
    modes = {"eager": lambda f: f}
    if HAS_TORCHSCRIPT:
        modes["scripted"] = torch.jit.script
    for mode, prepare in modes.items():
        x, w = operands(STEPS, device)
        runs = {name: training(prepare(form), x, w) for name, form in forms.items()}
        check_agreement(runs)
        times = median_seconds(runs, rounds=31)
        peaks = {name: peak_bytes(run, device) for name, run in runs.items()}
        for name in runs:
            print(f"{mode:9}{name:12}{times[name] * 1e3:8.1f} ms{peaks[name] / 2**20:7.1f} MiB")
        report("time / list", times["TensorArray"] / times["list"], at_most=1.10)
        report("memory / list", peaks["TensorArray"] / peaks["list"], at_most=1.10)
        longer = training(prepare(with_arrays), *operands(10 * STEPS, device))
        times = median_seconds({"short": runs["TensorArray"], "long": longer}, rounds=5)
        report("ten times the steps", times["long"] / times["short"], at_most=15)
        print()


if __name__ == "__main__":
    main()
