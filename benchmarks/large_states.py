"""Steps on a large state, where ATen's own kernels are at their best: rolled over plain time."""

import torch
import torch.nn.functional as F
from measure import median_seconds, report, setup

from torch_tensorarray import scan

STEPS = {
    "layer_norm": lambda h, x: F.layer_norm(h + x, h.shape[-1:]),
    "softmax": lambda h, x: (h + x).softmax(-1),
    "softmax of columns": lambda h, x: (h + x).softmax(0),
    "log_softmax": lambda h, x: (h + x).log_softmax(-1),
    "logsumexp": lambda h, x: x - h.logsumexp(-1, keepdim=True),
    "amax of columns": lambda h, x: x + 0.1 * h.amax(0),
    "normalize": lambda h, x: F.normalize(h + x, dim=-1),
    "gelu": lambda h, x: 0.5 * F.gelu(h) + x,
    "sin": lambda h, x: (h + x).sin(),
    "cumsum": lambda h, x: 0.001 * h.cumsum(-1) + x,
    "flip": lambda h, x: 0.5 * h.flip(-1) + x,
    "avg_pool2d": lambda h, x: F.avg_pool2d(h[None], 3, 1, 1)[0] + x,
}
SHAPES = [(30, 100), (3000, 20), (300, 1000)]


def ratio(step, shape, device, has_backward: bool) -> float:
    h, xs = torch.randn(shape, device=device), torch.randn(20, *shape, device=device)
    h.requires_grad_(has_backward)

    def run(compile: bool) -> None:
        last = scan(lambda h, x: (step(h, x), None), h, xs, compile=compile)[0]
        if has_backward:
            torch.autograd.grad(last, h, xs[0])

    torch.compiler.reset()  # So that each shape gets code of its own.
    times = median_seconds({"rolled": lambda: run(True), "plain": lambda: run(False)}, rounds=9)
    return times["rolled"] / times["plain"]


def main() -> None:
    device, ratios = setup(__doc__).device, []
    print("| Step |", " | ".join(f"{a} x {b}: forward, both" for a, b in SHAPES), "|")
    print("|---" * (1 + len(SHAPES)) + "|")
    for name, step in STEPS.items():
        row = [[ratio(step, shape, device, flag) for flag in (False, True)] for shape in SHAPES]
        ratios += [figure for pair in row for figure in pair]
        print(f"| {name} |", " | ".join(f"{a:.2f}, {b:.2f}" for a, b in row), "|", flush=True)
    print()
    report("Time / plain, the worst", max(ratios), at_most=1)


if __name__ == "__main__":
    main()
