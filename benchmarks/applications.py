"""Loops from fourteen fields, each written once for PyTorch and JAX. against_jax.py times them.

Each takes `m`, one framework's functions and a source of random arrays, and returns a `Problem`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

APPLICATIONS = {}


class Problem(NamedTuple):
    objective: Callable  # Takes the parameters, and then the data.
    parameters: Sequence  # Without any, only the forward pass is timed.
    data: Sequence = ()


def application(function):
    APPLICATIONS[function.__name__] = function
    return function


def mean_square(x):
    return (x**2).mean()


def runge_kutta(slope, state, dt):
    k1 = slope(state)
    k2 = slope(state + dt / 2 * k1)
    k3 = slope(state + dt / 2 * k2)
    k4 = slope(state + dt * k3)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


@application
def garch(m):
    """The likelihood of a volatility model: 200,000 steps on float64 scalars."""

    def objective(coefficients, returns):
        floor, shock, memory = coefficients

        def day(variance, change):
            cost = m.log(variance) + change**2 / variance
            return floor + shock * change**2 + memory * variance, cost

        return m.scan(day, m.given(1.0), returns)[1].sum()

    return Problem(objective, [m.given([0.1, 0.1, 0.8])], [m.normal(200_000)])


@application
def biquad(m):
    """An audio filter: 240,000 steps on float32 scalars."""

    def objective(taps, samples):
        def tick(delays, sample):
            first, second = delays
            out = taps[0] * sample + first
            return (
                taps[1] * sample - taps[3] * out + second,
                taps[2] * sample - taps[4] * out,
            ), out

        silence = m.given(0.0, "float32")
        return mean_square(m.scan(tick, (silence, silence), samples)[1])

    taps = m.given([0.2, 0.4, 0.2, -0.4, 0.2], "float32")
    return Problem(objective, [taps], [m.normal(240_000, dtype="float32")])


@application
def lorenz(m, steps=10_000, batch=None):
    """An ODE in three variables, with a counter in the carry."""

    def objective(constants, origin):
        def slope(point):
            x, y, z = point
            rates = constants[0] * (y - x), x * (constants[1] - z) - y, x * y - constants[2] * z
            return m.stack(list(rates))

        def advance(carry, _):
            tick, point = carry
            return (tick + 1, runge_kutta(slope, point, 2e-4)), point

        return mean_square(m.scan(advance, (m.given(0, "int64"), origin), None, steps)[1])

    origin = m.given([1, 1, 1]) if batch is None else m.normal(3, batch)
    return Problem(objective, [m.given([10, 28, 8 / 3])], [origin])


@application
def kalman(m):
    """A filter's likelihood, with four states and two observations."""

    def objective(dynamics, log_drift, log_noise, sensor, identity, readings):
        drift, noise = m.diag(m.exp(log_drift)), m.diag(m.exp(log_noise))

        def update(belief, reading):
            state = dynamics @ belief[0]
            spread = dynamics @ belief[1] @ dynamics.T + drift
            surprise, expected = reading - sensor @ state, sensor @ spread @ sensor.T + noise
            gain = m.linalg.solve(expected, sensor @ spread).T
            cost = surprise @ m.linalg.solve(expected, surprise) + m.linalg.slogdet(expected)[1]
            return (state + gain @ surprise, spread - gain @ expected @ gain.T), cost

        return m.scan(update, (identity[0], identity), readings)[1].sum()

    parameters = [m.weights(4, 4), m.normal(4), m.normal(2)]
    return Problem(
        objective, parameters, [m.normal(2, 4), m.diag(m.given([1] * 4)), m.normal(1000, 2)]
    )


@application
def hmm(m):
    """The forward algorithm, with eight states."""

    def objective(transitions, emissions, observed):
        def observe(scores, symbol):
            return m.logsumexp(scores[:, None] + transitions, 0) + emissions[:, symbol], None

        return m.logsumexp(m.scan(observe, emissions[:, 0], observed)[0], 0)

    return Problem(objective, [m.normal(8, 8), m.normal(8, 20)], [m.symbols(20, 10_000)])


@application
def viterbi(m):
    """The best path through that model, traced back by a second scan."""

    def objective(transitions, emissions, observed):
        def observe(scores, symbol):
            ways = scores[:, None] + transitions
            return m.amax(ways, 0) + emissions[:, symbol], m.argmax(ways, 0)

        def trace_back(state, pointers):
            return pointers[state], state

        scores, pointers = m.scan(observe, emissions[:, 0], observed)
        return (m.scan(trace_back, m.argmax(scores), pointers, reverse=True)[1] * observed).sum()

    return Problem(objective, [], [m.normal(8, 8), m.normal(8, 20), m.symbols(20, 30_000)])


@application
def soft_dtw(m):
    """The soft alignment of two series of 200: a scan in a scan."""

    def objective(left_series, right_series, border):
        def fill_cell(west, neighbours):
            distance, north, northwest = neighbours
            cost = distance - m.logsumexp(-m.stack([west, north, northwest]), 0)
            return cost, cost

        def fill_row(previous, distances):
            cells = m.scan(fill_cell, border[-1], (distances, previous[1:], previous[:-1]))[1]
            return m.concatenate([border[-1:], cells]), None

        return m.scan(fill_row, border, (left_series[:, None] - right_series) ** 2)[0][-1]

    return Problem(objective, [m.normal(200), m.normal(200)], [m.given([0] + [1e6] * 200)])


