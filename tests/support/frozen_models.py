"""Models that must ship. Each function returns a plain model, and its arguments for a length."""

import torch
import torch.nn.functional as F
from torch import nn

from torch_tensorarray import TensorArray, scan, while_loop

MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(1, 16), nn.Linear(16, 1)

    def forward(self, audio, h):
        states = []
        for sample in audio:
            h = self.cell(sample, h)
            states.append(h)
        return audio + self.out(torch.stack(states)), h


@model
def amplifier():
    return Amplifier(), lambda n: (torch.randn(n, 1), torch.randn(16))


@model
def stock_layers():
    lstm, rnn = nn.LSTM(2, 20, 2, proj_size=5), nn.RNN(6, 4, nonlinearity="relu", bias=False)
    gru = nn.GRU(5, 3, bidirectional=True, batch_first=True)

    def run(x, state):
        y, state = lstm(x, state)
        return rnn(gru(y[None])[0][0]), state

    return run, lambda n: (torch.randn(n, 2), (torch.randn(2, 5), torch.randn(2, 20)))


@model
def keyword_spotter():
    front = nn.Sequential(nn.Conv1d(3, 8, 5, stride=2, padding=2), nn.BatchNorm1d(8), nn.SiLU())
    norm, gru, head = nn.GroupNorm(2, 8), nn.GRU(8, 24), nn.Linear(24, 70)
    front(torch.randn(4, 3, 9))
    front.eval()

    def run(frames):
        states = gru(norm(front(frames.T[None]))[0].T)[0]
        return head(states.mean(0)).log_softmax(0).topk(3)[0], states[::3, :2]

    return run, lambda n: (torch.randn(n, 3),)


@model
def newton():
    def run(audio, voltage):
        ys = []
        for x in audio:
            old, turns = voltage, 0
            while turns < 30:
                miss = voltage - old + 0.2 * (voltage - x + voltage.sinh())
                if miss.abs() < 1e-12:
                    break
                voltage, turns = voltage - miss / (1.2 + 0.2 * voltage.cosh()), turns + 1
            ys.append(voltage)
        return torch.stack(ys), voltage

    return run, lambda n: (torch.randn(n).double(), torch.zeros(()).double())


@model
def kalman():
    a, q = 0.9 * torch.eye(4) + 0.05 * torch.randn(4, 4), 0.1 * torch.eye(4)

    def run(seen, mean, cov):
        def step(state, y):
            mean, cov = a @ state[0], a @ state[1] @ a.T + q
            gain = torch.linalg.solve(cov[:2, :2] + torch.eye(2), cov[:2]).T
            mean = mean + gain @ (y - mean[:2])
            return (mean, cov - gain @ cov[:2]), {"mean": mean, "spread": cov.diag().sqrt()}

        return scan(step, (mean, cov), seen)

    return run, lambda n: (torch.randn(n, 2), torch.zeros(4), torch.eye(4))


@model
def viterbi():
    moves, emits = torch.randn(5, 5), torch.randn(9, 5)

    def run(symbols):
        def step(best, symbol):
            best, back = (best[:, None] + moves).max(0)
            return best + emits[symbol], back

        best, back = scan(step, emits[0], symbols)
        return scan(lambda state, row: (row[state], state), best.argmax(), back, reverse=True)[1]

    return run, lambda n: (torch.randint(9, (n,)),)


@model
def attention():
    def run(x):
        def step(carry, row):
            t, seen = carry
            seen = seen.write(t, row)
            return (t + 1, seen), (seen[: t + 1] @ row).softmax(0) @ seen[: t + 1]

        seen = TensorArray(x.dtype, x.shape[0], element_shape=[4], contiguous=True)
        (_, seen), ys = scan(step, (torch.tensor(0), seen), x)
        return F.scaled_dot_product_attention(*[ys[None, None]] * 3, is_causal=True), seen.stack()

    return run, lambda n: (torch.randn(n, 4),)


@model
def other_dtypes():
    turn = torch.randn(19).mul(1j).exp()

    def run(x, seed):
        def step(carry, row):
            seed, z = carry[0] * 1103515245 + 12345, carry[1] * turn + row
            return (seed, z), (seed < 0, z, (seed >> 7).to(torch.int8), row.half().abs().bfloat16())

        return scan(step, (seed, turn), x), x.flip(0).cumsum(0), x.sort(1)

    return run, lambda n: (torch.randn(n, 19), torch.arange(5, dtype=torch.int32))


@model
def many_systems():
    def run(kicks, position):
        for kick in kicks:
            position = position - 0.01 * position / (1 + position.norm(dim=1, keepdim=True)) + kick
        return position, while_loop(lambda v: v.abs().amax() > 0.1, lambda v: v / 2, kicks[-1])

    return run, lambda n: (torch.randn(n, 3), torch.randn(9000, 3))


@model
def echo():
    def run(audio, line):
        line, out, at = line.clone(), torch.zeros_like(audio), 0
        for t in range(len(audio)):
            out[t] = audio[t] + line[at]
            line[at] = 0.5 * out[t] if out[t] > 0 else -out[t].sin()
            at = (at + 1) % len(line)
        return out, line

    return run, lambda n: (torch.randn(n), torch.randn(7))
