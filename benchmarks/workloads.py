"""The recurrences that loops.py compares, written once for PyTorch, JAX and TensorFlow.

A step takes `m`, which has that framework's functions, and the parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    step: Callable
    parameters: Callable  # hidden -> the parameters' shapes
    states: int = 1
    reads_earlier_rows: bool = False  # Then the step gets a parent's state in place of the last.


def rnn(m, states, x, w):
    return (m.tanh(x + states[0] @ w),)


def lstm(m, states, x, u, w, b):
    h, c = states
    i, f, g, o = m.split(x @ u + h @ w + b, 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(c), c


def gru_with_layer_norm(m, states, x, u, w, gain, bias):
    (h,) = states
    from_x, from_h = m.split(x @ u, 3), m.split(m.layer_norm(h @ w, gain, bias), 3)
    reset, update = m.sigmoid(from_x[0] + from_h[0]), m.sigmoid(from_x[1] + from_h[1])
    return ((1 - update) * m.tanh(from_x[2] + reset * from_h[2]) + update * h,)


def elementwise(m, states, x, decay, gain):
    keep = m.sigmoid(decay + x)
    return (keep * states[0] + (1 - keep) * m.softplus(gain * x),)


def oscillator(m, states, x, w):
    angle, speed = states
    speed = 0.8 * speed - 0.1 * m.sin(angle) + 0.1 * m.atan(x + angle @ w)
    return 0.9 * angle + 0.1 * speed, speed


def crf(m, states, x, transitions):
    """The normalized forward algorithm, which broadcasts to three dimensions."""
    scores = m.logsumexp(states[0][:, :, None] + transitions, 1) + x
    return (scores - m.logsumexp(scores, 1)[:, None],)


WORKLOADS = {
    "rnn": Workload(rnn, lambda n: [(n, n)]),
    "lstm": Workload(lstm, lambda n: [(n, 4 * n), (n, 4 * n), (4 * n,)], states=2),
    "gru": Workload(gru_with_layer_norm, lambda n: [(n, 3 * n), (n, 3 * n), (3 * n,), (3 * n,)]),
    "elementwise": Workload(elementwise, lambda n: [(n,), (n,)]),
    "oscillator": Workload(oscillator, lambda n: [(n, n)], states=2),
    "crf": Workload(crf, lambda n: [(n, n)]),
    "random-access": Workload(rnn, lambda n: [(n, n)], reads_earlier_rows=True),
}
