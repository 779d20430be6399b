"""Arrays in rolled loops: attention over the prefix, stopping early, and growing."""

import importlib.util
import os

import torch
from contiguous import attend, attention_with_array, attention_with_list, operands
from measure import Run, check_agreement, median_seconds, peak_bytes, report, setup, training
from torch import Tensor

from torch_tensorarray import TensorArray, scan, while_loop

STORAGES = {"default": False, "contiguous": True}


def rolled_attention(x: Tensor, w: Tensor) -> Tensor:
    def step(carry, row):
        h, states = carry
        h = torch.tanh(row + attend(states[:], h) @ w)
        return (h, states.append(h)), None

    h = x[0].tanh()
    states = TensorArray(size=len(x), contiguous=True).append(h)
    (_, states), _ = scan(step, (h, states), x[1:], compile=True)
    return states.stack()


def masked_attention_in_jax(x: Tensor, w: Tensor) -> tuple[Run, int]:
    """The run, and the bytes that XLA sets aside for it."""
    os.environ.setdefault("JAX_PLATFORMS", x.device.type)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    def forward(x, w):
        def step(carry, inputs):
            (h, buffer), (t, row) = carry, inputs
            scores = jnp.where(slots < t, jnp.einsum("bth,bh->bt", buffer, h), -jnp.inf)
            h = jnp.tanh(row + jnp.einsum("bt,bth->bh", jax.nn.softmax(scores), buffer) @ w)
            return (h, buffer.at[:, t].set(h)), None

        slots, h = jnp.arange(len(x)), jnp.tanh(x[0])
        buffer = jnp.zeros_like(x).swapaxes(0, 1).at[:, 0].set(h)
        (_, buffer), _ = jax.lax.scan(step, (h, buffer), (slots[1:], x[1:]))
        return buffer.swapaxes(0, 1)

    def outcome(x, w):
        states, backward = jax.vjp(forward, x, w)
        return states, *backward(jnp.ones_like(states))

    arguments = [jnp.asarray(tensor.numpy(force=True)) for tensor in (x, w)]
    with jax.default_matmul_precision("highest"):  # On a GPU it would take TF32, unlike torch.
        compiled = jax.jit(outcome).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*arguments)), size


def rnn_with_list(x: Tensor, w: Tensor) -> Tensor:
    h, states = torch.zeros_like(x[0]), []
    for row in x.unbind():
        h = torch.tanh(row + h @ w)
        states.append(h)
    return torch.stack(states)


def rolled_rnn(x: Tensor, w: Tensor, states: TensorArray) -> Tensor:
    def body(carry):
        t, h, states = carry
        h = torch.tanh(x[t] + h @ w)
        return t + 1, h, states.write(t, h)

    init = 0, torch.zeros_like(x[0]), states
    return while_loop(lambda carry: carry[0] < len(x), body, init, compile=True)[2][:]


def timed(title: str, runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """Calls each run `rounds` + 2 times."""
    check_agreement(runs)
    times = median_seconds(runs, rounds, warmups=1)
    print(title, *(f"  {name}: {time * 1e3:,.2f} ms" for name, time in times.items()), sep="\n")
    return times


def attention(device: torch.device, steps: int = 400) -> None:
    x, w = operands(steps, 16, device)
    forms = {"list": attention_with_list, "views": attention_with_array, "rolled": rolled_attention}
    runs = {name: training(form, x, w) for name, form in forms.items()}
    runs["rolled"]()  # Its memory should not count compiling.
    peaks = {name: peak_bytes(run, device) for name, run in runs.items()}
    if importlib.util.find_spec("jax"):
        runs["JAX"], peaks["JAX"] = masked_attention_in_jax(x, w)
    times = timed(f"Attention over the prefix, {steps} steps, forward and backward", runs, rounds=5)
    print(*(f"  {name} peaks at {size / 2**20:,.1f} MiB" for name, size in peaks.items()), sep="\n")
    report("speed-up over the views", times["views"] / times["rolled"], at_least=2)
    report("memory / the views'", peaks["rolled"] / peaks["views"], at_most=1.5)
    if "JAX" in times:
        report("speed-up over JAX", times["JAX"] / times["rolled"], at_least=5)


@torch.no_grad()
def stopping_early(device: torch.device, rounds: int = 21) -> None:
    x, w = operands(20, 16, device)

    def on_fresh_arrays(capacity: int, contiguous: bool) -> Run:
        options = {"element_shape": x.shape[1:], "device": x.device, "contiguous": contiguous}
        # The list holds them all, so that neither making nor freeing one is timed.
        arrays = iter([TensorArray(x.dtype, capacity, **options) for _ in range(rounds + 2)])
        return lambda: [rolled_rnn(x, w, next(arrays))]

    for storage, contiguous in STORAGES.items():
        runs = {"list": lambda: [rnn_with_list(x, w)]}
        runs |= {f"capacity {size}": on_fresh_arrays(size, contiguous) for size in (32, 4096)}
        times = timed(f"Stopping after {len(x)} steps, {storage} storage", runs, rounds)
        report("capacity 4096 / 32", times["capacity 4096"] / times["capacity 32"], at_most=1.2)


def growing(device: torch.device, steps: int = 1000) -> None:
    def on_new_array(**options):
        return lambda x, w: rolled_rnn(x, w, TensorArray(x.dtype, **options))

    w = (torch.randn(32, 32, device=device) / 8).requires_grad_()
    times = {}
    for length in (steps, 10 * steps):
        x = torch.randn(length, 16, 32, device=device, requires_grad=True)
        forms = {"list": rnn_with_list}
        for storage, contiguous in STORAGES.items():
            forms[f"{storage}, fixed"] = on_new_array(size=length, contiguous=contiguous)
            forms[f"{storage}, growing"] = on_new_array(dynamic_size=True, contiguous=contiguous)
        runs = {name: training(form, x, w) for name, form in forms.items()}
        times[length] = timed(f"An RNN of {length:,} steps, forward and backward", runs, rounds=7)
    for storage in STORAGES:
        fixed, grown = f"{storage}, fixed", f"{storage}, growing"
        for length, row in times.items():
            report(f"{grown} / fixed, {length:,} steps", row[grown] / row[fixed], at_most=1.3)
        slowdown = times[10 * steps][grown] / times[steps][grown]
        report(f"{grown}, ten times the steps", slowdown, at_most=12)


def main() -> None:
    args = setup(__doc__)
    if args.device.type == "cpu":  # The one way to give both frameworks the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    for benchmark in (attention, stopping_early, growing):
        benchmark(args.device)
        print()


if __name__ == "__main__":
    main()
