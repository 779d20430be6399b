"""`stack` of 1,000 elements, beside torch.stack of a list and a plain copy of the result."""

import torch
from measure import median_seconds, report, setup

from torch_tensorarray import TensorArray


def compare(element_bytes: int, device: torch.device) -> dict[str, float]:
    elements = [torch.randn(element_bytes // 4, device=device) for _ in range(1000)]
    ta = TensorArray(dynamic_size=True, clear_after_read=False)
    for element in elements:
        ta.append(element)
    whole = torch.stack(elements)
    assert ta.stack().equal(whole)
    runs = {"TensorArray": ta.stack, "list": lambda: torch.stack(elements), "copy": whole.clone}
    times = median_seconds(runs, rounds=201 if element_bytes < 2**16 else 7)
    print(f"{element_bytes:8} bytes:", *(f"{name} {t * 1e3:.3f} ms " for name, t in times.items()))
    return times


def main() -> None:
    device = setup(__doc__).device
    small, large = compare(2**10, device), compare(2**20, device)
    if device.type == "cuda":
        report("1 KiB, speed-up over the list", small["list"] / small["TensorArray"], at_least=4)
        report("1 MiB, time / copy", large["TensorArray"] / large["copy"], at_most=1.25)


if __name__ == "__main__":
    main()
