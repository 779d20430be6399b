"""Fits a state-space model by Newton's method, with standard errors from the Hessian.

    python examples/kalman.py [--plain]

A hidden state follows `state = persistence * state + shock`, and is seen through noise. A Kalman
filter gives the likelihood. It is a rolled scan, so torch.func differentiates it twice, and fits
many series at once.
"""

import argparse

import torch
from torch import Tensor
from torch.func import grad, hessian, jacrev, vmap

from torch_tensorarray import scan

NAMES = ["persistence", "shock", "noise"]
TRUTH = torch.tensor([0.9, 0.5, 0.7], dtype=torch.float64)


def natural(free: Tensor) -> Tensor:
    """Newton's method moves freely, and these stay within their bounds."""
    return torch.cat([free[:1].tanh(), free[1:].exp()])


def simulate(steps: int, series: int) -> Tensor:
    persistence, shock, noise = TRUTH
    shocks, errors = torch.randn(2, steps, series, dtype=torch.float64)
    states = scan(lambda state, x: (persistence * state + shock * x, state), shocks[0], shocks)[1]
    return (states + noise * errors).t()


def surprise(free: Tensor, readings: Tensor, rolled: bool) -> Tensor:
    """The negative log-likelihood, but for a constant."""
    persistence, shock, noise = natural(free)

    def update(belief: tuple, reading: Tensor) -> tuple[tuple, Tensor]:
        mean, variance = belief
        error, spread = reading - mean, variance + noise**2
        gain = variance / spread
        mean, variance = mean + gain * error, (1 - gain) * variance
        cost = (error**2 / spread + spread.log()) / 2
        return (persistence * mean, persistence**2 * variance + shock**2), cost

    start = torch.zeros_like(shock), shock**2 / (1 - persistence**2)
    return scan(update, start, readings, compile=rolled)[1].sum()


def fit(readings: Tensor, rounds: int, rolled: bool) -> tuple[Tensor, Tensor]:
    """The estimates for one series, and their standard errors."""
    free = readings.new_tensor([1.0, -0.5, -0.5])
    for _ in range(rounds):
        slope, curvature = (f(surprise)(free, readings, rolled) for f in (grad, hessian))
        # Far from the minimum the Hessian need not be positive, and a whole step may overshoot.
        scales, axes = torch.linalg.eigh(curvature)
        move = axes @ (slope @ axes / scales.abs())
        free = free - move / move.norm().clamp(min=1)
    jacobian = jacrev(natural)(free)
    covariance = jacobian @ hessian(surprise)(free, readings, rolled).inverse() @ jacobian.T
    return natural(free), covariance.diagonal().sqrt()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plain", action="store_true", help="do not roll the filter")
    parser.add_argument("--steps", type=int, default=1000, help="of each series")
    parser.add_argument("--series", type=int, default=100)
    args = parser.parse_args()
    if args.steps < 100 or args.series < 2:
        parser.error("it needs at least 100 steps and 2 series")
    torch.manual_seed(0)
    readings = simulate(args.steps, args.series)

    print("One series:")
    for name, true, estimate, error in zip(NAMES, TRUTH, *fit(readings[0], 8, not args.plain)):
        print(f"  {name}: {estimate:.3f} with standard error {error:.3f}; truly {true:.3f}")

    print(f"{args.series} series at once:")
    estimates, errors = vmap(fit, (0, None, None))(readings, 8, not args.plain)
    for name, column, error in zip(NAMES, estimates.t(), errors.mean(0)):
        print(
            f"  {name}: mean {column.mean():.3f}, spread {column.std():.3f}; expected {error:.3f}"
        )


if __name__ == "__main__":
    main()