@application
def implicit_euler(m):
    """Newton's method at each step: a while_loop in a scan."""

    def objective(forcing):
        def advance(state, force):
            def residual(guess):
                return guess - state - 0.1 * (force - guess**3)

            def is_rough(guess):
                return m.amax(m.abs(residual(guess))) > 1e-12

            def refine(guess):
                return guess - residual(guess) / (1 + 0.3 * guess**2)

            return m.while_loop(is_rough, refine, state), None

        return m.scan(advance, forcing[0], forcing)[0]

    return Problem(objective, [], [m.normal(10_000, 8)])


@application
def neural_ode(m):
    """A small network as the slope, for a batch of 20."""

    def objective(inner, outer, origins):
        def advance(points, _):
            return runge_kutta(lambda p: m.tanh(p @ inner) @ outer, points, 0.01), points

        return mean_square(m.scan(advance, origins, None, 300)[1])

    return Problem(objective, [m.weights(2, 64), m.weights(64, 2)], [m.normal(20, 2)])


@application
def wave(m):
    """A stencil on a periodic grid of 128 by 128."""

    def objective(stiffness, pulse):
        def advance(fields, _):
            before, now = fields
            neighbours = sum(m.roll(now, way, axis) for way in (1, -1) for axis in (0, 1))
            after = 2 * now - before + 0.1 * m.sigmoid(stiffness) * (neighbours - 4 * now)
            return (now, after), now[64]

        return mean_square(m.scan(advance, (pulse, pulse), None, 500)[1])

    stiffness, pulse = (m.normal(128, 128, dtype="float32") for _ in range(2))
    return Problem(objective, [stiffness], [pulse])


@application
def lstm_float64(m):
    """Batch 16 and hidden 32."""

    def objective(from_input, from_state, inputs):
        def cell(state, x):
            hidden, memory = state
            admit, keep, candidate, show = m.split(x @ from_input + hidden @ from_state, 4)
            memory = m.sigmoid(keep) * memory + m.sigmoid(admit) * m.tanh(candidate)
            return (m.sigmoid(show) * m.tanh(memory), memory), memory

        return mean_square(m.scan(cell, (inputs[0], inputs[0]), inputs)[1])

    return Problem(objective, [m.weights(32, 128), m.weights(32, 128)], [m.normal(500, 16, 32)])


@application
def mamba(m, steps=256, batch=4, width=256):
    """A selective scan, whose state is [batch, width, 16]."""

    def objective(log_rates, *sequences):
        def select(state, inputs):
            signal, interval, entry, readout = inputs
            interval = m.softplus(interval)
            decay = m.exp(-interval[..., None] * m.exp(log_rates))
            state = decay * state + (interval * signal)[..., None] * entry[:, None]
            return state, (state * readout[:, None]).sum(-1)

        start = 0 * sequences[0][0, ..., None] * log_rates
        return mean_square(m.scan(select, start, sequences)[1])

    shapes = [(width, 16), *[(steps, batch, width)] * 2, *[(steps, batch, 16)] * 2]
    return Problem(objective, [m.normal(*shape, dtype="float32") for shape in shapes])


@application
def delta_net(m):
    """Linear attention by the delta rule, with a matrix for each of 16 heads."""

    def objective(queries, keys, values, blank):
        def look_up(memory, vectors):
            return m.einsum("bhk,bhkv->bhv", vectors, memory)

        def store(memory, inputs):
            query, key, value = inputs
            memory = memory + 0.5 * key[..., None] * (value - look_up(memory, key))[..., None, :]
            return memory, look_up(memory, query)

        return mean_square(m.scan(store, blank, (queries, keys, values))[1])

    shapes = [(256, 4, 4, 32)] * 3 + [(4, 4, 32, 32)]
    *parameters, blank = (m.normal(*shape, dtype="float32", scale=0.15) for shape in shapes)
    return Problem(objective, parameters, [blank])


@application
def attention_decoder(m):
    """A GRU with additive attention over 40 positions, and tied embeddings."""

    def objective(embeddings, to_query, to_score, from_input, from_state, encoded, tokens):
        def decode(state, token):
            energies = m.tanh(encoded + (state @ to_query)[:, None]) @ to_score
            context = m.einsum("bl,blh->bh", m.softmax(energies, -1), encoded)
            x = m.split(m.concatenate([embeddings[token], context], -1) @ from_input, 3)
            h = m.split(state @ from_state, 3)
            keep, reset = m.sigmoid(x[0] + h[0]), m.sigmoid(x[2] + h[2])
            state = keep * state + (1 - keep) * m.tanh(x[1] + reset * h[1])
            return state, m.logsumexp(state @ embeddings.T, -1)

        return m.scan(decode, encoded[:, 0], tokens)[1].mean()

    shapes = [(100, 64), (64, 64), (64,), (128, 192), (64, 192)]
    parameters = [m.weights(*shape, dtype="float32") for shape in shapes]
    encoded = m.normal(16, 40, 64, dtype="float32")
    return Problem(objective, [*parameters, encoded], [m.symbols(100, 100, 16)])


# Two of them at sizes that fill a GPU.
FOR_A_GPU = {
    "selective_scan": functools.partial(mamba, steps=1000, batch=8, width=768),
    "batch_of_odes": functools.partial(lorenz, steps=1000, batch=4096),
}
