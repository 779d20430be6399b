"""Frozen audio models of 16 units, from Python and from C, for blocks of 1, 64 and 512 samples."""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from measure import check_agreement, median_seconds, report, seconds, setup
from torch import nn

from torch_tensorarray import freeze, roll

UNITS, BLOCKS = 16, (1, 64, 512)
SHAPES = {0: torch.export.Dim("length", min=1)}, None


class Recurrent(nn.Module):
    def laid_out(self):
        cell = self.cell
        parts = cell.weight_ih, cell.bias_ih, cell.bias_hh, cell.weight_hh.T, *self.out.parameters()
        return torch.cat([part.flatten() for part in parts])


class Gru(Recurrent):
    state = (UNITS,)

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(1, UNITS), nn.Linear(UNITS, 1)

    def forward(self, audio, h):
        states = []
        for sample in audio:
            h = self.cell(sample, h)
            states.append(h)
        return audio + self.out(torch.stack(states)), h

    @staticmethod
    def in_jax(jax, w, audio, h):
        def step(h, x):
            r, z, n = (w["cell.weight_ih"] @ x + w["cell.bias_ih"]).reshape(3, -1)
            hr, hz, hn = (w["cell.weight_hh"] @ h + w["cell.bias_hh"]).reshape(3, -1)
            new = jax.numpy.tanh(n + jax.nn.sigmoid(r + hr) * hn)
            return (new + jax.nn.sigmoid(z + hz) * (h - new),) * 2

        h, states = jax.lax.scan(step, h, audio)
        return audio + states @ w["out.weight"].T + w["out.bias"], h


