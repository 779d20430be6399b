"""An adaptive ODE solver as a rolled while_loop, which records only the steps that it accepts.

It fits the damping of a pendulum to one observed swing, by gradients through those steps.
"""

import argparse

import torch
from torch import Tensor

from torch_tensorarray import TensorArray, while_loop

DURATION, TOLERANCE, CAPACITY = 6.0, 1e-4, 512


def solve(damping: Tensor) -> Tensor:
    """Rows of (time, angle, speed), by Bogacki and Shampine's third-order method."""

    def slope(y: Tensor) -> Tensor:
        return torch.stack([y[1], -4 * y[0].sin() - damping * y[1]])

    def attempt(carry: tuple) -> tuple:
        t, dt, y, path = carry
        dt = torch.minimum(dt, DURATION - t)
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt * 3 / 4 * k2)
        proposal = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = (dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(proposal)) / 72).abs().max().detach()
        accepted = error < TOLERANCE
        t, y = torch.where(accepted, t + dt, t), torch.where(accepted, proposal, y)
        path.write_rows(path.lengths(), torch.cat([t[None], y])[None], mask=accepted[None])
        return t, dt * (0.9 * (TOLERANCE / error) ** (1 / 3)).clamp(0.2, 3), y, path

    new = damping.detach().new_tensor
    path = TensorArray(size=CAPACITY, element_shape=[1, 3], device=damping.device, contiguous=True)
    init = new(0.0), new(1.0), new([2.0, 0.0]), path
    while_loop(lambda carry: carry[0] < DURATION, attempt, init, compile=True)
    return path[:].squeeze(1)


def angles_at(times: Tensor, path: Tensor) -> Tensor:
    """Interpolates linearly between the recorded steps."""
    after = torch.searchsorted(path[:, 0].contiguous(), times).clamp(1, len(path) - 1)
    (t0, angle0, _), (t1, angle1, _) = path[after - 1].t(), path[after].t()
    return torch.lerp(angle0, angle1, (times - t0) / (t1 - t0))


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    times = torch.linspace(0.5, DURATION, 12, device=device)
    observed = angles_at(times, solve(torch.tensor(0.35, device=device)))

    damping = torch.tensor(1.0, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([damping], lr=0.05, betas=(0.7, 0.999))
    for step in range(81):
        path = solve(damping)
        loss = (angles_at(times, path) - observed).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.6f}  {len(path)} solver steps", flush=True)
    print(f"Fitted damping {damping.item():.2f}; the true one is 0.35.")


if __name__ == "__main__":
    main()