class Lstm(Recurrent):
    state = (2, UNITS)

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTMCell(1, UNITS), nn.Linear(UNITS, 1)

    def forward(self, audio, state):
        (h, c), states = state, []
        for sample in audio:
            h, c = self.cell(sample, (h, c))
            states.append(h)
        return audio + self.out(torch.stack(states)), torch.stack([h, c])

    @staticmethod
    def in_jax(jax, w, audio, state):
        def step(state, x):
            gates = w["cell.weight_ih"] @ x + w["cell.weight_hh"] @ state[0]
            i, f, g, o = (gates + w["cell.bias_ih"] + w["cell.bias_hh"]).reshape(4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jax.numpy.tanh(g)
            h = jax.nn.sigmoid(o) * jax.numpy.tanh(c)
            return (h, c), h

        state, states = jax.lax.scan(step, tuple(state), audio)
        return audio + states @ w["out.weight"].T + w["out.bias"], jax.numpy.stack(state)


def newton(tanh, old, drive, rate):
    v = old
    for _ in range(3):
        current = tanh(v)
        v = v - (v - old + rate * (v - drive + current)) / (1 + rate * (2 - current * current))
    return v


class Diodes(nn.Module):
    """A bank of clipping filters, each of which solves its circuit's equation at every sample."""

    state = (UNITS,)

    def __init__(self):
        super().__init__()
        self.gain, self.rate, self.mix = (nn.Parameter(torch.rand(UNITS)) for _ in range(3))

    def forward(self, audio, voltage):
        ys = []
        for sample in audio:
            voltage = newton(torch.tanh, voltage, sample * self.gain, self.rate)
            ys.append((voltage * self.mix).sum(0, keepdim=True))
        return torch.stack(ys), voltage

    def laid_out(self):
        return torch.cat([self.gain, self.rate, self.mix])

    @staticmethod
    def in_jax(jax, w, audio, voltage):
        def step(voltage, x):
            voltage = newton(jax.numpy.tanh, voltage, x * w["gain"], w["rate"])
            return voltage, (voltage * w["mix"]).sum(0, keepdims=True)

        return jax.lax.scan(step, voltage, audio)[::-1]


def built(source: Path, folder: Path, *flags: str) -> ctypes.CDLL:
    library = folder / f"{source.stem}.so"
    command = ["c++", "-std=c++17", "-march=native", "-shared", "-fPIC", *flags]
    subprocess.run([*command, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def in_jax(model):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax

    weights = {name: jax.numpy.asarray(w.numpy()) for name, w in model.state_dict().items()}
    function = jax.jit(lambda *given: model.in_jax(jax, weights, *given))

    def bound(*inputs):
        arrays = [jax.numpy.asarray(tensor.numpy()) for tensor in inputs]
        return lambda: jax.block_until_ready(function(*arrays))

    return bound


def in_onnx_runtime(program, _):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, {n: t.numpy() for n, t in zip(names, inputs)})


def in_aot_inductor(program, folder):
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
    runner = torch._inductor.aoti_load_package(path).loader
    return lambda *inputs: runner.run(list(inputs))


def from_c(timer, function, memory, audio, state):
    """A run that gives the results of one call, and one that gives the seconds of a call."""
    calls, length = 1 + 20_000 // len(audio), ctypes.c_int64(len(audio))
    y, last = torch.empty_like(audio), state.clone()
    at = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (memory, audio, state, y, last)]

    def once():
        assert function(at[0], length, *at[1:]) == 0 and memory is not None
        return y.clone(), last.clone()

    return once, lambda: timer(function, at[0], length, at[1], at[4], at[3], ctypes.c_int64(calls))


def measure(name, kind, by_hand, folder, exporters):
    """Prints a row for each length, and returns the seconds."""
    plain = kind()
    model, example = roll(kind()), (torch.randn(64, 1), torch.zeros(kind.state))
    model.load_state_dict(plain.state_dict())
    frozen, jitted = freeze(model, example, SHAPES), in_jax(plain)
    frozen.save(folder, name)
    build_time = seconds(lambda: built(folder / f"{name}.cpp", folder, "-O2"))
    library = ctypes.CDLL(str(folder / f"{name}.so"))
    workspace = torch.empty(library[f"{name}_workspace_size"](max(BLOCKS)), dtype=torch.uint8)
    in_c = {"C": (library[f"{name}_run"], workspace), "By hand": (by_hand[name], plain.laid_out())}
    program = torch.export.export(model, example, dynamic_shapes=SHAPES)
    peers = {label: export(program, folder) for label, export in exporters.items()}
    rows = {}
    for length in BLOCKS:
        inputs = torch.randn(length, 1), torch.rand(kind.state)
        functions = {"List": plain, "Rolled": model, "Frozen": frozen} | peers
        runs = {label: lambda f=f, given=inputs: f(*given) for label, f in functions.items()}
        runs["JAX"] = jitted(*inputs)
        native = {label: from_c(by_hand.time_calls, *own, *inputs) for label, own in in_c.items()}
        check_agreement(runs | {label: once for label, (once, _) in native.items()}, 1e-4)
        repeated = {
            label: lambda run=run: [run() for _ in range(10)] for label, run in runs.items()
        }
        times = {label: time / 10 for label, time in median_seconds(repeated, 11).items()}
        turns = [[timed() for _, timed in native.values()] for _ in range(21)]
        rows[length] = times = times | dict(zip(native, map(statistics.median, zip(*turns))))
        cells = (f"{label} {time * 1e6:,.{1 + (time < 1e-5)}f}" for label, time in times.items())
        print(f"{name}, {length} samples, µs:", ", ".join(cells), flush=True)
    size = (folder / f"{name}.so").stat().st_size
    print(f"{name}: the library has {size / 1000:.0f} kB, and builds in {build_time:.1f} s\n")
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--without-exporters", action="store_true")
    args = setup(__doc__, parser)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    exporters = {"ONNX Runtime": in_onnx_runtime, "AOTInductor": in_aot_inductor}
    exporters = {} if args.without_exporters else exporters
    with tempfile.TemporaryDirectory() as folder:
        by_hand = built(Path(__file__).with_suffix(".cpp"), Path(folder), "-O3", "-std=gnu++17")
        by_hand.time_calls.restype = ctypes.c_double
        models = {"gru": Gru, "lstm": Lstm, "diodes": Diodes}
        found = [measure(*model, by_hand, Path(folder), exporters) for model in models.items()]
    targets = [
        ("Frozen", "JAX", [1], 1),
        ("Frozen", "JAX", [64], 0.5),
        ("C", "By hand", BLOCKS, 1.1),
    ]
    for ours, theirs, lengths, most in [*targets, *(("C", e, BLOCKS, 0.1) for e in exporters)]:
        worst = max(rows[n][ours] / rows[n][theirs] for rows in found for n in lengths)
        report(f"{ours} / {theirs} at {list(lengths)} samples, the worst", worst, at_most=most)


if __name__ == "__main__":
    main()
